"""One token's step of linear attention, on states that are plain tensors, as transformers keeps them."""

from typing import Any

import torch
from torch import Tensor

from .op import op
from .samples import Maker


def _delta_shapes(v: Tensor, q: Tensor, k: Tensor, kept: Tensor, rate: Tensor, state: Tensor, in_place: bool) -> Any:
    return [state.new_empty(v.shape), *([] if in_place else [state.new_empty(state.shape)])]


@op(shapes=_delta_shapes, writes=lambda *args: [args[5]] if args[6] else [])
def delta_step(v: Tensor, q: Tensor, k: Tensor, kept: Tensor, rate: Tensor, state: Tensor, in_place: bool) -> Any:
    """The gated delta rule on `state` [heads, key width, value width]. Its rows keep the share `kept` of their values.

    The results are what the new state gives for `q` and, unless it is written `in_place`, that state.
    """
    faded = state * kept[:, :, None]
    error = (v - (faded * k[:, :, None]).sum(1)) * rate[:, None]
    new = (faded + k[:, :, None] * error[:, None]).to(state.dtype)
    recalled = (new * q[:, :, None]).sum(1).to(state.dtype)
    if in_place:
        state.copy_(new)
    return [recalled] if in_place else [recalled, new.contiguous()]


@delta_step.sample("delta step")
def _delta_sample(make: Maker) -> tuple[Any, ...]:
    key, value = make.sizes.index_head_dim, make.sizes.kv_lora_rank // 8
    v, q, k, kept = make.normal(make.requests, value + 3 * key).split([value, key, key, key], 1)
    state = make.normal(make.requests, key, value, dtype=torch.float32)
    return v, q, k / key**0.5, kept.sigmoid(), make.normal(make.requests).sigmoid(), state, make.requests > 1


@op(
    shapes=lambda x, weight, bias, state: x.new_empty(x.shape, dtype=weight.dtype),
    writes=lambda x, weight, bias, state: [state],
)
def conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    """Shift `x` [batch, width] into `state` [batch, width, n], and convolve each column by `weight` [width, taps]."""
    inputs = torch.cat([state, x[..., None]], -1)
    state.copy_(inputs[..., 1:])
    total = (inputs[..., -weight.shape[1] :].float() * weight).sum(-1)
    return (total if bias is None else total + bias).to(weight.dtype)


@conv_step.sample("convolution step")
def _conv_sample(make: Maker) -> tuple[Any, ...]:
    width = make.sizes.kv_lora_rank
    state = make.normal(make.requests, width, 3 + make.requests % 2)
    return make.normal(make.requests, width), make.normal(width, 4), make.normal(width), state
