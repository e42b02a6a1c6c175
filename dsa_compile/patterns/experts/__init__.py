"""Patterns for routing and experts."""
