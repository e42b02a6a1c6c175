"""AITER."""
