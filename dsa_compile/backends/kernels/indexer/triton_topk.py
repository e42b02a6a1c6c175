"""An exact top-k by radix selection: one program for each row, one pass for each byte of the scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.indexer import Context
from ..common import dense_rows, launch, pdl_wait


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    """Float32 as int32, in torch's order: NaN of either sign is the largest. No value becomes the least int32."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))


@triton.jit
def _keys(row: tl.tensor, at: tl.tensor, end: tl.tensor) -> tl.tensor:
    return ordered(tl.load(row + at, at < end, 0.0)).to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit(do_not_specialize=["length", "table_stride"])
def _topk(
    scores: tl.tensor,
    table: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    picks: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    table_stride: tl.tensor,
    length: tl.tensor,
    PAGE: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Without a table, whole rows are ranked and there are no slots."""
    pdl_wait(PDL)
    token, lanes, bins = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, 256)
    row, end = scores + token * stride, length
    if table is not None:
        pages = table + tl.load(requests + token) * table_stride
        end = tl.maximum(tl.minimum(tl.load(positions + token) + 1, length), 0).to(tl.int32)
    # Every key above `cut` is taken, and the first `ties` of those equal to it.
    cut, ties = tl.zeros((), tl.uint32), tl.minimum(end, K)
    if end > K:
        for shift in tl.static_range(24, -8, -8):
            counts = tl.zeros((256,), tl.int32)
            for first in range(0, end, BLOCK):
                keys = _keys(row, first + lanes, end) >> shift
                undecided = (first + lanes < end) & (keys >> 8 == (cut >> shift) >> 8)
                counts += tl.histogram((keys & 255).to(tl.int32), 256, undecided)
            digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= ties, bins, 0), 0)
            ties -= tl.sum(tl.where(bins > digit, counts, 0), 0)
            cut |= digit.to(tl.uint32) << shift
    taken = 0
    for first in range(0, end, BLOCK):
        at = first + lanes
        keys = _keys(row, at, end)
        tied = ((at < end) & (keys == cut)).to(tl.int32)
        chosen = (at < end) & ((keys > cut) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties)))
        place = token * K + taken + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(picks + place, at, chosen)
        if table is not None:
            tl.store(slots + place, tl.load(pages + at // PAGE, chosen, 0) * PAGE + at % PAGE, chosen)
        taken += tl.sum(chosen.to(tl.int32), 0)
        ties -= tl.sum(tied, 0)
    if table is not None:
        for first in range(taken, K, BLOCK):
            tl.store(picks + token * K + first + lanes, -1, first + lanes < K)
            tl.store(slots + token * K + first + lanes, -1, first + lanes < K)


def topk(scores: Tensor, context: Context, page_size: int, k: int) -> tuple[Tensor, Tensor]:
    scores, table, (tokens, length) = dense_rows(scores), dense_rows(context.block_table), scores.shape
    picks, slots = (scores.new_empty((tokens, k), dtype=torch.int32) for _ in range(2))
    where = table, context.requests.contiguous(), context.positions.contiguous()
    sizes = scores.stride(0), table.stride(0), length
    launch(_topk, (tokens,), scores, *where, picks, slots, *sizes, PAGE=page_size, K=k, BLOCK=4096, num_warps=16)
    return picks, slots


def dense_topk(scores: Tensor, k: int) -> Tensor:
    scores, (tokens, length) = dense_rows(scores), scores.shape
    picks, sizes = scores.new_empty((tokens, k), dtype=torch.int32), (scores.stride(0), 0, length)
    launch(_topk, (tokens,), scores, None, None, None, picks, None, *sizes, PAGE=0, K=k, BLOCK=4096, num_warps=16)
    return picks
