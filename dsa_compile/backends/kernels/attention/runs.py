"""Sort a step's tokens, on the device, into long runs of one request and the rest."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.indexer import Context
from ..common import launch, pdl_wait

MOST_RUNS = 256
SPARE_ROWS = 256  # zeros after the last key, since a kernel's last tile multiplies values that it has masked


class Runs(NamedTuple):
    """Sequence 2i + 1 of `tokens` and `keys` is run i. The even ones are the tokens between, which get no keys."""

    tokens: Tensor  # [2 * runs + 2], cumulative
    keys: Tensor  # likewise: where each run's whole context lies among the expanded rows
    requests: Tensor  # [runs]
    rows: Tensor  # [1], how many rows to expand, the spare ones included
    others: Tensor  # [1], how many tokens are in no run
    listed: Tensor  # [tokens], those tokens
    places: Tensor  # [tokens], each token's place in that list, or -1
    listed_requests: Tensor
    listed_positions: Tensor  # -1 past the list's end


@triton.jit(do_not_specialize=["count", "most", "room", "longest"])
def _plan(
    requests: tl.tensor,
    positions: tl.tensor,
    out: tl.tuple,
    firsts: tl.tensor,
    taken: tl.tensor,
    count: tl.tensor,
    most: tl.tensor,
    room: tl.tensor,
    longest: tl.tensor,
    LEAST: tl.constexpr,
    REPEATS: tl.constexpr,
    SPARE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    lanes, found = tl.arange(0, BLOCK), 0
    for start in range(0, count, BLOCK):
        at = start + lanes
        inside = at < count
        later = inside & (at > 0)
        same = tl.load(requests + at, inside, 0) == tl.load(requests + at - 1, later, 0)
        step = tl.load(positions + at, inside, 0) - tl.load(positions + at - 1, later, 0)
        follows = later & same & (step <= 1) & (step >= (0 if REPEATS else 1))
        begins = (inside & ~follows).to(tl.int32)
        run = found + tl.cumsum(begins, 0) - 1
        tl.store(firsts + run, at, begins > 0)
        tl.store(out.places + at, run, inside)
        tl.store(out.listed_positions + at, -1, inside)
        tl.store(out.listed_requests + at, 0, inside)
        found += tl.sum(begins, 0)
    tl.store(firsts + found, count)
    tl.debug_barrier()

    # Long runs are taken in order, until one does not fit.
    wanted, candidates, kept, rows = tl.zeros((), tl.int64), 0, 0, 0
    for start in range(0, found, BLOCK):
        run = start + lanes
        inside = run < found
        first, end = tl.load(firsts + run, inside, 0), tl.load(firsts + run + 1, inside, 1)
        seen = tl.load(positions + end - 1, inside, 0).to(tl.int64) + 1
        long = inside & (end - first >= LEAST) & (seen >= (1 if REPEATS else end - first)) & (seen <= longest)
        seen = tl.where(long, seen, 0)
        ends, number = wanted + tl.cumsum(seen, 0), candidates + tl.cumsum(long.to(tl.int32), 0) - 1
        fits = long & (ends <= room) & (number < most)
        tl.store(taken + run, fits.to(tl.int32), inside)
        tl.store(out.tokens + 2 * number + 1, first, fits)
        tl.store(out.tokens + 2 * number + 2, end, fits)
        tl.store(out.keys + 2 * number + 1, ends - seen, fits)
        tl.store(out.keys + 2 * number + 2, ends, fits)
        tl.store(out.requests + number, tl.load(requests + first, fits, 0), fits)
        wanted, candidates = wanted + tl.sum(seen, 0), candidates + tl.sum(long.to(tl.int32), 0)
        kept, rows = kept + tl.sum(fits.to(tl.int32), 0), rows + tl.sum(tl.where(fits, seen, 0), 0).to(tl.int32)
    for start in range(0, 2 * most + 2, BLOCK):
        at = start + lanes
        unset = (at == 0) | ((at > 2 * kept) & (at < 2 * most + 2))
        tl.store(out.tokens + at, tl.where(at == 0, 0, count), unset)
        tl.store(out.keys + at, tl.where(at == 0, 0, rows), unset)
    tl.store(out.rows, rows + SPARE)
    tl.debug_barrier()

    others = 0
    for start in range(0, count, BLOCK):
        at = start + lanes
        inside = at < count
        left = tl.load(taken + tl.load(out.places + at, inside, 0), inside, 1) == 0
        place = others + tl.cumsum(left.to(tl.int32), 0) - 1
        tl.debug_barrier()
        tl.store(out.places + at, tl.where(left, place, -1), inside)
        tl.store(out.listed + place, at, left)
        tl.store(out.listed_requests + place, tl.load(requests + at, left, 0), left)
        tl.store(out.listed_positions + place, tl.load(positions + at, left, 0), left)
        others += tl.sum(left.to(tl.int32), 0)
    tl.store(out.others, others)


def find_runs(context: Context, page_size: int, least: int, room: int, repeats: bool = False) -> Runs:
    """Runs of at least `least` tokens at consecutive positions, whose contexts together fit in `room` rows.

    With `repeats`, neighbours may also share a position, as they do in a compressed cache.
    """
    table, requests, positions = context
    count = len(requests)
    most = max(1, min(MOST_RUNS, count // least))
    sizes = 2 * most + 2, 2 * most + 2, most, 1, 1, count, count, count + 1, count
    *narrow, firsts, taken = (table.new_empty(size, dtype=torch.int32) for size in sizes)
    runs = Runs._make([*narrow, *(table.new_empty(count, dtype=torch.int64) for _ in range(2))])
    args = requests.contiguous(), positions.contiguous(), runs, firsts, taken, count, most, room
    launch(
        _plan,
        (1,),
        *args,
        table.shape[1] * page_size,
        LEAST=least,
        REPEATS=repeats,
        SPARE=SPARE_ROWS,
        BLOCK=2048,
        num_warps=16,
    )
    return runs
