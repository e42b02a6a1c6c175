"""A server on its own model against the same server with the plugin. See docs/race.md."""
