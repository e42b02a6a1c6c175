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
    positions: tl.tensor,
    table: tl.tensor,
    requests: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, picks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + token * COUNT + picks, picks < COUNT, -1)
    real = (position >= 0) & (position // PAGE < width)
    page = tl.load(table + tl.load(requests + token).to(tl.int64) * width + position // PAGE, real, 0)
    tl.store(out + token * COUNT + picks, tl.where(real, page * PAGE + position % PAGE, -1), picks < COUNT)


def cache_slots(positions: Tensor, block_table: Tensor, requests: Tensor, page_size: int) -> Tensor:
    (tokens, count), out = positions.shape, positions.new_empty(positions.shape, dtype=torch.int32)
    args = *(t.contiguous() for t in (positions, block_table, requests)), out, block_table.shape[1]
    launch(_slots, (tokens, cdiv(count, BLOCK)), *args, COUNT=count, PAGE=page_size, BLOCK=BLOCK)
    return out
