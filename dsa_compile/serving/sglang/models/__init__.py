"""SGLang registers the `EntryClass` of each module in this package."""
