"""Byte layouts of weights, activations and caches, each with its PyTorch codec."""
