"""Ops that all ranks of a group run together. They have no samples, since one process cannot run them."""

from typing import Any

import torch
from torch import Tensor

from ..formats.fp8 import Activations, cdiv, rows_of
from .exchange import Deal, c10d, for_all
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


def summed_over(group: str, row: Row) -> Row:
    return row._replace(x=c10d.wait_tensor(c10d.all_reduce(row.x.contiguous(), "sum", group)))


@op(shapes=lambda row, eps, group: row.empty_results())
def all_reduce_norm(row: Row, eps: float, group: str) -> list[Tensor | Activations]:
    """`fused_norm` on the sum over ranks of `row.x`. The row is a residual add and an RMSNorm with this `eps`."""
    return summed_over(group, row).run()
