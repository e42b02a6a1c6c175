"""Sort a step's tokens, on the device, into long runs of one request and the rest."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.indexer import Context
from ...tuning import attention_rules
from ..common import launch, pdl_wait

MOST_RUNS = 256
SPARE_ROWS = 256  # zeros after the last key, since a kernel's last tile multiplies values that it has masked


class Runs(NamedTuple):
    """Sequence 2i + 1 of `tokens` and `keys` is run i. The even ones are the tokens between, which get no keys."""

    tokens: Tensor  # [2 * runs + 2], cumulative
    keys: Tensor  # likewise: where each run's whole context lies among the expanded rows
    requests: Tensor  # [runs]
    rows: Tensor  # [1], how many rows to expand, with the spare ones if there is a run
    others: Tensor  # [1], how many tokens are in no run
    listed: Tensor  # [tokens], those tokens
    places: Tensor  # [tokens], each token's place in that list, or -1
    listed_requests: Tensor
    listed_positions: Tensor  # -1 past the list's end


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["count", "most", "room", "longest"])
def _plan(
    requests: tl.tensor,
    positions: tl.tensor,
    out: tl.tuple,
    firsts: tl.tensor,
    taken: tl.tensor,
    lengths: tl.tensor,
    count: tl.tensor,
    most: tl.tensor,
    room: tl.tensor,
    longest: tl.tensor,
    LEAST: tl.constexpr,
    REPEATS: tl.constexpr,
    MASKED: tl.constexpr,
    OVERHEAD: tl.constexpr,
    SPARE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    lanes, found, carried = tl.arange(0, BLOCK), 0, tl.zeros((), tl.int64)
    for start in range(0, count, BLOCK):
        at = start + lanes
        inside = at < count
        later = inside & (at > 0)
        same = tl.load(requests + at, inside, 0) == tl.load(requests + at - 1, later, 0)
        own, previous = tl.load(positions + at, inside, 0), tl.load(positions + at - 1, later, 0)
        if MASKED:
            follows = later & same & ((own >= 0) == (previous >= 0))
        else:
            follows = later & same & (own - previous <= 1) & (own - previous >= (0 if REPEATS else 1))
        begins = (inside & ~follows).to(tl.int32)
        run = found + tl.cumsum(begins, 0) - 1
        tl.store(firsts + run, at, begins > 0)
        tl.store(out.places + at, run, inside)
        if MASKED:  # with the run's number above it, a running maximum starts afresh with each run
            ranked = tl.maximum((run.to(tl.int64) << 32) + own + 1, carried)
            tl.store(lengths + at, tl.associative_scan(ranked, 0, _larger).to(tl.int32), inside)
            carried = tl.max(ranked, 0)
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
        size = (end - first).to(tl.int64)
        if MASKED:
            seen = tl.load(lengths + end - 1, inside, 0).to(tl.int64)
            pairs = size * (seen - size // 2) + OVERHEAD * seen  # of a token and a key, if the run is causal
            pays, space = (seen >= 1) & (pairs <= size * longest), (seen + 7) // 8 * 8
        else:
            seen = tl.load(positions + end - 1, inside, 0).to(tl.int64) + 1
            pays, space = (seen >= (1 if REPEATS else size)) & (seen <= longest), seen
        long = inside & (size >= LEAST) & pays
        space = tl.where(long, space, 0)
        ends, number = wanted + tl.cumsum(space, 0), candidates + tl.cumsum(long.to(tl.int32), 0) - 1
        fits = long & (ends <= room) & (number < most)
        tl.store(taken + run, fits.to(tl.int32), inside)
        tl.store(out.tokens + 2 * number + 1, first, fits)
        tl.store(out.tokens + 2 * number + 2, end, fits)
        tl.store(out.keys + 2 * number + 1, ends - space, fits)
        tl.store(out.keys + 2 * number + 2, ends - space + seen, fits)
        tl.store(out.requests + number, tl.load(requests + first, fits, 0), fits)
        wanted, candidates = wanted + tl.sum(space, 0), candidates + tl.sum(long.to(tl.int32), 0)
        kept, rows = kept + tl.sum(fits.to(tl.int32), 0), rows + tl.sum(tl.where(fits, space, 0), 0).to(tl.int32)
    for start in range(0, 2 * most + 2, BLOCK):
        at = start + lanes
        unset = (at == 0) | ((at > 2 * kept) & (at < 2 * most + 2))
        tl.store(out.tokens + at, tl.where(at == 0, 0, count), unset)
        tl.store(out.keys + at, tl.where(at == 0, 0, rows), unset)
    tl.store(out.rows, tl.where(kept > 0, rows + SPARE, 0))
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


def find_runs(
    context: Context, page_size: int, least: int, room: int, repeats: bool = False, masked_up_to: int = 0
) -> Runs:
    """Runs of at least `least` tokens at consecutive positions, whose contexts together fit in `room` rows.

    With `repeats`, neighbours may also share a position, as they do in a compressed cache.

    With `masked_up_to`, positions are the tokens' highest picks, in any order, or -1 for a token that joins no run. The
    shorter a run is, the further its context must stay below that length. Each context starts on a multiple of 8 rows.
    """
    table, requests, positions = context
    count = len(requests)
    most = max(1, min(MOST_RUNS, count // least))
    sizes = 2 * most + 2, 2 * most + 2, most, 1, 1, count, count, count + 1, count, count
    *narrow, firsts, taken, lengths = (table.new_empty(size, dtype=torch.int32) for size in sizes)
    runs = Runs._make([*narrow, *(table.new_empty(count, dtype=torch.int64) for _ in range(2))])
    args = requests.contiguous(), positions.contiguous(), runs, firsts, taken, lengths, count, most, room
    launch(
        _plan,
        (1,),
        *args,
        masked_up_to or table.shape[1] * page_size,
        LEAST=least,
        REPEATS=repeats,
        MASKED=masked_up_to > 0,
        OVERHEAD=attention_rules.MASKED_OVERHEAD,
        SPARE=SPARE_ROWS,
        BLOCK=1024,
        num_warps=8,
    )
    return runs
