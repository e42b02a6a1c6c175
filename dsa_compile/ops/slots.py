"""Cache slots for picks that an earlier layer's indexer made, or that stand for groups of rows."""

from typing import Any

import torch
from torch import Tensor

from ..formats.caches import locate
from .op import op
from .samples import Maker
from .storage import rows_of_groups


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


def _valid_groups(picks: Tensor, newest: Tensor, size: int, block_table: Tensor, *rest: Any) -> tuple[Any, ...]:
    rows, *where = _valid(picks, block_table, *rest)
    newest = torch.randint_like(newest, block_table.shape[1] * rest[-1])
    return torch.div(rows, size, rounding_mode="floor"), newest, size, *where


def _group_shapes(picks: Tensor, newest: Tensor, size: int, *_: Any) -> Tensor:
    return picks.new_empty((picks.shape[0], (picks.shape[1] + 1) * size), dtype=torch.int32)


def _compare_groups(got: Tensor, args: Any, rounding: str | None) -> str | None:
    return None if got.dtype == torch.int32 and got.equal(group_slots.formula(*args)) else "a slot is wrong"


@op(shapes=_group_shapes, valid=_valid_groups, compare=_compare_groups)
def group_slots(
    picks: Tensor, newest: Tensor, size: int, block_table: Tensor, requests: Tensor, page_size: int
) -> Tensor:
    """The slots of `rows_of_groups` in each token's request."""
    return locate(block_table, requests, rows_of_groups(picks, newest, size), page_size)


@group_slots.sample("slots of groups")
def _group_sample(make: Maker) -> tuple[Any, ...]:
    picks, *where = _sample(make)
    return _valid_groups(picks, make.where[2], 4, *where)
