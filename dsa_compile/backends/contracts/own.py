"""The contracts of our Triton and CUDA kernels."""

from typing import Any

import torch
from torch import Tensor

from ...formats.arrangements import TILED, traits_of
from ...formats.caches import Pages
from ...formats.fp8 import GROUP, cdiv
from ...formats.weights import PLAIN, Weight, describe
from ...ops.attention import Selected
from ...ops.experts import Biases, Mlp, Routing
from ...ops.formula import IDENTITY, SWIGLU, Formula
from ...ops.indexer import Context, Queries, topk
from ...ops.linear import HeadRows, Projection
from ...ops.rows import Row
from .. import tuning
from ..generate import lacking_in_cuda
from ..targets import current
from .kernel import (
    HALVES,
    Kernel,
    Reason,
    bf16,
    first,
    fp8_experts,
    fp8_weight,
    half,
    is_fp8,
    one_format,
    standard_rows,
    static,
)

RANKS = (128, 256, 384, 512)  # the latent widths of the CUDA kernels


def _readable(weight: Weight, any_strides: bool = False) -> Reason:
    whole_groups = not weight.base.endswith("fp4") or weight.columns % describe(weight.format).block_columns == 0
    return first(
        static(*weight.data.shape),
        (
            (weight.base == PLAIN or describe(weight.base).block_columns.bit_count() == 1)
            and set(TILED).isdisjoint(traits_of(weight.format)),
            f"cannot read {weight.format}",
        ),
        (whole_groups, f"{weight.columns} columns end inside a group of {weight.format}"),
        (weight.format != PLAIN or weight.data.dtype in HALVES, f"cannot read {weight.data.dtype} weights"),
        (any_strides or weight.data.stride(-1) == 1, "the weight's rows are not contiguous"),
        (weight.scale is None or weight.scale.stride(-1) == 1, "the scales' rows are not contiguous"),
    )


def _triton_linear(x: Tensor, weight: Weight, *_: Any) -> Reason:
    return first(half(x)) or _readable(weight)


def _triton_rows(*rows: Row) -> Reason:
    for row in rows:
        dtypes = [row.dtype, *(x.dtype for part in (row, row.tail) if part for x in (part.x, *part.others))]
        if reason := first(static(row.width), (torch.float64 not in dtypes, "cannot compute in float64")):
            return reason
        if row.width > 16384 and not (len(rows) == 1 and row.is_pointwise):
            return f"rows of {row.width} do not fit in registers"
        if row.cache and row.cache.layout.groups and row.cache.layout.coded > row.x.shape[-1]:
            return "the FP8 part of a row must come from one tensor"
    return None


def _in_cuda(formula: Formula) -> Reason:
    return first((not (lacking := lacking_in_cuda(formula)), f"cannot inline {', '.join(lacking)}"))


def _triton_heads(x: Tensor, rows: HeadRows, *_: Any) -> Reason:
    return first(half(x)) or _readable(rows.weight)


def _triton_projection(x: Tensor, projection: Projection) -> Reason:
    splits_groups = projection.quantize and projection.rows.size % GROUP
    return _triton_heads(x, projection.rows) or first(
        (not splits_groups, f"heads are not in groups of {GROUP}"), (not projection.epilogue, "has no epilogue")
    )


def _triton_scores(q: Tensor, *_: Any) -> Reason:
    return first(static(*q.shape[-2:])) or first(
        half(q), (q.shape[-2] <= 128 and q.shape[-1] <= 256, "takes at most 128 heads of width 256")
    )


def _triton_dense_scores(q: Tensor, weights: Tensor, keys: Tensor, scale: float) -> Reason:
    return _triton_scores(q) or first((keys.dtype == q.dtype, f"the keys are {keys.dtype} and the queries {q.dtype}"))


def _triton_indexer(queries: Queries, cache: Pages, context: Context, k: int) -> Reason:
    readable = cache.layout.holds_keys or cache.data.dtype == queries.q.dtype
    return _triton_scores(queries.q) or first(
        (readable, f"cannot read keys in {cache.layout.kind}, {cache.data.dtype}")
    )


