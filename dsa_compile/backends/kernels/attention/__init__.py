"""Attention, and the per-head GEMMs around it."""
