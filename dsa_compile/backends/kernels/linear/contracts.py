"""The contracts of our GEMMs."""

from typing import Any

from torch import Tensor

from ....formats.weights import Weight
from ...contract import (
    Reason,
    first,
    fp8_weight,
    half,
)
from ..contracts import own_kernel, readable


def _triton_linear(x: Tensor, weight: Weight, *_: Any) -> Reason:
    return first(half(x)) or readable(weight)


KERNELS = (
    own_kernel(
        "quantized_linear",
        "kernels.linear.linear:quantized_linear",
        _triton_linear,
        "linear",
        takes_fp8=fp8_weight,
        splits=True,
        invariant=True,
    ),
    own_kernel(
        "split_linear",
        "kernels.linear.linear:split_linear",
        _triton_linear,
        "linear",
        takes_fp8=fp8_weight,
        invariant=True,
    ),
)
