"""Routing and the experts of a mixture-of-experts layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.fp8 import Activations, rows_of, values_of
from ..formats.weights import Weight
from .formula import SIGMOID, SWIGLU, Formula
from .op import chunks, op
from .partial import Partial, stored, whole


class Routing(NamedTuple):
    """Keep the `kept_groups` groups with the best two-expert sums, then the `k` best experts in them.

    `scoring` turns a token's logits into scores. Without it they are sigmoids, and there is a bias.
    """

    k: int
    groups: int
    kept_groups: int
    scale: float
    normalize: bool
    eps: float
    scoring: Formula | None = None


def _route_shapes(logits: Tensor | Partial, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    shape = logits.shape[-2], routing.k
    return stored(logits).new_empty(shape), stored(logits).new_empty(shape, dtype=torch.int64)


@op(shapes=_route_shapes)
def route(logits: Tensor | Partial, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Weights and experts [tokens, k], best first, from float32 logits [tokens, experts]."""
    scores = (routing.scoring or SIGMOID).apply(whole(logits))[0]
    choice = scores if bias is None else scores + bias
    if routing.kept_groups < routing.groups:
        grouped = choice.unflatten(1, (routing.groups, -1))
        ranks = grouped.topk(2).values.sum(-1)
        kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(1, ranks.topk(routing.kept_groups).indices, True)
        choice = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    experts = choice.topk(routing.k).indices
    weights = scores.gather(1, experts)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.eps)
    return weights * routing.scale, experts


class Mlp(NamedTuple):
    """down(activation(gate(x), up(x))). Routed experts have a leading axis."""

    gate: Weight
    up: Weight
    down: Weight

    def expert(self, index: int) -> "Mlp":
        return Mlp(*(weight.expert(index) for weight in self))

    def apply(self, x: Tensor, quantize_hidden: bool, activation: Formula) -> Tensor:
        gate, up, down = (weight.decode(x.dtype) for weight in self)
        hidden = activation.apply(x @ gate.T, x @ up.T)[0].to(x.dtype)
        return (Activations.encode(hidden).decode() if quantize_hidden else hidden) @ down.T


def live_picks(experts: Tensor, weights: Tensor, count: int) -> Tensor:
    """Int32 experts, with `count` for a pick of weight 0. Vendors' kernels cannot take an expert twice for a token."""
    return experts.remainder(count).masked_fill(weights == 0, count).int().contiguous()


def _moe_shapes(x: Tensor | Activations, experts: Tensor, weights: Tensor, routed: Mlp, *_: object) -> Tensor:
    return rows_of(x).new_empty((experts.shape[0], routed.down.rows), dtype=x.dtype)


def _by_expert(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
) -> Tensor:
    values, lossy, count = values_of(x), isinstance(x, Activations), routed.gate.data.shape[0]
    out = values.new_zeros((len(values), routed.down.rows), dtype=torch.promote_types(x.dtype, torch.float32))
    experts = torch.where(experts < 0, experts + count, experts)
    if values.is_cuda and torch.cuda.is_current_stream_capturing():  # no reading the routing back: run every expert
        for e in range(count):
            chosen = experts == e
            share = routed.expert(e).apply(values, lossy, activation) * (weights * chosen).sum(1, keepdim=True)
            out += share.masked_fill(~chosen.any(1, keepdim=True), 0)
    else:
        for e in experts.unique().tolist():
            tokens, picks = ((experts == e) & (weights != 0)).nonzero(as_tuple=True)
            for rows in chunks(len(tokens), routed.gate.rows + routed.gate.columns):
                result = routed.expert(e).apply(values[tokens[rows]], lossy, activation).to(out.dtype)
                out.index_add_(0, tokens[rows], result * weights[tokens[rows], picks[rows], None].to(out.dtype))
    if shared:
        out += shared.apply(values, lossy, activation)
    return out.to(x.dtype)


@op(shapes=_moe_shapes, reference=_by_expert)
def moe(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
) -> Tensor:
    """The weighted sum of each token's experts, plus the shared one. FP8 input makes the hidden rows FP8 too.

    Kernels skip a pick of weight 0. `activation` is passed only when it is not SwiGLU.
    """
    values, lossy = values_of(x), isinstance(x, Activations)
    gate, up, down = (weight.decode(values.dtype)[experts] for weight in routed)
    hidden = activation.apply(*(torch.einsum("td,tkid->tki", values, w) for w in (gate, up)))[0].to(values.dtype)
    if lossy:
        hidden = Activations.encode(hidden.flatten(0, 1)).decode().view_as(hidden)
    out = (torch.einsum("tki,tkdi->tkd", hidden, down) * weights[..., None]).sum(1)
    return (out + shared.apply(values, lossy, activation) if shared else out).to(x.dtype)
