"""The contracts of kernels that all ranks of a group run together."""

from torch import Tensor

from ...formats.fp8 import GROUP, Activations
from ...ops.collectives import AllReduce
from ...ops.exchange import Deal
from ...ops.experts import Mlp
from ...ops.formula import SWIGLU, Formula
from ...ops.rows import Row
from .kernel import Kernel, Reason, first, half, static
from .nvidia import MEGA_MOE, mega_moe_kernel

PICKS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)  # FlashInfer builds its all-to-all for these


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


def _mega_moe_between_ranks(target: str) -> Kernel:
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
        run="mega_moe:expert_parallel_moe",
        refuses=refuses,
        formats=("fp8_block+interleaved+transposed",) if target == "sm90" else (),
        collective=True,
    )


KERNELS = (
    Kernel(
        "all_reduce_norm",
        "flashinfer",
        "flashinfer_comm:all_reduce_norm",
        _all_reduce_norm,
        launches=_reduce_launches,
        collective=True,
    ),
    Kernel(
        "dispatch",
        "flashinfer",
        "flashinfer_comm:dispatch",
        _dispatch,
        launches=lambda *_: ["dispatch", "combine_experts"],
        collective=True,
    ),
    *map(_mega_moe_between_ranks, MEGA_MOE),
)
