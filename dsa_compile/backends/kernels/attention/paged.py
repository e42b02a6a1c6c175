"""Grouped-query attention on paged caches.

A program takes one key head, one split of the keys, and a tile of queries: the heads of that group, for a few tokens
that follow one another in a request. So a prompt's tokens share each tile of keys, and a decoding token reads its
context once for all of its group. Every loop ends where the context does.

Tiles of keys start at multiples of BLOCK_K, and one that a query does not see leaves its sums as they are. With one
split and one shape of tile, a token's result therefore does not depend on the other tokens of its step.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import FP8, cdiv
from ....ops.formula import IDENTITY
from ....ops.indexer import Context
from ....ops.paged_attention import Grouped, HeadColumns
from ... import tuning
from ...codegen import triton_function
from ...tuning import attention_rules, power_of_two
from ..common import abilities, constant, dense_rows, launch, load_rotated, pdl_wait, rotation_args, widened
from .paged_contracts import tiles_for

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e38)  # a running maximum starts here, since -inf less itself is NaN


@triton.jit
def _starts_tile(context: tl.tuple, token: tl.tensor, tokens: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """A tile ends at each multiple of TOKENS, and wherever a token does not continue the one before."""
    requests, positions = context
    inner = (token % TOKENS != 0) & (token < tokens)
    same_request = tl.load(requests + token, inner, 0) == tl.load(requests + token - 1, inner, 0)
    step = tl.load(positions + token, inner, 0) - tl.load(positions + token - 1, inner, 0)
    return ~(inner & same_request & (step >= 0) & (step <= 1))


@triton.jit(do_not_specialize=["tokens"])
def _plan(context: tl.tuple, plan: tl.tensor, tokens: tl.tensor, TOKENS: tl.constexpr, PDL: tl.constexpr) -> None:
    """The number of tiles, and then the first token of each."""
    pdl_wait(PDL)
    count = 0
    for first in range(0, tokens, 2048):
        token = first + tl.arange(0, 2048)
        starts = _starts_tile(context, token, tokens, TOKENS) & (token < tokens)
        tl.store(plan + count + tl.cumsum(starts.to(tl.int32), 0), token, starts)
        count += tl.sum(starts.to(tl.int32), 0)
    tl.store(plan, count)


@triton.jit
def _head_rows(
    cache: tl.tuple, head: tl.tensor, base: tl.tensor, slots: tl.tensor, wanted: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """One head's columns of the rows `base + slots`. Unwanted rows are never read, so they cannot reach a result."""
    WIDTH: tl.constexpr = cache[4]
    BLOCK: tl.constexpr = cache[5]
    columns = tl.arange(0, BLOCK)[None, :]
    pointers = cache[0] + (base * cache[1] + cache[2] + head * cache[3]) + (slots[:, None] * cache[1] + columns)
    inside = wanted[:, None] if WIDTH == BLOCK else wanted[:, None] & (columns < WIDTH)
    rows = widened(tl.load(pointers, inside, tl.zeros((1, 1), tl.float32).to(cache[0].dtype.element_ty)))
    return rows if rows.dtype == DTYPE else rows.to(tl.float32).to(DTYPE)


