"""Routed experts, and the shared expert beside them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.nodes import arguments, require, same, value
from ...ops.experts import Biases, Mlp, moe
from ...ops.formula import SWIGLU, Formula
from ..engine.apply import Family, after
from ..engine.operand import Operand
from ..engine.pattern import Match, Template, hole
from ..linear.weights import expert_weight


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


# SwiGLU has patterns of its own, since the routing weights may be multiplied in among its factors.
ACTIVATIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = _swiglu, lambda gate, up: hole(gate, up)
GATED = [Template(activation, {"gate": "t n", "up": "t n"}) for activation in ACTIVATIONS]


def _experts(activation: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def formula(
        x: Tensor, experts: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor, scale: float
    ) -> Tensor:
        hidden = activation(*(torch.einsum("td,tkid->tki", x, weight[experts]) for weight in (gate, up)))
        return torch.einsum("tki,tkoi,tk->to", hidden, down[experts], weights) * scale

    return formula


def _biased_experts(activation: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def formula(  # type: ignore[no-untyped-def]
        x, experts, weights, gate, up, down, gate_bias, up_bias, down_bias, scale: float
    ) -> Tensor:
        pairs = (gate, gate_bias), (up, up_bias)
        hidden = activation(*(torch.einsum("td,tkid->tki", x, w[experts]) + bias[experts] for w, bias in pairs))
        results = torch.einsum("tki,tkoi->tko", hidden, down[experts]) + down_bias[experts]
        return torch.einsum("tko,tk->to", results, weights) * scale

    return formula


def activation_of(m: Match) -> Formula:
    """What fills a match's hole, or SwiGLU if it has none."""
    return m.holes[0] if m.holes else SWIGLU


def _mlp(m: Match) -> Mlp:
    return Mlp(*(expert_weight(m.tensor_of, m[name]) for name in ("gate", "up", "down")))


def _as_moe(m: Match) -> Tensor | None:
    require(all(m[name].through is None for name in ("gate", "up", "down")), "the experts come from a cache")
    if not activation_of(m).steps:  # two products in a row, with no activation
        return None
    weights = m.tensor("weights") if m.scalars["scale"] == 1 else m.tensor("weights") * m.scalars["scale"]
    x = m.tensor("x", m.working_dtype("x", "gate", "up", "down"))
    biases = Biases(*map(m.tensor, _BIASES)) if "gate_bias" in m.operands else None
    return moe(x, m.tensor("experts"), weights, _mlp(m), None, activation_of(m), biases)


_SHAPES = {"x": "t d", "experts": "int: t k", "weights": "t k", "gate": "e i d", "up": "e i d", "down": "e o i"}
_BIASES = {"gate_bias": "e i", "up_bias": "e i", "down_bias": "e o"}
EXPERTS = Family(
    [Template(_experts(activation), _SHAPES, _as_moe) for activation in ACTIVATIONS]
    + [Template(_biased_experts(activation), _SHAPES | _BIASES, _as_moe) for activation in ACTIVATIONS],
    anchors={"silu", "sigmoid", "gelu", "relu", "leaky_relu", "softplus", "tanh", "erf"},
    roots=after(7),
    diagnosed=True,
)


def _with_shared(activation: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def formula(routed: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return routed + F.linear(activation(F.linear(x, gate), F.linear(x, up)), down)

    return formula


def fold_shared(accept: Callable[[Match, tuple[Any, ...]], None]) -> Family:
    """`moe(x) + mlp(x)` as one op, when `accept` has no objection to its arguments."""

    def rewrite(m: Match) -> Tensor | None:
        routed = m["routed"].node
        if not m["routed"].result_of(moe) or (given := arguments(routed))["shared"]:
            return None
        require(given["biases"] is None, "the routed experts have biases")
        require(Operand.of(given["x"]).equals(m["x"]), "the shared expert reads another input")
        alone = len(routed.users) == 1 and same(m["routed"].shape, value(routed).shape)
        require(alone, "the routed sum is used too")
        dtypes = {m["routed"].dtype, m.working_dtype("x", "gate", "up", "down"), m.dtype}
        require(len(dtypes) == 1, "the shared expert is computed or added in another precision")
        require(activation_of(m).steps == given["activation"].steps, "the shared expert has another activation")
        m.nodes.add(routed)
        args = tuple({**m.tensor_of(given), "shared": _mlp(m)}.values())
        accept(m, args)
        return moe(*args)

    shapes = {"routed": "t o", "x": "t d", "gate": "i d", "up": "i d", "down": "o i"}
    return Family(
        [Template(_with_shared(activation), shapes, rewrite) for activation in ACTIVATIONS],
        anchors={"dsa.moe"},
        roots=after(1),
    )
