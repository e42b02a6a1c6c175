"""Attention over several caches, and softmax pooling. Both find each token's rows in the block table by themselves."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import FP8, Activations, cdiv
from ....ops.cache_rows import AroundAttention, CacheRows, PooledRun
from ... import tuning
from ...tuning import power_of_two
from ..common import (
    abilities,
    activation_args,
    constant,
    dense_rows,
    launch,
    load_columns,
    load_rows,
    pdl_wait,
    rotate,
    rotation_args,
    scale_stride,
    to_fp8,
    widened,
)

LOG2_E = tl.constexpr(math.log2(math.e))


def _index(rows: Tensor) -> tuple[Tensor, int]:
    """With twice its width plus one. Triton would build a kernel again for a width of 1, or of a multiple of 16."""
    return rows.contiguous(), 2 * rows.shape[1] + 1


def _source(rows: CacheRows) -> tuple[Any, ...]:
    """(cache, each token's slots), or (cache, block table, context)."""
    data, layout = rows.cache
    data = data.view(FP8) if layout.kind == "fp8_plain" else data
    cache = data, *data.stride()[:2], constant(layout.page_size)
    if rows.context is None:
        assert rows.slots is not None
        return cache, _index(rows.slots)
    table, requests, positions = rows.context
    return cache, _index(table), (requests.contiguous(), positions.contiguous(), constant(rows.window or 0))


@triton.jit
def _extent(source: tl.tuple, token: tl.tensor) -> tl.tuple:
    """A token's row of the slots or the table, and where its entries start and end. A window may start before 0."""
    index, width = source[1][0], source[1][1] // 2
    if len(source) == 2:
        return index + token * width, 0, width
    else:
        cache, context = source[0], source[2]
        end = tl.load(context[1] + token).to(tl.int32) + 1
        start = end - context[2] if context[2] > 0 else 0
        return index + tl.load(context[0] + token).to(tl.int64) * width, start, tl.minimum(end, width * cache[3])


@triton.jit
def _row_pointers(source: tl.tuple, own: tl.tensor, at: tl.tensor, end: tl.tensor) -> tl.tuple:
    """For the entries `at` of a token: their rows [n, 1], and which of those exist."""
    cache, real = source[0], (at >= 0) & (at < end)
    if len(source) == 2:
        slots = tl.load(own + at, real, -1)
        pages, offsets, real = slots // cache[3], slots % cache[3], slots >= 0
    else:
        pages, offsets = tl.load(own + at // cache[3], real, 0), at % cache[3]
    return (cache[0] + pages.to(tl.int64) * cache[1] + offsets * cache[2])[:, None], real


@triton.jit
def _rotated(x: tl.tensor, token: tl.tensor, rotation: tl.tuple) -> tl.tensor:
    """RoPE on neighbouring columns of one token's heads."""
    if rotation is not None:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        partners, columns = tl.reshape(tl.join(odd, even), x.shape), tl.arange(0, x.shape[1])[None, :]
        x = rotate(x.to(tl.float32), partners.to(tl.float32), token, columns, rotation).to(x.dtype)
    return x


@triton.jit
def _store_heads(
    x: tl.tensor,
    out: tl.tuple,
    after: tl.tuple,
    token: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    x, columns, real = _rotated(x, token, after), tl.arange(0, x.shape[1])[None, :], (heads < HEADS)[:, None]
    if out[1] is not None:
        codes, scales = to_fp8(tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // 128, 128)), 2, out[0])
        groups = tl.arange(0, x.shape[1] // 128)[None, :]
        places = (heads[:, None] * (WIDTH // 128) + groups) * scale_stride(tokens) + token
        tl.store(out[1] + places, scales, real & (groups < WIDTH // 128))
        x = tl.reshape(codes, x.shape)
    tl.store(out[0] + token * out[2] + heads[:, None] * WIDTH + columns, x, real & (columns < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def _attend_jointly(
    q: tl.tuple,
    sources: tl.tuple,
    sinks: tl.tensor,
    before: tl.tuple,
    after: tl.tuple,
    out: tl.tuple,
    parts: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_W: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some heads of one token through its share of the tiles of rows, counted across the sources.

    With one split, `parts` is None and the result goes straight to `out`.
    """
    TILES: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    pdl_wait(PDL)
    token, split = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(1)
    heads, columns = tl.program_id(0) % TILES * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_W)[None, :]
    extents, tiles = (), 0
    for i in tl.static_range(len(sources)):
        extents += (_extent(sources[i], token),)
        tiles += tl.cdiv(tl.maximum(extents[i][2] - extents[i][1], 0), BLOCK_K)
    share = tl.cdiv(tiles, tl.num_programs(1))

    safe_heads = tl.minimum(heads, HEADS - 1)
    queries = load_columns(q[0] + token * q[1] + safe_heads[:, None] * q[2], columns, WIDTH, WIDTH == BLOCK_W)
    if EPS is not None:
        wide = queries.to(tl.float32)
        queries = (wide * tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + EPS)[:, None]).to(DTYPE)
    queries = _rotated(queries, token, before)

    row_max, row_sum = tl.full((BLOCK_H,), -1e38, tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    if sinks is not None:  # the first split has them
        row_max = tl.maximum(tl.load(sinks + safe_heads).to(tl.float32) * LOG2_E, row_max)
        row_max = tl.where(split == 0, row_max, -1e38)
        row_sum = tl.where(row_max > -1e38, 1.0, 0.0)
    total, first = tl.zeros((BLOCK_H, BLOCK_W), tl.float32), split * share
    for i in tl.static_range(len(sources)):
        own_tiles = tl.cdiv(tl.maximum(extents[i][2] - extents[i][1], 0), BLOCK_K)
        for tile in tl.range(tl.maximum(first, 0), tl.minimum(first + share, own_tiles), num_stages=STAGES):
            at = extents[i][1] + tile * BLOCK_K + tl.arange(0, BLOCK_K)
            pointers, real = _row_pointers(sources[i], extents[i][0], at, extents[i][2])
            rows = widened(load_rows(pointers, real[:, None], columns, WIDTH, WIDTH == BLOCK_W))
            rows = rows if rows.dtype == DTYPE else rows.to(tl.float32).to(DTYPE)
            scores = tl.where(real[None, :], tl.dot(queries, tl.trans(rows)) * (scale * LOG2_E), -float("inf"))
            higher = tl.maximum(row_max, tl.max(scores, 1))
            shares, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(row_max - higher)
            row_max, row_sum = higher, row_sum * rescale + tl.sum(shares, 1)
            total = tl.dot(shares.to(DTYPE), rows, total * rescale[:, None])
        first -= own_tiles

    result = (total / tl.maximum(row_sum, 1e-30)[:, None]).to(DTYPE)
    if parts is None:
        _store_heads(result, out, after, token, tokens, heads, HEADS, WIDTH)
    else:
        place = (token * HEADS + heads) * tl.num_programs(1) + split
        tl.store(parts + place[:, None] * WIDTH + columns, result, (heads < HEADS)[:, None] & (columns < WIDTH))
        tl.store(lse + place, row_max + tl.log2(row_sum), heads < HEADS)


@triton.jit(do_not_specialize=["tokens", "splits"])
def _combine_jointly(
    parts: tl.tensor,
    lse: tl.tensor,
    after: tl.tuple,
    out: tl.tuple,
    tokens: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_W: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, own, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_W)[None, :]
    sizes = tl.load(lse + row * splits + own, own < splits, -float("inf"))  # base 2
    inside = (own < splits)[:, None] & (columns < WIDTH)
    values = tl.load(parts + (row * splits + own)[:, None] * WIDTH + columns, inside, 0.0)
    shares = tl.exp2(sizes - tl.maximum(tl.max(sizes), -1e38))
    total = tl.sum(values.to(tl.float32) * shares[:, None], 0) / tl.maximum(tl.sum(shares), 1e-30)
    head = (row % HEADS).to(tl.int32) + tl.arange(0, 1)
    _store_heads(total[None, :].to(values.dtype), out, after, row // HEADS, tokens, head, HEADS, WIDTH)


def joint_attention(
    q: Tensor, sources: tuple[CacheRows, ...], scale: float, sinks: Tensor | None, around: AroundAttention
) -> Tensor | Activations:
    q, (tokens, heads, width) = dense_rows(q), q.shape
    settings = tuning.joint_attention(tokens, heads, width, [source.count for source in sources], abilities().hopper)
    splits, sizes = settings.pop("splits"), {"HEADS": heads, "WIDTH": width, "BLOCK_W": power_of_two(width, 16)}
    out = (
        Activations.empty(q, tokens, heads * width, q.dtype)
        if around.quantize
        else q.new_empty((tokens, heads * width))
    )
    parts = lse = None
    if splits > 1:
        parts = q.new_empty((tokens, heads, splits, width))
        lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    after, results = rotation_args(around.after), activation_args(out)
    launch(
        _attend_jointly,
        (tokens * cdiv(heads, settings["BLOCK_H"]), splits),
        (q, *q.stride()[:2]),
        tuple(map(_source, sources)),
        None if sinks is None else sinks.contiguous(),
        rotation_args(around.before),
        *(after, results, parts, lse, scale, tokens),
        EPS=around.eps,
        STAGES=settings["num_stages"],
        **sizes | settings,
    )
    if splits > 1:
        arguments = parts, lse, after, results, tokens, splits
        launch(_combine_jointly, (tokens * heads,), *arguments, BLOCK_S=power_of_two(splits), num_warps=4, **sizes)
    return out if isinstance(out, Activations) else out.view(q.shape)


@triton.jit
def _pool(
    wanted: tl.tensor,
    source: tl.tuple,
    runs: tl.tuple,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A run is (bias, its row stride, rows, the first column of values, that of gates)."""
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    total, weight = tl.zeros((BLOCK_C,), tl.float32), tl.full((BLOCK_C,), 1.0, tl.float32)
    own, start, end = _extent(source, token)
    if tl.load(wanted + token) >= 0:
        largest, weight = tl.full((BLOCK_C,), -1e38, tl.float32), tl.zeros((BLOCK_C,), tl.float32)
        for i in tl.static_range(len(runs)):
            for first in range(0, runs[i][2], BLOCK_R):
                rows = first + tl.arange(0, BLOCK_R)
                pointers, real = _row_pointers(source, own, start + rows, tl.minimum(end, start + runs[i][2]))
                inside = real[:, None] & (columns < WIDTH)[None, :]
                values = tl.load(pointers + runs[i][3] + columns[None, :], inside, 0.0).to(tl.float32)
                gates = tl.load(pointers + runs[i][4] + columns[None, :], inside, -float("inf")).to(tl.float32)
                gates += tl.load(runs[i][0] + rows[:, None] * runs[i][1] + columns[None, :], inside, 0.0)
                higher = tl.maximum(largest, tl.max(gates, 0))
                shares, rescale = tl.exp(gates - higher[None, :]), tl.exp(largest - higher)
                total, weight = total * rescale + tl.sum(values * shares, 0), weight * rescale + tl.sum(shares, 0)
                largest = higher
            start += runs[i][2]
    tl.store(out + token * WIDTH + columns, total / weight, columns < WIDTH)


def softmax_pool(wanted: Tensor, rows: CacheRows, runs: tuple[PooledRun, ...]) -> Tensor:
    tokens, width = len(wanted), runs[0].bias.shape[1]
    out = wanted.new_empty((tokens, width), dtype=torch.float32)
    biases = [dense_rows(run.bias) for run in runs]
    described = tuple(
        (bias, bias.stride(0), *map(constant, (len(bias), run.values, run.gates))) for run, bias in zip(runs, biases)
    )
    block_rows = power_of_two(max(map(len, biases)), 2, 128)
    block_columns = power_of_two(width, 16, max(32, 2048 // block_rows))
    sizes = {"WIDTH": width, "BLOCK_R": block_rows, "BLOCK_C": block_columns}
    launch(_pool, (tokens, cdiv(width, block_columns)), wanted.contiguous(), _source(rows), described, out, **sizes)
    return out
