"""ATen ops that hide a sum or a product, written out. Each takes the arguments of the op that it is named after."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .arithmetic import axes_of, widened

Dims = int | Sequence[int] | None


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dtype = dtype or x.dtype
    return (widened(x.to(dtype)).sum(axes_of(x, dim), keepdim) / _count(x, dim)).to(dtype)


def var(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    centered = widened(x) - mean(widened(x), dim, keepdim=True)
    freedom = max(0, _count(x, dim) - (1 if correction is None else correction))
    return ((centered * centered).sum(axes_of(x, dim), keepdim) / freedom).to(x.dtype)


def std(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return var(widened(x), *args, **kwargs).sqrt().to(x.dtype)


def linalg_vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    sizes, axes = widened(x.to(dtype or x.dtype)).abs(), axes_of(x, dim)
    if math.isinf(ord):
        norm = sizes.amax(axes, keepdim) if ord > 0 else sizes.amin(axes, keepdim)
    elif ord == 0:
        norm = (sizes != 0).sum(axes, keepdim)
    else:
        norm = (sizes**ord).sum(axes, keepdim) ** (1 / ord)
    return norm.to(dtype or x.dtype)


def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    wide, axes = widened(x), axes_of(x, dim)
    peak = wide.amax(axes, keepdim=True).nan_to_num(torch.nan, 0, 0)
    result = ((wide - peak).exp().sum(axes, keepdim=True).log() + peak).to(x.dtype)
    return result if keepdim else result.squeeze(axes)


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = (widened(x) - x.amax(dim, keepdim=True)).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(powers.dtype if half_to_float else x.dtype).contiguous()


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return x.softmax(dim, dtype).masked_fill((x == -torch.inf).all(dim, keepdim=True), 0)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = widened(x) - x.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result.to(result.dtype if half_to_float else x.dtype).contiguous()


def _fused_rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, ...]:
    wide = widened(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    gain = (mean(wide * wide, range(-len(shape), 0), keepdim=True) + eps).rsqrt()
    return (wide * gain if weight is None else wide * gain * weight).to(x.dtype), gain


def native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    center = mean(widened(x), range(-len(shape), 0), keepdim=True)
    normed, gain = _fused_rms_norm(widened(x) - center, shape, weight, eps)
    return (normed if bias is None else normed + bias).to(x.dtype).contiguous(), center, gain


def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """The product is rounded first, since `linear` adds the bias apart when its input is not contiguous."""
    product = (a @ b) * alpha
    return product + bias * beta if beta else product


def mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix, vector[:, None])[:, 0]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return mv(a[None], b)[0]


def scaled_dot_product_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, attn_mask, *args, **kwargs)[0]


_aten = torch.ops.aten
FORMULAS: dict[Any, Callable[..., Any]] = {
    _aten.mean.default: mean,
    _aten.mean.dim: mean,
    _aten.var.correction: var,
    _aten.std.correction: std,
    _aten.linalg_vector_norm.default: linalg_vector_norm,
    _aten.logsumexp.default: logsumexp,
    _aten._softmax.default: _softmax,
    _aten._safe_softmax.default: _safe_softmax,
    _aten._log_softmax.default: _log_softmax,
    _aten._fused_rms_norm.default: _fused_rms_norm,
    _aten.native_layer_norm.default: native_layer_norm,
    _aten.addmm.default: addmm,
    _aten.baddbmm.default: addmm,
    _aten.mv.default: mv,
    _aten.dot.default: dot,
    _aten.scaled_dot_product_attention.default: scaled_dot_product_attention,
}
