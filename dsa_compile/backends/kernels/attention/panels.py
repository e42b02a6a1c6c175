"""The runs' contexts as keys and values for each head, laid out for masked_attention.cu.

A matrix is stored as [panels, rows, 64]: 64 columns to a panel, swizzled as wgmma reads them from shared memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....formats.caches import Pages
from ...tuning import attention_rules
from ..common import launch, pdl_wait
from .gather_runs import gather_runs
from .runs import SPARE_ROWS, Runs


@triton.jit
def _swizzled(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Where a panel keeps these values. Each 8 columns of a row trade places by the row's number."""
    places = rows * 64 + ((columns % 64) ^ (rows % 8 * 8))
    return tl.max_contiguous(tl.multiple_of(places, (1, 8)), (1, 8))


@triton.jit
def _store_tails(
    panel: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    copies: tl.tensor,
    TAIL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """In the one panel that all heads share."""
    tl.store(panel + _swizzled(rows, tl.arange(0, WIDTH)[None, :]), values, inside)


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

    Keys with no tail take the NaN of a spoiled row from the `marks` that `gather_runs` leaves in the tails' place.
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
    gather_runs(cache, table, runs, latents, tails.view(rows, 1, 64), _store_tails, for_masks=True)

    def expanded(weight: Tensor, marks: Tensor | None = None) -> Tensor:
        out, settings = weight.new_empty((len(weight) // 64, rows, 64)), attention_rules.panel_expansion()
        grid = (settings.pop("programs"),)
        launch(_to_panels, grid, latents, weight, marks, out, runs.rows, rows, RANK=rank, OUTER=len(weight), **settings)
        return out

    return expanded(to_key, None if has_tail else tails), tails, expanded(to_value)
