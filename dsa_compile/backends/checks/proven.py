"""The kernels that have matched their references on real hardware. Any other is self-checked before its first use."""

from collections.abc import Sequence
from typing import Any

from ...ops.formula import own_formulas
from ..launches import Launch

# For each target, each provider's ops. A kernel is added here after its tests have passed on such a card.
PROVEN: dict[str, dict[str, tuple[str, ...]]] = {
    "sm90": {
        "triton": (
            *("quantize_activations", "fused_norm", "cache_write", "row_group", "stream_gates", "matrix_formula"),
            *("quantized_linear", "split_linear", "absorb_query", "project_values"),
            *("indexer", "block_indexer", "index_scores", "topk", "dense_topk", "cache_slots"),
            *("sparse_mla", "dense_mla", "expanded_mla", "paged_attention", "route", "moe"),
            *("joint_attention", "route_by_table"),
        ),
        "cuda": (
            *("quantized_linear", "split_linear", "project_values", "indexer", "block_indexer", "topk", "dense_topk"),
            *("sparse_mla", "dense_mla", "expanded_mla", "expanded_sparse_mla", "route", "moe"),
            *("stream_gates", "joint_attention", "pooled_write"),
        ),
        "deep_gemm": ("quantized_linear", "indexer", "moe"),
        "flash_mla": ("sparse_mla", "dense_mla"),
        "flash_attn": ("expanded_mla",),
        "mega_moe": ("moe",),
    },
}


def is_proven(launch: Launch, args: Sequence[Any], target: str) -> bool:
    """A kernel that inlines a formula is generated for this model, so it is never proven.

    Nor is it ever taken on trust that a library gives the same bits as a kernel of ours.
    """
    parts = (part for part in (launch, launch.source, launch.select) if part is not None and part.kernel)
    by_provider = PROVEN.get(target, {})
    needs_check = own_formulas(args) or launch.stands_in_for
    return not needs_check and all(part.name in by_provider.get(part.provider, ()) for part in parts)
