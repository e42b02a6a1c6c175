"""Composite functions in the simpler ones that a `Formula` has. Like any respelling, each stays only if it is fused."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from ...graph.nodes import arguments, leaves, name_of, require, value
from ...graph.rewriter import Rewriter, restrided
from ..engine.capture import FLOATS, NOT_ALONG_ROWS

aten = torch.ops.aten


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return (x.relu() + ((x.clamp(max=0) * input_scale).exp() - 1) * alpha) * scale


def _hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).relu().clamp(max=6) / 6


def _power(x: Tensor, exponent: float) -> Tensor:
    require(isinstance(exponent, int | float), "the exponent is not a constant")
    require(exponent == 4 or (exponent % 1 and abs(exponent) != 0.5), "a formula has this power, or cannot have it")
    return (x * x) * (x * x) if exponent == 4 else (x.log() * exponent).exp()


def _moments(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    """`correction` may also be the older flag `unbiased`."""
    require(dim and x.ndim and list(dim) in ([-1], [x.ndim - 1]) and isinstance(x.shape[-1], int), NOT_ALONG_ROWS)
    count = x.shape[-1] - (1 if correction is None else correction)
    require(count > 0, "the variance has no degrees of freedom")
    centered = x - x.mean(-1, keepdim=True)
    return (centered * centered).sum(-1, keepdim=keepdim) / count, x.mean(-1, keepdim=keepdim)


def _std_and_mean(*args: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _moments(*args)
    return variance.sqrt(), mean


def _length(x: Tensor, order: Any, dim: Any, keepdim: bool, dtype: Any) -> Tensor:
    require(order == 2 and dim and list(dim) in ([-1], [x.ndim - 1]), "it is not each row's Euclidean length")
    return (x * x).sum(-1, keepdim=keepdim).sqrt()


# Each takes an ATen op's arguments in the order of its schema, with tensors in float32.
EXPANSIONS: dict[Any, Callable[..., Any]] = {
    aten.mish.default: lambda x: x * F.softplus(x).tanh(),
    aten.elu.default: _elu,
    aten.celu.default: lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    aten.selu.default: lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805, 1),
    aten.relu6.default: lambda x: x.relu().clamp(max=6),
    aten.hardsigmoid.default: _hardsigmoid,
    aten.hardswish.default: lambda x: x * _hardsigmoid(x),
    aten.log_sigmoid.default: lambda x: -F.softplus(-x),
    aten.pow.Tensor_Scalar: _power,
    **dict.fromkeys((aten.lerp.Scalar, aten.lerp.Tensor), lambda x, end, weight: x * (1 - weight) + end * weight),
    aten.addcmul.default: lambda x, a, b, factor: x + a * b * factor,
    aten.addcdiv.default: lambda x, a, b, factor: x + a / b * factor,
    **dict.fromkeys((aten.var_mean.dim, aten.var_mean.correction), _moments),
    **dict.fromkeys((aten.std_mean.dim, aten.std_mean.correction), _std_and_mean),
    **dict.fromkeys((aten.std.dim, aten.std.correction), lambda *args: _std_and_mean(*args)[0]),
    aten.linalg_vector_norm.default: _length,
}


def expanded(rewriter: Rewriter, node: Node) -> Node | None:
    sources, results = [value(n) for n in node.all_input_nodes], leaves(value(node), Tensor)
    if not all(isinstance(t, Tensor) and t.dtype in FLOATS for t in (*sources, *results)):
        return None
    if name_of(node) == "linalg_vector_norm" and any(name_of(user) != "clamp_min" for user in node.users):
        return None  # not `F.normalize`'s, so `rms_norm` may know it as it is

    def build(*args: Any) -> Any:
        made = EXPANSIONS[node.target](*map_aggregate(args, lambda x: x.float() if isinstance(x, Tensor) else x))
        fitted = [restrided(x.to(like.dtype), like) for x, like in zip(leaves(made, Tensor), results, strict=True)]
        return fitted[0] if isinstance(value(node), Tensor) else fitted

    return leaves(rewriter.rebuild(node, build, *arguments(node).values()), Node)[0]
