"""Cache slots for picks that an earlier layer's indexer made."""

from typing import Any

import torch
from torch import Tensor

from ..formats.caches import locate
from .op import op
from .samples import Maker


def _valid(positions: Tensor, block_table: Tensor, requests: Tensor, page_size: int) -> tuple[Any, ...]:
    spread = torch.randint_like(positions, -1, block_table.shape[1] * page_size)
    return spread, block_table, requests % len(block_table), page_size


def _compare(got: Tensor, args: Any, rounding: str | None) -> str | None:
    return None if got.dtype == torch.int32 and got.equal(cache_slots.formula(*args)) else "a slot is wrong"


@op(
    shapes=lambda positions, *_: positions.new_empty(positions.shape, dtype=torch.int32), valid=_valid, compare=_compare
)
def cache_slots(positions: Tensor, block_table: Tensor, requests: Tensor, page_size: int) -> Tensor:
    """The slots of `positions` [tokens, k] in each token's request, keeping -1."""
    return locate(block_table, requests, positions, page_size)


@cache_slots.sample("slots")
def _sample(make: Maker) -> tuple[Any, ...]:
    positions = torch.empty(make.tokens, make.sizes.index_topk, dtype=torch.int32, device=make.device)
    return _valid(positions, *make.where[:2], make.page_size)
