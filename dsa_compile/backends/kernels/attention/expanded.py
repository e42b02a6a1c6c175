"""Dense latent attention for prefill, in the form that is cheaper for each token.

A long run of tokens has its context expanded to keys and values for each head, and gets ordinary causal attention.
The other tokens, such as those that decode in the same step, stay in the latent space. The device decides which is
which, and every kernel here reads its amount of work from there.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.dense import Visible
from ....ops.indexer import Context
from ....ops.linear import HeadRows
from ....ops.rows import Rotation
from ... import tuning
from ...tuning import attention_rules, power_of_two
from ..common import (
    abilities,
    dense_rows,
    launch,
    load_columns,
    load_rotated,
    load_rows,
    pdl_wait,
    rotation_args,
)
from . import triton_attention
from .gather_runs import gather_runs
from .heads import _strided, decoded
from .runs import MOST_RUNS, SPARE_ROWS, Runs, find_runs
from .triton_attention import LOG2_E

WORKSPACE = 1 << 30  # bytes of keys and values; heads take turns to stay within it
LEAST_ROOM = 1 << 16  # rows, if the requests can have that many. The longest context allowed always fits
Causal = Callable[[Tensor, Tensor, Tensor, Tensor, Runs, float, int], None]


@triton.jit
def _queries(
    q: tl.tuple,
    tail: tl.tuple,
    rotation: tl.tuple,
    places: tl.tensor,
    whole: tl.tensor,
    absorbed: tl.tensor,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    TAIL: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A run's token gets its whole query. Any other gets the rotated tail of its absorbed one."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    heads = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    safe, place = tl.minimum(heads, HEADS - 1), tl.load(places + token).to(tl.int64)
    columns, extra = tl.arange(0, BLOCK_NOPE)[None, :], tl.arange(0, BLOCK_TAIL)[None, :]
    front = load_columns(q[0] + token * q[1] + safe * q[2], columns, NOPE, NOPE == BLOCK_NOPE)
    turned = load_rotated(tail[0] + token * tail[1] + safe * tail[2], token, rotation, TAIL, BLOCK_TAIL)
    row, inside = whole + (token * HEADS + heads) * (NOPE + TAIL), (heads < HEADS) & (extra < TAIL)
    tl.store(row + columns, front, (heads < HEADS) & (columns < NOPE))
    tl.store(row + NOPE + extra, turned, inside)
    tl.store(absorbed + (place * HEADS + heads) * (RANK + TAIL) + RANK + extra, turned, inside & (place >= 0))


@triton.jit
def _store_tails(
    keys: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    heads: tl.tensor,
    TAIL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """At the end of each head's key."""
    columns = tl.arange(0, values.shape[1])[None, :]
    for head in range(heads):
        tl.store(keys + (rows * heads + head) * WIDTH + WIDTH - TAIL + columns, values, inside & (columns < TAIL))


