"""Graph rewrites, one to a file, and their order."""
