"""A short convolution and the delta rule. The program of a request's first token walks through all of its tokens.

It keeps its part of the state in registers, and no other program touches that part. So a step may write the slot that
it started from.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.recurrences import UNIT_EPS, CarriedStates
from ...tuning import power_of_two
from ..common import dense_rows, launch, pdl_wait

CONV_COLUMNS, STATE_ROWS = 128, 16  # to a program


def _described(states: CarriedStates) -> tuple[Any, ...]:
    by_token = (tensor.contiguous() for tensor in (states.requests, states.slots, states.real))
    return states.data, states.data.stride(0), states.starts, states.starts.stride(0), *by_token


@triton.jit
def _owner(states: tl.tuple, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """A token's request. It is -1 for padding, and outside the step."""
    inside = (token >= 0) & (token < tokens)
    request = tl.load(states[4] + token, inside, -1).to(tl.int64)
    return tl.where(tl.load(states[6] + token, inside, -1) >= 0, request, -1)


@triton.jit
def _first_state(states: tl.tuple, request: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    slot = tl.load(states[2] + request * states[3]).to(tl.int64)
    return tl.load(states[0] + slot * states[1] + offsets, inside & (slot >= 0), 0.0).to(tl.float32)


@triton.jit
def _keep(states: tl.tuple, token: tl.tensor, offsets: tl.tensor, inside: tl.tensor, state: tl.tensor) -> None:
    slot = tl.load(states[5] + token).to(tl.int64)
    if slot >= 0:
        tl.debug_barrier()  # another thread may still be reading what lay there
        tl.store(states[0] + slot * states[1] + offsets, state, inside)


@triton.jit
def _convolve(
    x: tl.tuple,
    weight: tl.tuple,
    states: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each column's latest inputs lie in a row of the tile, the newest last."""
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    request, inside = _owner(states, token, tokens), columns < WIDTH
    if request < 0:
        tl.store(out + token * WIDTH + columns, 0.0, inside)
    elif request != _owner(states, token - 1, tokens):
        taps = tl.arange(0, BLOCK_T)[None, :]
        factors = tl.load(weight[0] + columns[:, None] * weight[1] + taps, inside[:, None] & (taps < TAPS), 0.0)
        offsets, in_state = columns[:, None] * (TAPS - 1) + taps - 1, inside[:, None] & (taps > 0) & (taps < TAPS)
        inputs = _first_state(states, request, offsets, in_state)
        while _owner(states, token, tokens) == request:
            moved = tl.where(taps == TAPS - 1, tl.load(x[0] + token * x[1] + columns, inside, 0.0)[:, None], 0.0)
            moved = moved.to(tl.float32)
            for tap in tl.static_range(1, TAPS):
                moved = tl.where(taps == tap - 1, tl.sum(tl.where(taps == tap, inputs, 0.0), 1)[:, None], moved)
            inputs = moved
            total = tl.sum(inputs * factors, 1)
            tl.store(out + token * WIDTH + columns, total * tl.sigmoid(total), inside)
            _keep(states, token, offsets, in_state, inputs)
            token += 1


def short_conv(x: Tensor, weight: Tensor, states: CarriedStates) -> Tensor:
    (tokens, width), taps, out = x.shape, weight.shape[1], x.new_empty(x.shape)
    matrices = ((matrix, matrix.stride(0)) for matrix in map(dense_rows, (x, weight)))
    sizes = {"WIDTH": width, "TAPS": taps, "BLOCK_C": CONV_COLUMNS, "BLOCK_T": power_of_two(taps)}
    launch(_convolve, (tokens, cdiv(width, CONV_COLUMNS)), *matrices, _described(states), out, tokens, **sizes)
    return out


@triton.jit
def _head(tensor: tl.tuple, token: tl.tensor, head: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    pointers = tensor[0] + token * tensor[1] + head * tensor[2] + columns
    return tl.load(pointers, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _delta_rule(
    v: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    log_decay: tl.tuple,
    rate: tl.tuple,
    states: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    KEY: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The rows of a head's state do not depend on each other, so programs share them out."""
    pdl_wait(PDL)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_C)
    request, results = _owner(states, token, tokens), out + head * VALUE + rows
    if request < 0:
        tl.store(results + token * HEADS * VALUE, 0.0, rows < VALUE)
    elif request != _owner(states, token - 1, tokens):
        offsets = (head * VALUE + rows[:, None]) * KEY + columns[None, :]
        inside = (rows < VALUE)[:, None] & (columns < KEY)[None, :]
        state = _first_state(states, request, offsets, inside)
        while _owner(states, token, tokens) == request:
            query, key = _head(q, token, head, columns, KEY), _head(k, token, head, columns, KEY)
            query *= SCALE * tl.rsqrt(tl.sum(query * query) + EPS)
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
            state *= tl.exp(_head(log_decay, token, head, columns, KEY))[None, :]
            error = _head(v, token, head, rows, VALUE) - tl.sum(state * key[None, :], 1)
            error *= tl.load(rate[0] + token * rate[1] + head * rate[2]).to(tl.float32)
            state += error[:, None] * key[None, :]
            tl.store(results + token * HEADS * VALUE, tl.sum(state * query[None, :], 1), rows < VALUE)
            _keep(states, token, offsets, inside, state)
            token += 1


def delta_rule(v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates) -> Tensor:
    (tokens, heads, value), key, out = v.shape, k.shape[2], v.new_empty(v.shape)
    by_head = ((tensor, *tensor.stride()[:2]) for tensor in (*map(dense_rows, (v, q, k, log_decay)), rate))
    sizes = {"HEADS": heads, "VALUE": value, "KEY": key, "BLOCK_V": STATE_ROWS, "BLOCK_C": power_of_two(key)}
    grid = tokens, heads, cdiv(value, STATE_ROWS)
    launch(_delta_rule, grid, *by_head, _described(states), out, tokens, SCALE=key**-0.5, EPS=UNIT_EPS, **sizes)
    return out
