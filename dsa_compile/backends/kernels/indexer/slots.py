"""Positions to cache slots."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ..common import launch, pdl_wait

BLOCK = 512


@triton.jit(do_not_specialize=["width"])
def _slots(
    picked: tl.tensor,
    newest: tl.tensor,
    table: tl.tensor,
    requests: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `newest`, what is picked are groups of SIZE rows."""
    pdl_wait(PDL)
    token, picks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if newest is None:
        position = tl.load(picked + token * COUNT + picks, picks < COUNT, -1)
    else:
        last, index = tl.load(newest + token).to(tl.int32), picks // SIZE - 1
        group = tl.load(picked + token * (COUNT // SIZE - 1) + index, (index >= 0) & (picks < COUNT), -1)
        position = tl.where(index < 0, (last + 1) // SIZE, group) * SIZE + picks % SIZE
        position = tl.where(position <= last, position, -1)
    real = (position >= 0) & (position // PAGE < width)
    page = tl.load(table + tl.load(requests + token).to(tl.int64) * width + position // PAGE, real, 0)
    tl.store(out + token * COUNT + picks, tl.where(real, page * PAGE + position % PAGE, -1), picks < COUNT)


def group_slots(
    picks: Tensor, newest: Tensor | None, size: int, block_table: Tensor, requests: Tensor, page_size: int
) -> Tensor:
    count = picks.shape[1] if newest is None else (picks.shape[1] + 1) * size
    out = picks.new_empty((len(picks), count), dtype=torch.int32)
    inputs = (None if tensor is None else tensor.contiguous() for tensor in (picks, newest, block_table, requests))
    sizes = {"COUNT": count, "SIZE": size, "PAGE": page_size, "BLOCK": BLOCK}
    launch(_slots, (len(picks), cdiv(count, BLOCK)), *inputs, out, block_table.shape[1], **sizes)
    return out


def cache_slots(positions: Tensor, block_table: Tensor, requests: Tensor, page_size: int) -> Tensor:
    return group_slots(positions, None, 1, block_table, requests, page_size)
