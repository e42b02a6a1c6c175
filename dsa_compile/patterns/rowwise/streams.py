"""Sigmoid gates from a projection of several residual streams, normed after the product."""

import torch
from torch import Tensor

from ..engine.pattern import Template


def _projection(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.einsum("tn,gn->tg", x, weight) * torch.rsqrt(x.square().mean(-1) + eps)[:, None]


def _gates(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, eps: float) -> Tensor:
    mixes = torch.einsum("tn,kgn->tkg", x, weight) * torch.rsqrt(x.square().mean(-1) + eps)[:, None, None]
    return (mixes * scale[:, None] + bias).sigmoid()


def _one_kind(products: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return (products * scale + bias).sigmoid()


ONE_KIND = Template(_one_kind, {"products": "t g", "scale": "", "bias": "g"})
# In a first layer the streams are copies of the embedding, so `x` may lack their axis.
PROJECTION = Template(_projection, {"x": "t n", "weight": "g n"}, broadcast=("x",))
GATES = Template(_gates, {"x": "t n", "weight": "k g n", "scale": "k", "bias": "k g"}, broadcast=("x",))
