"""`block_indexer` on any kernel for `indexer`: small launches between its scores and its top-k do the rest."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import cdiv
from ....ops.block_indexer import Blocks
from ....ops.indexer import Context, Queries, Select
from ...tuning import power_of_two
from ..common import dense_rows, launch, pdl_wait

TILE = 4096  # scores that a program takes at a time
TOKENS = 256  # whose last blocks a program finds
PROGRAMS = 64  # that share the rows of a few tokens


@triton.jit(do_not_specialize=["tokens", "length"])
def _last_blocks(
    positions: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A top-k takes all of a row of k entries, whatever they hold. So a shorter row is just declared that long."""
    pdl_wait(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    last = tl.minimum(tl.load(positions + at, at < tokens, 0), length - 1)
    tl.store(out + at, tl.maximum(tl.maximum(last, 0) // SIZE, COUNT - 1), at < tokens)


@triton.jit(do_not_specialize=["stride", "out_stride", "length"])
def _block_peaks(
    scores: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    last = tl.minimum(tl.load(positions + token), length - 1).to(tl.int32)
    newest = tl.maximum(last, 0) // SIZE
    if newest >= COUNT:
        for first in range(tl.program_id(1) * BLOCK_B, newest + 1, tl.num_programs(1) * BLOCK_B):
            blocks, within = first + tl.arange(0, BLOCK_B), tl.arange(0, BLOCK_R)[None, :]
            rows = blocks[:, None] * SIZE + within
            tile = tl.load(scores + token * stride + rows, (within < SIZE) & (rows <= last), -float("inf"))
            peaks = tl.where(blocks == newest, float("inf"), tl.max(tile, 1))
            tl.store(out + token * out_stride + blocks, peaks, blocks <= newest)


@triton.jit(do_not_specialize=["stride", "out_stride", "length"])
def _keep_blocks(
    scores: tl.tensor,
    positions: tl.tensor,
    kept: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program fills its run of a row with -inf, and then copies those of the kept scores that lie in that run."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    seen = tl.minimum(tl.load(positions + token) + 1, length).to(tl.int32)
    share = tl.cdiv(seen, tl.num_programs(1))
    start = tl.program_id(1) * share
    end = tl.minimum(start + share, seen)
    for first in range(start, end, BLOCK_B * BLOCK_R):
        at = first + tl.arange(0, BLOCK_B * BLOCK_R)
        tl.store(out + token * out_stride + at, -float("inf"), at < end)
    tl.debug_barrier()
    for first in tl.static_range(0, COUNT, BLOCK_B):
        entries, within = first + tl.arange(0, BLOCK_B), tl.arange(0, BLOCK_R)[None, :]
        rows = tl.load(kept + token * COUNT + entries, entries < COUNT, -1).to(tl.int32)[:, None] * SIZE + within
        is_own = (within < SIZE) & (rows >= start) & (rows < end)
        tl.store(out + token * out_stride + rows, tl.load(scores + token * stride + rows, is_own), is_own)


def _aligned_rows(like: Tensor, width: int) -> Tensor:
    return like.new_empty((len(like), cdiv(width, 16) * 16))[:, :width]


def _run(kernel: object, scores: Tensor, positions: Tensor, *more: Tensor, out: Tensor, size: int, count: int) -> None:
    (tokens, length), rows = scores.shape, power_of_two(size)
    splits = max(1, min(PROGRAMS // tokens, cdiv(length, TILE)))
    sizes = {"SIZE": size, "COUNT": count, "BLOCK_R": rows, "BLOCK_B": max(1, TILE // rows)}
    strides = scores.stride(0), out.stride(0)
    launch(kernel, (tokens, splits), scores, positions.contiguous(), *more, *strides, length, **sizes, num_warps=8)


def _best_blocks(scores: Tensor, context: Context, page_size: int, blocks: Blocks, select: Select) -> Tensor:
    """A top-k reads its positions before it waits for the kernel ahead, so an earlier one must write them."""
    (tokens, length), positions = scores.shape, context.positions.contiguous()
    peaks, last = _aligned_rows(scores, cdiv(length, blocks.size)), torch.empty_like(positions)
    sizes = {"SIZE": blocks.size, "COUNT": blocks.count, "BLOCK": TOKENS}
    launch(_last_blocks, (cdiv(tokens, TOKENS),), positions, last, tokens, length, **sizes)
    _run(_block_peaks, scores, positions, peaks, out=peaks, size=blocks.size, count=blocks.count)
    return select(peaks, context._replace(positions=last), page_size, blocks.count)[0]


def _within(scores: Tensor, context: Context, kept: Tensor, size: int) -> Tensor:
    out = _aligned_rows(scores, scores.shape[1])
    _run(_keep_blocks, scores, context.positions, kept.contiguous(), out, out=out, size=size, count=kept.shape[1])
    return out


def by_blocks(
    indexer: Callable[..., tuple[Tensor, Tensor]],
    queries: Queries,
    cache: Pages,
    context: Context,
    k: int,
    blocks: Blocks,
    *,
    select: Select,
) -> tuple[Tensor, ...]:
    """An `indexer` calls `select` on each chunk of its tokens, in order."""
    chosen, done = [], 0

    def select_by_blocks(scores: Tensor, part: Context, page_size: int, k: int) -> tuple[Tensor, Tensor]:
        nonlocal done
        scores, rows = dense_rows(scores), slice(done, done + len(scores))
        done = rows.stop
        if blocks.within is not None:
            scores = _within(scores, part, blocks.within[rows], blocks.size)
        if blocks.count:
            chosen.append(_best_blocks(scores, part, page_size, blocks, select))
        return select(scores, part, page_size, k)

    selected = indexer(queries, cache, context, k, select=select_by_blocks)
    return (*selected, torch.cat(chosen) if len(chosen) > 1 else chosen[0]) if chosen else selected
