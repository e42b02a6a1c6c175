"""The contracts of our kernels for the indexer's scores and top-k."""

from typing import Any

from torch import Tensor

from ....formats.caches import Pages
from ....ops.indexer import Queries, topk
from ....ops.paged_scores import paged_index_scores
from ...contract import (
    Reason,
    first,
    half,
    static,
)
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


def _fp8_keys(queries: Queries, cache: Pages, *_: Any) -> str | None:
    """FP4 keys are unpacked, and meet 16-bit queries."""
    return "fp8" if cache.layout.kind.startswith("fp8") else None


KERNELS = (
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
    own_kernel("dense_topk", "kernels.indexer.cuda_topk:dense_topk", launches="select_top_k", invariant=True),
    own_kernel("dense_topk", "kernels.indexer.triton_topk:dense_topk", launches="topk", invariant=True),
    own_kernel("topk", "kernels.indexer.cuda_topk:topk", launches="select_top_k", invariant=True),
    own_kernel(
        "cache_slots",
        "kernels.indexer.slots:cache_slots",
        lambda positions, *_: first(static(positions.shape[1])),
        "slots",
        invariant=True,
    ),
    own_kernel("topk", "kernels.indexer.triton_topk:topk", launches="topk", invariant=True),
)
