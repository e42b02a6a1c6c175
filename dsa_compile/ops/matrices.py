"""Code on each token's small matrix, such as the Sinkhorn iterations that mix residual streams."""

from typing import Any

import torch
from torch import Tensor

from .formula import Formula, Steps
from .op import op
from .samples import Maker


@op(shapes=lambda inputs, formula: inputs[0].new_empty(inputs[0].shape, dtype=torch.float32))
def matrix_formula(inputs: tuple[Tensor, ...], formula: Formula) -> Tensor:
    """The inputs and the float32 result are all [matrices, rows, columns]."""
    return formula.apply(*inputs)[0].expand_as(inputs[0]).contiguous()


def sinkhorn_formula(iterations: int) -> Formula:
    """For samples: a function of logits and their bias that has every kind of reduction."""
    steps = Steps()
    x = steps("add", "x0", "x1")
    x = steps("exp", steps("sub", x, steps("column_amax", steps("sub", x, steps("row_amax", x)))))
    for reduction in ("row_sum", "column_sum") * iterations:
        x = steps("div", x, steps("add", steps(reduction, x), 1e-6))
    return Formula(tuple(steps), (x,))


@matrix_formula.sample("small matrices")
def _sample(make: Maker) -> tuple[Any, ...]:
    logits, bias = make.normal(make.tokens, 3, 8)[..., :5], make.normal(3, 1, dtype=torch.float32)
    return (logits, bias.expand_as(logits)), sinkhorn_formula(2)
