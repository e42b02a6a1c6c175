"""Queries and keys in the form that vendors' indexer kernels take."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.caches import Pages
from ...formats.fp8 import FP8, cdiv
from ...ops.indexer import Context, Queries
from .common import launch, pdl_wait
from .fp4 import to_mxfp4
from .indexer import load_queries, query_args


@triton.jit
def _prepare(
    queries: tl.tuple,
    rotation: tl.tuple,
    codes: tl.tensor,
    weights: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)
    rows, weight = load_queries(queries, rotation, token + tl.arange(0, 1), heads, WIDTH, WIDTH, codes)
    tl.store(codes + (token * HEADS + heads)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], rows)
    tl.store(weights + token * HEADS + heads, weight)


def quantized_queries(queries: Queries) -> tuple[Tensor, Tensor]:
    """FP8 queries, and float32 weights with every scale folded in, for a vendor's kernel."""
    tokens, heads, width = queries.q.shape
    codes = queries.q.new_empty((tokens, heads, width), dtype=FP8)
    weights = queries.q.new_empty((tokens, heads), dtype=torch.float32)
    launch(_prepare, (tokens,), *query_args(queries), codes, weights, HEADS=heads, WIDTH=width, num_warps=8)
    return codes, weights


@triton.jit
def _prepare_fp4(
    queries: tl.tuple,
    rotation: tl.tuple,
    codes: tl.tensor,
    exponents: tl.tensor,
    weights: tl.tensor,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)
    rows, weight = load_queries(queries, rotation, token + tl.arange(0, 1), heads, 128, 128, None)
    pairs, words = to_mxfp4(rows.to(tl.float32), 128)
    at = token * HEADS + heads
    tl.store(codes + at[:, None] * 64 + tl.arange(0, 64)[None, :], pairs)
    tl.store(exponents + at, words)
    tl.store(weights + at, weight)


def fp4_queries(queries: Queries) -> tuple[Tensor, Tensor, Tensor]:
    """Queries of width 128 in MXFP4, their exponents as one word for each head, and float32 weights."""
    tokens, heads, _ = queries.q.shape
    codes = queries.q.new_empty((tokens, heads, 64), dtype=torch.uint8)
    exponents, weights = (queries.q.new_empty((tokens, heads), dtype=dtype) for dtype in (torch.int32, torch.float32))
    launch(_prepare_fp4, (tokens,), *query_args(queries), codes, exponents, weights, HEADS=heads, num_warps=8)
    return codes.view(torch.int8), exponents, weights


@triton.jit(do_not_specialize=["pages"])
def _gather(
    cache: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    PAGE: tl.constexpr,
    WORDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    at, words, rows = tl.program_id(0).to(tl.int64), tl.arange(0, PAGE * WORDS), tl.arange(0, PAGE)
    page = tl.minimum(tl.maximum(tl.load(table + at), 0), pages - 1)  # entries past a request's end may hold anything
    source = cache + page.to(tl.int64) * (PAGE * (WORDS + 1))
    tl.store(keys + at * (PAGE * WORDS) + words, tl.load(source + words))
    tl.store(scales + at * PAGE + rows, tl.load(source + PAGE * WORDS + rows))


def gathered_keys(cache: Pages, table: Tensor) -> tuple[Tensor, Tensor]:
    """The keys [rows, bytes] and scales [rows] of a table's pages, one request after another."""
    layout, words = cache.layout, cache.data.view(torch.int32)
    rows, sizes = table.numel() * layout.page_size, {"PAGE": layout.page_size, "WORDS": layout.row_size // 4 - 1}
    keys, scales = words.new_empty((rows, sizes["WORDS"])), words.new_empty(rows)
    launch(_gather, (table.numel(),), words, table.contiguous(), keys, scales, len(words), **sizes)
    if layout.kind == "fp4_keys":
        return keys.view(torch.int8), scales
    return keys.view(FP8), scales if layout.kind == "fp8_keys_mx" else scales.view(torch.float32)


@triton.jit(do_not_specialize=["tokens", "length"])
def _ranges(
    requests: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    KEPT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    start, seen = tl.load(requests + at, at < tokens) * length, tl.load(positions + at, at < tokens) + 1
    tl.store(starts + at, start, at < tokens)
    tl.store(ends + at, start + tl.where(seen > KEPT, tl.minimum(seen, length), 1), at < tokens)


def key_ranges(context: Context, length: int, k: int) -> tuple[Tensor, Tensor]:
    """Where each token's keys start and end among the gathered ones, `length` to a request.

    A token that sees at most `k` keys needs no scores, and gets one.
    """
    starts, ends = (torch.empty_like(context.requests, dtype=torch.int32) for _ in range(2))
    launch(_ranges, (cdiv(len(starts), 128),), *context[1:], starts, ends, len(starts), length, KEPT=k)
    return starts, ends
