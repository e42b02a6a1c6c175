"""Attention over several caches. It finds each token's rows in the block table by itself."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import FP8, Activations, cdiv
from ....ops.cache_rows import AroundAttention, CacheRows
from ...tuning import attention_rules, power_of_two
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


def source_args(rows: CacheRows) -> tuple[Any, ...]:
    """(cache, each token's slots), or (cache, block table, context)."""
    data, layout = rows.cache
    data = data.view(FP8) if layout.coded else data
    scale_bytes = layout.scale_bytes  # of fp8_scaled, which keeps them after a page's rows
    cache = data, *map(constant, (data.stride(0), layout.row_size - scale_bytes, layout.page_size))
    cache += constant(layout.coded), constant(scale_bytes)
    if rows.context is None:
        assert rows.slots is not None
        return cache, _index(rows.slots)
    table, requests, positions = rows.context
    return cache, _index(table), (requests.contiguous(), positions.contiguous(), constant(rows.window or 0))


@triton.jit
def extent_of(source: tl.tuple, token: tl.tensor) -> tl.tuple:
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
def row_pointers(source: tl.tuple, own: tl.tensor, at: tl.tensor, end: tl.tensor) -> tl.tuple:
    """For the entries `at` of a token: their rows [n, 1], their exponents [n, 1], and which of those exist."""
    cache, real = source[0], (at >= 0) & (at < end)
    if len(source) == 2:
        slots = tl.load(own + at, real, -1)
        pages, offsets, real = slots // cache[3], slots % cache[3], slots >= 0
    else:
        pages, offsets = tl.load(own + at // cache[3], real, 0), at % cache[3]
    page = cache[0] + pages.to(tl.int64) * cache[1]
    return (page + offsets * cache[2])[:, None], (page + cache[3] * cache[2] + offsets * cache[5])[:, None], real


@triton.jit
def _scaled_rows(
    rows: tl.tensor,
    exponents: tl.tensor,
    real: tl.tensor,
    CODED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Rows in fp8_scaled, as float32 [n, BLOCK]."""
    SPAN: tl.constexpr = min(64, BLOCK)
    columns, groups = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK // SPAN)[None, :]
    codes = widened(load_rows(rows, real, columns, CODED, False)).to(tl.float32)
    powers = tl.load(exponents.to(tl.pointer_type(tl.uint8)) + groups, real & (groups * 64 < CODED), 0)
    scales = (powers.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    values = tl.reshape(tl.reshape(codes, (codes.shape[0], BLOCK // SPAN, SPAN)) * scales[:, :, None], codes.shape)
    tail = (rows - CODED).to(tl.pointer_type(tl.bfloat16)) + columns
    return values + tl.load(tail, real & (columns >= CODED) & (columns < WIDTH), 0.0).to(tl.float32)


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
        extents += (extent_of(sources[i], token),)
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
            pointers, exponents, real = row_pointers(sources[i], extents[i][0], at, extents[i][2])
            if sources[i][0][5] > 0:
                rows = _scaled_rows(pointers, exponents, real[:, None], sources[i][0][4], WIDTH, BLOCK_W)
            else:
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
    settings = attention_rules.joint_attention(
        tokens, heads, width, [source.count for source in sources], abilities().hopper
    )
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
        tuple(map(source_args, sources)),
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
