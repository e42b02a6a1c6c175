"""Layers that carry a state from token to token: a short convolution, and linear attention by the delta rule.

A loop over a step's tokens cannot be traced, so a plain model calls these two ops, as it calls those of its caches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.caches import CacheLayout, Pages
from .batch import Batch
from .op import Op, op
from .samples import Maker
from .storage import LIBRARY, StateCache

UNIT_EPS = 1e-6  # added to a query's or a key's squared length


class CarriedStates(NamedTuple):
    """A cache of states, and where each token of a step finds and leaves its own. A request's tokens are neighbours."""

    data: Tensor  # [slots, 1, width]
    starts: Tensor  # [requests], the slot of the state before the step, or -1 for zeros
    requests: Tensor  # [tokens]
    slots: Tensor  # [tokens], where the state after the token is kept, or -1
    real: Tensor  # [tokens], negative for padding

    @staticmethod
    def of(batch: Batch, cache: StateCache) -> "CarriedStates":
        own = batch.of(cache)
        return CarriedStates(cache.data, own.block_table[:, 0], own.requests, own.slots, batch.slots)

    def scan(self, step: Callable[[int, Tensor], tuple[Tensor, Tensor]], like: Tensor) -> Tensor:
        """The results of `step(token, flat state) -> (result, next state)`, and zeros for padding."""
        cache = Pages(self.data, CacheLayout("plain", self.data.shape[2], 1))
        before = cache.read(self.starts, torch.promote_types(like.dtype, torch.float32))
        owners = self.requests.masked_fill(self.real < 0, -1)
        is_first = owners != F.pad(owners, (1, -1), value=-1)
        out, state = like.new_zeros(like.shape), before.new_zeros(1, before.shape[1])
        for token in range(len(out)):
            here = slice(token, token + 1)
            result, state = step(token, torch.where(is_first[token], before[self.requests[here]], state))
            state = state.reshape(1, -1)
            out[token] = result.masked_fill(owners[token] < 0, 0)
            cache.write(self.slots[here], state)
        return out


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _states(*args: Any) -> list[Tensor]:
    return [args[-1].data]


