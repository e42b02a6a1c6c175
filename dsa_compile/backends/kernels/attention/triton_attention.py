"""Latent attention. Each program takes some heads of one token through one split of its rows."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import FP8, cdiv
from ....ops.attention import Selected
from ....ops.dense import Visible
from ....ops.formula import IDENTITY
from ... import tuning
from ...codegen import triton_function
from ...launches import SplitKV
from ...tuning import attention_rules, power_of_two
from ..common import abilities, dense_rows, launch, load_columns, pdl_wait, widened
from .heads import combine_splits

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _rows(
    table: tl.tuple, slots: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Unselected rows are never read, so whatever they hold cannot reach a result."""
    columns = FIRST + tl.arange(0, BLOCK)[None, :]
    inside = slots[:, None] >= 0 if FIRST + BLOCK <= WIDTH else (slots[:, None] >= 0) & (columns < WIDTH)
    zeros = tl.zeros((1, 1), tl.float32).to(table[0].dtype.element_ty)
    return tl.load(table[0] + slots[:, None] * table[1] + columns, inside, zeros)


@triton.jit
def _as(rows: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return rows if rows.dtype == DTYPE else rows.to(tl.float32).to(DTYPE)


@triton.jit
def _latents(
    latent: tl.tuple, scales: tl.tuple, slots: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """One group of 128 columns. All of a row at once would not fit in registers."""
    rows = widened(_rows(latent, slots, GROUP * 128, WIDTH, 128))
    if scales is not None:
        rows = rows.to(tl.float32) * tl.load(scales[0] + slots * scales[1] + GROUP, slots >= 0, 0.0)[:, None]
    return _as(rows, DTYPE)


@triton.jit(do_not_specialize=["count", "per_split", "stride"])
def _attend(
    q: tl.tuple,
    latent: tl.tuple,
    scales: tl.tuple,
    tail: tl.tuple,
    selection: tl.tensor,
    context: tl.tuple,
    bias: tl.tuple,
    bias_peak: tl.tensor,
    sinks: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    per_split: tl.tensor,
    stride: tl.tensor,
    PAGE: tl.constexpr,
    SCORE_MOD: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    TAIL: tl.constexpr,
    GAIN: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`selection` has each token's slots. With a `context` of requests and positions, it is the block table."""
    TILES: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    pdl_wait(PDL)
    token, split = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(1)
    heads = tl.program_id(0) % TILES * BLOCK_H + tl.arange(0, BLOCK_H)
    queries = q[0] + token * q[1] + tl.minimum(heads, HEADS - 1)[:, None] * q[2]
    GROUPS: tl.constexpr = (VALUE + 127) // 128
    q_latent, totals = (), ()
    for g in tl.static_range(GROUPS):
        q_latent += (load_columns(queries, g * 128 + tl.arange(0, 128)[None, :], VALUE, VALUE % 128 == 0),)
        totals += (tl.zeros((BLOCK_H, 128), tl.float32),)
    if TAIL > 0:
        q_tail = load_columns(queries + VALUE, tl.arange(0, BLOCK_TAIL)[None, :], TAIL, TAIL == BLOCK_TAIL)
    row_max, row_sum = tl.full((BLOCK_H,), -1e38, tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    peak = 0.0
    if bias_peak is not None and sinks is None:  # beside a sink, rows under such a bias have no weight anyway
        peak = tl.load(bias_peak + token)
        peak = tl.where(peak == -float("inf"), 0.0, peak)
    if sinks is not None:  # the first split has them
        own_sinks = tl.load(sinks[0] + token * sinks[1] + tl.minimum(heads, HEADS - 1))
        row_max = tl.maximum(row_max, own_sinks.to(tl.float32) * LOG2_E)
        row_max = tl.where(split == 0, row_max, -1e38)
        row_sum = tl.where(row_max > -1e38, 1.0, 0.0)
    if context is None:
        selection += token * stride
    else:
        selection += tl.load(context[0] + token).to(tl.int64) * stride
        count = tl.minimum(tl.maximum(tl.load(context[1] + token) + 1, 0), count).to(tl.int32)
        per_split = tl.cdiv(tl.cdiv(count, BLOCK_K), tl.num_programs(1)) * BLOCK_K
    for first in tl.range(0, per_split, BLOCK_K, num_stages=STAGES):
        picks = split * per_split + first + tl.arange(0, BLOCK_K)
        if context is None:
            slots = tl.load(selection + picks, picks < count, -1).to(tl.int64)
        else:
            pages = tl.load(selection + picks // PAGE, picks < count, 0).to(tl.int64)
            slots = tl.where(picks < count, pages * PAGE + picks % PAGE, -1)
        scores = tl.zeros((BLOCK_H, BLOCK_K), tl.float32)
        rows = ()
        for g in tl.static_range(GROUPS):
            rows += (_latents(latent, scales, slots, g, VALUE, DTYPE),)
            scores = tl.dot(q_latent[g], tl.trans(rows[g]), scores)
        if TAIL > 0:
            scores = tl.dot(q_tail, tl.trans(_as(widened(_rows(tail, slots, 0, TAIL, BLOCK_TAIL)), DTYPE)), scores)
        offset = tl.where(slots >= 0, 0.0, -float("inf"))
        scores = SCORE_MOD((scores * scale,), True)[0]
        if bias is not None:  # a large one rounds the scores away, as it does in the source
            scores = scores + tl.load(bias[0] + token * bias[1] + picks, slots >= 0, -float("inf"))[None, :] - peak
        scores = scores * LOG2_E + offset[None, :]
        higher = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(row_max - higher)
        row_max, row_sum = higher, row_sum * rescale + tl.sum(probs, 1)
        updated = ()
        for g in tl.static_range(GROUPS):
            updated += (tl.dot(probs.to(DTYPE), rows[g], totals[g] * rescale[:, None]),)
        totals = updated
    at = (token * HEADS + heads) * tl.num_programs(1) + split
    for g in tl.static_range(GROUPS):
        columns = g * 128 + tl.arange(0, 128)[None, :]
        inside = (heads < HEADS)[:, None] & (columns < VALUE)
        tl.store(out + at[:, None] * VALUE + columns, totals[g] * (GAIN / tl.maximum(row_sum, 1e-30))[:, None], inside)
    tl.store(lse + at, row_max + tl.log2(row_sum), heads < HEADS)


def _tables(cache: Pages, tail: Pages | None, value_width: int) -> list[tuple[Tensor, int] | None]:
    """The latent, scale and tail columns of every row, each as (first row, row stride)."""
    rows = dense_rows(cache.data.flatten(0, 1))
    parts: list[Tensor | None]
    if cache.layout.kind != "fp8_latent":
        rows = rows.view(FP8) if cache.layout.coded else rows
        parts = [rows, None, dense_rows(tail.data.flatten(0, 1)) if tail else rows[:, value_width:]]
    else:
        fields = cache.layout.fields(rows)
        parts = [field.view(dtype) for field, dtype in zip(fields, (FP8, torch.float32, torch.bfloat16))]
    return [None if part is None or part.shape[1] == 0 else (part, part.stride(0)) for part in parts]


def _run(q: Tensor, selected: Selected, scale: float, combine: bool, context: Any = None) -> Tensor | SplitKV:
    q, slots, width = dense_rows(q), dense_rows(selected.slots), selected.value_width
    page_size = selected.cache.layout.page_size if context else 1
    (tokens, heads, full), count = q.shape, slots.shape[1] * page_size
    settings = attention_rules.attention(tokens, heads, full, abilities().hopper)
    per_split = cdiv(cdiv(count, settings["BLOCK_K"]), settings["splits"]) * settings["BLOCK_K"]
    per_split = max(attention_rules.SEGMENT_ROWS, settings["BLOCK_K"]) if tuning.is_invariant() else per_split
    most = settings.pop("splits")
    splits = most if context else cdiv(count, per_split)
    out = q.new_empty((tokens, heads, splits, width))
    lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
    bias = None if selected.bias is None else dense_rows(selected.bias)
    score_mod, sinks = selected.softmax or (IDENTITY, None)
    gain = 0.5 if selected.cache.layout.fnuz else 1.0  # its bytes are read as e4m3fn, which doubles them
    launch(
        _attend,
        (tokens * cdiv(heads, settings["BLOCK_H"]), splits),
        (q, *q.stride()[:2]),
        *_tables(selected.cache, selected.tail, width),
        slots,
        context,
        None if bias is None else (bias, bias.stride(0)),
        None if selected.bias_peak is None else selected.bias_peak.contiguous(),
        None if sinks is None else (sinks.contiguous(), heads if sinks.ndim == 2 else 0),
        out,
        lse,
        scale * gain,
        count,
        per_split,
        slots.stride(0),
        PAGE=page_size,
        SCORE_MOD=triton_function(score_mod),
        HEADS=heads,
        VALUE=width,
        TAIL=full - width,
        GAIN=gain,
        BLOCK_TAIL=power_of_two(full - width, 16),
        STAGES=settings["num_stages"],
        **settings,
    )
    return combine_splits(SplitKV(out, lse)) if combine else SplitKV(out, lse)


def sparse_mla(q: Tensor, selected: Selected, scale: float, *, combine: bool = True) -> Tensor | SplitKV:
    return _run(q, selected, scale, combine)


def dense_mla(
    q: Tensor, visible: Visible, scale: float, *, combine: bool = True, fills: bool = True
) -> Tensor | SplitKV:
    """A token that sees no row gets zeros, even if `fills` is False, which says that nothing reads them."""
    table, *where = visible.context
    selected = Selected(visible.cache, table, visible.value_width, softmax=visible.softmax)
    return _run(q, selected, scale, combine, tuple(t.contiguous() for t in where))


@triton.jit(do_not_specialize=["count"])
def _mark(slots: tl.tensor, marks: tl.tensor, count: tl.tensor, RUN: tl.constexpr, PDL: tl.constexpr) -> None:
    """Scattered stores are slow. Few programs run at once, so nearly all slots find their run marked already."""
    pdl_wait(PDL)
    for first in range(tl.program_id(0).to(tl.int64) * 1024, count, tl.num_programs(0) * 1024):
        at = first + tl.arange(0, 1024)
        chosen = tl.load(slots + at, at < count, -1)
        tl.store(marks + chosen // RUN, 1, tl.load(marks + chosen // RUN, chosen >= 0, 1) == 0)


@triton.jit(do_not_specialize=["count"])
def _expand(
    latent: tl.tuple,
    scales: tl.tuple,
    tail: tl.tuple,
    marks: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    VALUE: tl.constexpr,
    TAIL: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    if tl.load(marks + tl.program_id(0) // (RUN // 8)):
        slots = tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8)
        real, target = (slots < count)[:, None], out + slots[:, None] * (VALUE + TAIL)
        slots = tl.where(slots < count, slots, -1)
        for g in tl.static_range(VALUE // 128):
            values = _latents(latent, scales, slots, g, VALUE, tl.bfloat16)
            tl.store(target + g * 128 + tl.arange(0, 128)[None, :], values, real)
        tl.store(target + VALUE + tl.arange(0, TAIL)[None, :], _rows(tail, slots, 0, TAIL, TAIL), real)


def as_bfloat16(cache: Pages, slots: Tensor) -> Tensor:
    """An `fp8_latent` cache as [rows, width], filled in around `slots` alone.

    The rest is not read: an engine may reserve more addresses for a cache than it has mapped.
    """
    layout, count = cache.layout, cache.data.shape[0] * cache.layout.page_size
    out, run = cache.data.new_empty((count, layout.width), dtype=torch.bfloat16), max(8, math.gcd(layout.page_size, 64))
    marks, programs = cache.data.new_zeros(cdiv(count, run)), min(cdiv(slots.numel(), 1024), 4 * tuning.processors())
    launch(_mark, (programs,), slots.contiguous(), marks, slots.numel(), RUN=run, num_warps=8)
    tables = _tables(cache, None, layout.coded)
    launch(_expand, (cdiv(count, 8),), *tables, marks, out, count, VALUE=layout.coded, TAIL=layout.tail, RUN=run)
    return out
