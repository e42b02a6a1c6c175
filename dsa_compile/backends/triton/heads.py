"""The per-head GEMMs around attention, on the stored weight. The second also combines attention's splits."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...formats.fp8 import GROUP, Activations, cdiv
from ...ops.linear import HeadRows, Projection
from ...ops.rows import Rotation
from .. import tuning
from ..tuning import power_of_two
from .common import (
    activation_args,
    dense_rows,
    launch,
    load_columns,
    load_rotated,
    prefetch,
    rotation_args,
    scale_stride,
    to_fp8,
    wait_for_inputs,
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
    PDL: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (COLUMNS + BLOCK_C - 1) // BLOCK_C + (TAIL > 0)
    part, head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    chosen = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    safe = tl.minimum(chosen, tokens - 1).to(tl.int64)
    target = out + (safe * HEADS + head) * (COLUMNS + TAIL)
    if PDL and FORMAT == "fp8_block" and part == 0 and tl.program_id(1) == 0:
        rows = head * SHARE + START + tl.minimum(tl.arange(0, 128), SIZE - 1)
        prefetch(weight[0] + rows * weight[3], COLUMNS)
    wait_for_inputs(PDL)
    if part * BLOCK_C < COLUMNS:
        total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for first in tl.static_range(0, SIZE, BLOCK_N):
            inner = first + tl.arange(0, BLOCK_N)
            x = load_columns(q[0] + safe * q[1] + head * q[2], inner[None, :], SIZE, SIZE % BLOCK_N == 0)
            w = weight_tile(weight, head * SHARE + START + tl.minimum(inner, SIZE - 1), part * BLOCK_C, COLUMNS, BLOCK_C, FORMAT)
            total = tl.dot(x, w.to(x.dtype), total)
        columns = part * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        tl.store(target + columns, total, (chosen < tokens) & (columns < COLUMNS))
    elif TAIL > 0:
        extra, source = tl.arange(0, BLOCK_TAIL)[None, :], tail[0] + safe * tail[1] + head * tail[2]
        values = load_rotated(source, safe, rotation, TAIL, BLOCK_TAIL)
        tl.store(target + COLUMNS + extra, values, (chosen < tokens) & (extra < TAIL))


def _head_constants(rows: HeadRows) -> dict[str, Any]:
    weight = rows.weight
    where = {"HEADS": rows.heads, "SHARE": weight.rows // rows.heads, "START": rows.start, "SIZE": rows.size}
    return where | {"COLUMNS": weight.columns, "FORMAT": weight.format}


def _strided(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (dense_rows(x), *dense_rows(x).stride()[:-1])


def absorb_query(q: Tensor, rows: HeadRows, tail: Tensor | None, rotation: Rotation | None) -> Tensor:
    tokens, columns, extra = len(q), rows.weight.columns, 0 if tail is None else tail.shape[-1]
    out, settings = q.new_empty((tokens, rows.heads, columns + extra)), tuning.absorb(tokens, rows.heads, rows.size)
    launch(
        _absorb,
        (rows.heads * (cdiv(columns, settings["BLOCK_C"]) + bool(extra)), cdiv(tokens, settings["BLOCK_T"])),
        _strided(q),
        _strided(tail),
        weight_args(rows.weight),
        rotation_args(rotation),
        out,
        tokens,
        TAIL=extra,
        BLOCK_N=128 if rows.size % 128 == 0 else 64,
        BLOCK_TAIL=power_of_two(extra, 16),
        **_head_constants(rows),
        **settings,
    )
    return out


@triton.jit
def _shares(logsums: tl.tensor, at: tl.tensor, SPLITS: tl.constexpr, BLOCK_S: tl.constexpr) -> tl.tensor:
    """Each split's part in the softmax, [rows, BLOCK_S], from the base-2 logarithms of their sums."""
    splits = tl.arange(0, BLOCK_S)[None, :]
    logs = tl.load(logsums + at[:, None] * SPLITS + splits, splits < SPLITS, -float("inf"))
    shares = tl.exp2(logs - tl.maximum(tl.max(logs, 1), -1e38)[:, None])
    return shares / tl.maximum(tl.sum(shares, 1), 1e-38)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _project(
    latent: tl.tuple,
    logsums: tl.tensor,
    weight: tl.tuple,
    out: tl.tuple,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`latent` is [tokens, heads, SPLITS, COLUMNS]. One program makes 128 values of one head: one FP8 group."""
    PARTS: tl.constexpr = (SIZE + 127) // 128
    EVEN: tl.constexpr = COLUMNS % BLOCK_C == 0
    DTYPE: tl.constexpr = latent[0].dtype.element_ty
    head, values = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * 128 + tl.arange(0, 128)
    rows = head * SHARE + START + tl.minimum(values, SIZE - 1)
    chosen = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    safe = tl.minimum(chosen, tokens - 1).to(tl.int64)
    if PDL and FORMAT == "fp8_block" and tl.program_id(1) == 0:
        prefetch(weight[0] + rows * weight[3], COLUMNS)
    wait_for_inputs(PDL)
    source = latent[0] + safe[:, None] * latent[1] + head * latent[2]
    if SPLITS > 1:
        shares = _shares(logsums, safe * HEADS + head, SPLITS, BLOCK_S)
    if BLOCK_T == 1:  # tensor cores would idle on 15 of 16 rows, and the splits fill a tile by themselves
        splits = tl.minimum(tl.arange(0, BLOCK_S), SPLITS - 1)[:, None]
        products = tl.zeros((128, BLOCK_C), tl.float32)
        for first in tl.static_range(0, COLUMNS, BLOCK_C):
            parts = load_columns(source + splits * latent[3], first + tl.arange(0, BLOCK_C)[None, :], COLUMNS, EVEN)
            mixed = parts.to(tl.float32) * tl.trans(shares) if SPLITS > 1 else parts.to(tl.float32)
            products += weight_tile(weight, rows, first, COLUMNS, BLOCK_C, FORMAT) * tl.sum(mixed, 0)[None, :]
        total = tl.sum(products, 1)[None, :]
    else:
        total = tl.zeros((BLOCK_T, 128), tl.float32)
        for first in range(0, COLUMNS, BLOCK_C):
            columns = first + tl.arange(0, BLOCK_C)[None, :]
            if SPLITS > 1:
                mixed = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
                for split in tl.static_range(SPLITS):
                    share = tl.sum(tl.where(tl.arange(0, BLOCK_S)[None, :] == split, shares, 0.0), 1)
                    mixed += load_columns(source + split * latent[3], columns, COLUMNS, EVEN).to(tl.float32) * share[:, None]
            else:
                mixed = load_columns(source, columns, COLUMNS, EVEN)
            w = weight_tile(weight, rows, first, COLUMNS, BLOCK_C, FORMAT).to(DTYPE)
            total = tl.dot(mixed.to(DTYPE), tl.trans(w), total)
    if out[1] is not None:
        total, scales = to_fp8(total.to(DTYPE).to(tl.float32), 1)
        tl.store(out[1] + tl.program_id(0) * scale_stride(tokens) + chosen, scales, chosen < tokens)
    inside = (chosen < tokens)[:, None] & (values < SIZE)[None, :]
    tl.store(out[0] + safe[:, None] * out[2] + head * SIZE + values[None, :], total, inside)


def project_splits(latent: Tensor, logsums: Tensor | None, projection: Projection) -> Tensor | Activations:
    (tokens, heads, splits, _), rows = latent.shape, projection.rows
    out, settings = projection.empty(latent), tuning.project(tokens, heads, rows.size)
    launch(
        _project,
        (heads * cdiv(rows.size, GROUP), cdiv(tokens, settings["BLOCK_T"])),
        _strided(latent),
        logsums,
        weight_args(rows.weight),
        activation_args(out),
        tokens,
        SPLITS=splits,
        BLOCK_S=power_of_two(splits),
        **_head_constants(rows),
        **settings,
    )
    return out


def project_values(latent: Tensor, projection: Projection) -> Tensor | Activations:
    return project_splits(latent[:, :, None], None, projection)


@triton.jit
def _combine(
    latent: tl.tensor,
    logsums: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    at, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_C)
    splits = tl.minimum(tl.arange(0, BLOCK_S), SPLITS - 1)[:, None]
    parts = load_columns(latent + (at * SPLITS + splits) * COLUMNS, columns[None, :], COLUMNS, False).to(tl.float32)
    shares = _shares(logsums, at + tl.zeros((1,), tl.int64), SPLITS, BLOCK_S)
    tl.store(out + at * COLUMNS + columns, tl.sum(parts * tl.trans(shares), 0), columns < COLUMNS)


def combine_splits(latent: Tensor, logsums: Tensor) -> Tensor:
    tokens, heads, splits, width = latent.shape
    if splits == 1:
        return latent[:, :, 0]
    out = latent.new_empty((tokens, heads, width))
    blocks = {"BLOCK_S": power_of_two(splits), "BLOCK_C": power_of_two(width)}
    launch(_combine, (tokens * heads,), latent, logsums, out, COLUMNS=width, SPLITS=splits, **blocks)
    return out
