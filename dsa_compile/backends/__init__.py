"""Targets, the kernel table, vendor adapters and our own kernels."""
