"""Patterns for attention and the indexer."""
