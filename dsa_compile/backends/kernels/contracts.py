"""What the contracts of our own kernels share."""

from collections.abc import Collection
from typing import Any

from ...formats.arrangements import TILED, traits_of
from ...formats.weights import PLAIN, Weight, describe
from ...ops.formula import Formula
from ..codegen import lacking_in_cuda
from ..contract import (
    HALVES,
    Contract,
    Reason,
    first,
    static,
)


def readable(weight: Weight, any_strides: bool = False) -> Reason:
    whole_groups = not weight.is_4_bit or weight.columns % describe(weight.format).block_columns == 0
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


def in_cuda(formula: Formula, reductions: Collection[str] = ()) -> Reason:
    return first((not (lacking := lacking_in_cuda(formula, reductions)), f"cannot inline {', '.join(lacking)}"))


def own_kernel(op: str, run: str, refuses: Any = lambda *_: None, launches: Any = None, **declared: Any) -> Contract:
    """`launches` may be the name of its only kernel. A module named cuda_* launches CUDA C++, and any other Triton."""
    named = (lambda *_: [launches]) if isinstance(launches, str) else launches
    provider = "cuda" if ".cuda_" in run else "triton"
    return Contract(op, provider, run, refuses, inlines=True, launches=named, **declared)
