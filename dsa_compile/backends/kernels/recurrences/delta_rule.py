"""The delta rule, token by token. A step with long runs of one request goes to the chunked kernels.

A step may write the slot that it started from. So only the program of a request's first token touches that slot.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.recurrences import UNIT_EPS, CarriedStates
from ...tuning import power_of_two
from ..common import dense_rows, launch, pdl_wait
from .chunked import chunked_delta_rule
from .contracts import takes_chunks
from .states import keep_state, load_state, owner_of, start_of, state_args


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
        tl.load(states[5] + token).to(tl.int64),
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
    request, results = owner_of(states, token, tokens), out + head * VALUE + rows
    if request < 0:
        tl.store(results + token * HEADS * VALUE, 0.0, rows < VALUE)
    elif request != owner_of(states, token - 1, tokens):
        offsets = (head * VALUE + rows[:, None]) * KEY + columns[None, :]
        inside = (rows < VALUE)[:, None] & (columns < KEY)[None, :]
        state, owner = load_state(states, start_of(states, request), offsets, inside), request
        coming = _inputs(v, q, k, log_decay, rate, states, token, head, rows, columns, VALUE, KEY)
        while owner == request:
            value, query, key = coming[0].to(tl.float32), coming[1].to(tl.float32), coming[2].to(tl.float32)
            kept, share, slot = tl.exp(coming[3].to(tl.float32)), coming[4].to(tl.float32), coming[5]
            owner, ahead = owner_of(states, token + 1, tokens), tl.minimum(token + 1, tokens - 1)
            coming = _inputs(v, q, k, log_decay, rate, states, ahead, head, rows, columns, VALUE, KEY)
            query *= SCALE * tl.rsqrt(tl.sum(query * query) + EPS)
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
            state *= kept[None, :]
            state += ((value - tl.sum(state * key[None, :], 1)) * share)[:, None] * key[None, :]
            tl.store(results + token * HEADS * VALUE, tl.sum(state * query[None, :], 1), rows < VALUE)
            keep_state(states, slot, offsets, inside, state)
            token += 1


def delta_rule(v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates) -> Tensor:
    if takes_chunks(len(v), v, k, states):
        return chunked_delta_rule(v, q, k, log_decay, rate, states)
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
    launch(_delta_rule, grid, *by_head, state_args(states), out, tokens, SCALE=key**-0.5, EPS=UNIT_EPS, **sizes)
    return out
