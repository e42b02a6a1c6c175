"""The contracts of kernels that all ranks of a group run together."""

from torch import Tensor

from ...formats.fp8 import GROUP, Activations
from ...ops.exchange import Deal
from ...ops.rows import Row
from .kernel import Kernel, Reason, first, half, static

PICKS = (1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 22)  # FlashInfer builds its all-to-all for these


def _all_reduce_norm(row: Row, eps: float, group: str) -> Reason:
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


KERNELS = tuple(
    Kernel(op, "flashinfer", f"flashinfer_comm:{op}", refuses, launches=launches, collective=True)
    for op, refuses, launches in (
        ("all_reduce_norm", _all_reduce_norm, _reduce_launches),
        ("dispatch", _dispatch, lambda *_: ["dispatch", "combine_experts"]),
    )
)
