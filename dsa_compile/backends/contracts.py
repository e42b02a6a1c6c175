"""What each kernel accepts. Nothing here imports a kernel, so any machine can reason about any target."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.caches import Pages
from ..formats.fp8 import GROUP, Activations
from ..formats.weights import FORMATS, PLAIN, Weight, describe
from ..ops.attention import Selected
from ..ops.experts import Mlp, Routing
from ..ops.indexer import Context, Queries
from ..ops.linear import HeadRows, Projection
from ..ops.rows import Row

HALVES = (torch.bfloat16, torch.float16)
Reason = str | None


class Kernel(NamedTuple):
    """`run` is the function, or "module:function" under `dsa_compile.backends`. Both it and the predicates take the
    op's arguments.

    `refuses` returns the reason when the kernel cannot serve. When `takes_fp8` says so, the compiler hands the kernel
    its first argument as FP8 `Activations`; `quantizes` says that the kernel rounds activations to FP8 by itself.
    `selects` names an op whose own kernel is passed as the keyword `select`.
    """

    op: str
    provider: str
    run: str | Callable[..., Any]
    refuses: Callable[..., Reason] = lambda *_: None
    takes_fp8: Callable[..., bool] = lambda *_: False
    quantizes: Callable[..., bool] = lambda *_: False
    selects: str | None = None


def first(*checks: tuple[Any, str]) -> Reason:
    """The message of the first check that does not hold."""
    return next((message for holds, message in checks if not holds), None)


def _static(*sizes: Any) -> tuple[bool, str]:
    return all(isinstance(size, int) for size in sizes), "a width is dynamic"


def _half(x: Tensor | Activations) -> tuple[bool, str]:
    return x.dtype in HALVES, f"takes 16-bit activations, not {x.dtype}"


def _bf16(x: Tensor | Activations) -> tuple[bool, str]:
    return x.dtype == torch.bfloat16, f"takes bfloat16 activations, not {x.dtype}"


def _is_fp8(weight: Weight) -> bool:
    return weight.format == "fp8_block"


def _readable(weight: Weight) -> Reason:
    whole_groups = not weight.format.endswith("fp4") or weight.columns % describe(weight.format).block_columns == 0
    return first(
        _static(*weight.data.shape),
        (weight.format in (PLAIN, *FORMATS), f"cannot read {weight.format}"),
        (whole_groups, f"{weight.columns} columns end inside a group of {weight.format}"),
        (weight.format != PLAIN or weight.data.dtype in HALVES, f"cannot read {weight.data.dtype} weights"),
        (weight.data.stride(-1) == 1, "the weight's rows are not contiguous"),
        (weight.scale is None or weight.scale.stride(-1) == 1, "the scales' rows are not contiguous"),
    )


def _triton_linear(x: Tensor, weight: Weight, *_: Any) -> Reason:
    return first(_half(x)) or _readable(weight)


def _deep_gemm_weight(weight: Weight) -> Reason:
    return first(
        (_is_fp8(weight), f"takes fp8_block weights, not {weight.format}"),
        _static(*weight.data.shape),
    ) or first(
        (weight.rows % 64 == 0 and weight.columns % GROUP == 0, "needs rows in 64s and columns in 128s"),
        (weight.scale is not None and weight.scale.dtype == torch.float32, "needs float32 scales"),
    )


def _deep_gemm_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Reason:
    return _deep_gemm_weight(weight) or first(
        _bf16(x), (bias is None, "has no bias"), (weight.data.is_contiguous(), "the weight is not contiguous")
    )


def _triton_rows(*rows: Row) -> Reason:
    for row in rows:
        if reason := first(_static(row.width), (row.dtype != torch.float64, "cannot compute in float64")):
            return reason
        if row.width > 16384:
            return f"rows of {row.width} do not fit in registers"
        if row.cache and row.cache.layout.groups and row.cache.layout.coded > row.x.shape[-1]:
            return "the FP8 part of a row must come from one tensor"
    return None


def _triton_heads(x: Tensor, rows: HeadRows, *_: Any) -> Reason:
    return first(_half(x)) or _readable(rows.weight)


def _triton_projection(x: Tensor, projection: Projection) -> Reason:
    splits_groups = projection.quantize and projection.rows.size % GROUP
    return _triton_heads(x, projection.rows) or first((not splits_groups, f"heads are not in groups of {GROUP}"))


def _triton_scores(q: Tensor, *_: Any) -> Reason:
    return first(_static(*q.shape[-2:])) or first(
        _half(q), (q.shape[-2] <= 128 and q.shape[-1] <= 256, "takes at most 128 heads of width 256")
    )


def _triton_dense_scores(q: Tensor, weights: Tensor, keys: Tensor, scale: float) -> Reason:
    return _triton_scores(q) or first((keys.dtype == q.dtype, f"the keys are {keys.dtype} and the queries {q.dtype}"))


def _triton_indexer(queries: Queries, cache: Pages, context: Context, k: int) -> Reason:
    readable = cache.layout.holds_keys or cache.data.dtype == queries.q.dtype
    return _triton_scores(queries.q) or first(
        (readable, f"cannot read keys in {cache.layout.kind}, {cache.data.dtype}")
    )


def _deep_gemm_indexer(queries: Queries, cache: Pages, context: Context, k: int) -> Reason:
    return first(
        _half(queries.q),
        (cache.layout.kind == "fp8_keys", f"reads the fp8_keys layout, not {cache.layout.kind}"),
        (cache.layout.page_size == 64, f"needs pages of 64, not {cache.layout.page_size}"),
        (tuple(queries.q.shape[1:]) in ((32, 128), (64, 128)), "takes 32 or 64 heads of width 128"),
    )


def _fp8_keys(queries: Queries, cache: Pages, *_: Any) -> bool:
    return cache.layout.kind != "plain"


def _triton_attention(q: Tensor, selected: Selected, scale: float, projection: Projection | None) -> Reason:
    layout, width = selected.cache.layout, selected.value_width
    plain = all(c.layout.kind == "plain" and c.data.dtype == q.dtype for c in (selected.cache, selected.tail) if c)
    packed = layout.kind == "fp8_latent" and layout.coded == width and width % GROUP == 0
    packed = (packed or layout.kind == "fp8_plain") and not selected.tail
    return first(_half(q), _static(*q.shape[1:])) or first(
        (plain or packed, f"cannot read rows in {layout.kind}, {selected.cache.data.dtype}"),
        (width <= 512 and q.shape[2] - width <= 128, "takes values up to 512 wide, with 128 more key columns"),
        (not selected.tail or layout.width == width, "the keys are split elsewhere than the values end"),
        (projection is None, "has no projection"),
    )


def _standard_rows(q: Tensor, selected: Selected) -> Reason:
    cache = selected.cache
    plain = cache.layout.kind == "plain" and cache.data.dtype == torch.bfloat16 and cache.data.is_contiguous()
    packed = (cache.layout.kind, cache.layout.tail) == ("fp8_latent", 64)
    return first(_bf16(q), _static(*q.shape[1:], selected.slots.shape[1])) or first(
        ((q.shape[2], selected.value_width) == (576, 512) and not selected.tail, "takes one cache of 512 + 64 columns"),
        (plain or packed, f"cannot read rows in {cache.layout.kind}, {cache.data.dtype}"),
        (selected.bias is None, "has no bias"),
    )


def _cuda_projection(x: Tensor, projection: Projection) -> Reason:
    weight = projection.rows.weight
    return first(
        _bf16(x),
        (_is_fp8(weight), f"takes fp8_block weights, not {weight.format}"),
        (weight.scale is not None and weight.scale.dtype == torch.float32, "needs float32 scales"),
        (weight.columns == 512 and projection.rows.size % GROUP == 0, f"takes 512 columns to heads in {GROUP}s"),
    ) or _readable(weight)


def _cuda_attention(q: Tensor, selected: Selected, scale: float, projection: Projection | None) -> Reason:
    return _standard_rows(q, selected) or (_cuda_projection(q, projection) if projection else None)


def _flash_mla(q: Tensor, selected: Selected, scale: float, projection: Projection | None) -> Reason:
    return _standard_rows(q, selected) or first(
        (q.shape[1] <= 128, "takes at most 128 heads"),
        (selected.slots.shape[1] % 128 == 0, "needs the top-k in 128s"),
        (projection is None, "has no projection"),
    )


def _triton_route(logits: Tensor, bias: Tensor, routing: Routing) -> Reason:
    return first(_static(logits.shape[-1])) or first((logits.shape[-1] <= 4096, "takes at most 4096 experts"))


def _one_format(routed: Mlp, shared: Mlp | None) -> Reason:
    weights = (*routed, *(shared or ()))
    return first(
        (len({(w.format, w.data.dtype) for w in weights}) == 1, "the experts' weights differ in format"),
        (not shared or shared.gate.data.shape == routed.gate.data.shape[1:], "the shared expert has another size"),
    )


def _triton_moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None) -> Reason:
    unreadable = next(filter(None, map(_readable, (*routed, *(shared or ())))), None)
    packed_rows = all(w.data.stride(-2) == w.data.shape[-1] for w in (*routed, *(shared or ())))
    return (
        first(_half(x), _static(experts.shape[1]))
        or unreadable
        or _one_format(routed, shared)
        or first(
            (packed_rows, "the weights' rows are not packed"),
            (
                routed.gate.format != PLAIN or routed.gate.data.dtype == x.dtype,
                "weights and activations differ in dtype",
            ),
        )
    )


def _cuda_moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None) -> Reason:
    matrices = (*routed, *(shared or ()))
    return (
        first((routed.gate.format.endswith("fp4"), f"takes FP4 weights, not {routed.gate.format}"), _bf16(x))
        or _triton_moe(x, experts, weights, routed, shared)
        or first(
            (isinstance(x.shape[0], int) and x.shape[0] == 1, "takes one token"),
            (all(w.rows % 32 == 0 and w.columns % GROUP == 0 for w in routed), "needs rows in 32s and columns in 128s"),
            (max(w.columns for w in routed) <= 16384, "takes at most 16384 columns"),
            (
                all(w.scale is not None and w.scale.stride(-2) == w.scale.shape[-1] for w in matrices),
                "the scales have gaps",
            ),
        )
    )


def _deep_gemm_moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None) -> Reason:
    if reason := next(filter(None, map(_deep_gemm_weight, routed)), None) or _one_format(routed, shared):
        return reason
    gate, up = routed.gate.data, routed.up.data
    size = gate.shape[1] * gate.shape[2]
    stacked = gate.untyped_storage() is up.untyped_storage() and up.storage_offset() - gate.storage_offset() == size
    return first(
        _bf16(x),
        (stacked and gate.stride(0) == 2 * size, "needs gate and up stacked in one tensor, gate first"),
        (routed.down.data.is_contiguous(), "the down weights are not contiguous"),
    )


def _fp8_weight(x: Tensor, weight: Weight, *_: Any) -> bool:
    return _is_fp8(weight)


def _fp8_experts(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None) -> bool:
    return _is_fp8(routed.gate)


KERNELS = (
    Kernel("quantize_activations", "triton", "triton.rows:quantize_activations", lambda x, _: first(_half(x))),
    Kernel("fused_norm", "triton", "triton.rows:run_rows", _triton_rows),
    Kernel("cache_write", "triton", "triton.rows:run_rows", _triton_rows),
    Kernel("row_group", "triton", "triton.rows:run_rows", _triton_rows),
    Kernel("quantized_linear", "triton", "triton.linear:quantized_linear", _triton_linear, _fp8_weight),
    Kernel("quantized_linear", "deep_gemm", "deep_gemm:quantized_linear", _deep_gemm_linear, _fp8_weight),
    Kernel("split_linear", "triton", "triton.linear:split_linear", _triton_linear, _fp8_weight),
    Kernel("absorb_query", "triton", "triton.heads:absorb_query", _triton_heads),
    Kernel("project_values", "triton", "triton.heads:project_values", _triton_projection),
    Kernel("project_values", "cuda", "cuda.attention:project_values", _cuda_projection),
    Kernel("index_scores", "triton", "triton.indexer:index_scores", _triton_dense_scores),
    Kernel("indexer", "triton", "triton.indexer:indexer", _triton_indexer, quantizes=_fp8_keys, selects="topk"),
    Kernel("indexer", "deep_gemm", "deep_gemm:indexer", _deep_gemm_indexer, quantizes=_fp8_keys, selects="topk"),
    Kernel("topk", "cuda", "cuda.topk:topk"),
    Kernel("topk", "triton", "triton.topk:topk"),
    Kernel("sparse_mla", "triton", "triton.attention:sparse_mla", _triton_attention),
    Kernel("sparse_mla", "flash_mla", "flash_mla:sparse_mla", _flash_mla),
    Kernel("sparse_mla", "cuda", "cuda.attention:sparse_mla", _cuda_attention),
    Kernel("route", "triton", "triton.routing:route", _triton_route),
    Kernel("moe", "triton", "triton.experts:moe", _triton_moe, _fp8_experts),
    Kernel("moe", "cuda", "cuda.experts:moe", _cuda_moe),
    Kernel("moe", "deep_gemm", "deep_gemm:moe", _deep_gemm_moe, _fp8_experts),
)
