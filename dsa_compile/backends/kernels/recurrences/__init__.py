"""Kernels for layers that carry a state from token to token."""
