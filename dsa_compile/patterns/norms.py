"""RMSNorm and RoPE."""

from dataclasses import replace

import torch
from torch import Tensor

from ..ops.rows import Norm, Rotation, norm, rope
from .apply import Family, after
from .matcher import Match, Pattern
from .nodes import Declined, require, same
from .operand import Operand


def _scaled(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _weighted(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _scaled(x, eps) * weight


def _as_norm(m: Match) -> Tensor:
    require(isinstance(m["x"].shape[1], int), "the width is dynamic")
    weight = m.tensor("weight") if "weight" in m.operands else None
    return norm(m.tensor("x"), Norm(weight, None, m.scalars["eps"]), m.dtype)


RMS_NORM = Family(
    [Pattern(_weighted, {"x": "t d", "weight": "d"}, _as_norm), Pattern(_scaled, {"x": "t d"}, _as_norm)],
    anchors={"rsqrt", "sqrt", "pow", "rms_norm"},
    roots=after(4),
)


def _turned(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1)


def _rotate_half(x: Tensor, a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos[:, None] + torch.stack([-b, a], -1) * sin[:, None]


def _pairing(a: Operand, b: Operand) -> tuple[Operand, bool]:
    """The tensor whose columns `a` and `b` are, and whether they alternate in it."""
    if halves := a.beside(b):
        return halves, False
    if len(a.dims[-1]) == 1 and same(a.dims[-1][0][0], 2) and replace(a, offset=a.offset + 1).equals(b):
        return replace(a, dims=(*a.dims[:-1], ((1, 2 * a.shape[-1]),))), True
    raise Declined("the rotated values are neither the halves nor the pairs of one tensor")


def _as_rope(m: Match) -> Tensor:
    x, interleaved = _pairing(m["a"], m["b"])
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
        Pattern(_turned, {"a": "t h i", "b": "t h i", "cos": "t i", "sin": "t i"}, _as_rope),
        Pattern(_rotate_half, {"x": "t h i 2", "a": "t h i", "b": "t h i", "cos": "t i 2", "sin": "t i 2"}, _as_rope),
    ],
    anchors={"cat", "concat", "stack", "view_as_real"},
    roots=after(2),
)
