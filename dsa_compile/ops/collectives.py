"""Ops that all ranks of a group run together. They have no samples, since one process cannot run them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.fp8 import Activations, cdiv, rows_of
from .exchange import Deal, c10d, for_all
from .experts import Mlp, moe
from .formula import SWIGLU, Formula
from .op import op
from .rows import Row


def by_row(x: Tensor | Activations) -> list[Tensor]:
    """What must travel for each row."""
    return [x] if isinstance(x, Tensor) else [x.codes, x.scales.narrow(1, 0, x.codes.shape[0]).T.contiguous()]


def from_rows(parts: list[Tensor], dtype: torch.dtype) -> Tensor | Activations:
    """The inverse of `by_row`."""
    if len(parts) == 1:
        return parts[0]
    (codes, scales), rows = parts, parts[0].shape[0]
    padded = scales.new_empty(scales.shape[1], cdiv(rows, 4) * 4)
    padded[:, :rows] = scales.T
    return Activations(codes, padded, dtype)


def _arrivals(x: Tensor | Activations, weights: Tensor, experts: Tensor, deal: Deal) -> tuple[Any, Tensor, Tensor]:
    codes = for_all(rows_of(x), deal.size)
    rows = codes if isinstance(x, Tensor) else Activations.empty(codes, codes.shape[0], codes.shape[1], x.dtype)
    return rows, for_all(weights, deal.size), for_all(experts, deal.size)


@op(shapes=_arrivals)
def dispatch(x: Tensor | Activations, weights: Tensor, experts: Tensor, deal: Deal) -> tuple[Any, Tensor, Tensor]:
    """The rows that this rank's experts want, with their weights and picks, among rows that they do not.

    A kernel may order them otherwise, and then leaves the way back in `exchange.PENDING`.
    """
    *parts, weights, experts = deal.dispatch(by_row(x), weights, experts)
    return from_rows(parts, x.dtype), weights, experts


def held_picks(experts: Tensor, weights: Tensor, deal: Deal) -> tuple[Tensor, Tensor]:
    """Picks as this rank's stack numbers them. Those of another rank's expert, or of none, get weight 0."""
    local = experts - deal.rank * deal.held
    clamped = local.clamp(0, deal.held - 1)
    return clamped, weights.masked_fill(clamped != local, 0)


def through_all_to_all(
    run: Callable[..., Tensor], x: Any, experts: Tensor, weights: Tensor, routed: Mlp, deal: Deal, activation: Formula
) -> Tensor:
    """`expert_parallel_moe` on the plain collectives, with `run` for `moe`."""
    rows, weights, experts = dispatch(x, weights, experts, deal)
    return deal.combine(run(rows, *held_picks(experts, weights, deal), routed, None, activation), experts)


@op(shapes=moe.shapes)
def expert_parallel_moe(
    x: Tensor | Activations, experts: Tensor, weights: Tensor, routed: Mlp, deal: Deal, activation: Formula = SWIGLU
) -> Tensor:
    """`moe` over the stacks of all ranks, of which `routed` is this one's. Expert -1 is on no rank."""
    return through_all_to_all(moe, x, experts, weights, routed, deal, activation)


class AllReduce(NamedTuple):
    """An op with the arguments of torch's functional all-reduce. An engine may have its own, tuned for its GPUs."""

    op: str  # as "namespace::name"
    group: str

    def sum(self, x: Tensor) -> Tensor:
        namespace, name = self.op.split("::")
        return c10d.wait_tensor(getattr(getattr(torch.ops, namespace), name)(x.contiguous(), "sum", self.group))


@op(shapes=lambda row, *_: row.empty_results())
def all_reduce_norm(row: Row, eps: float, all_reduce: AllReduce) -> list[Tensor | Activations]:
    """`fused_norm` on the sum over ranks of `row.x`. The row is a residual add and an RMSNorm with this `eps`."""
    return row._replace(x=all_reduce.sum(row.x)).run()
