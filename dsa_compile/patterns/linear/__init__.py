"""Patterns for products with stored weights."""
