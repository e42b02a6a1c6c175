"""The result of a split-K GEMM, whose reader adds the parts up."""

from typing import NamedTuple

import torch
from torch import Tensor


class Partial(NamedTuple):
    """Stands for the sum of float32 `parts` [splits, tokens, width], rounded to `dtype`."""

    parts: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.parts.shape[1:]


def whole(x: Tensor | Partial) -> Tensor:
    return x.parts.sum(0).to(x.dtype) if isinstance(x, Partial) else x


def stored(x: Tensor | Partial) -> Tensor:
    return x.parts if isinstance(x, Partial) else x
