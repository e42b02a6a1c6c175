"""Find where a rewritten graph parts from eager."""
