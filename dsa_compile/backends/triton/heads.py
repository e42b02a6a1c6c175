"""The per-head GEMMs around attention, on the stored weight. Also the sum of attention's splits."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...formats.fp8 import GROUP, Activations, cdiv
from ...formats.weights import PLAIN, Weight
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
    ROUNDS: tl.constexpr,
    BESIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With BESIDE, the inputs are older than the kernel ahead, so only the stores wait for it."""
    PARTS: tl.constexpr = (COLUMNS + BLOCK_C - 1) // BLOCK_C
    ROW: tl.constexpr = COLUMNS + TAIL
    # Each of a head's programs also rotates a share of the tokens' tails.
    TAIL_T: tl.constexpr = BLOCK_T // PARTS if BLOCK_T % PARTS == 0 else BLOCK_T
    part, head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    wait_for_inputs(PDL and not BESIDE)
    tiles = ()
    for first in tl.static_range(0, SIZE, BLOCK_N):
        rows = head * SHARE + START + tl.minimum(first + tl.arange(0, BLOCK_N), SIZE - 1)
        tiles += (weight_tile(weight, rows, part * BLOCK_C, COLUMNS, BLOCK_C, FORMAT).to(out.dtype.element_ty),)
    if PDL and BESIDE and FORMAT == "fp8_block":  # the head's other rows are for the value GEMM, which follows
        later = START + SIZE + part + PARTS * tl.arange(0, 64)
        prefetch(weight[0] + (head * SHARE + later) * weight[3], later < SHARE, COLUMNS)
    columns, extra = part * BLOCK_C + tl.arange(0, BLOCK_C)[None, :], tl.arange(0, BLOCK_TAIL)[None, :]
    for step in range(ROUNDS):
        first_token = (tl.program_id(1) * ROUNDS + step) * BLOCK_T
        chosen = first_token + tl.arange(0, BLOCK_T)[:, None]
        safe = tl.minimum(chosen, tokens - 1).to(tl.int64)
        total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for i in tl.static_range((SIZE + BLOCK_N - 1) // BLOCK_N):
            inner = i * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            total = tl.dot(
                load_columns(q[0] + safe * q[1] + head * q[2], inner, SIZE, SIZE % BLOCK_N == 0), tiles[i], total
            )
        if TAIL > 0:
            turned = first_token + part * TAIL_T % BLOCK_T + tl.arange(0, TAIL_T)[:, None]
            own = tl.minimum(turned, tokens - 1).to(tl.int64)
            values = load_rotated(tail[0] + own * tail[1] + head * tail[2], own, rotation, TAIL, BLOCK_TAIL)
        wait_for_inputs(PDL and BESIDE)
        tl.store(out + (safe * HEADS + head) * ROW + columns, total, (chosen < tokens) & (columns < COLUMNS))
        if TAIL > 0:
            tl.store(out + (own * HEADS + head) * ROW + COLUMNS + extra, values, (turned < tokens) & (extra < TAIL))


def _head_constants(rows: HeadRows) -> dict[str, Any]:
    weight = rows.weight
    where = {"HEADS": rows.heads, "SHARE": weight.rows // rows.heads, "START": rows.start, "SIZE": rows.size}
    return where | {"COLUMNS": weight.columns, "FORMAT": weight.base}


def _strided(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (dense_rows(x), *dense_rows(x).stride()[:-1])


def absorb_query(
    q: Tensor, rows: HeadRows, tail: Tensor | None, rotation: Rotation | None, beside: Tensor | None
) -> Tensor:
    tokens, columns, extra = len(q), rows.weight.columns, 0 if tail is None else tail.shape[-1]
    out, settings = q.new_empty((tokens, rows.heads, columns + extra)), tuning.absorb(tokens, rows.heads, rows.size)
    launch(
        _absorb,
        (rows.heads * cdiv(columns, settings["BLOCK_C"]), cdiv(tokens, settings["BLOCK_T"] * settings["ROUNDS"])),
        _strided(q),
        _strided(tail),
        weight_args(rows.weight),
        rotation_args(rotation),
        out,
        tokens,
        TAIL=extra,
        BESIDE=beside is not None and settings["ROUNDS"] == 1,
        BLOCK_N=128 if rows.size % 128 == 0 else 64,
        BLOCK_TAIL=power_of_two(extra, 16),
        **_head_constants(rows),
        **settings,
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
    PDL: tl.constexpr,
) -> None:
    """One program makes 128 values of one head: one FP8 group."""
    PARTS: tl.constexpr = (SIZE + 127) // 128
    DTYPE: tl.constexpr = latent[0].dtype.element_ty
    wait_for_inputs(PDL)
    head, values = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * 128 + tl.arange(0, 128)
    rows = head * SHARE + START + tl.minimum(values, SIZE - 1)
    chosen = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    safe = tl.minimum(chosen, tokens - 1).to(tl.int64)[:, None]
    total = tl.zeros((BLOCK_T, 128), tl.float32)
    for first in range(0, COLUMNS, BLOCK_C):
        columns = first + tl.arange(0, BLOCK_C)[None, :]
        x = load_columns(latent[0] + safe * latent[1] + head * latent[2], columns, COLUMNS, COLUMNS % BLOCK_C == 0)
        total = tl.dot(x, tl.trans(weight_tile(weight, rows, first, COLUMNS, BLOCK_C, FORMAT).to(DTYPE)), total)
    if out[1] is not None:
        total, scales = to_fp8(total.to(DTYPE).to(tl.float32), 1, out[0])
        tl.store(out[1] + tl.program_id(0) * scale_stride(tokens) + chosen, scales, chosen < tokens)
    inside = (chosen < tokens)[:, None] & (values < SIZE)[None, :]
    tl.store(out[0] + safe * out[2] + head * SIZE + values[None, :], total, inside)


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
    wait_for_inputs(PDL)
    rows = tl.minimum(tl.program_id(0) * 32 + tl.arange(0, 32), HEADS * SIZE - 1)
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    values = weight_tile(
        weight, rows // SIZE * SHARE + START + rows % SIZE, tl.program_id(1) * 128, COLUMNS, 128, FORMAT
    )
    tl.store(out + rows[:, None] * COLUMNS + columns, values, columns < COLUMNS)


def _decoded(rows: HeadRows, like: Tensor) -> HeadRows:
    out = like.new_empty((rows.heads * rows.size, rows.weight.columns))
    launch(
        _decode, (cdiv(len(out), 32), cdiv(out.shape[1], 128)), weight_args(rows.weight), out, **_head_constants(rows)
    )
    return HeadRows(Weight(out), rows.heads, 0, rows.size)


def project_values(latent: Tensor, projection: Projection) -> Tensor | Activations:
    tokens, rows = len(latent), projection.rows
    out, settings = projection.empty(latent), tuning.project(tokens, rows.heads, rows.size)
    if tokens > 512 and rows.weight.base != PLAIN:  # cheaper than unpacking it again for every tile of tokens
        rows = _decoded(rows, latent)
    grid = rows.heads * cdiv(rows.size, GROUP), cdiv(tokens, settings["BLOCK_T"])
    args = _strided(latent), weight_args(rows.weight), activation_args(out), tokens
    launch(_project, grid, *args, **_head_constants(rows), **settings)
    return out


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
    at, columns, splits = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_S)
    source = latent + (at * SPLITS + tl.minimum(splits, SPLITS - 1)[:, None]) * COLUMNS
    parts = load_columns(source, columns[None, :], COLUMNS, COLUMNS == BLOCK_C).to(tl.float32)
    logs = tl.load(logsums + at * SPLITS + splits, splits < SPLITS, -float("inf"))  # base 2
    shares = tl.exp2(logs - tl.maximum(tl.max(logs, 0), -1e38))
    total = tl.sum(parts * shares[:, None], 0) / tl.maximum(tl.sum(shares, 0), 1e-30)
    tl.store(out + at * COLUMNS + columns, total, columns < COLUMNS)


def combine_splits(latent: Tensor, logsums: Tensor) -> Tensor:
    tokens, heads, splits, width = latent.shape
    if splits == 1:
        return latent[:, :, 0]
    out = latent.new_empty((tokens, heads, width))
    blocks = {"BLOCK_S": power_of_two(splits), "BLOCK_C": power_of_two(width)}
    launch(_combine, (tokens * heads,), latent, logsums, out, COLUMNS=width, SPLITS=splits, **blocks)
    return out