def _fp8_keys(queries: Queries, cache: Pages, *_: Any) -> str | None:
    """FP4 keys are unpacked, and meet 16-bit queries."""
    return "fp8" if cache.layout.kind.startswith("fp8") else None


def _triton_attention(q: Tensor, selected: Selected, scale: float) -> Reason:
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
    return (
        first(
            bf16(x),
            (is_fp8(weight), f"takes fp8_block weights, not {weight.format}"),
            (weight.scale is not None and weight.scale.dtype == torch.float32, "needs float32 scales"),
            (
                weight.columns in RANKS and projection.rows.size % GROUP == 0,
                f"takes up to 512 columns to heads, in {GROUP}s",
            ),
            (
                len(others) <= 1 and all(x.dtype == torch.bfloat16 for x in others),
                "its epilogue reads one bfloat16 tensor",
            ),
        )
        or _readable(weight)
        or _in_cuda(projection.epilogue or IDENTITY)
    )


def _cuda_attention(q: Tensor, selected: Selected, scale: float) -> Reason:
    return standard_rows(q, selected, ranks=RANKS) or _in_cuda(
        selected.softmax.score_mod if selected.softmax else IDENTITY
    )


def _triton_route(logits: Tensor, bias: Tensor, routing: Routing) -> Reason:
    return first(static(logits.shape[-1])) or first((logits.shape[-1] <= 4096, "takes at most 4096 experts"))


def _triton_moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None, *own: Any) -> Reason:
    any_strides = routed.gate.format == PLAIN and not shared
    unreadable = next(filter(None, (_readable(w, any_strides) for w in (*routed, *(shared or ())))), None)
    packed_rows = any_strides or all(w.data.stride(-2) == w.data.shape[-1] for w in (*routed, *(shared or ())))
    return (
        first(half(x), static(experts.shape[1]))
        or unreadable
        or one_format(routed, shared)
        or first(
            (packed_rows, "the weights' rows are not packed"),
            (not (shared and any(own[1:])), "has no biases beside a shared expert"),
            (
                routed.gate.format != PLAIN or routed.gate.data.dtype == x.dtype,
                "weights and activations differ in dtype",
            ),
        )
    )


def _cuda_moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Reason:
    matrices, fp8 = (*routed, *(shared or ())), is_fp8(routed.gate)
    scales = [w.scale for w in matrices if w.scale is not None]
    return (
        first((fp8 or routed.gate.base.endswith("fp4"), f"takes FP8 or FP4 weights, not {routed.gate.format}"), bf16(x))
        or first((biases is None, "has no biases"))
        or _triton_moe(x, experts, weights, routed, shared)
        or _in_cuda(activation)
        or first(
            (fp8 or routed.down.rows % GROUP == 0, "needs rows in 128s on FP4 weights"),
            (all(w.rows % 64 == 0 and w.columns % GROUP == 0 for w in routed), "needs rows in 64s and columns in 128s"),
            (max(w.columns for w in routed) <= 16384, "takes at most 16384 columns"),
            (all(scale.stride(-2) == scale.shape[-1] for scale in scales), "the scales have gaps"),
            (not fp8 or all(scale.dtype == torch.float32 for scale in scales), "needs float32 scales"),
            (
                not fp8 or (experts.shape[1] < 16 and (experts.shape[1] + 1) * max(routed.gate.rows, 640) <= 20480),
                "a token's hidden rows do not fit in shared memory",
            ),
        )
    )


def _absorb_launches(tokens: int, q: Tensor, rows: HeadRows, tail: Tensor | None, *_: Any) -> list[str]:
    return [*["tails"] * (tail is not None), "decode", "bmm"] if tuning.unpacks_once(tokens, rows.heads) else ["absorb"]


def _project_launches(tokens: int, x: Tensor, projection: Projection) -> list[str]:
    rows = projection.rows
    return [*["decode"] * (tuning.unpacks_once(tokens, rows.heads) and rows.weight.base != PLAIN), "project"]


def _attention_launches(settings: tuning.Settings, rows: int, selected: Selected) -> list[str]:
    return ["attend", *["combine"] * (min(settings["splits"], cdiv(selected.slots.shape[1], rows)) > 1)]


