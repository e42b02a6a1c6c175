"""Other projects' kernels: each library's adapter beside its contracts."""
