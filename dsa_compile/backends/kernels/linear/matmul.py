"""For `batch_invariant`: the products and sums that no op of ours takes, on one tile shape at every size."""

import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ..common import launch, pdl_wait

BLOCK_R, BLOCK_C, SUMMED_AT_ONCE = 64, 128, 1024


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    terms: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An operand is a pointer and its three strides. Neighbouring programs share their columns of `b`."""
    pdl_wait(PDL)
    program, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(rows, BLOCK_R), tl.cdiv(columns, BLOCK_C)
    matrix = program // (down * across)
    row = program % down * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = program // down % across * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    left, right = a[0] + matrix * a[1] + row * a[2], b[0] + matrix * b[1] + column * b[3]
    total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for first in range(0, terms, BLOCK_K):
        term = (first + tl.arange(0, BLOCK_K)).to(tl.int64)
        x = tl.load(left + term[None, :] * a[3], (row < rows) & (term < terms)[None, :], 0.0)
        y = tl.load(right + term[:, None] * b[2], (column < columns) & (term < terms)[:, None], 0.0)
        total = tl.dot(x, y, total, input_precision="ieee")
    tl.store(out + (matrix * rows + row) * columns + column, total, (row < rows) & (column < columns))


def strided_matmul(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """[batch, rows, terms] times [batch, terms, columns], into the contiguous `out`."""
    (batch, rows, columns), terms = out.shape, a.shape[2]
    if out.numel():
        grid = (batch * cdiv(rows, BLOCK_R) * cdiv(columns, BLOCK_C),)
        tiles = {"BLOCK_R": BLOCK_R, "BLOCK_C": BLOCK_C, "BLOCK_K": 64 if a.itemsize == 2 else 16}
        launch(_matmul, grid, (a, *a.stride()), (b, *b.stride()), out, rows, columns, terms, **tiles, num_stages=4)
    return out


@triton.jit
def _sum_of_parts(
    parts: tl.tensor, out: tl.tensor, count: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + part * tl.cast(count, tl.int64) + at, at < count, 0.0).to(tl.float32)
    tl.store(out + at, total, at < count)


def sum_of_parts(parts: Tensor) -> Tensor:
    """Contiguous [parts, values], added in order in float32."""
    out = parts.new_empty(parts.shape[1])
    grid = (cdiv(len(out), SUMMED_AT_ONCE),)
    launch(_sum_of_parts, grid, parts, out, len(out), PARTS=len(parts), BLOCK=SUMMED_AT_ONCE)
    return out
