"""Hold kernels to their ops' references."""
