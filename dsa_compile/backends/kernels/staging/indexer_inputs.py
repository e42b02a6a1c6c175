"""Queries and keys in the form that vendors' indexer kernels take."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import FP8, cdiv
from ....ops.indexer import Queries
from ..attention.runs import Runs
from ..common import dense_rows, launch, pdl_wait
from ..fp4 import to_mxfp4
from ..indexer.scores import load_queries, query_args

PROGRAMS_OF_A_RUN = 64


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


@triton.jit(do_not_specialize=["table_stride"])
def _gather_keys(
    cache: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    requests: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    PAGE: tl.constexpr,
    WORDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The programs of a run share out its pages."""
    pdl_wait(PDL)
    run, rows, words = tl.program_id(0), tl.arange(0, PAGE), tl.arange(0, WORDS)[None, :]
    first = tl.load(bounds + 2 * run + 1).to(tl.int64)
    count = tl.load(bounds + 2 * run + 2) - tl.load(bounds + 2 * run + 1)
    pages = table + tl.load(requests + run, count > 0, 0).to(tl.int64) * table_stride
    for number in range(tl.program_id(1), tl.cdiv(count, PAGE), tl.num_programs(1)):
        page = cache + tl.load(pages + number).to(tl.int64) * (PAGE * (WORDS + 1))
        seen = number * PAGE + rows
        codes = tl.load(page + rows[:, None] * WORDS + words)
        tl.store(keys + (first + seen)[:, None] * WORDS + words, codes, (seen < count)[:, None])
        tl.store(scales + first + seen, tl.load(page + PAGE * WORDS + rows), seen < count)


def gathered_keys(cache: Pages, table: Tensor, runs: Runs, room: int) -> tuple[Tensor, Tensor]:
    """The keys [room, bytes] and scales [room] of the runs' contexts, one after another. The rest is uninitialised."""
    layout, words, table = cache.layout, cache.data.view(torch.int32), dense_rows(table)
    sizes = {"PAGE": layout.page_size, "WORDS": layout.row_size // 4 - 1}
    keys, scales = words.new_empty((room, sizes["WORDS"])), words.new_empty(room)
    grid = len(runs.requests), PROGRAMS_OF_A_RUN
    launch(_gather_keys, grid, words, table, table.stride(0), runs.requests, runs.keys, keys, scales, **sizes)
    if layout.kind == "fp4_keys":
        return keys.view(torch.int8), scales
    return keys.view(FP8), scales if layout.kind == "fp8_keys_mx" else scales.view(torch.float32)


@triton.jit(do_not_specialize=["count", "sequences", "halvings", "room"])
def _key_ranges(
    token_bounds: tl.tensor,
    key_bounds: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    positions_outside: tl.tensor,
    count: tl.tensor,
    sequences: tl.tensor,
    halvings: tl.tensor,
    room: tl.tensor,
    KEPT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    inside = at < count
    sequence = tl.zeros((128,), tl.int32)  # the last one that starts at or before the token, found bit by bit
    for i in range(halvings):
        further = sequence + (1 << (halvings - 1 - i))
        first = tl.load(token_bounds + further, inside & (further < sequences), count)
        sequence = tl.where(inside & (first <= at), further, sequence)
    in_run, position = sequence % 2 == 1, tl.load(positions + at, inside, 0)
    start = tl.minimum(tl.load(key_bounds + sequence), room - 1)
    tl.store(starts + at, start, inside)
    tl.store(ends + at, start + tl.where(in_run & (position >= KEPT), position + 1, 1), inside)
    tl.store(positions_outside + at, tl.where(in_run, 0, position), inside)


def key_ranges(positions: Tensor, runs: Runs, room: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each token's keys start and end among the gathered ones, and its position if it is in no run, or else 0.

    A token in no run, or one that sees at most `k` keys and so needs no scores, gets one key next to its neighbours'.
    """
    count, sequences = len(positions), len(runs.tokens)
    starts, ends = (torch.empty_like(positions, dtype=torch.int32) for _ in range(2))
    results = starts, ends, torch.empty_like(positions)
    sizes = count, sequences, sequences.bit_length(), room
    launch(_key_ranges, (cdiv(count, 128),), runs.tokens, runs.keys, positions, *results, *sizes, KEPT=k)
    return results
