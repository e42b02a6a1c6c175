"""Small kernels that prepare a vendor kernel's inputs, or finish its results."""
