"""The contract of our kernel for grouped-query attention on paged caches."""

import torch
from torch import Tensor

from ....formats.caches import Pages
from ....ops.indexer import Context
from ....ops.paged_attention import Grouped
from ...contract import HALVES, Reason, first, static
from ...targets import current
from ..contracts import own_kernel
from . import paged_tiles

WIDEST_HEAD = 256


def _unreadable(cache: Pages, dtype: torch.dtype) -> Reason:
    kind = cache.layout.kind
    readable = kind == "fp8_plain" or (kind == "plain" and cache.data.dtype in (dtype, *HALVES))
    return first((readable, f"cannot read rows in {kind}, {cache.data.dtype}"))


def _refuses(q: Tensor, keys: Pages, values: Pages, seen: Context | Tensor, how: Grouped) -> Reason:
    return (
        first(
            (q.dtype in (*HALVES, torch.float32), f"cannot compute in {q.dtype}"),
            static(*q.shape[1:]),
            (max(how.keys.width, how.values.width) <= WIDEST_HEAD, f"takes heads up to {WIDEST_HEAD} wide"),
        )
        or _unreadable(keys, q.dtype)
        or _unreadable(values, q.dtype)
    )


def _launches(tokens: int, q: Tensor, keys: Pages, values: Pages, seen: Context | Tensor, how: Grouped) -> list[str]:
    requests = None
    if isinstance(seen, Context):
        height = seen.block_table.shape[0]
        requests = height if isinstance(height, int) else height.node.hint  # a comparison would add a guard
    tiles = paged_tiles.choose(tokens, requests, q, how, current().hopper)
    return ["plan"] * tiles.planned + ["attend"] + ["combine"] * (tiles.splits > 1)


KERNELS = (own_kernel("paged_attention", "kernels.attention.paged:paged_attention", _refuses, _launches),)
