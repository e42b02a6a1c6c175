"""The contracts of the kernels for attention over several caches, and for softmax pooling."""

from typing import Any

import torch
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import GROUP
from ....ops.cache_rows import AroundAttention, CacheRows, PooledRun
from ... import tuning
from ...contract import Reason, first, half, static
from ...targets import current
from ..contracts import own_kernel


def _is_readable(cache: Pages, dtype: torch.dtype) -> bool:
    kind = cache.layout.kind
    return (kind == "plain" and cache.data.dtype == dtype) or (kind == "fp8_plain" and not cache.layout.fnuz)


def _joint_attention(
    q: Tensor, sources: tuple[CacheRows, ...], scale: float, sinks: Tensor | None, around: AroundAttention
) -> Reason:
    caches, rotations = [source.cache for source in sources], [r for r in (around.before, around.after) if r]
    return first(half(q), static(*q.shape[1:])) or first(
        (all(_is_readable(cache, q.dtype) for cache in caches), f"takes rows of {q.dtype}, or in fp8_plain"),
        (q.shape[2] <= 512, "takes rows up to 512 wide"),
        (all(r.interleaved and r.start % 2 == 0 for r in rotations), "rotates only neighbouring columns"),
        (not around.quantize or q.shape[2] % GROUP == 0, f"heads are not in groups of {GROUP}"),
    )


def _joint_launches(tokens: int, q: Tensor, sources: tuple[CacheRows, ...], *_: Any) -> list[str]:
    counts = [source.count if isinstance(source.count, int) else 1 << 20 for source in sources]
    splits = tuning.joint_attention(tokens, q.shape[1], q.shape[2], counts, current().hopper)["splits"]
    return ["attend_jointly", *["combine_jointly"] * (splits > 1)]


def _softmax_pool(wanted: Tensor, rows: CacheRows, runs: tuple[PooledRun, ...]) -> Reason:
    dtypes = [rows.cache.data.dtype, *(run.bias.dtype for run in runs)]
    return first(
        static(*(size for run in runs for size in run.bias.shape)),
        (rows.cache.layout.kind == "plain", f"cannot read rows in {rows.cache.layout.kind}"),
        (torch.float64 not in dtypes, "cannot compute in float64"),
    )


KERNELS = (
    own_kernel(
        "joint_attention",
        "kernels.attention.cache_rows:joint_attention",
        _joint_attention,
        _joint_launches,
        invariant=True,
    ),
    own_kernel("softmax_pool", "kernels.attention.cache_rows:softmax_pool", _softmax_pool, "pool", invariant=True),
)
