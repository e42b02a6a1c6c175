"""RMSNorm and RoPE."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...graph.nodes import Declined, require
from ...ops.rows import Norm, Rotation, norm, rope
from ..engine.apply import Family, after
from ..engine.operand import Operand
from ..engine.pattern import Match, Template
from ..engine.terms import LENGTHS


def _scaled(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _weighted(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _scaled(x, eps) * weight


def _by_length(x: Tensor, inner: float, outer: float) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) * inner) * outer


def _weighted_by_length(x: Tensor, weight: Tensor, inner: float, outer: float) -> Tensor:
    return _by_length(x, inner, outer) * weight


def _as_norm(m: Match) -> Tensor | None:
    require(isinstance(m["x"].shape[1], int), "the width is dynamic")
    if "eps" not in m.scalars:
        is_mean = m.scalars["outer"] > 0 and math.isclose(m.scalars["outer"] ** 2, m.scalars["inner"] * m["x"].shape[1])
        if not is_mean:  # such as a division by the length alone
            return None
    weight = m.tensor("weight") if "weight" in m.operands else None
    return norm(m.tensor("x"), Norm(weight, None, m.scalars.get("eps", 0.0)), m.dtype)


RMS_NORM = Family(
    [
        Template(_weighted, {"x": "t d", "weight": "d"}, _as_norm),
        Template(_scaled, {"x": "t d"}, _as_norm),
        Template(_weighted_by_length, {"x": "t d", "weight": "d"}, _as_norm),
        Template(_by_length, {"x": "t d"}, _as_norm),
    ],
    anchors={"rsqrt", "sqrt", "pow", "rms_norm", *LENGTHS},
    roots=after(4),
)


def _turned(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1)


def _rotate_half(x: Tensor, a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos[:, None] + torch.stack([-b, a], -1) * sin[:, None]


def _as_rope(m: Match) -> Tensor:
    if (pairs := m["a"].paired_with(m["b"])) is None:
        raise Declined("the rotated values are neither the halves nor the pairs of one tensor")
    x, interleaved = pairs
    require(x.through is None and isinstance(x.shape[-1], int), "the width is dynamic")

    def columns(paired: Operand) -> Operand:
        *lead, pairs, side = paired.dims
        ordered = replace(paired, dims=(*lead, pairs, side) if interleaved else (*lead, side, pairs))
        return ordered.merged(len(lead), len(lead) + 1)

    cos, sin = m["cos"], m["sin"]
    if "x" in m.operands:
        require(columns(m["x"]).equals(x), "cos and sin multiply different tensors")
        cos, sin = columns(cos), columns(sin)
    out = rope(m.tensor(x), Rotation(m.tensor(cos), m.tensor(sin), interleaved, 0, x.shape[-1]), m.dtype)
    return out.unflatten(-1, (-1, 2)) if interleaved else out.unflatten(-1, (2, -1)).transpose(-1, -2)


ROPE = Family(
    [
        Template(_turned, {"a": "t h i", "b": "t h i", "cos": "t i", "sin": "t i"}, _as_rope),
        Template(_rotate_half, {"x": "t h i 2", "a": "t h i", "b": "t h i", "cos": "t i 2", "sin": "t i 2"}, _as_rope),
    ],
    anchors={"cat", "concat", "stack", "view_as_real"},
    roots=after(2),
)
