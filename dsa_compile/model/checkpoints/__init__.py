"""Read checkpoints into a model."""
