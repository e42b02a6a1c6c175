"""Sigmoid routing, routed experts, and the shared expert beside them."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.experts import Mlp, Routing, moe, route
from .apply import Family, after
from .nodes import require, same
from .operand import Operand
from .pattern import Match, Pattern
from .weights import expert_weight

SWIGLU = Pattern(lambda x, gate: F.silu(gate) * x, {"x": "t n", "gate": "t n"})


def _router(grouped: bool, normalized: bool, guarded: bool) -> Callable[..., Any]:
    def formula(logits: Tensor, bias: Tensor, k: int, kept: int, scale: float, eps: float) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid()
        choice = scores + bias
        if grouped:
            ranks = choice.topk(2).values.sum(-1)
            chosen = torch.zeros_like(ranks, dtype=torch.bool).scatter(1, ranks.topk(kept).indices, True)
            choice, scores = choice.masked_fill(~chosen[..., None], -torch.inf).flatten(1), scores.flatten(1)
        experts = choice.topk(k).indices
        weights = scores.gather(1, experts)
        if normalized:
            total = weights.sum(-1, keepdim=True)
            weights = weights / (total + eps if guarded else total)
        return weights * scale, experts

    return formula


def _route_pattern(grouped: bool, normalized: bool, guarded: bool) -> Pattern:
    def rewrite(m: Match) -> tuple[Tensor, Tensor]:
        wide = all(m[name].dtype != torch.float64 for name in ("logits", "bias"))
        narrow = [node for name in ("sigmoid", "add") for node in m.passes(name) if node.meta["val"].itemsize < 4]
        require(wide and not narrow, "the router does not work in float32")
        best = m.results[1][0].node.all_input_nodes[0]
        require(len(best.users) == 1, "the biased scores of the chosen experts are used too")
        groups = m["logits"].shape[1] if grouped else 1
        kept, scale, eps = int(m.scalars.get("kept", 1)), m.scalars["scale"], m.scalars.get("eps", 0.0)
        logits = m.tensor(m["logits"].merged(1, 2), torch.float32)
        bias = m.tensor(m["bias"].merged(0, 1), torch.float32)
        return route(logits, bias, Routing(int(m.scalars["k"]), groups, kept, scale, normalized, eps))

    axes = "g e" if grouped else "e"
    return Pattern(_router(grouped, normalized, guarded), {"logits": f"t {axes}", "bias": axes}, rewrite)


ROUTE = Family(
    [
        _route_pattern(grouped, *normalization)
        for normalization, grouped in itertools.product([(True, True), (True, False), (False, False)], (True, False))
    ],
    anchors={"gather", "take_along_dim"},
    roots=after(4),
    sketched=True,
)


def _experts(
    x: Tensor, experts: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor, scale: float
) -> Tensor:
    hidden = F.silu(torch.einsum("td,tkid->tki", x, gate[experts])) * torch.einsum("td,tkid->tki", x, up[experts])
    return torch.einsum("tki,tkoi,tk->to", hidden, down[experts], weights) * scale


def _mlp(m: Match) -> Mlp:
    return Mlp(*(expert_weight(m.tensor_of, m[name]) for name in ("gate", "up", "down")))


def _as_moe(m: Match) -> Tensor:
    require(all(m[name].through is None for name in ("gate", "up", "down")), "the experts come from a cache")
    weights = m.tensor("weights") if m.scalars["scale"] == 1 else m.tensor("weights") * m.scalars["scale"]
    return moe(m.tensor("x", m.working_dtype("x", "gate", "up", "down")), m.tensor("experts"), weights, _mlp(m), None)


EXPERTS = Family(
    [
        Pattern(
            _experts,
            {"x": "t d", "experts": "int: t k", "weights": "t k", "gate": "e i d", "up": "e i d", "down": "e o i"},
            _as_moe,
        )
    ],
    anchors={"silu", "sigmoid", "gelu", "relu"},
    roots=after(5),
    sketched=True,
)


def _with_shared(routed: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return routed + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def fold_shared(accept: Callable[[Match, tuple[Any, ...]], None]) -> Family:
    """`moe(x) + mlp(x)` as one op, when `accept` has no objection to its arguments."""

    def rewrite(m: Match) -> Tensor:
        routed: Any = m["routed"].node
        require(m["routed"].result_of(moe) and routed.args[4] is None, "")
        require(Operand.of(routed.args[0]).equals(m["x"]), "the shared expert reads another input")
        require(
            len(routed.users) == 1 and same(m["routed"].shape, routed.meta["val"].shape), "the routed sum is used too"
        )
        dtypes = {m["routed"].dtype, m.working_dtype("x", "gate", "up", "down"), m.dtype}
        require(len(dtypes) == 1, "the shared expert is computed or added in another precision")
        m.nodes.add(routed)
        args = *m.tensor_of(routed.args[:4]), _mlp(m)
        accept(m, args)
        return moe(*args)

    shapes = {"routed": "t o", "x": "t d", "gate": "i d", "up": "i d", "down": "o i"}
    return Family([Pattern(_with_shared, shapes, rewrite)], anchors={"dsa.moe"}, roots=after(1))
