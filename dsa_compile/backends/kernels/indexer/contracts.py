"""The contracts of our kernels for the indexer's scores and top-k."""

from typing import Any

import torch
from torch import Tensor

from ....formats.caches import Pages
from ....ops.indexer import Context, Queries, topk
from ....ops.paged_scores import paged_index_scores
from ....ops.rows import Rotation
from ...contract import Reason, bf16, first, half, static
from ..contracts import own_kernel


def _triton_scores(q: Tensor, *_: Any) -> Reason:
    return first(static(*q.shape[-2:])) or first(
        half(q), (q.shape[-2] <= 128 and q.shape[-1] <= 256, "takes at most 128 heads of width 256")
    )


def _triton_dense_scores(q: Tensor, weights: Tensor, keys: Tensor, scale: float) -> Reason:
    return _triton_scores(q) or first((keys.dtype == q.dtype, f"the keys are {keys.dtype} and the queries {q.dtype}"))


def _triton_indexer(queries: Queries, cache: Pages, *_: Any) -> Reason:
    readable = cache.layout.holds_keys or cache.data.dtype == queries.q.dtype
    return _triton_scores(queries.q) or first(
        (readable, f"cannot read keys in {cache.layout.kind}, {cache.data.dtype}")
    )


def _cuda_rotation(rotation: Rotation) -> Reason:
    return first(
        (rotation.start % 4 == 0 and rotation.width % 8 == 0, "rotates columns in eights"),
        (2 * rotation.cos.shape[-1] == rotation.width, "takes one angle for each pair of columns"),
        (rotation.cos.dtype == rotation.sin.dtype == torch.float32, "takes float32 angles"),
    )


def _cuda_indexer(queries: Queries, cache: Pages, context: Context, k: int) -> Reason:
    layout, (_, heads, width) = cache.layout, queries.q.shape
    return (
        first(bf16(queries.q), static(heads, width))
        or first(
            (heads in (32, 64) and width == 128, "takes 32 or 64 heads of width 128"),
            (layout.kind == "fp8_keys" and not layout.fnuz, f"cannot read keys in {layout.kind}"),
            (layout.page_size % 16 == 0, "needs pages in 16s"),
            (queries.weights.dtype in (torch.bfloat16, torch.float32), "takes bfloat16 or float32 weights"),
            (context.positions.dtype in (torch.int32, torch.int64), "takes positions of 32 or 64 bits"),
        )
        or (_cuda_rotation(queries.rotation) if queries.rotation else None)
    )


def _cuda_top_k(*args: Any) -> Reason:
    """Either op's last argument is k."""
    return first((args[-1] <= 8192, "picks at most 8192"))


def _fp8_keys(queries: Queries, cache: Pages, *_: Any) -> str | None:
    """FP4 keys are unpacked, and meet 16-bit queries."""
    return "fp8" if cache.layout.kind.startswith("fp8") else None


KERNELS = (
    own_kernel(
        "indexer",
        "kernels.indexer.cuda_scores:indexer",
        _cuda_indexer,
        "scores",
        ignores_short=True,
        quantizes=_fp8_keys,
        selects=topk,
        invariant=True,
    ),
    own_kernel(
        "indexer",
        "kernels.indexer.scores:indexer",
        _triton_indexer,
        "scores",
        quantizes=_fp8_keys,
        selects=topk,
        invariant=True,
    ),
    own_kernel("index_scores", "kernels.indexer.scores:index_scores", _triton_dense_scores, "scores", invariant=True),
    own_kernel(
        paged_index_scores.name,
        "kernels.indexer.paged_scores:paged_index_scores",
        _triton_indexer,
        "scores",
        quantizes=_fp8_keys,
        invariant=True,
    ),
    own_kernel("dense_topk", "kernels.indexer.cuda_topk:dense_topk", _cuda_top_k, "select_top_k", invariant=True),
    own_kernel("dense_topk", "kernels.indexer.triton_topk:dense_topk", launches="topk", invariant=True),
    own_kernel("topk", "kernels.indexer.cuda_topk:topk", _cuda_top_k, "select_top_k", invariant=True),
    own_kernel(
        "group_slots",
        "kernels.indexer.slots:group_slots",
        lambda picks, *_: first(static(picks.shape[1])),
        "slots",
        invariant=True,
    ),
    own_kernel(
        "cache_slots",
        "kernels.indexer.slots:cache_slots",
        lambda positions, *_: first(static(positions.shape[1])),
        "slots",
        invariant=True,
    ),
    own_kernel("topk", "kernels.indexer.triton_topk:topk", launches="topk", invariant=True),
)
