"""All of a linear attention layer that lies between its large GEMMs, as one op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.weights import PLAIN, Weight
from .formula import SIGMOID, Formula
from .op import op
from .recurrences import CarriedStates, delta_rule, may_be_chunked, random_states, short_conv
from .rows import Norm
from .samples import Maker


class Convolved(NamedTuple):
    """The arguments of a `short_conv`, whose cache `data` has its states in the same slots as the delta rule's."""

    x: Tensor
    weight: Tensor
    data: Tensor


class Gate(NamedTuple):
    """Pointwise code of `x` [tokens, heads, width], and of `parameters` [heads, width] that all tokens share.

    With `up`, `x` is [tokens, rank], and its product with that weight takes its place.
    """

    x: Tensor
    up: Weight | None
    formula: Formula
    parameters: tuple[Tensor, ...] = ()

    def apply(self, heads: int, *others: Tensor) -> Tensor:
        """The formula takes `others` ahead of the parameters."""
        x = self.x if self.up is None else (self.x @ self.up.data.T).unflatten(1, (heads, -1))
        return self.formula.apply(x, *others, *self.parameters)[0]


def _shapes(v: Convolved, q: Convolved, k: Convolved, decay: Gate, rate: Gate, *_: Any) -> Tensor:
    heads = rate.x.shape[1]
    return v.x.new_empty((v.x.shape[0], heads, v.x.shape[1] // heads))


@op(shapes=_shapes, writes=lambda v, q, k, *rest: [v.data, q.data, k.data, rest[-1].data], coarse=may_be_chunked)
def delta_layer(
    v: Convolved, q: Convolved, k: Convolved, decay: Gate, rate: Gate, norm: Norm, output: Gate, states: CarriedStates
) -> Tensor:
    """`delta_rule` on three convolutions. `decay` gives its log decay, and `rate` has a width of 1.

    Each head's result is normed, and is then the second input of `output`.
    """
    heads = rate.x.shape[1]
    convolved = (short_conv.formula(x, weight, states._replace(data=data)) for x, weight, data in (v, q, k))
    by_head = (x.unflatten(1, (heads, -1)) for x in convolved)
    recalled = delta_rule.formula(*by_head, decay.apply(heads), rate.apply(heads)[..., 0], states)
    return output.apply(heads, norm.apply(recalled)).to(v.x.dtype)


@delta_layer.sample("delta layer")
def random_layer(make: Maker, heads: int = 2, width: int = 128) -> tuple[Any, ...]:
    columns = heads * width
    *inputs, fading, opening, rate = make.normal(make.tokens, 3 * columns + 2 * width + 8 * heads).split(
        [columns, columns, columns, width, width, 8 * heads], 1
    )
    states = random_states(make.where[1], make.requests, columns * width, torch.float32)
    convolved = (
        Convolved(x, make.normal(columns, 4, dtype=torch.float32), make.normal(len(states.data), 1, 3 * columns))
        for x in inputs
    )
    bounded = Formula(("add x0 x1", "sigmoid v0", "mul v1 -5.0"), ("v2",))
    bias = make.normal(heads, width, dtype=torch.float32) - 3
    decay = Gate(fading, make.weight(columns, width, format=PLAIN), bounded, (bias,))
    output = Gate(opening, make.weight(columns, width, format=PLAIN), Formula(("sigmoid x0", "mul v0 x1"), ("v1",)))
    rates = Gate(rate[:, :heads, None], None, SIGMOID)
    return *convolved, decay, rates, Norm(make.normal(width), None, 1e-5), output, states
