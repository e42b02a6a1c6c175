"""Running a model: caches, steps and generation."""
