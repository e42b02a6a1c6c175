"""Match a plain PyTorch function against a graph, however either is spelled."""
