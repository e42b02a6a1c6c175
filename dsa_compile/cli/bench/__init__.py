"""`dsa-compile bench`: compiled blocks beside their baselines."""
