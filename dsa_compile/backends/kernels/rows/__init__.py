"""Row-wise kernels, generated from their formulas."""