@op(shapes=_like_first, writes=_states)
def short_conv(x: Tensor, weight: Tensor, states: CarriedStates) -> Tensor:
    """SiLU of a causal convolution of each column of x [tokens, width] by `weight` [width, taps], oldest tap first.

    A state is the inputs before, [width, taps - 1].
    """

    def step(token: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([earlier.view(len(weight), -1), x[token, :, None]], 1)
        return F.silu((inputs * weight).sum(1)), inputs[:, 1:]

    return states.scan(step, x)


def _unit(x: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)


def _fading_inputs(v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates) -> Any:
    return v, q, k, -log_decay.square() / 16, rate.sigmoid(), states


def may_be_chunked(*args: Any) -> bool:
    """A chunked kernel rounds the terms of a result to 16 bits, which shows in the rows where they nearly cancel."""
    return len(args[-1].requests) > 32


@op(shapes=_like_first, writes=_states, valid=_fading_inputs, coarse=may_be_chunked)
def delta_rule(v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates) -> Tensor:
    """Linear attention. Each head's state is a matrix [value width, key width] that maps keys to values.

    For each token its columns fade by exp(`log_decay`), which is at most 1. It then moves what it gives for `k`
    towards `v`, by `rate` [tokens, heads], and is applied to `q`. Keys are scaled to length 1, and queries to
    key width ** -0.5.
    """
    queries, keys = _unit(q) * q.shape[2] ** -0.5, _unit(k)
    kept = log_decay.to(keys.dtype).exp()

    def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
        key = keys[token, :, None]
        state = state.view(*v.shape[1:], -1) * kept[token, :, None]
        error = v[token] - (state * key).sum(2)
        state = state + (error * rate[token, :, None])[..., None] * key
        return (state * queries[token, :, None]).sum(2), state

    return states.scan(step, v)


def _for_models(semantic: Op, check: Callable[..., None]) -> Any:
    """The op in PyTorch's dispatcher, where the states are five more arguments."""
    own = semantic.parameters[:-1]
    states = "Tensor(a!) data, Tensor starts, Tensor requests, Tensor slots, Tensor real"
    LIBRARY.define(f"{semantic.name}({''.join(f'Tensor {name}, ' for name in own)}{states}) -> Tensor")

    def checked(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*tensors: Tensor) -> Tensor:
            args = *tensors[: len(own)], CarriedStates(*tensors[len(own) :])
            check(*args)
            return function(*args)

        return run

    LIBRARY.impl(semantic.name, checked(semantic.formula), "CompositeExplicitAutograd")
    torch.library.register_fake(f"dsa::{semantic.name}", checked(semantic.shapes), lib=LIBRARY)
    return getattr(torch.ops.dsa, semantic.name).default


def _check_shapes(name: str, *pairs: tuple[Tensor, tuple[Any, ...]]) -> None:
    def complaint() -> str:
        got, wanted = [list(tensor.shape) for tensor, _ in pairs], [list(shape) for _, shape in pairs]
        return f"{name} got arguments and states of shapes {got}, where it needs {wanted}"

    for tensor, shape in pairs:
        torch._check(tensor.ndim == len(shape), complaint)
        for size, wanted in zip(tensor.shape, shape):
            torch._check(size == wanted, complaint)


def _check_conv(x: Tensor, weight: Tensor, states: CarriedStates) -> None:
    tokens, width, taps = states.slots.shape[0], x.shape[-1], weight.shape[-1]
    held = states.data.shape[0], 1, width * (taps - 1)
    _check_shapes("short_conv", (x, (tokens, width)), (weight, (width, taps)), (states.data, held))


def _check_delta(v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates) -> None:
    heads = states.slots.shape[0], rate.shape[-1]
    values, keys = (*heads, v.shape[-1]), (*heads, k.shape[-1])
    held = states.data.shape[0], 1, heads[1] * values[2] * keys[2]
    _check_shapes(
        "delta_rule", (v, values), (q, keys), (k, keys), (log_decay, keys), (rate, heads), (states.data, held)
    )


IN_MODELS = {short_conv: _for_models(short_conv, _check_conv), delta_rule: _for_models(delta_rule, _check_delta)}


def random_states(requests: Tensor, count: int, width: int, dtype: torch.dtype) -> CarriedStates:
    """For tokens of `count` requests, of which the second is new. Each starts from the slot that it writes last.

    The last of three tokens or more is padding.
    """
    device, index = requests.device, torch.arange(len(requests), device=requests.device)
    real = index.masked_fill((index > 1) & (index == len(index) - 1), -1)
    to_end = torch.searchsorted(requests.masked_fill(real < 0, count), requests, right=True) - 1 - index
    slots = (2 * requests + to_end).masked_fill((to_end > 1) | (real < 0), -1)
    starts = 2 * torch.arange(count, device=device, dtype=torch.int32)
    data = torch.randn(2 * count, 1, width, dtype=dtype, device=device)
    return CarriedStates(data, starts.masked_fill(starts == 2, -1), requests, slots, real)


def _sample_states(make: Maker, width: int, dtype: torch.dtype) -> CarriedStates:
    return random_states(make.where[1], make.requests, width, dtype)


@short_conv.sample("short convolution")
def _conv_sample(make: Maker) -> tuple[Any, ...]:
    width = make.sizes.kv_lora_rank
    weight = make.normal(width, 4, dtype=torch.float32)
    return make.normal(make.tokens, 2 * width)[:, width:], weight, _sample_states(make, 3 * width, make.dtype)


@delta_rule.sample("delta rule")
def _delta_sample(make: Maker) -> tuple[Any, ...]:
    heads, key, value = 2, make.sizes.index_head_dim, make.sizes.kv_lora_rank // 8  # the interpreter is slow on more
    v, q, k, log_decay = make.normal(make.tokens, heads, value + 3 * key).split([value, key, key, key], 2)
    states = _sample_states(make, heads * value * key, torch.float32)
    return v, q, k, -log_decay.float().square(), make.normal(make.tokens, heads).sigmoid(), states
