"""The contracts of DeepGEMM, with its Mega MoE."""

from functools import partial

from torch import Tensor

from ....formats.arrangements import unstacked
from ....formats.caches import Pages
from ....formats.fp8 import GROUP
from ....formats.weights import PLAIN, Weight
from ....ops.epilogues import Epilogue
from ....ops.exchange import Deal
from ....ops.experts import Biases, Mlp, Routing
from ....ops.forms import SQRT_SOFTPLUS, Swiglu, alike
from ....ops.formula import SWIGLU, Formula
from ....ops.indexer import Context, Queries, topk
from ...contract import (
    Contract,
    Reason,
    bf16,
    first,
    half,
    is_fp8,
    one_format,
    stacked,
    static,
    stored_as,
    swiglu_alone,
)
from ...targets import fp8_layouts

# Blackwell's tensor cores take scales as exponents alone.
DEEP_GEMM = {"sm90": ("fp8_block",), "sm100": ("fp8_block+pow2", "mxfp4"), "sm120": ("fp8_block+pow2",)}


MEGA_MOE = {
    "sm90": ("fp8_block+interleaved+transposed", "mxfp4+interleaved+lookup+utccp"),
    "sm100": ("mxfp4+interleaved+utccp", "nvfp4+interleaved+utccp", "plain+interleaved"),
}


def _deep_gemm_linear(target: str, x: Tensor, weight: Weight, bias: Tensor | None) -> Reason:
    return stored_as(DEEP_GEMM[target], weight, 64, GROUP) or first(bf16(x), (bias is None, "has no bias"))


def _deep_gemm_epilogue(x: Tensor, ahead: Weight | None, weight: Weight, epilogue: Epilogue) -> Reason:
    reasons = (_deep_gemm_linear("sm100", x, w, None) for w in (ahead, weight) if w)
    return next(filter(None, reasons), None) or first(
        (epilogue.alpha == 1 or not epilogue.stochastic, "its epilogues do not compose")
    )


def _mega_gate(x: Tensor, weight: Weight, bias: Tensor | None, routing: Routing) -> Reason:
    return first(
        (routing.scoring and alike(routing.scoring, SQRT_SOFTPLUS), "scores only by sqrt(softplus(x))"),
        (routing.kept_groups == routing.groups, "has no groups"),
        (routing.normalize and routing.eps <= 1e-20, "always divides the weights by their sum"),
        bf16(x),
        static(*weight.data.shape),
    ) or first(
        (weight.columns % 256 == 0 and weight.data.is_contiguous(), "needs a contiguous weight, columns in 256s"),
        (weight.rows % 4 == 0 and weight.rows <= 512 and routing.k <= 32, "takes 32 of 512 experts at most, in 4s"),
    )