@triton.jit
def _per_head(
    x: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    count: tl.tensor,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`x` and `out` are (pointer, row stride, head stride, the rows to take or None), and `count` says how many."""
    PARTS: tl.constexpr = (OUTER + BLOCK_N - 1) // BLOCK_N
    pdl_wait(PDL)
    head, columns = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    rows = tl.load(count)
    for first in range(tl.program_id(1) * BLOCK_T, rows, tl.num_programs(1) * BLOCK_T):
        at = first + tl.arange(0, BLOCK_T)[:, None]
        sources = at if x[3] is None else tl.load(x[3] + at, at < rows, 0)
        source, total = x[0] + sources.to(tl.int64) * x[1] + head * x[2], tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
        for start in range(0, INNER, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)
            pointers = weight[0] + head * weight[1] + inner[:, None] * weight[2] + columns * weight[3]
            tile = tl.load(pointers, (inner[:, None] < INNER) & (columns < OUTER), 0.0)
            total = tl.dot(load_rows(source, at < rows, inner[None, :], INNER, INNER % BLOCK_K == 0), tile, total)
        targets = at if out[3] is None else tl.load(out[3] + at, at < rows, 0)
        target = out[0] + targets.to(tl.int64) * out[1] + head * out[2]
        tl.store(target + columns, total.to(out[0].dtype.element_ty), (at < rows) & (columns < OUTER))


def multiply_heads(
    x: Tensor, weight: Tensor, out: Tensor, count: Tensor, sources: Tensor | None = None, targets: Tensor | None = None
) -> None:
    """out[targets, h] = x[sources, h] @ weight[h], for the first `count` rows."""
    (heads, inner, outer), settings = weight.shape, attention_rules.expansion(abilities().hopper)
    parts = heads * cdiv(outer, settings["BLOCK_N"])
    grid = parts, max(1, min(cdiv(len(out), settings["BLOCK_T"]), 2 * tuning.processors() // parts))
    args = (x, *x.stride()[:2], sources), (weight, *weight.stride()), (out, *out.stride()[:2], targets), count
    launch(_per_head, grid, *args, INNER=inner, OUTER=outer, **settings)


@triton.jit(do_not_specialize=["most"])
def _causal(
    q: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    out: tl.tuple,
    runs: tl.tuple,
    scale: tl.tensor,
    most: tl.tensor,
    NOPE: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One head of one tile of a run's tokens. The last tiles see the most keys, so they start first."""
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    pdl_wait(PDL)
    head, numbers = tl.program_id(0), tl.arange(0, BLOCK_RUNS)
    bounds = runs.tokens + 2 * numbers
    tiles = tl.cdiv(tl.load(bounds + 2, numbers < most, 0) - tl.load(bounds + 1, numbers < most, 0), BLOCK_T)
    tile = tl.sum(tiles, 0) - 1 - tl.program_id(1)
    if tile >= 0:
        earlier = tl.cumsum(tiles, 0) <= tile
        run = tl.sum(earlier.to(tl.int32), 0)
        start = tl.load(runs.tokens + 2 * run + 1) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * BLOCK_T
        end, first_key = tl.load(runs.tokens + 2 * run + 2), tl.load(runs.keys + 2 * run + 1)
        position = tl.load(runs.keys + 2 * run + 2) - first_key - (end - start)  # of the tile's first token
        lanes, picks = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_K)
        front, extra = tl.arange(0, BLOCK_NOPE)[None, :], tl.arange(0, BLOCK_TAIL)[None, :]
        columns = tl.arange(0, BLOCK_VALUE)[None, :]
        rows = q[0] + tl.minimum(start + lanes, end - 1).to(tl.int64) * q[1] + head * q[2]
        q_front = load_columns(rows, front, NOPE, NOPE == BLOCK_NOPE)
        q_tail = load_columns(rows + NOPE, extra, TAIL, TAIL == BLOCK_TAIL)
        row_max, row_sum = tl.full((BLOCK_T,), -1e38, tl.float32), tl.zeros((BLOCK_T,), tl.float32)
        total, clear = tl.zeros((BLOCK_T, BLOCK_VALUE), tl.float32), (position + 1) // BLOCK_K * BLOCK_K
        for masked in tl.static_range(2):
            if masked:
                low, high = clear, position + tl.minimum(BLOCK_T, end - start)
            else:
                low, high = 0, clear
            for first in range(low, high, BLOCK_K):
                at = (first_key + first + picks).to(tl.int64)[:, None]
                key = keys[0] + at * keys[1] + head * keys[2]
                scores = tl.dot(q_front, tl.trans(load_columns(key, front, NOPE, NOPE == BLOCK_NOPE)))
                scores = tl.dot(q_tail, tl.trans(load_columns(key + NOPE, extra, TAIL, TAIL == BLOCK_TAIL)), scores)
                scores *= scale * LOG2_E
                if masked:
                    scores = tl.where(first + picks[None, :] <= position + lanes, scores, -float("inf"))
                higher = tl.maximum(row_max, tl.max(scores, 1))
                probs, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(row_max - higher)
                row_max, row_sum = higher, row_sum * rescale + tl.sum(probs, 1)
                value = load_columns(
                    values[0] + at * values[1] + head * values[2], columns, VALUE, VALUE == BLOCK_VALUE
                )
                if masked:  # the rows past the run are another request's, and may hold a NaN
                    value = tl.where((first + picks)[:, None] < high, value, tl.zeros_like(value))
                total = tl.dot(probs.to(DTYPE), value, total * rescale[:, None])
        target = out[0] + (start + lanes).to(tl.int64) * out[1] + head * out[2]
        tl.store(target + columns, (total / row_sum[:, None]).to(DTYPE), (start + lanes < end) & (columns < VALUE))


