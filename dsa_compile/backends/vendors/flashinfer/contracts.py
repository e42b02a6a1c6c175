"""The contracts of FlashInfer's experts and collectives."""

from functools import partial

from torch import Tensor

from ....formats.arrangements import traits_of
from ....formats.fp8 import GROUP, Activations
from ....ops.collectives import AllReduce
from ....ops.exchange import Deal
from ....ops.experts import Biases, Mlp
from ....ops.formula import SWIGLU, Formula
from ....ops.rows import Row
from ...contract import (
    Contract,
    Reason,
    bf16,
    first,
    half,
    is_fp8,
    stacked,
    static,
    stored_as,
    swiglu_alone,
)

PER_TENSOR, BLOCKS, NVFP4 = "fp8_block+per_tensor+up_first", "fp8_block+up_first", "nvfp4+one_scale+up_first+swizzled"


FLASHINFER = {"sm90": (PER_TENSOR, BLOCKS), "sm100": (PER_TENSOR, BLOCKS, NVFP4), "sm120": (PER_TENSOR, NVFP4)}


PICKS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)  # FlashInfer builds its all-to-all for these


def _is_trtllm(target: str, x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, *_: object) -> bool:
    return target == "sm100" and routed.gate.format == "fp8_block"


def _flashinfer_rounding(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, *_: object) -> str:
    return "fp8" if is_fp8(routed.gate) else "fp4"


def _flashinfer(
    target: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Reason:
    reasons = (stored_as(FLASHINFER[target], weight, GROUP, GROUP) for weight in routed)
    uncalibrated = "per_tensor" in traits_of(routed.gate.format) and any(w.input_scale is None for w in routed)
    sorts = not _is_trtllm(target, x, experts, weights, routed) or (
        experts.shape[1] <= 32 and len(routed.up.data) <= 2048
    )
    return (
        swiglu_alone(activation, biases)
        or next(filter(None, reasons), None)
        or first(
            bf16(x),
            (shared is None, "has no shared expert"),
            (len({w.format for w in routed}) == 1, "the experts' weights differ in format"),
            (not uncalibrated, "per-tensor FP8 needs the checkpoint's input_scale"),
            (sorts, "takes at most 32 picks among 2048 experts"),
        )
        or stacked(routed, up_first=True)
    )


def _all_reduce_norm(row: Row, eps: float, all_reduce: AllReduce) -> Reason:
    width = row.x.shape[-1]
    return first(half(row.x), static(width)) or first(
        (all(t.dtype == row.dtype for t in (row.x, *row.others)), "takes one dtype for the rows and the weight"),
        (width % GROUP == 0 and width <= 8192, f"takes rows of up to 8192 values, in {GROUP}s"),
    )


def _dispatch(x: Tensor | Activations, weights: Tensor, experts: Tensor, deal: Deal) -> Reason:
    width = (x if isinstance(x, Tensor) else x.codes).shape[1]
    return first(half(x), static(width, experts.shape[1])) or first(
        (width % GROUP == 0, f"needs columns in {GROUP}s"),
        (experts.shape[1] in PICKS, f"has no kernel for {experts.shape[1]} picks a token"),
        (deal.size <= 64, "takes at most 64 ranks"),
    )


def _reduce_launches(tokens: int, row: Row, *_: object) -> list[str]:
    return ["all_reduce_norm", *["widen_scales"] * ("fp8" in row.emits)]


def _experts_kernel(target: str) -> Contract:
    return Contract(
        "moe",
        "flashinfer",
        "vendors.flashinfer.experts:moe",
        partial(_flashinfer, target),
        takes_fp8=partial(_is_trtllm, target),
        quantizes=_flashinfer_rounding,
        formats=FLASHINFER[target],
        targets=(target,),
    )


KERNELS = (
    Contract(
        "all_reduce_norm",
        "flashinfer",
        "vendors.flashinfer.collectives:all_reduce_norm",
        _all_reduce_norm,
        launches=_reduce_launches,
        collective=True,
    ),
    Contract(
        "dispatch",
        "flashinfer",
        "vendors.flashinfer.collectives:dispatch",
        _dispatch,
        launches=lambda *_: ["dispatch", "combine_experts"],
        collective=True,
    ),
    *map(_experts_kernel, FLASHINFER),
)
