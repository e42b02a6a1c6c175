"""Sums over ranks, in float32 and in the order of the ranks. NCCL's and gloo's order depends on the message's size."""

from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.distributed_c10d import _get_group_size_by_name

from ...formats.errors import DsaError
from ...ops.exchange import c10d
from .arithmetic import widened

GATHERED_BYTES = 1 << 18  # up to here one collective is faster than two that move less


def _check_is_sum(reduce_op: str) -> None:
    if reduce_op != "sum":
        raise DsaError(f"batch_invariant has a fixed order for sums over ranks, and not for {reduce_op}")


def _in_rank_order(parts: Tensor) -> Tensor:
    """The sum of [ranks, values]."""
    if parts.is_cuda and parts.itemsize <= 4 and parts.numel():
        from ..kernels.linear.matmul import sum_of_parts  # it imports Triton

        return sum_of_parts(parts)
    total = widened(parts[0])
    for part in parts[1:]:
        total = total + part
    return total.to(parts.dtype)


def reduce_scatter(x: Tensor, reduce_op: str, size: int, group: str) -> Tensor:
    _check_is_sum(reduce_op)
    shares = [len(x) // size] * size
    arrived = c10d.wait_tensor(c10d.all_to_all_single(x.contiguous(), shares, shares, group))
    return _in_rank_order(arrived.view(size, -1)).view(shares[0], *x.shape[1:])


def all_reduce(x: Tensor, reduce_op: str, group: str) -> Tensor:
    _check_is_sum(reduce_op)
    size, flat = _get_group_size_by_name(cast(Any, group)), x.contiguous().view(-1)

    def gathered(own: Tensor) -> Tensor:
        return c10d.wait_tensor(c10d.all_gather_into_tensor(own, size, group))

    if x.nbytes <= GATHERED_BYTES:
        return _in_rank_order(gathered(flat).view(size, len(flat))).view(x.shape)
    padded = F.pad(flat, (0, -len(flat) % size)) if len(flat) % size else flat
    return gathered(reduce_scatter(padded, reduce_op, size, group))[: len(flat)].view(x.shape)
