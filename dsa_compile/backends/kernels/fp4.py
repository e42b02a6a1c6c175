"""Device functions for FP4 rows: the indexer's MXFP4 vectors, and packing."""

import triton
import triton.language as tl

from .common import _fp4_value, _spread, load_columns, power_of_two_above


@triton.jit
def packed(x: tl.tensor) -> tl.tensor:
    """Float32 [rows, n] as `fp4.pack` rounds it. Ties go to the even code, so every other bound is closed."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code += (size > 2.5).to(tl.int32) + (size >= 3.5) + (size > 5.0)
    code |= (x.to(tl.int32, bitcast=True) >> 28) & 8
    low, high = tl.split(tl.reshape(code, (x.shape[0], x.shape[1] // 2, 2)))
    return (low | (high << 4)).to(tl.uint8)


@triton.jit
def to_mxfp4(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Float32 [rows, 128] with zeros past WIDTH, as `fp4.quantize_vectors` gives it. A row's exponents are one word."""
    groups, index = tl.reshape(x, (x.shape[0], 4, 32)), tl.arange(0, 4)[None, :]
    scales = power_of_two_above(tl.div_rn(tl.maximum(tl.max(tl.abs(groups), 2), 1e-4), 6.0))
    exponents = tl.where(index * 32 < WIDTH, scales.to(tl.int32, bitcast=True) >> 23, 127)
    return packed(tl.reshape(groups / scales[:, :, None], x.shape)), tl.sum(exponents << (index * 8), 1)


@triton.jit
def load_mxfp4(rows: tl.tensor, words: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Float32 [n, BLOCK] from the packed vectors at the pointers `rows` [n, 1], given their exponents [n]."""
    pairs = load_columns(rows, tl.arange(0, BLOCK // 2)[None, :], WIDTH // 2, WIDTH == BLOCK).to(tl.int32)
    exponents = (words[:, None] >> (tl.arange(0, BLOCK // 32) * 8)[None, :]) & 255
    scales = (exponents << 23).to(tl.float32, bitcast=True)
    return tl.interleave(_fp4_value(pairs), _fp4_value(pairs >> 4)) * _spread(scales, 32)
