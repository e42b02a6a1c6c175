"""The contracts of our kernels for sparse attention and the per-head GEMMs around it."""

from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import GROUP, cdiv
from ....formats.weights import PLAIN
from ....ops.attention import Selected
from ....ops.formula import IDENTITY
from ....ops.linear import HeadRows, Projection
from ... import tuning
from ...contract import (
    Reason,
    bf16,
    first,
    half,
    is_fp8,
    standard_rows,
    static,
)
from ...table import FEW_HEADS
from ...targets import current
from ...tuning import attention_rules
from ..contracts import in_cuda, own_kernel, readable

RANKS = (128, 256, 384, 512)  # the latent widths of the CUDA kernels


def triton_heads(x: Tensor, rows: HeadRows, *_: Any) -> Reason:
    return first(half(x)) or readable(rows.weight)


def _triton_projection(x: Tensor, projection: Projection) -> Reason:
    splits_groups = projection.quantize and projection.rows.size % GROUP
    return triton_heads(x, projection.rows) or first(
        (not splits_groups, f"heads are not in groups of {GROUP}"), (not projection.epilogue, "has no epilogue")
    )


def triton_attention(q: Tensor, selected: Selected, scale: float) -> Reason:
    layout, width = selected.cache.layout, selected.value_width
    plain = all(c.layout.kind == "plain" and c.data.dtype == q.dtype for c in (selected.cache, selected.tail) if c)
    packed = layout.kind == "fp8_latent" and layout.coded == width and width % GROUP == 0
    packed = (packed or layout.kind == "fp8_plain") and not selected.tail
    return first(half(q), static(*q.shape[1:])) or first(
        (plain or packed, f"cannot read rows in {layout.kind}, {selected.cache.data.dtype}"),
        (width <= 512 and q.shape[2] - width <= 128, "takes values up to 512 wide, with 128 more key columns"),
        (not selected.tail or layout.width == width, "the keys are split elsewhere than the values end"),
    )


def _cuda_projection(x: Tensor, projection: Projection) -> Reason:
    weight, others = projection.rows.weight, projection.others
    in_bf16 = weight.format == PLAIN and weight.data.dtype == torch.bfloat16
    return (
        first(
            bf16(x),
            (is_fp8(weight) or in_bf16, f"takes fp8_block or bfloat16 weights, not {weight.format}"),
            (weight.scale is None or weight.scale.dtype == torch.float32, "needs float32 scales"),
            (
                weight.columns in RANKS and projection.rows.size % GROUP == 0,
                f"takes up to 512 columns to heads, in {GROUP}s",
            ),
            (
                len(others) <= 1 and all(x.dtype == torch.bfloat16 for x in others),
                "its epilogue reads one bfloat16 tensor",
            ),
        )
        or readable(weight)
        or in_cuda(projection.epilogue or IDENTITY)
    )


def cuda_attention(q: Tensor, selected: Selected, scale: float) -> Reason:
    """wide_attention.cu, which takes more heads, needs RoPE columns, and so does the FP8 layout."""
    few_heads = isinstance(q.shape[1], int) and q.shape[1] <= FEW_HEADS
    tails = (64, 0) if few_heads and selected.cache.layout.kind == "plain" else (64,)
    score_mod = selected.softmax.score_mod if selected.softmax else IDENTITY
    return standard_rows(q, selected, ranks=RANKS, tails=tails) or in_cuda(score_mod)


def _absorb_launches(tokens: int, q: Tensor, rows: HeadRows, tail: Tensor | None, *_: Any) -> list[str]:
    if not attention_rules.unpacks_once(tokens, rows.heads):
        return ["absorb"]
    return ["decode", "absorb"] if tuning.is_invariant() else [*["tails"] * (tail is not None), "decode", "bmm"]


def _project_launches(tokens: int, x: Tensor, projection: Projection) -> list[str]:
    rows = projection.rows
    return [*["decode"] * (attention_rules.unpacks_once(tokens, rows.heads) and rows.weight.base != PLAIN), "project"]


def _attention_launches(settings: tuning.Settings, rows: int, selected: Selected) -> list[str]:
    return ["attend", *["combine"] * (min(settings["splits"], cdiv(selected.slots.shape[1], rows)) > 1)]


def _in_runs_of(rows: int, selected: Selected) -> list[str]:
    return ["attend", *["combine"] * (selected.slots.shape[1] > rows)]


def _triton_attention_launches(tokens: int, q: Tensor, selected: Selected, scale: float) -> list[str]:
    settings = attention_rules.attention(tokens, q.shape[1], q.shape[2], current().hopper)
    if tuning.is_invariant():
        return _in_runs_of(attention_rules.SEGMENT_ROWS, selected)
    return _attention_launches(settings, settings["BLOCK_K"], selected)


def _cuda_attention_launches(tokens: int, q: Tensor, selected: Selected, scale: float) -> list[str]:
    settings = attention_rules.cuda_attention(tokens, q.shape[1], selected.cache.layout.kind)
    if tuning.is_invariant() and settings["TILES"] == 4:
        return _in_runs_of(attention_rules.WIDE_SEGMENT_ROWS, selected)
    return _attention_launches(settings, 64 if settings["TILES"] == 4 else settings["ROWS"], selected)


def absorbed_launches(
    tokens: int, q: Tensor, keys: HeadRows, tail: Tensor | None, selected: Selected, values: HeadRows
) -> list[str]:
    """Those of our CUDA attention, with the Triton GEMMs on both sides."""
    attention = _cuda_attention_launches(tokens, q, selected, 1.0)
    return [*_absorb_launches(tokens, q, keys, tail), *attention, *_project_launches(tokens, q, Projection(values))]


KERNELS = (
    own_kernel(
        "absorb_query",
        "kernels.attention.heads:absorb_query",
        triton_heads,
        _absorb_launches,
        early=True,
        invariant=True,
        preloads=lambda q, rows, *_: rows.weight,
    ),
    own_kernel(
        "project_values",
        "kernels.attention.heads:project_values",
        _triton_projection,
        _project_launches,
        invariant=True,
    ),
    own_kernel(
        "project_values",
        "kernels.attention.cuda_attention:project_values",
        _cuda_projection,
        "project",
        sums=True,
        preloads=lambda latent, projection: projection.rows.weight,
        invariant=True,
    ),
    own_kernel(
        "sparse_mla",
        "kernels.attention.triton_attention:sparse_mla",
        triton_attention,
        _triton_attention_launches,
        splits=True,
        invariant=True,
    ),
    own_kernel(
        "sparse_mla",
        "kernels.attention.cuda_attention:sparse_mla",
        cuda_attention,
        _cuda_attention_launches,
        splits=True,
        invariant=True,
    ),
)
