"""A short causal convolution.

A step may write the slot that it started from. So the first launch only reads the cache. It takes the few tokens that
read a state, and leaves the new states in scratch memory. The second copies those to their slots, and takes all other
tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.recurrences import CarriedStates
from ...tuning import recurrence_rules
from ..common import constant, dense_rows, launch, pdl_wait
from .states import load_state, owner_of, slot_of, start_of, state_args


@triton.jit
def _is_usual(states: tl.tuple, token: tl.tensor, tokens: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """Whether all of a token's inputs are in this step."""
    request = owner_of(states, token, tokens)
    return (request >= 0) & (request == owner_of(states, token + 1 - TAPS, tokens))


@triton.jit
def _next_marked(marked: tl.tensor, index: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(marked & (index > after), index, index.shape[0]))


@triton.jit(do_not_specialize=["tokens"])
def _at_edges(
    x: tl.tuple,
    weight: tl.tuple,
    states: tl.tuple,
    out: tl.tensor,
    new_states: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Such tokens are neighbours, so a program looks at tokens that lie far apart."""
    pdl_wait(PDL)
    index, first, step = tl.arange(0, BLOCK_T), tl.program_id(0).to(tl.int64), tl.num_programs(0)
    own = first + index * step
    marked = (~_is_usual(states, own, tokens, TAPS) | (slot_of(states, own, tokens) >= 0)) & (own < tokens)
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    inside, current = columns < WIDTH, _next_marked(marked, index, -1)
    while current < BLOCK_T:
        token = first + current * step
        request, is_kept = owner_of(states, token, tokens), slot_of(states, token, tokens) >= 0
        start, earlier = start_of(states, request), 0  # its request's tokens, of those that it reads
        for back in tl.static_range(1, TAPS):
            earlier += (owner_of(states, token - back, tokens) == request).to(tl.int32)
        total, window = tl.zeros((BLOCK_C,), tl.float32), ()
        for tap in tl.static_range(TAPS):
            in_step = earlier + tap >= TAPS - 1
            given = tl.load(x[0] + (token + 1 - TAPS + tap) * x[1] + columns, inside & in_step & (request >= 0), 0.0)
            window += (given + load_state(states, start, columns * (TAPS - 1) + earlier + tap, inside & ~in_step),)
            total += window[tap] * tl.load(weight[0] + columns * weight[1] + tap, inside, 0.0).to(tl.float32)
        tl.store(out + token * WIDTH + columns, total * tl.sigmoid(total), inside)
        for tap in tl.static_range(1, TAPS):
            tl.store(new_states + (token * WIDTH + columns) * (TAPS - 1) + tap - 1, window[tap], is_kept & inside)
        current = _next_marked(marked, index, current)


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x: tl.tuple,
    weight: tl.tuple,
    states: tl.tuple,
    out: tl.tensor,
    new_states: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    first_column = tl.program_id(1) * BLOCK_C
    columns = first_column + tl.arange(0, BLOCK_C)[None, :]
    inside, total = (columns < WIDTH) & (token >= TAPS - 1) & (token < tokens), tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    is_usual, slot = _is_usual(states, token, tokens, TAPS), slot_of(states, token, tokens)
    for tap in tl.static_range(TAPS):
        inputs = tl.load(x[0] + (token + 1 - TAPS + tap) * x[1] + columns, inside, 0.0).to(tl.float32)
        total += inputs * tl.load(weight[0] + columns * weight[1] + tap, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total * tl.sigmoid(total), inside & is_usual)
    for part in range(tl.where(tl.max(slot) >= 0, TAPS - 1, 0)):
        places = first_column * (TAPS - 2) + part * BLOCK_C + columns
        wanted = (slot >= 0) & (places < WIDTH * (TAPS - 1))
        new = tl.load(new_states + token * WIDTH * (TAPS - 1) + places, wanted)
        tl.store(states[0] + slot * states[1] + places, new, wanted)


def short_conv(x: Tensor, weight: Tensor, states: CarriedStates) -> Tensor:
    (tokens, width), out = x.shape, x.new_empty(x.shape)
    # As a constant, a stride that is a multiple of 8 but not of 16 allows wide loads too.
    matrices = ((matrix, constant(matrix.stride(0))) for matrix in map(dense_rows, (x, weight)))
    args = *matrices, state_args(states), out, states.data.new_empty((tokens, states.data.shape[2])), tokens
    for kernel, settings in zip((_at_edges, _convolve), recurrence_rules.short_conv(tokens)):
        grid = cdiv(tokens, settings["BLOCK_T"]), cdiv(width, settings["BLOCK_C"])
        launch(kernel, grid, *args, WIDTH=width, TAPS=weight.shape[1], **settings)
    return out
