"""The contracts of AITER."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ....formats.arrangements import traits_of
from ....formats.caches import Pages
from ....formats.fp8 import FP8, GROUP
from ....formats.weights import Weight
from ....ops.attention import Selected
from ....ops.experts import Biases, Mlp
from ....ops.formula import SWIGLU, Formula
from ....ops.indexer import Context, Queries, topk
from ....ops.linear import Projection
from ...contract import (
    Contract,
    Reason,
    bf16,
    first,
    fp8_weight,
    half,
    one_format,
    stacked,
    standard_rows,
    static,
    stored_as,
    swiglu_alone,
)
from ...targets import fp8_layouts

DENSE = {"gfx942": ("fp8_block+fnuz",), "gfx950": ("fp8_block", "mxfp4")}
EXPERTS = {target: tuple(f"{format}+shuffled" for format in formats) for target, formats in DENSE.items()}


def _linear(target: str, x: Tensor, weight: Weight, bias: Tensor | None) -> Reason:
    return stored_as(DENSE[target], weight, 16, GROUP) or first(half(x), (bias is None, "has no bias"))


def _moe(
    target: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Reason:
    step = 256 if routed.gate.base == "mxfp4" else GROUP  # AITER would pad the scales of any other size
    reasons = (stored_as(EXPERTS[target], weight, step, step) for weight in routed)
    return (
        swiglu_alone(activation, biases)
        or next(filter(None, reasons), None)
        or first(bf16(x), (shared is None, "has no shared expert"))
        or one_format(routed, None)
        or stacked(routed, up_first=False)
    )


def _batched(target: str, x: Tensor, projection: Projection) -> Reason:
    weight, heads, _, size = projection.rows
    if reason := first(half(x), static(*weight.data.shape), (not projection.quantize, "cannot write FP8")):
        return reason
    if weight.format == "mxfp4":
        k = weight.columns
        reason = first(
            (target == "gfx950", f"{target} has no FP4"),
            (k & (k - 1) == 0 and k >= 32, f"its FP4 batched GEMM is wrong unless K is a power of two, and K = {k}"),
        )
    else:
        one_scale = weight.data.dtype == FP8 and weight.scale is not None and weight.scale.numel() == 1
        reason = first(
            (one_scale, f"takes mxfp4, or FP8 with one scale, not {weight.format}"),
            (target != "gfx942" or "fnuz" in traits_of(weight.format), "takes fnuz weights"),
        )
    whole = heads * size == weight.rows and all(t.is_contiguous() for t in weight[:2] if isinstance(t, Tensor))
    return reason or first((whole, "needs each head's rows in a contiguous copy, which `quantize` makes"))


def _indexer(target: str, queries: Queries, cache: Pages, context: Context, k: int) -> Reason:
    layout, wanted = cache.layout, fp8_layouts(target, cache.layout.page_size)
    return first(
        half(queries.q),
        (layout.page_size in (1, 16, 32, 64, 128, 256), f"cannot read pages of {layout.page_size}"),
        (
            (layout.kind, layout.fnuz) == (wanted.keys, wanted.fnuz),
            f"reads {wanted.keys}{':fnuz' * wanted.fnuz}, not {layout}",
        ),
        (tuple(queries.q.shape[1:]) in ((32, 128), (64, 128)), "takes 32 or 64 heads of width 128"),
    )


def _attention(target: str, q: Tensor, selected: Selected, scale: float) -> Reason:
    layout = selected.cache.layout
    return standard_rows(q, selected, "fp8_plain") or first(
        (not layout.coded or layout.fnuz == (target == "gfx942"), f"{layout} is not in {target}'s kind of FP8"),
        (q.shape[1] <= 128, "takes at most 128 heads"),
    )


def _rounding(weight: Weight) -> str:
    return "fp4" if weight.base == "mxfp4" else "fp8"


def _kernels(target: str) -> tuple[Contract, ...]:
    def kernel(op: str, refuses: Callable[..., Reason], **rest: Any) -> Contract:
        return Contract(op, "aiter", f"vendors.aiter.adapter:{op}", partial(refuses, target), targets=(target,), **rest)

    return (
        kernel(
            "quantized_linear",
            _linear,
            takes_fp8=fp8_weight,
            quantizes=lambda x, weight, _: "fp4" if weight.base == "mxfp4" else None,
            formats=DENSE[target],
        ),
        kernel("moe", _moe, quantizes=lambda *args: _rounding(args[3].gate), formats=EXPERTS[target]),
        kernel("project_values", _batched, quantizes=lambda x, projection: _rounding(projection.rows.weight)),
        kernel("indexer", _indexer, quantizes=lambda *_: "fp8", selects=topk),
        kernel("sparse_mla", _attention, quantizes=lambda q, rows, *_: "fp8" if rows.cache.layout.coded else None),
    )


KERNELS = tuple(kernel for target in DENSE for kernel in _kernels(target))
