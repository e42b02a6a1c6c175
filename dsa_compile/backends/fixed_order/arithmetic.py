"""Sums, products and selections whose bits do not depend on how many others are computed beside them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.op import chunks

TERM_BITS = 40  # of a term, below the largest one's leading bit. That leaves an int64 room for 2 ** 23 terms
PRODUCTS_AT_ONCE = 1 << 18  # so that a CPU's cache holds them


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def axes_of(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """As torch's reductions read `dim`: none stands for all."""
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def exact_sum(terms: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    """Float32 or float64 terms are added as integers, so neither their order nor zeros among them matter."""
    if terms.numel() == 0:
        return terms.sum(dims, keepdim)
    lowest, highest = terms.amin(dims, keepdim=True), terms.amax(dims, keepdim=True)
    largest = torch.maximum(highest, -lowest)
    fraction, _ = torch.frexp(largest)  # dividing by it leaves a power of two
    unit = (largest * 2.0**-TERM_BITS / fraction).nan_to_num(0).clamp_min(torch.finfo(terms.dtype).tiny)
    scaled = terms / unit
    total = scaled.long().sum(dims, keepdim=True).to(terms.dtype)
    if terms.dtype == torch.float64:  # its terms have more bits than one integer takes
        total += (scaled.frac() * 2.0**TERM_BITS).long().sum(dims, keepdim=True).double() * 2.0**-TERM_BITS
    total = torch.where(largest.isfinite(), total * unit, lowest + highest)
    return total if keepdim else total.squeeze(dims)


def summed(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    if not x.is_floating_point():
        return x.sum(dim, keepdim, dtype=dtype)
    return exact_sum(widened(x), axes_of(x, dim), keepdim).to(x.dtype)


def matmul(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """[..., rows, terms] times [..., terms, columns], with one batch axis or none."""
    if a.ndim == 2:
        return matmul(a[None], b[None], out_dtype)[0]
    (batch, rows, terms), columns = a.shape, b.shape[2]
    out = a.new_empty((batch, rows, columns), dtype=out_dtype or a.dtype)
    if a.is_cuda and a.dtype != torch.float64:
        from ..kernels.linear.matmul import strided_matmul  # it imports Triton

        return strided_matmul(a, b, out)
    left, right = widened(a).contiguous(), widened(b.mT).contiguous()
    for some_columns in chunks(columns, terms, PRODUCTS_AT_ONCE):
        for some_rows in chunks(rows, terms * columns, PRODUCTS_AT_ONCE):
            for some in chunks(batch, terms * columns * rows, PRODUCTS_AT_ONCE):
                products = left[some, some_rows, None] * right[some, None, some_columns]
                out[some, some_rows, some_columns] = exact_sum(products, [3])
    return out


def stable_sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return tuple(torch.sort(x, dim=dim, descending=descending, stable=True))


def stable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Best first, and of equal values the earliest."""
    return tuple(part.narrow(dim, 0, k).contiguous() for part in stable_sort(x, dim, largest))


def with_gaps(x: Any) -> Any:
    """A copy whose elements are not adjacent, which a CPU takes one at a time.

    Otherwise it takes whole vectors through one version of a function such as sigmoid, and the rest through another.
    """
    if not (isinstance(x, Tensor) and x.ndim):
        return x
    return x.new_empty(math.prod(x.shape), 2)[:, 0].view(x.shape).copy_(x)
