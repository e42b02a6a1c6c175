"""GEMMs against stored weights: FP8 times FP8 with block scales, or any other format unpacked to 16 bits."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import GROUP, Activations, cdiv, rows_of
from ....formats.weights import Weight
from ...launches import Partial, Side
from ...tuning import linear_rules
from ..common import activation_args, activation_block, launch, multiply_block, pdl_wait, prefetch, weight_args
from .contracts import takes_cublas


@triton.jit
def _tile(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    first_token: tl.tensor,
    first_row: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    STEPS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    PREFETCH: tl.constexpr,
    FLIPPED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes STEPS blocks of 128 columns. It sums each RUN of them apart, as a split of its own would."""
    rows, chosen = first_row + tl.arange(0, BLOCK_N), first_token + tl.arange(0, BLOCK_T)
    safe_rows = tl.minimum(rows, ROWS - 1)  # rows past the edge repeat the last one
    first = tl.program_id(1) * STEPS
    STAYS_IN_ROW: tl.constexpr = COLUMNS % (128 * STEPS) == 0 or (COLUMNS < 128 * STEPS and COLUMNS % 16 == 0)
    if PDL and PREFETCH > 0 and (FORMAT == "fp8_block" or FORMAT == "plain") and STAYS_IN_ROW:
        BYTES: tl.constexpr = min(PREFETCH, min(COLUMNS, 128 * STEPS) * (2 if FORMAT == "plain" else 1))
        prefetch(
            weight[0] + safe_rows.to(tl.int64) * weight[3] + first * 128, (rows < ROWS) & (first_token == 0), BYTES
        )
    pdl_wait(PDL)
    total = tl.zeros((BLOCK_T, BLOCK_N) if FLIPPED else (BLOCK_N, BLOCK_T), tl.float32)
    finished = tl.zeros_like(total)
    for step in tl.range(0, STEPS, num_stages=STAGES, loop_unroll_factor=UNROLL):
        values, scales = activation_block(x, chosen, chosen < tokens, tokens, first + step, COLUMNS)
        total = multiply_block(
            total, weight, safe_rows, first_row, values, scales, first + step, COLUMNS, FORMAT, FLIPPED
        )
        if RUN < STEPS and step % RUN == RUN - 1:
            finished, total = finished + total, tl.zeros_like(total)
    if RUN < STEPS:
        total = finished
    if FLIPPED:
        total = tl.trans(total)
    if bias is not None:
        total += tl.load(bias + safe_rows).to(tl.float32)[:, None]
    where = (tl.program_id(1) * tokens + chosen).to(tl.int64)[None, :] * out_stride + rows[:, None]
    tl.store(out + where, total, (chosen < tokens)[None, :] & (rows < ROWS)[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    side_x: tl.tuple,
    side_weight: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    SIDE_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    STEPS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    PREFETCH: tl.constexpr,
    FLIPPED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SIDE_BLOCK: tl.constexpr = 32  # its values are twice as wide, and it must not be the last to finish
    SIDE_TILES: tl.constexpr = (SIDE_ROWS + SIDE_BLOCK - 1) // SIDE_BLOCK
    TILES: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N + SIDE_TILES
    # Up to 16 tiles of tokens go through the weight together, so that they find it in L2.
    band = tl.program_id(0) // (16 * TILES) * 16
    within, height = tl.program_id(0) % (16 * TILES), tl.minimum(16, tl.cdiv(tokens, BLOCK_T) - band)
    first_token, tile = (band + within % height) * BLOCK_T, within // height
    if tile >= SIDE_TILES:
        _tile(
            x, weight, bias, out, ROWS + SIDE_ROWS, tokens, first_token, (tile - SIDE_TILES) * BLOCK_N,
            ROWS, COLUMNS, FORMAT, STEPS, RUN, BLOCK_T, BLOCK_N, STAGES, UNROLL, PREFETCH, FLIPPED, PDL,
        )  # fmt: skip
    elif SIDE_ROWS > 0:
        _tile(
            side_x, side_weight, None, out + ROWS, ROWS + SIDE_ROWS, tokens, first_token, tile * SIDE_BLOCK,
            SIDE_ROWS, COLUMNS, "plain", STEPS, RUN, BLOCK_T, SIDE_BLOCK, min(STAGES, 4), 1, PREFETCH, False, PDL,
        )  # fmt: skip


def _run(
    x: Tensor | Activations, weight: Weight, bias: Tensor | None, side: Side | None, out: Tensor, runs: int = 1
) -> None:
    splits, tokens, width = out.shape
    blocks = cdiv(weight.columns, GROUP)
    assert blocks % (splits * runs) == 0
    settings = linear_rules.linear(tokens, weight.rows, weight.columns, weight.base, splits)
    tiles = cdiv(weight.rows, settings["BLOCK_N"]) + cdiv(width - weight.rows, 32)
    launch(
        _linear,
        (tiles * cdiv(tokens, settings["BLOCK_T"]), splits),
        activation_args(x),
        weight_args(weight),
        None if bias is None else bias.contiguous(),
        side and activation_args(side.x),
        side and weight_args(Weight(side.weight)),
        out,
        tokens,
        ROWS=weight.rows,
        SIDE_ROWS=width - weight.rows,
        COLUMNS=weight.columns,
        FORMAT=weight.base,
        STEPS=blocks // splits,
        RUN=blocks // splits // runs,
        STAGES=settings["num_stages"],
        **settings,
    )


def quantized_linear(x: Tensor | Activations, weight: Weight, bias: Tensor | None) -> Tensor:
    if isinstance(x, Tensor) and x.is_cuda and takes_cublas(len(x), x, weight, bias):
        return F.linear(x, weight.data, bias)
    out = rows_of(x).new_empty((len(rows_of(x)), weight.rows), dtype=x.dtype)
    _run(x, weight, bias, None, out[None])
    return out


def split_linear(
    x: Tensor | Activations, weight: Weight, side: Side | None, splits: int, runs: int = 1, shrinks: bool = False
) -> Tensor:
    width = weight.rows + (len(side.weight) if side else 0)
    out = rows_of(x).new_empty((splits, len(rows_of(x)), width), dtype=torch.float32)
    parts = Partial(out, out.dtype, shrinks).filled
    if isinstance(x, Tensor) and x.is_cuda and takes_cublas(len(x), x, weight, side, is_split=True):
        left, right = (matrix.unflatten(1, (len(parts), -1)).transpose(0, 1) for matrix in (x, weight.data))
        torch.bmm(left, right.mT, torch.float32, out=parts)
    else:
        _run(x, weight, None, side, parts, runs)
    return out
