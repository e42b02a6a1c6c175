"""Add patterns, passes, kernels and targets to one compile: `options={"extensions": [...]}`."""

from .compiler.extensions import Kernel, Pass, Pattern, Target, op

__all__ = ["Kernel", "Pass", "Pattern", "Target", "op"]
