"""Choose each token's experts, and group the choices by expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.experts import Routing
from ....ops.formula import IDENTITY, SIGMOID
from ...codegen import triton_function
from ...launches import Partial
from ...tuning import bucket, power_of_two
from ...tuning.expert_rules import SORTED_AT_ONCE, placed_picks
from ..common import dense_rows, launch, pdl_wait, prefetch
from ..indexer.triton_topk import ordered


@triton.jit
def _best(keys: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The first index of the largest key. Two plain reductions are each one instruction a warp, unlike argmax."""
    return tl.min(tl.where(keys == tl.max(keys), index, 1 << 30))


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    split_stride: tl.tensor,
    token_stride: tl.tensor,
    SCORING: tl.constexpr,
    WEIGHTING: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT: tl.constexpr,
    RANKED_BY: tl.constexpr,
    K: tl.constexpr,
    SCALE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_E: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Choices are made on integer keys, so even NaN scores give distinct, valid experts."""
    GONE: tl.constexpr = -(2**31)
    if PDL and bias is not None:
        prefetch(bias + tl.arange(0, 1), True, GROUPS * SIZE * 4)
    pdl_wait(PDL)
    token, groups, members = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_E)[None, :]
    index, real = groups[:, None] * SIZE + members, (groups[:, None] < GROUPS) & (members < SIZE)
    total = tl.zeros((BLOCK_G, BLOCK_E), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(logits + split * split_stride + token * token_stride + index, real, 0.0)
    scores = SCORING((total,), real)[0]
    choice = tl.where(real, scores if bias is None else scores + tl.load(bias + index, real, 0.0), -float("inf"))
    if KEPT < GROUPS:
        rest = tl.where(choice != choice, float("inf"), choice)  # a NaN lifts its group, and tl.max would skip it
        best = tl.max(rest, 1)
        ranks = best
        for _ in tl.static_range(1, RANKED_BY):
            at = tl.min(tl.where(rest == best[:, None], members, BLOCK_E), 1)
            rest = tl.where(members == at[:, None], -float("inf"), rest)
            best = tl.max(rest, 1)
            ranks += best
        ranks = tl.where(groups < GROUPS, ordered(ranks), GONE)
        for _ in range(KEPT):
            ranks = tl.where(groups == _best(ranks, groups), GONE, ranks)
        choice = tl.where(ranks[:, None] == GONE, choice, -float("inf"))
    keys = tl.where(real, ordered(choice), GONE)
    place = tl.full((BLOCK_G, BLOCK_E), -1, tl.int32)
    for i in range(K):
        winner = real & (index == _best(keys, index))
        keys, place = tl.where(winner, GONE, keys), tl.where(winner, i, place)
    scores = WEIGHTING((scores,), place >= 0)[0]
    if NORMALIZE:
        scores /= tl.sum(tl.where(place >= 0, scores, 0.0)) + EPS
    tl.store(weights + token * K + place, scores * SCALE, place >= 0)
    tl.store(experts + token * K + place, index, place >= 0)


def route(given: Tensor | Partial, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = dense_rows(given.parts if isinstance(given, Partial) else given[None])
    (splits, tokens, count), k = logits.shape, routing.k
    groups = routing.groups if routing.kept_groups < routing.groups else 1
    weights, experts = logits.new_empty((tokens, k)), logits.new_empty((tokens, k), dtype=torch.int64)
    launch(
        _route,
        (tokens,),
        logits,
        None if bias is None else bias.contiguous(),
        weights,
        experts,
        *logits.stride()[:2],
        SCORING=triton_function(routing.scoring or SIGMOID),
        WEIGHTING=triton_function(routing.weighting or IDENTITY),
        SPLITS=splits,
        GROUPS=groups,
        SIZE=count // groups,
        KEPT=routing.kept_groups,
        RANKED_BY=routing.ranked_by,
        K=k,
        SCALE=routing.scale,
        NORMALIZE=routing.normalize,
        EPS=routing.eps,
        BLOCK_G=power_of_two(groups),
        BLOCK_E=power_of_two(count // groups),
        num_warps=power_of_two(count // 512, 1, 8),
    )
    return weights, experts


class Groups(NamedTuple):
    """Picks (token * k + choice) in rows sorted by expert, each expert's run padded to whole tiles.

    A pick of weight 0 gets no row: that is how a model leaves an expert to another device.
    """

    picks: Tensor  # [rows], -1 on padding
    rows: Tensor  # [picks], the inverse
    experts: Tensor  # [tiles], -1 past the last
    ends: Tensor  # [experts], the row after each one's last pick


@triton.jit
def experts_at(choices: tl.tuple, at: tl.tensor, real: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """From (experts, weights); -1 for a pick that is not `real` or has no weight."""
    ids, weights = tl.load(choices[0] + at, real, 0).to(tl.int32), tl.load(choices[1] + at, real, 0.0)
    return tl.where(weights.to(tl.float32) != 0, tl.where(ids < 0, ids + EXPERTS, ids), -1)


@triton.jit
def _histogram(
    choices: tl.tuple, at: tl.tensor, real: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr
) -> tl.tensor:
    ids = experts_at(choices, at, real, EXPERTS)
    return tl.histogram(tl.maximum(ids, 0), BINS, ids >= 0)


@triton.jit(do_not_specialize=["count"])
def _count(
    choices: tl.tuple,
    counts: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), _histogram(choices, at, at < count, EXPERTS, BINS))


@triton.jit(do_not_specialize=["count", "tiles"])
def _group(
    choices: tl.tuple,
    counts: tl.tensor,
    picks: tl.tensor,
    rows: tl.tensor,
    tile_experts: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A stable counting sort, of which a program places OWN picks. `counts` has each BLOCK's, if there are several."""
    pdl_wait(PDL)
    program, programs, lanes, bins = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK), tl.arange(0, BINS)
    own, block = program * OWN + tl.arange(0, OWN), program * OWN // BLOCK
    mine, at = experts_at(choices, own, own < count, EXPERTS), block * BLOCK + lanes
    earlier = _histogram(choices, at, at < program * OWN, EXPERTS, BINS)
    if counts is None:
        sizes = _histogram(choices, at, at < count, EXPERTS, BINS)
    else:
        sizes = tl.zeros((BINS,), tl.int32)
        for first in range(0, tl.cdiv(count, BLOCK), 16):
            blocks = first + tl.arange(0, 16)[:, None]
            counted = tl.load(counts + blocks * BINS + bins[None, :], blocks * BLOCK < count, 0)
            sizes, earlier = sizes + tl.sum(counted, 0), earlier + tl.sum(tl.where(blocks < block, counted, 0), 0)
    spans = (sizes + TILE - 1) // TILE
    first_tiles = tl.cumsum(spans, 0) - spans
    places = tl.gather(first_tiles * TILE + earlier, tl.maximum(mine, 0), 0)
    places += tl.sum(((mine[:, None] == mine[None, :]) & (own[None, :] < own[:, None])).to(tl.int32), 1)
    tl.store(picks + places, own, mine >= 0)
    tl.store(rows + own, places, mine >= 0)
    # The programs share out the padding and the tiles.
    tl.store(ends + bins, first_tiles * TILE + sizes, (bins < EXPERTS) & (program == 0))
    for spare in range(program, TILE, programs):
        tl.store(picks + first_tiles * TILE + sizes + spare, -1, sizes + spare < spans * TILE)
    for tile in range(program, tl.max(spans, 0), programs):
        tl.store(tile_experts + first_tiles + tile, bins, tile < spans)
    for first in range(tl.sum(spans, 0) * TILE + program * BLOCK, tiles * TILE, programs * BLOCK):
        unused = first + lanes
        tl.store(picks + unused, -1, unused < tiles * TILE)
        tl.store(tile_experts + unused // TILE, -1, (unused < tiles * TILE) & (unused % TILE == 0))


def group(experts: Tensor, weights: Tensor, count: int, tile: int) -> Groups:
    picks, most = experts.numel(), bucket(len(experts)) * experts.shape[1]
    tiles, choices = min(picks, count + cdiv(picks, tile)), (experts.contiguous(), weights.contiguous())
    out = Groups(*(experts.new_empty(size, dtype=torch.int32) for size in (tiles * tile, picks, tiles, count)))
    block = power_of_two(most, 256) if most <= SORTED_AT_ONCE else 1024
    sizes = {"EXPERTS": count, "BINS": power_of_two(count, 32), "BLOCK": block, "num_warps": max(4, block // 128)}
    counts = None if most <= SORTED_AT_ONCE else out.ends.new_empty((cdiv(picks, block), sizes["BINS"]))
    if counts is not None:
        launch(_count, (len(counts),), choices, counts, picks, **sizes)
    own = placed_picks(most)
    launch(_group, (cdiv(picks, own),), choices, counts, *out, picks, tiles, TILE=tile, OWN=own, **sizes)
    return out
