"""Copy the contexts of a step's long runs out of the latent cache, one after another, in 16 bits."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import cdiv
from ... import tuning
from ..common import launch, pdl_wait, widened
from .runs import MOST_RUNS, Runs
from .triton_attention import _as, _latents, _rows, _tables


@triton.jit
def _slots_of_rows(
    runs: tl.tuple,
    rows: tl.tensor,
    table: tl.tensor,
    width: tl.tensor,
    most: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    """Where the cache has these of the expanded rows, or -1 for a row that belongs to none of the `most` runs."""
    numbers = tl.arange(0, BLOCK_RUNS)
    ends = tl.load(runs.keys + 2 * numbers + 2, numbers < most, 1 << 30)
    run = tl.sum((ends[None, :] <= rows[:, None]).to(tl.int32), 1)
    position = rows - tl.load(runs.keys + 2 * run + 1, run < most, 0)
    real = (run < most) & (position >= 0)
    page = tl.load(table + tl.load(runs.requests + run, real, 0).to(tl.int64) * width + position // PAGE, real, 0)
    return tl.where(real, page.to(tl.int64) * PAGE + position % PAGE, -1)


@triton.jit(do_not_specialize=["width", "most", "copies"])
def _gather(
    latent: tl.tuple,
    scales: tl.tuple,
    tail: tl.tuple,
    table: tl.tensor,
    runs: tl.tuple,
    latents: tl.tensor,
    tails: tl.tensor,
    width: tl.tensor,
    most: tl.tensor,
    copies: tl.tensor,
    PAGE: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    TARGET_WIDTH: tl.constexpr,
    GAIN: tl.constexpr,
    STORE_TAILS: tl.constexpr,
    FOR_MASKS: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = latents.dtype.element_ty
    pdl_wait(PDL)
    count = tl.load(runs.rows)
    for first in range(tl.program_id(0) * 16, count, tl.num_programs(0) * 16):
        rows = first + tl.arange(0, 16)
        slots = _slots_of_rows(runs, rows, table, width, most, PAGE, BLOCK_RUNS)
        at, inside = rows.to(tl.int64)[:, None], (rows < count)[:, None]
        spoiled = tl.zeros((16,), tl.int32)
        for group in tl.static_range((RANK + 127) // 128):
            columns = group * 128 + tl.arange(0, 128)[None, :]
            values = _latents(latent, scales, slots, group, RANK, tl.float32) * GAIN
            if FOR_MASKS:
                is_finite = tl.abs(values) < float("inf")
                spoiled |= tl.max((~is_finite).to(tl.int32), 1)
                values = tl.where(is_finite, values, 0.0)
            tl.store(latents + at * RANK + columns, values.to(DTYPE), inside & (columns < RANK))
        turned = tl.zeros((16, BLOCK_TAIL), tl.float32)
        if TAIL > 0:
            turned = _as(widened(_rows(tail, slots, 0, TAIL, BLOCK_TAIL)), tl.float32) * GAIN
        if FOR_MASKS:
            turned = tl.where(spoiled[:, None] > 0, float("nan"), turned)
        STORE_TAILS(tails, at, turned.to(DTYPE), inside, copies, TAIL, TARGET_WIDTH)


def gather_runs(
    cache: Pages, table: Tensor, runs: Runs, latents: Tensor, tails: Tensor, store_tails: Any, for_masks: bool = False
) -> None:
    """Fills `latents` [rows, rank]. The Triton function `store_tails` puts the rest of each row into `tails`, which is
    [rows, copies, columns].

    Under a mask, a value that is not finite would reach the tokens that leave its row out, as 0 * NaN. So `for_masks`
    it becomes zero, and the row's tail NaN, which spoils the scores of only those tokens that pick it.
    """
    (rows, rank), (_, copies, target_width), layout = latents.shape, tails.shape, cache.layout
    launch(
        _gather,
        (min(cdiv(rows, 16), 8 * tuning.processors()),),
        *_tables(cache, None, rank),
        *(table, runs, latents, tails, table.shape[1], len(runs.requests), copies),
        PAGE=layout.page_size,
        RANK=rank,
        TAIL=layout.width - rank,
        TARGET_WIDTH=target_width,
        GAIN=0.5 if layout.fnuz else 1.0,
        STORE_TAILS=store_tails,
        FOR_MASKS=for_masks,
        BLOCK_TAIL=tuning.power_of_two(layout.width - rank or target_width, 16),
        BLOCK_RUNS=MOST_RUNS,
    )