def _attend_runs(q: Tensor, keys: Tensor, values: Tensor, out: Tensor, runs: Runs, scale: float, nope: int) -> None:
    (tokens, heads, width), most = q.shape, len(runs.requests)
    sizes = {"NOPE": nope, "TAIL": width - nope, "VALUE": values.shape[2]}
    blocks = {f"BLOCK_{name}": power_of_two(size, 16) for name, size in sizes.items()}
    settings = attention_rules.expanded_attention(tokens, sum(blocks.values()), abilities().hopper)
    args = *map(_strided, (q, keys, values, out)), runs, scale, most
    grid = heads, cdiv(tokens, settings["BLOCK_T"]) + most
    launch(_causal, grid, *args, BLOCK_RUNS=MOST_RUNS, **sizes, **blocks, **settings)


def expanded_mla(
    q: Tensor,
    keys: HeadRows,
    tail: Tensor,
    rotation: Rotation | None,
    visible: Visible,
    scale: float,
    values: HeadRows,
    *,
    causal: Causal = _attend_runs,
    absorbed: Callable[..., Any] = triton_attention.dense_mla,
) -> Tensor:
    """`causal` serves the long runs, and `absorbed` the other tokens."""
    q, (tokens, heads, nope), extra, rank = dense_rows(q), q.shape, tail.shape[-1], visible.value_width
    table, layout = visible.context.block_table.contiguous(), visible.cache.layout
    longest = table.shape[1] * layout.page_size
    room = min(len(table) * longest, max(longest, LEAST_ROOM))
    runs = find_runs(visible.context, layout.page_size, attention_rules.LONG_RUN, room)
    to_key, to_value = (decoded(rows, q).weight.data.unflatten(0, (heads, -1)) for rows in (keys, values))

    whole, latent_q = (q.new_empty((tokens, heads, width + extra)) for width in (nope, rank))
    sizes = {"NOPE": nope, "TAIL": extra, "RANK": rank, "BLOCK_TAIL": power_of_two(extra, 16)}
    parts = _strided(q), _strided(tail), rotation_args(rotation), runs.places, whole, latent_q
    launch(_queries, (tokens, cdiv(heads, 16)), *parts, HEADS=heads, BLOCK_NOPE=power_of_two(nope, 16), **sizes)

    rows, out = room + SPARE_ROWS, q.new_empty((tokens, heads, values.size))
    turn = cdiv(heads, cdiv(heads * rows * (nope + extra + values.size) * q.itemsize, WORKSPACE))
    latents = q.new_empty((rows, rank))
    all_keys, all_values = (q.new_empty((rows, turn, width)) for width in (nope + extra, values.size))
    gather_runs(visible.cache, table, runs, latents, all_keys, _store_tails)
    for first in range(0, heads, turn):
        some, count = slice(first, first + turn), min(turn, heads - first)
        own_keys, own_values = all_keys[:, :count], all_values[:, :count]
        for weight, expanded in ((to_key, own_keys), (to_value, own_values)):
            multiply_heads(latents.as_strided((rows, count, rank), (rank, 0, 1)), weight[some].mT, expanded, runs.rows)
        causal(whole[:, some], own_keys, own_values, out[:, some], runs, scale, nope)

    multiply_heads(q, to_key, latent_q, runs.others, sources=runs.listed)
    listed = visible._replace(context=Context(table, runs.listed_requests, runs.listed_positions))
    multiply_heads(absorbed(latent_q, listed, scale, fills=False), to_value.mT, out, runs.others, targets=runs.listed)
    return out.flatten(1)
