"""A short convolution and the delta rule.

A step may write the slot that it started from. So only the program of a request's first token touches that slot.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.recurrences import UNIT_EPS, CarriedStates
from ...tuning import power_of_two
from ..common import dense_rows, launch, pdl_wait

CONV_COLUMNS = 128  # to a program
SEARCHED = tl.constexpr(1024)  # tokens at a time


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
def _start(states: tl.tuple, request: tl.tensor) -> tl.tensor:
    return tl.load(states[2] + request * states[3]).to(tl.int64)


@triton.jit
def _state(states: tl.tuple, slot: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(states[0] + slot * states[1] + offsets, inside & (slot >= 0), 0.0).to(tl.float32)


@triton.jit
def _keep(states: tl.tuple, slot: tl.tensor, offsets: tl.tensor, inside: tl.tensor, state: tl.tensor) -> None:
    if slot >= 0:
        tl.debug_barrier()  # another thread may still be reading what lay there
        tl.store(states[0] + slot.to(tl.int64) * states[1] + offsets, state, inside)


@triton.jit
def _writer(states: tl.tuple, slot: tl.tensor, first: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The token from `first` on whose state goes to this slot, or -1."""
    found = tl.full((), -1, tl.int64)
    for start in range(first, tokens, SEARCHED):
        later = start + tl.arange(0, SEARCHED).to(tl.int64)
        writes = tl.load(states[5] + later, later < tokens, -1) == slot
        found = tl.maximum(found, tl.max(tl.where(writes, later, -1)))
    return found


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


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
    """A row of the tile has a column's latest inputs, the newest last. Only a request's first tokens need its state."""
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    request, inside, taps = _owner(states, token, tokens), columns < WIDTH, tl.arange(0, BLOCK_T)[None, :]
    in_tile = inside[:, None] & (taps < TAPS)
    factors = tl.load(weight[0] + columns[:, None] * weight[1] + taps, in_tile, 0.0)
    offsets, in_state = columns[:, None] * (TAPS - 1) + taps - 1, in_tile & (taps > 0)
    latest = x[0] + (taps.to(tl.int64) + 1 - TAPS) * x[1] + columns[:, None]  # for token 0
    if request < 0:
        tl.store(out + token * WIDTH + columns, 0.0, inside)
    elif request != _owner(states, token - 1, tokens):
        start, end = _start(states, request), token + TAPS - 1
        inputs = _state(states, start, offsets, in_state)
        while (token < end) & (_owner(states, token, tokens) == request):
            moved = tl.where(taps == TAPS - 1, tl.load(x[0] + token * x[1] + columns, inside, 0.0)[:, None], 0.0)
            moved = moved.to(tl.float32)
            for tap in tl.static_range(1, TAPS):
                moved = tl.where(taps == tap - 1, tl.sum(tl.where(taps == tap, inputs, 0.0), 1)[:, None], moved)
            inputs = moved
            tl.store(out + token * WIDTH + columns, _silu(tl.sum(inputs * factors, 1)), inside)
            _keep(states, tl.load(states[5] + token), offsets, in_state, inputs)
            token += 1
        if (start >= 0) & (_owner(states, token, tokens) == request):
            writer = _writer(states, start, token, tokens)
            if _owner(states, writer, tokens) == request:
                _keep(states, start, offsets, in_state, tl.load(latest + writer * x[1], in_state, 0.0))
    elif request == _owner(states, token + 1 - TAPS, tokens):
        window, slot = tl.load(latest + token * x[1], in_tile, 0.0).to(tl.float32), tl.load(states[5] + token)
        tl.store(out + token * WIDTH + columns, _silu(tl.sum(window * factors, 1)), inside)
        _keep(states, tl.where(slot == _start(states, request), -1, slot), offsets, in_state, window)


def short_conv(x: Tensor, weight: Tensor, states: CarriedStates) -> Tensor:
    (tokens, width), taps, out = x.shape, weight.shape[1], x.new_empty(x.shape)
    matrices = ((matrix, matrix.stride(0)) for matrix in map(dense_rows, (x, weight)))
    sizes = {"WIDTH": width, "TAPS": taps, "BLOCK_C": CONV_COLUMNS, "BLOCK_T": power_of_two(taps)}
    launch(_convolve, (tokens, cdiv(width, CONV_COLUMNS)), *matrices, _described(states), out, tokens, **sizes)
    return out


@triton.jit
def _head(tensor: tl.tuple, token: tl.tensor, head: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    pointers = tensor[0] + token * tensor[1] + head * tensor[2] + columns
    return tl.load(pointers, columns < WIDTH, 0.0)


@triton.jit
def _inputs(
    v: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    log_decay: tl.tuple,
    rate: tl.tuple,
    states: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    VALUE: tl.constexpr,
    KEY: tl.constexpr,
) -> tl.tuple:
    """All that is read for one token, with its slot last."""
    return (
        _head(v, token, head, rows, VALUE),
        _head(q, token, head, columns, KEY),
        _head(k, token, head, columns, KEY),
        _head(log_decay, token, head, columns, KEY),
        tl.load(rate[0] + token * rate[1] + head * rate[2]),
        tl.load(states[5] + token),
    )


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
    """The program of a request's first token walks through them all, and loads each while it computes the one before.

    The rows of a head's state do not depend on each other, so programs share them out.
    """
    pdl_wait(PDL)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_C)
    request, results = _owner(states, token, tokens), out + head * VALUE + rows
    if request < 0:
        tl.store(results + token * HEADS * VALUE, 0.0, rows < VALUE)
    elif request != _owner(states, token - 1, tokens):
        offsets = (head * VALUE + rows[:, None]) * KEY + columns[None, :]
        inside = (rows < VALUE)[:, None] & (columns < KEY)[None, :]
        state, owner = _state(states, _start(states, request), offsets, inside), request
        coming = _inputs(v, q, k, log_decay, rate, states, token, head, rows, columns, VALUE, KEY)
        while owner == request:
            value, query, key = coming[0].to(tl.float32), coming[1].to(tl.float32), coming[2].to(tl.float32)
            kept, share, slot = tl.exp(coming[3].to(tl.float32)), coming[4].to(tl.float32), coming[5]
            owner, ahead = _owner(states, token + 1, tokens), tl.minimum(token + 1, tokens - 1)
            coming = _inputs(v, q, k, log_decay, rate, states, ahead, head, rows, columns, VALUE, KEY)
            query *= SCALE * tl.rsqrt(tl.sum(query * query) + EPS)
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
            state *= kept[None, :]
            state += ((value - tl.sum(state * key[None, :], 1)) * share)[:, None] * key[None, :]
            tl.store(results + token * HEADS * VALUE, tl.sum(state * query[None, :], 1), rows < VALUE)
            _keep(states, slot, offsets, inside, state)
            token += 1


def delta_rule(v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates) -> Tensor:
    (tokens, heads, value), key, out = v.shape, k.shape[2], v.new_empty(v.shape)
    by_head = ((tensor, *tensor.stride()[:2]) for tensor in (*map(dense_rows, (v, q, k, log_decay)), rate))
    rows, warps = (16, 4) if tokens <= 256 else (8, 1)  # on a long walk, sums within one warp need no barrier
    sizes = {
        "HEADS": heads,
        "VALUE": value,
        "KEY": key,
        "BLOCK_V": rows,
        "BLOCK_C": power_of_two(key),
        "num_warps": warps,
    }
    grid = tokens, heads, cdiv(value, rows)
    launch(_delta_rule, grid, *by_head, _described(states), out, tokens, SCALE=key**-0.5, EPS=UNIT_EPS, **sizes)
    return out
