"""Indexer scores: the sum over heads of weight * relu(q . key), with no per-head score ever stored."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.caches import KINDS, Pages
from ....formats.fp8 import FP8, cdiv
from ....ops.indexer import Context, Queries, Select
from ....ops.op import chunks
from ... import tuning
from ...table import DECODE_TOKENS
from ...tuning import indexer_rules, power_of_two
from ..common import (
    FP4_KEYS,
    MX_KEYS,
    SHUFFLED_KEYS,
    abilities,
    dense_rows,
    key_places,
    launch,
    load_columns,
    load_rotated,
    narrowed,
    pdl_wait,
    prefetch,
    rotation_args,
    vector_scale,
    widened,
)
from ..fp4 import load_mxfp4

SCRATCH = 1 << 27  # scores held at once: 512 MiB, before a long step rounds that up to whole waves


@triton.jit
def load_queries(
    queries: tl.tuple,
    rotation: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    fp8: tl.tensor,
) -> tl.tuple:
    """One row for each (token, head) pair, rotated, and its weight. With `fp8`, as that pointer holds it."""
    q, token_stride, head_stride, weights, weight_stride, scale = queries
    rows = load_rotated(
        q + (tokens * token_stride + heads * head_stride)[:, None], tokens[:, None], rotation, WIDTH, BLOCK_D
    )
    weight = tl.load(weights + tokens * weight_stride + heads).to(tl.float32) * scale
    if fp8 is not None:
        step = vector_scale(tl.max(tl.abs(rows.to(tl.float32)), 1))
        rows, weight = narrowed(rows.to(tl.float32) * (1 / step)[:, None], fp8), weight * step
    return rows, weight


@triton.jit
def _prefetch_keys(
    keys: tl.tuple, row: tl.tensor, start: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr, ROW: tl.constexpr
) -> None:
    """Bring the pages of a request's keys `start` to `stop` into L2."""
    seen = start + tl.arange(0, 16) * PAGE
    pages = tl.load(row + seen // PAGE, seen < stop, 0, cache_modifier=".cg").to(tl.int64)
    prefetch(keys[0] + pages * keys[1], seen < stop, PAGE * ROW * keys[0].dtype.element_ty.primitive_bitwidth // 8)


@triton.jit(do_not_specialize=["count", "length", "table_stride"])
def _scores(
    queries: tl.tuple,
    rotation: tl.tuple,
    keys: tl.tuple,
    key_scales: tl.tuple,
    table: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    table_stride: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    KEPT: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """BLOCK_T tokens share each tile of keys. Without a table, request r has page r and `table_stride` tokens.

    A token that sees at most KEPT keys gets no scores, since the top-k keeps them all.
    """
    # No kernel that lets this one start early writes a block table, requests or positions.
    first_token, lanes = tl.program_id(0).to(tl.int64) * BLOCK_T, tl.arange(0, BLOCK_T * BLOCK_H)
    tokens = first_token + tl.arange(0, BLOCK_T)
    if table is None:
        owners = tl.where(tokens < count, tokens // table_stride, -1)
    else:
        owners = tl.load(requests + tokens, tokens < count, -1, cache_modifier=".cg")
    ends = tl.full((BLOCK_T,), 0, tl.int32) + length
    if positions is not None:
        ends = tl.minimum(ends, tl.load(positions + tokens, tokens < count, 0, cache_modifier=".cg").to(tl.int32) + 1)
    owners = tl.where(ends > KEPT, owners, -1)
    longest = tl.max(tl.where(owners >= 0, ends, 0), 0)
    # With several tokens, a shorter request's shares are smaller.
    least = tl.cdiv(tl.cdiv(longest, BLOCK_S), tl.num_programs(1)) * BLOCK_S if BLOCK_T == 1 else BLOCK_S
    ahead = tl.program_id(1) * least
    if ahead >= longest:
        if tl.program_id(1) == 0:  # the next kernel counts on this one's wait
            pdl_wait(PDL)
        return
    if PDL and BLOCK_T == 1 and table is not None and PAGE >= 16:
        row, stop = table + tl.max(owners, 0) * table_stride, tl.minimum(longest, ahead + tl.minimum(least, 256))
        _prefetch_keys(
            keys, row, ahead, stop, PAGE, (WIDTH // 2 if KIND == FP4_KEYS else WIDTH) + 4 * (key_scales is not None)
        )
    pdl_wait(PDL)
    askers = tokens if BLOCK_T == 1 else tl.minimum(first_token + lanes // BLOCK_H, count - 1)
    heads = lanes % BLOCK_H if HEADS == BLOCK_H else tl.minimum(lanes % BLOCK_H, HEADS - 1)
    SCALED: tl.constexpr = key_scales is not None and KIND != FP4_KEYS
    q, weights = load_queries(queries, rotation, askers, heads, WIDTH, BLOCK_D, keys[0] if SCALED else None)
    q = widened(q)
    weights = tl.where(lanes % BLOCK_H < HEADS, weights, 0.0)
    request = tl.max(owners, 0)
    while request >= 0:  # once, unless the tokens belong to several requests
        end = tl.max(tl.where(owners == request, ends, 0), 0)
        share = tl.cdiv(tl.cdiv(end, BLOCK_S), tl.num_programs(1)) * BLOCK_S
        start = tl.program_id(1) * share
        for first in tl.range(start, tl.minimum(start + share, end), BLOCK_S, num_stages=STAGES):
            seen = first + tl.arange(0, BLOCK_S)
            if table is None:
                pages, offsets = request.to(tl.int64), tl.minimum(seen, end - 1).to(tl.int64)
            elif PAGE % BLOCK_S == 0:
                pages = tl.load(table + request * table_stride + first // PAGE).to(tl.int64)
                offsets = first % PAGE + tl.arange(0, BLOCK_S)
            else:
                pages = tl.load(table + request * table_stride + tl.minimum(seen, end - 1) // PAGE).to(tl.int64)
                offsets = seen % PAGE
            columns = tl.arange(0, BLOCK_D)[None, :]
            if KIND == SHUFFLED_KEYS:  # columns past the last repeat it, and meet zeros in the queries
                columns = columns if WIDTH == BLOCK_D else tl.minimum(columns, WIDTH - 1)
                page = keys[0] + (pages * keys[1] + offsets * 0)[:, None]
                tile = tl.load(page + key_places(offsets[:, None], columns, WIDTH, KIND))
            elif KIND == FP4_KEYS:
                exponents = tl.load(key_scales[0] + pages * key_scales[1] + offsets)
                rows = keys[0] + (pages * keys[1] + offsets * keys[2])[:, None]
                tile = load_mxfp4(rows, exponents, WIDTH, BLOCK_D).to(q.dtype)
            else:
                rows = keys[0] + (pages * keys[1] + offsets * keys[2])[:, None]
                tile = load_columns(rows, columns, WIDTH, WIDTH == BLOCK_D)
            dots = tl.dot(widened(tile), tl.trans(q))
            weighted = tl.maximum(dots, 0.0, tl.PropagateNan.ALL) * weights[None, :]
            scores = tl.sum(tl.reshape(weighted, (BLOCK_S, BLOCK_T, BLOCK_H)), 2)
            if SCALED:
                steps = tl.load(key_scales[0] + pages * key_scales[1] + offsets)
                if KIND == MX_KEYS:
                    steps = ((steps & 255) << 23).to(tl.float32, bitcast=True)
                scores *= steps[:, None]
            wanted = (owners == request)[None, :] & (seen < end)[:, None]
            if KEPT == 0 and BLOCK_T > 1:  # no top-k follows that would stop at each token's own end
                wanted &= seen[:, None] < ends[None, :]
            tl.store(out + tokens[None, :] * out_stride + seen[:, None], scores, wanted)
        request = tl.max(tl.where(owners < request, owners, -1), 0)


def query_args(queries: Queries) -> tuple[Any, ...]:
    q, weights = dense_rows(queries.q), dense_rows(queries.weights)
    return (q, *q.stride()[:2], weights, weights.stride(0), queries.scale), rotation_args(queries.rotation)


def _run(
    queries: Queries, keys: Tensor, scales: Tensor | None, context: Context | None, out: Tensor, kind: str, k: int
) -> None:
    tokens, heads, width = queries.q.shape
    settings = indexer_rules.scores(
        tokens, heads, width * (2 if kind == "fp4_keys" else keys.itemsize), abilities().hopper
    )
    tiles = cdiv(tokens, settings["BLOCK_T"])
    splits = max(1, min(settings.pop("programs") // tiles, cdiv(out.shape[1], settings["BLOCK_S"])))
    launch(
        _scores,
        (tiles, splits),
        *query_args(queries),
        (keys, *keys.stride()[:2]),
        None if scales is None else (scales, scales.stride(0)),
        *(context or (None, None, None)),
        out,
        out.stride(0),
        context.block_table.stride(0) if context else tokens // max(1, len(keys)),
        tokens,
        out.shape[1],
        KEPT=k,
        HEADS=heads,
        WIDTH=width,
        PAGE=keys.shape[1] if context else 0,
        KIND=KINDS.index(kind),
        BLOCK_H=power_of_two(heads, 16),
        BLOCK_D=power_of_two(width, 32),
        STAGES=settings["num_stages"],
        **settings,
    )


def index_scores(q: Tensor, weights: Tensor, keys: Tensor, scale: float) -> Tensor:
    batch, tokens = q.shape[:2]
    out = q.new_empty((batch, tokens, keys.shape[1]), dtype=torch.float32)
    queries = Queries(q.flatten(0, 1), weights.flatten(0, 1), scale)
    _run(queries, dense_rows(keys), None, None, out.flatten(0, 1), "plain", 0)
    return out


def key_fields(cache: Pages) -> tuple[Tensor, Tensor | None]:
    """Keys [pages, page size, width] as they lie, shuffled or not, and their scales [pages, page size, 1]."""
    layout = cache.layout
    if not layout.holds_keys:
        return cache.data, None
    if layout.kind == "fp4_keys":
        keys, exponents = layout.fields(cache.data)
        return keys, exponents.view(torch.int32)
    keys, scales = layout._replace(kind="fp8_keys").fields(cache.data)
    return keys.view(FP8), scales.view(torch.int32 if layout.kind == "fp8_keys_mx" else torch.float32)


def in_chunks(
    score: Callable[[slice, Context], Tensor], context: Context, page_size: int, k: int, select: Select
) -> tuple[Tensor, Tensor]:
    """Score and select as many tokens at a time as the scratch memory holds."""
    context = Context(dense_rows(context.block_table), context.requests.contiguous(), context.positions.contiguous())
    most = max(1, SCRATCH // (context.block_table.shape[1] * page_size))
    if len(context.requests) > DECODE_TOKENS:  # a program takes up to four tokens, and a chunk whole waves of programs
        wave = 4 * tuning.processors()
        most = cdiv(most, wave) * wave
    runs = chunks(len(context.requests), 1, most // 16 * 16 or most)
    parts = [select(score(rows, context.rows(rows)), context.rows(rows), page_size, k) for rows in runs]
    return parts[0] if len(parts) == 1 else (torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts]))


def write_scores(queries: Queries, cache: Pages, context: Context, k: int, out: Tensor) -> None:
    """Only the rows of tokens that see more than `k` keys are written."""
    if cache.layout.fnuz:  # its bytes are read as e4m3fn, which doubles them
        queries = queries._replace(scale=queries.scale / 2)
    _run(queries, *key_fields(cache), context, out, cache.layout.kind, k)


def indexer(queries: Queries, cache: Pages, context: Context, k: int, *, select: Select) -> tuple[Tensor, Tensor]:
    length = context.block_table.shape[1] * cache.layout.page_size

    def score(rows: slice, part: Context) -> Tensor:
        out = queries.q.new_empty((len(part.requests), cdiv(length, 16) * 16), dtype=torch.float32)[:, :length]
        write_scores(queries.rows(rows), cache, part, k, out)
        return out

    return in_chunks(score, context, cache.layout.page_size, k, select)
