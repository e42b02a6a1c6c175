"""Benchmarks: `dsa-compile bench`, and modules to run with `python -m`."""
