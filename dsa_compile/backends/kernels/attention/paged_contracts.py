"""The contract of our kernel for grouped-query attention on paged caches."""

from typing import Any

import torch
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import cdiv
from ....ops.indexer import Context
from ....ops.paged_attention import Grouped
from ... import tuning
from ...contract import HALVES, Reason, first, static
from ...targets import current
from ...tuning import attention_rules
from ..contracts import own_kernel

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


def tiles_for(tokens: int, prefill: bool, q: Tensor, how: Grouped, hopper: bool) -> tuning.Settings:
    width = tuning.power_of_two(how.keys.width, 16) + tuning.power_of_two(how.values.width, 16)
    key_heads, group = how.keys.heads, q.shape[1] // how.keys.heads
    settings = attention_rules.paged_attention(tokens, prefill, key_heads, group, width, q.itemsize, hopper)
    if how.window:
        settings["splits"] = min(settings["splits"], cdiv(how.window, settings["BLOCK_K"]))
    return settings


def _launches(tokens: int, q: Tensor, keys: Pages, values: Pages, seen: Context | Tensor, how: Grouped) -> list[str]:
    prefill = False
    if isinstance(seen, Context):
        requests: Any = seen.block_table.shape[0]  # comparing a symbolic size would add a guard
        prefill = attention_rules.attends_as_prefill(
            tokens, requests if isinstance(requests, int) else requests.node.hint
        )
    splits = tiles_for(tokens, prefill, q, how, current().hopper)["splits"]
    return ["plan"] * prefill + ["attend"] + ["combine"] * (splits > 1)


KERNELS = (
    own_kernel("paged_attention", "kernels.attention.paged:paged_attention", _refuses, _launches, invariant=True),
)
