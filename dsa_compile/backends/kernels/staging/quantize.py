"""Quantized rows for a vendor's GEMMs. Some may be padding, and scales may have to be powers of two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import FP8, GROUP, Activations, cdiv
from ..common import dense_rows, launch, narrowed, pdl_wait, scale_stride, to_fp8, widened
from ..fp4 import packed


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x: tl.tensor,
    gate: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    used: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    rows, group = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64), tl.program_id(1)
    real = rows < tokens
    if used is not None:
        real &= tl.load(used + rows, real, -1) >= 0
    columns = group * 128 + tl.arange(0, 128)[None, :]
    inside = real[:, None] & (columns < WIDTH)
    values = tl.load(x + rows[:, None] * x_stride + columns, inside, 0.0).to(tl.float32)
    if gate is not None:
        opening = tl.load(gate + rows[:, None] * gate_stride + columns, inside, 0.0).to(tl.float32)
        values = (opening * tl.sigmoid(opening) * values).to(x.dtype.element_ty).to(tl.float32)
    quantized, row_scales = to_fp8(values, 1, codes, POWER_OF_TWO)
    tl.store(codes + rows[:, None] * WIDTH + columns, quantized, inside)
    tl.store(scales + group * scale_stride(tokens) + rows, row_scales, real)


def quantize_activations(
    x: Tensor, gate: Tensor | None, used: Tensor | None = None, power_of_two: bool = False
) -> Activations:
    """`x`, or silu(`gate`) * `x`. Rows whose entry in `used` is negative are skipped."""
    (tokens, width), x, gate = x.shape, dense_rows(x), None if gate is None else dense_rows(gate)
    out, block = Activations.empty(x, tokens, width, x.dtype), 4 if tokens <= 64 else 32
    strides = x.stride(0), 0 if gate is None else gate.stride(0)
    grid = cdiv(tokens, block), cdiv(width, GROUP)
    constants = {"WIDTH": width, "BLOCK_T": block, "POWER_OF_TWO": power_of_two}
    launch(_quantize, grid, x, gate, out.codes, out.scales, used, tokens, *strides, **constants)
    return out


@triton.jit
def _nvfp4(
    x: tl.tensor,
    step: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + groups[:, None] * 16 + tl.arange(0, 16)[None, :]).to(tl.float32) / tl.load(
        step
    )
    scale = narrowed(tl.clamp(tl.max(tl.abs(values), 1) / 6, 0.001953125, 448.0), scales)
    at = row * (WIDTH // 16) + groups
    tl.store(scales + at, scale)
    tl.store(
        codes + at[:, None] * 8 + tl.arange(0, 8)[None, :], packed(values / widened(scale).to(tl.float32)[:, None])
    )


def quantize_nvfp4(x: Tensor, step: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Rows in 256s, divided by `step`, into contiguous packed `codes` and one FP8 scale for each 16 values."""
    (tokens, width), x = x.shape, dense_rows(x)
    block, outputs = 64 if width % 1024 == 0 else 16, (codes.view(torch.uint8), scales.view(FP8))
    launch(_nvfp4, (tokens, width // 16 // block), x, step, *outputs, x.stride(0), WIDTH=width, BLOCK=block)
