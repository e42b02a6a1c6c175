"""The parts of a linear attention layer that keep a `RequestState`."""

from typing import Any

import torch
from torch import Tensor

from ...ops import recurrences
from ...ops.batch import Batch
from ...ops.op import Op
from ...ops.storage import StateCache
from .matrices import FixedDtypes, frozen

_CONVOLVE, _DELTA_RULE = (recurrences.IN_MODELS[op] for op in (recurrences.short_conv, recurrences.delta_rule))


def _run(semantic: Op, opaque: Any, batch: Batch, cache: StateCache, *tensors: Tensor) -> Tensor:
    states = recurrences.CarriedStates.of(batch, cache)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return semantic.formula(*tensors, states)  # in ops that autograd follows
    return opaque(*tensors, *states)


class ShortConv(FixedDtypes):
    """SiLU of a causal convolution of each column. Its cache is a `RequestState((width, taps - 1))`."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.weight = frozen(width, 1, taps, dtype=torch.float32)  # as in a depthwise nn.Conv1d

    def forward(self, x: Tensor, batch: Batch, cache: StateCache) -> Tensor:
        return _run(recurrences.short_conv, _CONVOLVE, batch, cache, x, self.weight[:, 0])


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, batch: Batch, cache: StateCache
) -> Tensor:
    """Linear attention by the gated delta rule, on queries and keys that it scales to a fixed length.

    `q`, `k` and `log_decay` are [tokens, heads, key width], `v` is [tokens, heads, value width], and `rate` is
    [tokens, heads]. The cache is a `RequestState((heads, value width, key width), torch.float32)`.
    """
    return _run(recurrences.delta_rule, _DELTA_RULE, batch, cache, v, q, k, log_decay, rate)
