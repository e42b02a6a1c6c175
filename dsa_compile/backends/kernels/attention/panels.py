"""The runs' contexts as keys and values for each head, laid out for masked_attention.cu.

A matrix is stored as [panels, rows, 64]: 64 columns to a panel, swizzled as wgmma reads them from shared memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import cdiv
from ... import tuning
from ...tuning import attention_rules
from ..common import launch, pdl_wait, widened
from .runs import MOST_RUNS, SPARE_ROWS, Runs, slots_of_rows
from .triton_attention import _as, _latents, _rows, _tables


@triton.jit
def _swizzled(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Where a panel keeps these values. Each 8 columns of a row trade places by the row's number."""
    places = rows * 64 + ((columns % 64) ^ (rows % 8 * 8))
    return tl.max_contiguous(tl.multiple_of(places, (1, 8)), (1, 8))


@triton.jit(do_not_specialize=["width", "most"])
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
    PAGE: tl.constexpr,
    RANK: tl.constexpr,
    HAS_TAIL: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A value that is not finite would reach the tokens that mask its row, as 0 * NaN. So it becomes zero, and the
    row's tail NaN, which spoils the scores of only those tokens that pick it.
    """
    DTYPE: tl.constexpr = latents.dtype.element_ty
    pdl_wait(PDL)
    count = tl.load(runs.rows)
    for first in range(tl.program_id(0) * 16, count, tl.num_programs(0) * 16):
        rows = first + tl.arange(0, 16)
        slots, inside = slots_of_rows(runs, rows, table, width, most, PAGE, BLOCK_RUNS), (rows < count)[:, None]
        spoiled = tl.zeros((16,), tl.int32)
        for g in tl.static_range(RANK // 128):
            values = _latents(latent, scales, slots, g, RANK, tl.float32)
            is_finite = tl.abs(values) < float("inf")
            spoiled |= tl.max((~is_finite).to(tl.int32), 1)
            places = rows[:, None] * RANK + g * 128 + tl.arange(0, 128)[None, :]
            tl.store(latents + places, tl.where(is_finite, values, 0.0).to(DTYPE), inside)
        turned = _as(widened(_rows(tail, slots, 0, 64, 64)), tl.float32) if HAS_TAIL else tl.zeros((16, 64), tl.float32)
        turned = tl.where(spoiled[:, None] > 0, float("nan"), turned)
        tl.store(tails + _swizzled(rows[:, None], tl.arange(0, 64)[None, :]), turned.to(DTYPE), inside)


@triton.jit(do_not_specialize=["room"])
def _to_panels(
    latents: tl.tensor,
    weight: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    RANK: tl.constexpr,
    OUTER: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first `count` latents times the weight [OUTER, RANK], transposed. The programs share out the tiles.

    Keys with no tail take the NaN of a spoiled row from the `marks` that `_gather` leaves in the tails' place.
    """
    PARTS: tl.constexpr = (OUTER + BLOCK_N - 1) // BLOCK_N
    pdl_wait(PDL)
    real = tl.load(count)
    for tile in tl.range(tl.program_id(0), tl.cdiv(real, BLOCK_T) * PARTS, tl.num_programs(0), flatten=True):
        rows, columns = tile // PARTS * BLOCK_T + tl.arange(0, BLOCK_T), tile % PARTS * BLOCK_N + tl.arange(0, BLOCK_N)
        total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
        for start in range(0, RANK, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)[None, :]
            left = tl.load(latents + rows[:, None] * RANK + inner, (rows < real)[:, None], 0.0)
            right = tl.load(weight + columns[:, None] * RANK + inner, (columns < OUTER)[:, None], 0.0)
            total = tl.dot(left, tl.trans(right), total)
        if marks is not None:
            total += tl.load(marks + rows * 64, rows < real, 0.0)[:, None]
        places = columns[None, :] // 64 * (room * 64) + _swizzled(rows[:, None], columns[None, :])
        places = tl.max_contiguous(tl.multiple_of(places, (1, 8)), (1, 8))
        tl.store(out + places, total.to(out.dtype.element_ty), (rows < real)[:, None] & (columns < OUTER)[None, :])


def expand_runs(
    cache: Pages, table: Tensor, runs: Runs, room: int, to_key: Tensor, to_value: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The panels of the keys, of the tails that all heads share, and of the values."""
    rows, rank = room + SPARE_ROWS, to_key.shape[1]
    has_tail = cache.layout.width > rank
    latents, tails = to_key.new_empty((rows, rank)), to_key.new_empty((1, rows, 64))
    args = *_tables(cache, None, rank), table, runs, latents, tails, table.shape[1], len(runs.requests)
    grid = (min(cdiv(rows, 16), 8 * tuning.processors()),)
    launch(_gather, grid, *args, PAGE=cache.layout.page_size, RANK=rank, HAS_TAIL=has_tail, BLOCK_RUNS=MOST_RUNS)

    def expanded(weight: Tensor, marks: Tensor | None = None) -> Tensor:
        out, settings = weight.new_empty((len(weight) // 64, rows, 64)), attention_rules.panel_expansion()
        grid = (settings.pop("programs"),)
        launch(_to_panels, grid, latents, weight, marks, out, runs.rows, rows, RANK=rank, OUTER=len(weight), **settings)
        return out

    return expanded(to_key, None if has_tail else tails), tails, expanded(to_value)
