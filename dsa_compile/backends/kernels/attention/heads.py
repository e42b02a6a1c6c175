"""The per-head GEMMs around attention, on the stored weight. Also the sum of attention's splits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import GROUP, Activations, cdiv
from ....formats.weights import PLAIN, Weight
from ....ops.linear import HeadRows, Projection
from ....ops.rows import Rotation
from ... import tuning
from ...launches import SplitKV
from ...tuning import attention_rules, power_of_two
from ..common import (
    abilities,
    activation_args,
    dense_rows,
    launch,
    load_columns,
    load_rotated,
    load_rows,
    pdl_wait,
    prefetch,
    rotation_args,
    scale_stride,
    separate_roundings,
    to_fp8,
    weight_args,
    weight_tile,
)


@triton.jit(do_not_specialize=["tokens"])
def _absorb(
    q: tl.tuple,
    tail: tl.tuple,
    weight: tl.tuple,
    rotation: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    EARLY: tl.constexpr,
    PRELOAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With EARLY, the inputs are older than the kernel ahead, so only the stores wait for it. With PRELOAD the
    weight is.
    """
    PARTS: tl.constexpr = (COLUMNS + BLOCK_C - 1) // BLOCK_C
    ROW: tl.constexpr = COLUMNS + TAIL
    # Each of a head's programs also rotates a share of the tokens' tails.
    TAIL_T: tl.constexpr = BLOCK_T // PARTS if BLOCK_T % PARTS == 0 else BLOCK_T
    part, head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    if not (EARLY or PRELOAD):
        pdl_wait(PDL)
    chosen = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    safe = tl.minimum(chosen, tokens - 1).to(tl.int64)
    tiles = ()
    for first in tl.static_range(0, SIZE, BLOCK_N):
        rows = head * SHARE + START + tl.minimum(first + tl.arange(0, BLOCK_N), SIZE - 1)
        tiles += (weight_tile(weight, rows, part * BLOCK_C, COLUMNS, BLOCK_C, FORMAT).to(out.dtype.element_ty),)
    if PRELOAD and not EARLY:
        pdl_wait(PDL)
    if PDL and EARLY and FORMAT == "fp8_block":  # the head's other rows are for the value GEMM, which follows
        later = START + SIZE + part + PARTS * tl.arange(0, 64)
        prefetch(weight[0] + (head * SHARE + later) * weight[3], later < SHARE, COLUMNS)
    columns, extra = part * BLOCK_C + tl.arange(0, BLOCK_C)[None, :], tl.arange(0, BLOCK_TAIL)[None, :]
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for i in tl.static_range((SIZE + BLOCK_N - 1) // BLOCK_N):
        inner = i * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        x = load_rows(q[0] + safe * q[1] + head * q[2], chosen < tokens, inner, SIZE, SIZE % BLOCK_N == 0)
        total = tl.dot(x, tiles[i], total)
    if TAIL > 0:
        turned = tl.program_id(1) * BLOCK_T + part * TAIL_T % BLOCK_T + tl.arange(0, TAIL_T)[:, None]
        own = tl.minimum(turned, tokens - 1).to(tl.int64)
        values = load_rotated(tail[0] + own * tail[1] + head * tail[2], own, rotation, TAIL, BLOCK_TAIL)
    if EARLY:
        pdl_wait(PDL)
    tl.store(out + (safe * HEADS + head) * ROW + columns, total, (chosen < tokens) & (columns < COLUMNS))
    if TAIL > 0:
        tl.store(out + (own * HEADS + head) * ROW + COLUMNS + extra, values, (turned < tokens) & (extra < TAIL))


@triton.jit
def _tails(
    tail: tl.tuple,
    rotation: tl.tuple,
    out: tl.tensor,
    HEADS: tl.constexpr,
    TAIL: tl.constexpr,
    ROW: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, extra = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64), tl.arange(0, BLOCK_TAIL)[None, :]
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    rows = tail[0] + token * tail[1] + tl.minimum(heads, HEADS - 1) * tail[2]
    values = load_rotated(rows, token, rotation, TAIL, BLOCK_TAIL)
    tl.store(out + (token * HEADS + heads) * ROW + ROW - TAIL + extra, values, (heads < HEADS) & (extra < TAIL))


def _head_constants(rows: HeadRows) -> dict[str, Any]:
    weight = rows.weight
    where = {"HEADS": rows.heads, "SHARE": weight.rows // rows.heads, "START": rows.start, "SIZE": rows.size}
    return where | {"COLUMNS": weight.columns, "FORMAT": weight.base}


def _strided(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (dense_rows(x), *dense_rows(x).stride()[:-1])


def rotate_tails(tail: Tensor, rotation: Rotation | None, out: Tensor) -> None:
    """Into the last columns of the contiguous `out` [tokens, heads, row]."""
    (tokens, heads, row), width = out.shape, tail.shape[-1]
    sizes = {"HEADS": heads, "TAIL": width, "ROW": row, "BLOCK_H": power_of_two(heads, 1, 64)}
    args = _strided(tail), rotation_args(rotation), out
    launch(_tails, (tokens, cdiv(heads, 64)), *args, BLOCK_TAIL=power_of_two(width, 16), **sizes)


def _absorb_many(q: Tensor, rows: HeadRows, tail: Tensor | None, rotation: Rotation | None, out: Tensor) -> None:
    """The weight is unpacked once, and torch's batched GEMM writes straight into the rows of `out`."""
    if tail is not None:
        rotate_tails(tail, rotation, out)
    weights = decoded(rows, q).weight.data.unflatten(0, (rows.heads, -1))
    torch.bmm(q.transpose(0, 1), weights, out=out[..., : rows.weight.columns].transpose(0, 1))


def absorb_query(
    q: Tensor,
    rows: HeadRows,
    tail: Tensor | None,
    rotation: Rotation | None,
    *,
    early: bool = False,
    preload: bool = False,
) -> Tensor:
    tokens, columns, extra = len(q), rows.weight.columns, 0 if tail is None else tail.shape[-1]
    out = q.new_empty((tokens, rows.heads, columns + extra))
    if attention_rules.unpacks_once(tokens, rows.heads) and tuning.is_invariant():  # cuBLAS picks its order by the size
        rows, early, preload = decoded(rows, q), False, False
    elif attention_rules.unpacks_once(tokens, rows.heads):
        _absorb_many(q, rows, tail, rotation, out)
        return out
    settings = attention_rules.absorb(tokens, rows.heads, rows.size)
    launch(
        _absorb,
        (rows.heads * cdiv(columns, settings["BLOCK_C"]), cdiv(tokens, settings["BLOCK_T"])),
        _strided(q),
        _strided(tail),
        weight_args(rows.weight),
        rotation_args(rotation),
        out,
        tokens,
        TAIL=extra,
        EARLY=early,
        PRELOAD=preload,
        BLOCK_N=128 if rows.size % 128 == 0 else 64,
        BLOCK_TAIL=power_of_two(extra, 16),
        **_head_constants(rows),
        **settings | separate_roundings(),
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _project(
    latent: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program makes GROUPS times 128 values of one head, an FP8 group each, for its share of the tokens."""
    PARTS: tl.constexpr = (SIZE + 127) // 128 // GROUPS
    DTYPE: tl.constexpr = latent[0].dtype.element_ty
    pdl_wait(PDL)
    head, values = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * 128 * GROUPS + tl.arange(0, 128 * GROUPS)
    rows = head * SHARE + START + tl.minimum(values, SIZE - 1)
    for tile in tl.range(tl.program_id(1), tl.cdiv(tokens, BLOCK_T), tl.num_programs(1), flatten=True):
        chosen = tile * BLOCK_T + tl.arange(0, BLOCK_T)
        safe = tl.minimum(chosen, tokens - 1).to(tl.int64)[:, None]
        total = tl.zeros((BLOCK_T, 128 * GROUPS), tl.float32)
        for first in range(0, COLUMNS, BLOCK_C):
            columns = first + tl.arange(0, BLOCK_C)[None, :]
            source = latent[0] + safe * latent[1] + head * latent[2]
            x = load_rows(source, (chosen < tokens)[:, None], columns, COLUMNS, COLUMNS % BLOCK_C == 0)
            total = tl.dot(x, tl.trans(weight_tile(weight, rows, first, COLUMNS, BLOCK_C, FORMAT).to(DTYPE)), total)
        if out[1] is not None:
            grouped = tl.reshape(total.to(DTYPE).to(tl.float32), (BLOCK_T, GROUPS, 128))
            codes, scales = to_fp8(grouped, 2, out[0])
            groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[None, :]
            tl.store(out[1] + groups * scale_stride(tokens) + chosen[:, None], scales, (chosen < tokens)[:, None])
            result = tl.reshape(codes, total.shape)
        else:
            result = total
        inside = (chosen < tokens)[:, None] & (values < SIZE)[None, :]
        tl.store(out[0] + safe * out[2] + head * SIZE + values[None, :], result, inside)


@triton.jit
def _decode(
    weight: tl.tuple,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    rows = tl.minimum(tl.program_id(0) * 32 + tl.arange(0, 32), HEADS * SIZE - 1)
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    values = weight_tile(
        weight, rows // SIZE * SHARE + START + rows % SIZE, tl.program_id(1) * 128, COLUMNS, 128, FORMAT
    )
    tl.store(out + rows[:, None] * COLUMNS + columns, values, columns < COLUMNS)


def decoded(rows: HeadRows, like: Tensor) -> HeadRows:
    out = like.new_empty((rows.heads * rows.size, rows.weight.columns))
    launch(
        _decode, (cdiv(len(out), 32), cdiv(out.shape[1], 128)), weight_args(rows.weight), out, **_head_constants(rows)
    )
    return HeadRows(Weight(out), rows.heads, 0, rows.size)


def project_values(latent: Tensor, projection: Projection) -> Tensor | Activations:
    tokens, rows = len(latent), projection.rows
    out, settings = projection.empty(latent), attention_rules.project(tokens, rows.heads, rows.size, abilities().hopper)
    if attention_rules.unpacks_once(tokens, rows.heads) and rows.weight.base != PLAIN:
        rows = decoded(rows, latent)
    parts = rows.heads * cdiv(rows.size, GROUP * settings["GROUPS"])
    grid = parts, max(1, min(settings.pop("programs") // parts, cdiv(tokens, settings["BLOCK_T"])))
    args = _strided(latent), weight_args(rows.weight), activation_args(out), tokens
    launch(_project, grid, *args, **_head_constants(rows), **settings)
    return out


@triton.jit
def _combine(
    latent: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    at, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_C)[None, :]
    row_max, row_sum, total = -1e38, 0.0, tl.zeros((1, BLOCK_C), tl.float32)
    for split in tl.static_range(SPLITS):
        row_max = tl.maximum(row_max, tl.load(lse + at * SPLITS + split))  # base 2
    for split in tl.static_range(SPLITS):
        share = tl.exp2(tl.load(lse + at * SPLITS + split) - row_max)
        part = load_columns(latent + (at * SPLITS + split) * COLUMNS, columns, COLUMNS, COLUMNS == BLOCK_C)
        row_sum, total = row_sum + share, total + share * part.to(tl.float32)
    tl.store(out + at * COLUMNS + columns, total / tl.maximum(row_sum, 1e-30), columns < COLUMNS)


def combine_splits(split: SplitKV) -> Tensor:
    latent, lse = split
    tokens, heads, splits, width = latent.shape
    if splits == 1:
        return latent[:, :, 0]
    out = latent.new_empty((tokens, heads, width))
    sizes = {"COLUMNS": width, "SPLITS": splits, "BLOCK_C": power_of_two(width)}
    launch(_combine, (tokens * heads,), latent, lse, out, **sizes, num_warps=2)
    return out
