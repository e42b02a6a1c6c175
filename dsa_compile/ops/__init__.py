"""Semantic ops: what a part of the model means, apart from how it is spelled or which kernel runs it."""