@triton.jit
def _attend_tile(
    start: tl.tensor,
    head_tile: tl.tensor,
    q: tl.tuple,
    rotation: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tuple,
    context: tl.tuple,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    sizes: tl.tuple,
    tiles: tl.tuple,
    SCORE_MOD: tl.constexpr,
) -> None:
    """The tile whose first token is `start`."""
    HEADS: tl.constexpr = sizes[0]
    GROUP: tl.constexpr = sizes[1]
    PAGE: tl.constexpr = sizes[2]
    WINDOW: tl.constexpr = sizes[3]  # 0 for none
    NAN_IF_EMPTY: tl.constexpr = sizes[4]
    BLOCK_Q: tl.constexpr = tiles[0]
    BLOCK_K: tl.constexpr = tiles[1]
    TOKENS: tl.constexpr = tiles[2]
    STAGES: tl.constexpr = tiles[3]
    UNMASKED_LOOP: tl.constexpr = tiles[4]
    TILE_HEADS: tl.constexpr = min(GROUP, BLOCK_Q)
    PARTS: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    DTYPE: tl.constexpr = q[0].dtype.element_ty

    key_head, split, splits = head_tile // PARTS, tl.program_id(1), tl.num_programs(1)
    lanes = tl.arange(0, BLOCK_Q)
    member = head_tile % PARTS * TILE_HEADS + lanes % TILE_HEADS
    head = key_head * GROUP + tl.minimum(member, GROUP - 1)
    token = start + lanes // TILE_HEADS
    safe_token = tl.minimum(token, tokens - 1).to(tl.int64)
    rows = q[0] + safe_token[:, None] * q[1] + head[:, None] * q[2]
    queries = load_rotated(rows, safe_token[:, None], rotation, keys[4], keys[5])

    if context is None:  # the table lists each token's slots
        request, end = start, start + 1
        positions = tl.zeros((BLOCK_Q,), tl.int32) + capacity - 1
    else:
        request = tl.load(context[0] + start)
        positions = tl.load(context[1] + safe_token).to(tl.int32)
        starts = _starts_tile(context, token, tokens, TOKENS)
        end = tl.min(tl.where(starts & (token > start), token, start + TOKENS), 0)
    real = (token < end) & (member < GROUP)
    pages = table[0] + request.to(tl.int64) * table[1]

    # The tile's tokens see keys from `low` up to `high` between them, and all of them see those before `clear`.
    earliest = tl.min(tl.where(real, positions, capacity), 0)
    high = tl.minimum(tl.max(tl.where(real, positions + 1, 0), 0), capacity)
    low = 0 if WINDOW == 0 else tl.maximum(earliest - WINDOW + 1, 0)
    per_split = tl.cdiv(tl.maximum(tl.cdiv(high, BLOCK_K) - low // BLOCK_K, 0), splits) * BLOCK_K
    begin = low // BLOCK_K * BLOCK_K + split * per_split
    stop = tl.minimum(begin + per_split, high)
    clear = begin
    if UNMASKED_LOOP:
        clear = tl.maximum(begin, tl.minimum(earliest + 1, stop) // BLOCK_K * BLOCK_K)

    row_max, row_sum = tl.full((BLOCK_Q,), LOWEST, tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    if sinks is not None:  # the first split has them
        row_max = tl.where(split == 0, tl.maximum(tl.load(sinks + head).to(tl.float32) * LOG2_E, LOWEST), LOWEST)
        row_sum = tl.where(row_max > LOWEST, 1.0, 0.0)
    total = tl.zeros((BLOCK_Q, values[5]), tl.float32)
    for masked in tl.static_range(0 if UNMASKED_LOOP else 1, 2):
        for first in tl.range(clear if masked else begin, stop if masked else clear, BLOCK_K, num_stages=STAGES):
            at = first + tl.arange(0, BLOCK_K)
            wanted = (at >= low) & (at < high) if masked else tl.full((BLOCK_K,), True, tl.int1)
            if PAGE % BLOCK_K == 0:  # the tile lies in one page
                page = tl.load(pages + first // PAGE)
                base, slots = (
                    tl.maximum(page, 0).to(tl.int64) * PAGE + tl.cast(first, tl.int32) % PAGE,
                    tl.arange(0, BLOCK_K),
                )
            else:
                page = tl.load(pages + at // PAGE, wanted, 0)
                base, slots = 0, tl.maximum(page, 0).to(tl.int64) * PAGE + at % PAGE
            if masked:
                wanted &= page >= 0
            key_rows = _head_rows(keys, key_head, base, slots, wanted, DTYPE)
            scores, to_base_2 = tl.dot(queries, tl.trans(key_rows), input_precision="ieee"), scale * LOG2_E
            if SCORE_MOD is not None:
                scores, to_base_2 = SCORE_MOD((scores * scale,), True)[0], LOG2_E
            if masked:
                age = positions[:, None] - at[None, :]
                visible = age >= 0 if WINDOW == 0 else (age >= 0) & (age < WINDOW)
                scores = tl.where(visible & wanted[None, :], scores * to_base_2, -float("inf"))
                higher = tl.maximum(row_max, tl.max(scores, 1))
            else:  # the scale is positive here, and joins the subtraction below
                higher = tl.maximum(row_max, tl.max(scores, 1) * to_base_2)
                scores *= to_base_2
            shares, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(row_max - higher)
            row_max, row_sum = higher, row_sum * rescale + tl.sum(shares, 1)
            value_rows = _head_rows(values, key_head, base, slots, wanted, DTYPE)
            total = tl.dot(shares.to(DTYPE), value_rows, total * rescale[:, None], input_precision="ieee")

    place, columns = (safe_token * HEADS + head) * splits + split, tl.arange(0, values[5])[None, :]
    result = total * (gain / (row_sum if NAN_IF_EMPTY and lse is None else tl.maximum(row_sum, 1e-30)))[:, None]
    tl.store(out + place[:, None] * values[4] + columns, result, real[:, None] & (columns < values[4]))
    if lse is not None:
        tl.store(lse + place, row_max + tl.log2(row_sum), real)


@triton.jit(do_not_specialize=["tokens", "capacity", "table_stride"])
def _attend(
    q: tl.tuple,
    rotation: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tensor,
    context: tl.tuple,
    plan: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    table_stride: tl.tensor,
    sizes: tl.tuple,
    tiles: tl.tuple,
    HEAD_TILES: tl.constexpr,
    SCORE_MOD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Without a `plan` every token gets programs, which end at once unless a tile starts there. With one,
    the last tiles go first: they see the most."""
    pdl_wait(PDL)
    index, head_tile = tl.program_id(0) // HEAD_TILES, tl.program_id(0) % HEAD_TILES
    if plan is None:
        if context is not None and not _starts_tile(context, index, tokens, tiles[2]):
            return
        _attend_tile(
            index, head_tile, q, rotation, keys, values, (table, table_stride), context, sinks, out, lse,
            scale, gain, tokens, capacity, sizes, tiles, SCORE_MOD,
        )  # fmt: skip
    else:
        count = tl.load(plan)
        for tile in range(index, count, tl.num_programs(0) // HEAD_TILES):
            _attend_tile(
                tl.load(plan + count - tile), head_tile, q, rotation, keys, values, (table, table_stride), context,
                sinks, out, lse, scale, gain, tokens, capacity, sizes, tiles, SCORE_MOD,
            )  # fmt: skip


@triton.jit
def _combine(
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    NAN_IF_EMPTY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One head of one token. Each split counts by its log-sum-exp, which is in base 2."""
    pdl_wait(PDL)
    place, splits, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_WIDTH)
    rows, inside = place * SPLITS + splits, (splits < SPLITS)[:, None] & (columns < WIDTH)[None, :]
    results = tl.load(parts + rows[:, None] * WIDTH + columns[None, :], inside, 0.0)
    logs = tl.load(lse + rows, splits < SPLITS, -float("inf"))
    shares = tl.exp2(logs - tl.maximum(tl.max(logs, 0), LOWEST))
    total = tl.sum(shares, 0) if NAN_IF_EMPTY else tl.maximum(tl.sum(shares, 0), 1e-30)
    tl.store(out + place * WIDTH + columns, tl.sum(results * shares[:, None], 0) / total, columns < WIDTH)


def _cache_args(cache: Pages, columns: HeadColumns) -> tuple[Any, ...]:
    """(data, row size, first column, head stride, width, the width of a tile)."""
    data = cache.data.view(FP8) if cache.layout.coded else cache.data
    sizes = cache.layout.row_size, columns.start, columns.stride, columns.width, power_of_two(columns.width, 16)
    return data, *map(constant, sizes)


def _gain(cache: Pages) -> float:
    """Bytes in e4m3fnuz are read as e4m3fn, which doubles them."""
    return 0.5 if cache.layout.fnuz else 1.0


def paged_attention(q: Tensor, keys: Pages, values: Pages, seen: Context | Tensor, how: Grouped) -> Tensor:
    q, (tokens, heads, _), width = dense_rows(q), q.shape, how.values.width
    group, nan_if_empty = heads // how.keys.heads, how.empty != 0
    planned = isinstance(seen, Context) and attention_rules.attends_as_prefill(tokens, len(seen.block_table))
    settings = tiles_for(tokens, planned, q, how, abilities().hopper)
    block_q, block_k, splits = settings["BLOCK_Q"], settings["BLOCK_K"], settings["splits"]
    if isinstance(seen, Context):
        table, page_size = dense_rows(seen.block_table), keys.layout.page_size
        context, tile_tokens = (seen.requests.contiguous(), seen.positions.contiguous()), max(1, block_q // group)
    else:
        table, page_size, context, tile_tokens = dense_rows(seen), 1, None, 1

    plan, programs = None, tokens
    if planned:
        plan = q.new_empty(tokens + 1, dtype=torch.int32)
        programs = min(tokens, cdiv(tokens, tile_tokens) + len(table))  # enough, if each request's tokens are in a row
        launch(_plan, (1,), context, plan, tokens, TOKENS=tile_tokens, num_warps=8)

    out = q.new_empty((tokens, heads, width))
    parts, lse = out, None
    if splits > 1:
        parts = q.new_empty((tokens, heads, splits, width), dtype=torch.float32)
        lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    score_mod, sinks = how.softmax or (IDENTITY, None)
    head_tiles = how.keys.heads * cdiv(group, block_q)
    depth = settings["num_stages"] if abilities().hopper else 2
    # Where a tile spans pages, the pipeline has two levels of loads, which share its stages.
    stages = depth if page_size % block_k == 0 else 2 * depth - 1
    unmasked_loop = planned and how.window is None and how.scale > 0 and not tuning.is_invariant()
    launch(
        _attend,
        (programs * head_tiles, splits),
        (q, *q.stride()[:2]),
        rotation_args(how.rotation),
        _cache_args(keys, how.keys),
        _cache_args(values, how.values),
        table,
        context,
        plan,
        None if sinks is None else sinks.contiguous(),
        parts,
        lse,
        how.scale * _gain(keys),
        _gain(values),
        tokens,
        table.shape[1] * page_size,
        table.stride(0),
        tuple(map(constant, (heads, group, page_size, how.window or 0, nan_if_empty))),
        tuple(map(constant, (block_q, block_k, tile_tokens, stages, unmasked_loop))),
        HEAD_TILES=head_tiles,
        SCORE_MOD=triton_function(score_mod) if score_mod.steps else None,
        num_warps=settings["num_warps"],
        num_stages=depth,
    )
    if lse is not None:
        sizes = {"WIDTH": width, "SPLITS": splits, "NAN_IF_EMPTY": nan_if_empty}
        blocks = {"BLOCK_WIDTH": power_of_two(width), "BLOCK_SPLITS": power_of_two(splits)}
        warps = power_of_two(width * splits // 512, 1, 4)
        launch(_combine, (tokens * heads,), parts, lse, out, **sizes, **blocks, num_warps=warps)
    return out