def _deep_gemm_moe(
    target: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Reason:
    reasons = (_deep_gemm_linear(target, x, weight, None) for weight in (*routed, *(shared or ())))
    return (
        swiglu_alone(activation, biases)
        or next(filter(None, reasons), None)
        or one_format(routed, shared)
        or stacked(routed, up_first=False)
    )


def _mega_moe(
    target: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Reason:
    swiglu, nvfp4 = Swiglu.of(activation), routed.gate.base == "nvfp4"
    blocks, formats = is_fp8(routed.gate), MEGA_MOE[target]
    # The scales of FP8 blocks are read four rows at a time, and we store no padding.
    inner = 256 if nvfp4 or blocks else GROUP
    width = 512 if blocks else 256
    return (
        stored_as(formats, routed.gate, inner, width)
        or stored_as(tuple(map(unstacked, formats)), routed.down, width, inner)
        or one_format(routed, None)
        or first(
            bf16(x),
            (routed.gate.base != PLAIN or routed.gate.data.dtype == x.dtype, "weights and activations differ in dtype"),
            (shared is None, "runs only the routed experts"),
            (biases is None, "has no biases"),
            (swiglu, "has only SwiGLU, with alpha, beta and a clamp"),
            (not (nvfp4 and swiglu) or swiglu[:2] == (1, 0), "has no alpha or beta in NVFP4"),
            (experts.shape[1] <= 32 and len(routed.gate.data) <= 512, "takes at most 32 picks among 512 experts"),
            (routed.gate.rows <= 4096, "takes experts of at most 4096 hidden values"),
            (routed.down.rows <= 4096 or routed.down.rows % 512 == 0, "needs a width above 4096 in 512s"),
        )
        or stacked(routed, up_first=False)
    )


def _deep_gemm_indexer(target: str, queries: Queries, cache: Pages, context: Context, k: int) -> Reason:
    layout, pages = cache.layout, (64,) if target == "sm90" else (32, 64)
    kinds = [fp8_layouts(target, layout.page_size).keys, *["fp4_keys"] * (target != "sm90")]
    return first(
        half(queries.q),
        (layout.kind in kinds and not layout.fnuz, f"reads the {' or '.join(kinds)} layout, not {layout}"),
        (layout.page_size in pages, f"needs pages of {' or '.join(map(str, pages))}, not {layout.page_size}"),
        (tuple(queries.q.shape[1:]) in ((32, 128), (64, 128)), "takes 32 or 64 heads of width 128"),
    )


def _kernels(target: str) -> tuple[Contract, ...]:
    hopper, kernel = target == "sm90", partial(Contract, targets=(target,))
    # On Blackwell the adapter quantizes by itself, to scales that are powers of two.
    gemm = partial(
        kernel, takes_fp8=lambda *_: hopper, quantizes=lambda *_: None if hopper else "fp8", formats=DEEP_GEMM[target]
    )
    return (
        gemm(
            "quantized_linear",
            "deep_gemm",
            "vendors.deep_gemm.adapter:quantized_linear",
            partial(_deep_gemm_linear, target),
            same_bits_as="triton" if hopper else None,  # both scale each block of 128 columns, and add those in order
        ),
        gemm("moe", "deep_gemm", "vendors.deep_gemm.adapter:moe", partial(_deep_gemm_moe, target)),
        kernel(
            "indexer",
            "deep_gemm",
            "vendors.deep_gemm.adapter:sm100_indexer" if target == "sm100" else "vendors.deep_gemm.adapter:indexer",
            partial(_deep_gemm_indexer, target),
            quantizes=lambda queries, cache, *_: "fp4" if cache.layout.kind == "fp4_keys" else "fp8",
            selects=topk,
        ),
    )


def mega_moe_kernel(target: str) -> Contract:
    """On Hopper it is handed FP8 rows. On Blackwell the adapter quantizes them, to the weights' kind of scales."""
    hopper = target == "sm90"
    rounding = {} if hopper else {"mxfp4": "fp8", "nvfp4": "fp4"}
    return Contract(
        "moe",
        "mega_moe",
        "vendors.deep_gemm.mega_moe:moe",
        partial(_mega_moe, target),
        takes_fp8=lambda *_: hopper,
        quantizes=lambda x, experts, weights, routed, *_: rounding.get(routed.gate.base),
        formats=MEGA_MOE[target],
        targets=(target,),
        inlines=True,
        launches=lambda *_: ["stage", "experts"],
    )


def _mega_moe_between_ranks(target: str) -> Contract:
    """Peers arrange their experts for it unasked only in its `formats`: those in which it was measured to win."""
    alone = mega_moe_kernel(target)

    def refuses(
        x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, deal: Deal, activation: Formula = SWIGLU
    ) -> Reason:
        return alone.refuses(x, experts, weights, routed, None, activation) or first(
            (deal.size <= 8, "takes the ranks of one machine, at most 8"),
            (deal.size * deal.held <= 2048, "takes at most 2048 experts"),
        )

    return alone._replace(
        op="expert_parallel_moe",
        run="vendors.deep_gemm.mega_moe:expert_parallel_moe",
        refuses=refuses,
        formats=("fp8_block+interleaved+transposed",) if target == "sm90" else (),
        collective=True,
    )


_on_sm100 = partial(Contract, targets=("sm100",))


KERNELS = (
    *(kernel for target in DEEP_GEMM for kernel in _kernels(target)),
    _on_sm100(
        "epilogue_linear",
        "deep_gemm",
        "vendors.deep_gemm.adapter:epilogue_linear",
        _deep_gemm_epilogue,
        quantizes=lambda *_: "fp8",
        formats=DEEP_GEMM["sm100"],
    ),
    *map(mega_moe_kernel, MEGA_MOE),
    *map(_mega_moe_between_ranks, MEGA_MOE),
    _on_sm100("linear_route", "deep_gemm", "vendors.deep_gemm.adapter:linear_route", _mega_gate, inlines=True),
)
