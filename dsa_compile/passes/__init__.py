"""Graph rewrites and fusion."""
