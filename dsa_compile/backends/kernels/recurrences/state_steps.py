"""One token's step of the delta rule and of a short convolution, each in one pass over a plain state."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ...tuning import power_of_two
from ..common import launch, pdl_wait


def _strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


@triton.jit
def _row(matrix: tl.tuple, row: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(matrix[0] + row * matrix[1] + columns * matrix[2], inside, 0.0).to(tl.float32)


@triton.jit
def _delta_step(
    v: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    kept: tl.tuple,
    rate: tl.tuple,
    state: tl.tuple,
    new_state: tl.tuple,
    out: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    head, rows = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)[:, None]
    columns = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    in_key, in_value = rows < KEY, columns < VALUE
    cells = tl.load(state[0] + head * state[1] + rows * state[2] + columns * state[3], in_key & in_value, 0.0)
    key, cells = _row(k, head, rows, in_key), cells * _row(kept, head, rows, in_key)
    error = _row(v, head, columns, in_value) - tl.sum(cells * key, 0, keep_dims=True)
    cells += key * (error * tl.load(rate[0] + head * rate[1]).to(tl.float32))
    tl.store(out + head * VALUE + columns, tl.sum(cells * _row(q, head, rows, in_key), 0, keep_dims=True), in_value)
    places = head * new_state[1] + rows * new_state[2] + columns * new_state[3]
    tl.store(new_state[0] + places, cells, in_key & in_value)


def delta_step(
    v: Tensor, q: Tensor, k: Tensor, kept: Tensor, rate: Tensor, state: Tensor, in_place: bool
) -> list[Tensor]:
    (heads, key, value), out = state.shape, state.new_empty(v.shape)
    new_state = state if in_place else state.new_empty(state.shape)
    sizes = {"KEY": key, "VALUE": value, "BLOCK_K": power_of_two(key), "BLOCK_V": 32}
    launch(_delta_step, (heads, cdiv(value, 32)), *map(_strided, (v, q, k, kept, rate, state, new_state)), out, **sizes)
    return [out] if in_place else [out, new_state]


@triton.jit
def _conv_step(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    state: tl.tuple,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    request, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, held = columns < WIDTH, state[0] + request * state[1] + columns * state[2]
    total, inputs = tl.zeros((BLOCK,), tl.float32), ()
    for i in tl.static_range(HELD):
        inputs += (tl.load(held + i * state[3], inside, 0.0).to(tl.float32),)
    inputs += (_row(x, request, columns, inside),)
    for i in tl.static_range(TAPS):
        total += inputs[HELD + 1 - TAPS + i] * tl.load(weight[0] + columns * weight[1] + i * weight[2], inside, 0.0)
    if bias is not None:
        total += tl.load(bias[0] + columns * bias[1], inside, 0.0)
    tl.store(out + request * WIDTH + columns, total, inside)
    tl.debug_barrier()  # another thread may still be reading the state
    for i in tl.static_range(HELD):
        tl.store(held + i * state[3], inputs[i + 1], inside)


def conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    (requests, width, held), out = state.shape, x.new_empty(x.shape, dtype=weight.dtype)
    sizes = {"WIDTH": width, "TAPS": weight.shape[1], "HELD": held, "BLOCK": 256}
    launch(_conv_step, (requests, cdiv(width, 256)), *map(_strided, (x, weight, bias, state)), out, **sizes)
    return out