def _triton_attention_launches(tokens: int, q: Tensor, selected: Selected, scale: float) -> list[str]:
    settings = tuning.attention(tokens, q.shape[1], q.shape[2], current().hopper)
    return _attention_launches(settings, settings["BLOCK_K"], selected)


def _cuda_attention_launches(tokens: int, q: Tensor, selected: Selected, scale: float) -> list[str]:
    settings = tuning.cuda_attention(tokens, q.shape[1], selected.cache.layout.kind)
    return _attention_launches(settings, 64 if settings["TILES"] == 4 else settings["ROWS"], selected)


def _sorting_launches(tokens: int, experts: Tensor) -> list[str]:
    return ["count"] * (tuning.bucket(tokens) * experts.shape[1] > tuning.SORTED_AT_ONCE) + ["group"] * (tokens > 1)


def _grouped_launches(tokens: int, x: Tensor, experts: Tensor, *_: Any) -> list[str]:
    return [*_sorting_launches(tokens, experts), "up", "down", "sum"]


def _cuda_moe_launches(tokens: int, x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, *_: Any) -> list[str]:
    sizes = routed.gate.rows, routed.gate.columns
    if not is_fp8(routed.gate):
        up, _down = tuning.fp4_experts(tokens, experts.shape[1], routed.gate.data.shape[0], *sizes)
        sorting = ["fp4_experts_permute", *_sorting_launches(tokens, experts)] if up["SORTED"] else []
        return [*sorting, "fp4_experts_up", "fp4_experts_down", "sum"]
    if tuning.cuda_experts(tokens, *sizes)["GROUPED"]:
        return _grouped_launches(tokens, x, experts)
    return ["experts_up", "experts_down"]


def _own(op: str, run: str, refuses: Any = lambda *_: None, launches: Any = None, **declared: Any) -> Kernel:
    """`launches` may be the name of its only kernel."""
    named = (lambda *_: [launches]) if isinstance(launches, str) else launches
    return Kernel(op, run.partition(".")[0], run, refuses, inlines=True, launches=named, **declared)


KERNELS = (
    *(
        _own(op, "triton.rows:run_rows", _triton_rows, "rows", sums=True, groups=op in ("fused_norm", "cache_write"))
        for op in ("quantize_activations", "fused_norm", "cache_write", "row_group")
    ),
    _own(
        "quantized_linear",
        "triton.linear:quantized_linear",
        _triton_linear,
        "linear",
        takes_fp8=fp8_weight,
        splits=True,
    ),
    _own("split_linear", "triton.linear:split_linear", _triton_linear, "linear", takes_fp8=fp8_weight),
    _own("absorb_query", "triton.heads:absorb_query", _triton_heads, _absorb_launches, early=True),
    _own("project_values", "triton.heads:project_values", _triton_projection, _project_launches),
    _own("project_values", "cuda.attention:project_values", _cuda_projection, "project", sums=True),
    _own("indexer", "triton.indexer:indexer", _triton_indexer, "scores", quantizes=_fp8_keys, selects=topk),
    _own("index_scores", "triton.indexer:index_scores", _triton_dense_scores, "scores"),
    _own("dense_topk", "cuda.topk:dense_topk", launches="select_top_k"),
    _own("dense_topk", "triton.topk:dense_topk", launches="topk"),
    _own("topk", "cuda.topk:topk", launches="select_top_k"),
    _own("cache_slots", "triton.slots:cache_slots", lambda positions, *_: first(static(positions.shape[1])), "slots"),
    _own("topk", "triton.topk:topk", launches="topk"),
    _own("sparse_mla", "triton.attention:sparse_mla", _triton_attention, _triton_attention_launches, splits=True),
    _own("sparse_mla", "cuda.attention:sparse_mla", _cuda_attention, _cuda_attention_launches, splits=True),
    _own("route", "triton.routing:route", _triton_route, "route", sums=True),
    _own("moe", "triton.experts:moe", _triton_moe, _grouped_launches, takes_fp8=fp8_experts),
    _own("moe", "cuda.experts:moe", _cuda_moe, _cuda_moe_launches, takes_fp8=fp8_experts),
)
