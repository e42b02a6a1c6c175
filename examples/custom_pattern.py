"""Teach the compiler a formula of your own, and give it a kernel."""

import torch
from torch import Tensor

from dsa_compile.extend import Kernel, Pattern, op
from dsa_compile.testing import assert_rewrites


def formula(x: Tensor, inverse: float, cap: float) -> Tensor:
    return torch.tanh(x * inverse) * cap


@op
def soft_cap(x: Tensor, cap: float) -> Tensor:
    return formula(x, 1 / cap, cap)


extensions = [
    Pattern(
        "soft_cap",
        formula,
        shapes={"x": "n"},
        check=lambda x, inverse, cap: None if cap > 1 and abs(inverse * cap - 1) < 1e-6 else "it is no soft cap",
        replacement=lambda x, inverse, cap: soft_cap(x, cap),
    ),
    Kernel(soft_cap, "one_buffer", run=lambda x, cap: x.div(cap).tanh_().mul_(cap)),
]


def model(x: Tensor) -> Tensor:
    return 30 * (x / 30).tanh() + 2 * (x / 30).tanh()  # the second is a look-alike


print(assert_rewrites("soft_cap", 1, model, torch.randn(4, 8) * 40, extensions=extensions))
