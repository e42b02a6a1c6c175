"""Patterns for norms, RoPE and other work on one token's row."""
