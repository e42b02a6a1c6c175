"""GEMMs together with the work that follows them, for kernels that have it as an epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.weights import PLAIN, Weight
from .experts import Routing, route
from .forms import SQRT_SOFTPLUS
from .linear import quantized_linear, random_gemm
from .op import op
from .samples import Maker


class Epilogue(NamedTuple):
    """The product is multiplied by `alpha` before it is rounded. The reference always rounds to the nearest."""

    alpha: float = 1.0
    stochastic: bool = False


@op(shapes=lambda x, ahead, weight, epilogue: x.new_empty((x.shape[0], weight.rows)))
def epilogue_linear(x: Tensor, ahead: Weight | None, weight: Weight, epilogue: Epilogue) -> Tensor:
    """`x` times `weight`, after `ahead` if there is one. A kernel keeps the rows between the two in FP8."""
    x = quantized_linear.formula(x, ahead, None) if ahead else x
    return quantized_linear.formula(x, weight, None) * epilogue.alpha


@epilogue_linear.sample("two GEMMs")
def _two_gemms(make: Maker) -> tuple[Any, ...]:
    x, ahead, _ = random_gemm(make, make.sizes.q_lora_rank, make.sizes.hidden_size)
    return x, ahead, make.weight(make.sizes.hidden_size, make.sizes.q_lora_rank), Epilogue(0.3)


def _logits(x: Tensor, weight: Weight) -> Tensor:
    return x.float() @ weight.data.float().T


def _routing_shapes(x: Tensor, weight: Weight, bias: Tensor | None, routing: Routing) -> Any:
    return route.shapes(x.new_empty((x.shape[0], weight.rows), dtype=torch.float32), bias, routing)


def _routing_fault(got: Sequence[Tensor], args: Sequence[Any], rounding: str | None) -> str | None:
    assert route.compare is not None
    return route.compare(got, (_logits(*args[:2]), *args[2:]), rounding)


@op(shapes=_routing_shapes, compare=_routing_fault)
def linear_route(x: Tensor, weight: Weight, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """`route` on the float32 products of 16-bit rows and a router's plain weight."""
    return route.formula(_logits(x, weight), bias, routing)


@linear_route.sample("router GEMM and routing")
def _router(make: Maker) -> tuple[Any, ...]:
    s = make.sizes
    weight, bias = make.weight(s.n_routed_experts, s.hidden_size, format=PLAIN), make.normal(s.n_routed_experts)
    routing = Routing(s.num_experts_per_tok, 1, 1, 1.5, True, 1e-20, SQRT_SOFTPLUS)
    return make.normal(make.tokens, s.hidden_size), weight, bias.float() / 10, routing
