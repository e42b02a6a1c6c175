"""Routed experts, and the shared expert beside them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.nodes import require, same
from ...ops.experts import Biases, Mlp, moe
from ...ops.formula import SWIGLU, Formula
from ..engine.apply import Family, after
from ..engine.operand import Operand
from ..engine.pattern import Match, Pattern, hole
from ..linear.weights import expert_weight


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


# SwiGLU has patterns of its own, since the routing weights may be multiplied in among its factors.
ACTIVATIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = _swiglu, lambda gate, up: hole(gate, up)
GATED = [Pattern(activation, {"gate": "t n", "up": "t n"}) for activation in ACTIVATIONS]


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


def own_form(holes: list[Formula], biases: list[Tensor]) -> list[Any]:
    """The last arguments of `moe`, which the usual form leaves out."""
    return [*(holes or [SWIGLU]), Biases(*biases)] if biases else [*holes]


def _mlp(m: Match) -> Mlp:
    return Mlp(*(expert_weight(m.tensor_of, m[name]) for name in ("gate", "up", "down")))


def _as_moe(m: Match) -> Tensor:
    require(all(m[name].through is None for name in ("gate", "up", "down")), "the experts come from a cache")
    require(all(formula.steps for formula in m.holes), "")
    weights = m.tensor("weights") if m.scalars["scale"] == 1 else m.tensor("weights") * m.scalars["scale"]
    x = m.tensor("x", m.working_dtype("x", "gate", "up", "down"))
    biases = [m.tensor(name) for name in _BIASES if name in m.operands]
    return moe(x, m.tensor("experts"), weights, _mlp(m), None, *own_form(m.holes, biases))


_SHAPES = {"x": "t d", "experts": "int: t k", "weights": "t k", "gate": "e i d", "up": "e i d", "down": "e o i"}
_BIASES = {"gate_bias": "e i", "up_bias": "e i", "down_bias": "e o"}
EXPERTS = Family(
    [Pattern(_experts(activation), _SHAPES, _as_moe) for activation in ACTIVATIONS]
    + [Pattern(_biased_experts(activation), _SHAPES | _BIASES, _as_moe) for activation in ACTIVATIONS],
    anchors={"silu", "sigmoid", "gelu", "relu", "leaky_relu", "softplus", "tanh", "erf"},
    roots=after(7),
    sketched=True,
)


def _with_shared(activation: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def formula(routed: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return routed + F.linear(activation(F.linear(x, gate), F.linear(x, up)), down)

    return formula


def fold_shared(accept: Callable[[Match, tuple[Any, ...]], None]) -> Family:
    """`moe(x) + mlp(x)` as one op, when `accept` has no objection to its arguments."""

    def rewrite(m: Match) -> Tensor:
        routed: Any = m["routed"].node
        require(m["routed"].result_of(moe) and routed.args[4] is None, "")
        require(len(routed.args) < 7, "the routed experts have biases")
        require(Operand.of(routed.args[0]).equals(m["x"]), "the shared expert reads another input")
        require(
            len(routed.users) == 1 and same(m["routed"].shape, routed.meta["val"].shape), "the routed sum is used too"
        )
        dtypes = {m["routed"].dtype, m.working_dtype("x", "gate", "up", "down"), m.dtype}
        require(len(dtypes) == 1, "the shared expert is computed or added in another precision")
        steps = [[formula.steps for formula in formulas] for formulas in (m.holes, routed.args[5:])]
        require(steps[0] == steps[1], "the shared expert has another activation")
        m.nodes.add(routed)
        args = *m.tensor_of(routed.args[:4]), _mlp(m), *m.holes
        accept(m, args)
        return moe(*args)

    shapes = {"routed": "t o", "x": "t d", "gate": "i d", "up": "i d", "down": "o i"}
    return Family(
        [Pattern(_with_shared(activation), shapes, rewrite) for activation in ACTIVATIONS],
        anchors={"dsa.moe"},
        roots=after(1),
    )
