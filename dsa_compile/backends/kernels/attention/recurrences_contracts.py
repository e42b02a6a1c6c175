"""The contracts of the kernels for a short convolution and for the delta rule."""

from typing import Any

import torch
from torch import Tensor

from ....ops.recurrences import CarriedStates
from ...contract import Reason, first, static
from ..contracts import own_kernel


def _recurrence(states: CarriedStates, *tensors: Tensor) -> Reason:
    return first(
        static(*(size for tensor in tensors for size in tensor.shape[1:])),
        (all(tensor.dtype != torch.float64 for tensor in (states.data, *tensors)), "cannot compute in float64"),
        (states.data.stride(2) == 1, "the states are not contiguous"),
    )


def _short_conv(x: Tensor, weight: Tensor, states: CarriedStates) -> Reason:
    return _recurrence(states, x, weight) or first((weight.shape[1] <= 8, "takes up to 8 taps"))


def _delta_rule(v: Tensor, q: Tensor, *others: Any) -> Reason:
    return _recurrence(others[-1], v, q, *others[:-1]) or first((q.shape[2] <= 512, "takes keys up to 512 wide"))


KERNELS = (
    own_kernel("short_conv", "kernels.attention.recurrences:short_conv", _short_conv, "convolve"),
    own_kernel("delta_rule", "kernels.attention.recurrences:delta_rule", _delta_rule, "delta_rule"),
)
