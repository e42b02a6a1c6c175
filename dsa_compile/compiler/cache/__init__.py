"""The compile cache on disk."""
