"""A short causal convolution, on tiles of tokens.

A step may write the slot that it started from. So the first launch only reads the cache, and leaves the new states in
scratch memory. The second copies them to their slots.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.recurrences import CarriedStates
from ... import tuning
from ..common import dense_rows, launch, pdl_wait
from .states import load_state, owner_of, slot_of, start_of, state_args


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
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    request, inside = owner_of(states, token, tokens), columns < WIDTH
    is_kept = slot_of(states, token, tokens) >= 0
    touches_states = is_kept | (request < 0) | (request != owner_of(states, token + 1 - TAPS, tokens))
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    if tl.max(touches_states.to(tl.int32)) == 0:
        for tap in tl.static_range(TAPS):
            inputs = tl.load(x[0] + (token + 1 - TAPS + tap) * x[1] + columns, inside, 0.0).to(tl.float32)
            total += inputs * tl.load(weight[0] + columns * weight[1] + tap, inside, 0.0).to(tl.float32)
    else:
        start, earlier = start_of(states, request), tl.zeros((BLOCK_T, 1), tl.int32)  # its request's, in this step
        for back in tl.static_range(1, TAPS):
            earlier += (owner_of(states, token - back, tokens) == request).to(tl.int32)
        for tap in range(TAPS):
            in_step = earlier + tap >= TAPS - 1
            inputs = tl.load(x[0] + (token + 1 - TAPS + tap) * x[1] + columns, inside & in_step & (request >= 0), 0.0)
            inputs = inputs + load_state(states, start, columns * (TAPS - 1) + earlier + tap, inside & ~in_step)
            total += inputs * tl.load(weight[0] + columns * weight[1] + tap, inside, 0.0).to(tl.float32)
            tl.store(
                new_states + (token * WIDTH + columns) * (TAPS - 1) + tap - 1, inputs, is_kept & inside & (tap > 0)
            )
    tl.store(out + token * WIDTH + columns, total * tl.sigmoid(total), (token < tokens) & inside)


@triton.jit(do_not_specialize=["tokens"])
def _keep(
    new_states: tl.tensor,
    states: tl.tuple,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns, slot = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :], slot_of(states, token, tokens)
    wanted = (slot >= 0) & (columns < SIZE)
    tl.store(states[0] + slot * states[1] + columns, tl.load(new_states + token * SIZE + columns, wanted), wanted)


def short_conv(x: Tensor, weight: Tensor, states: CarriedStates) -> Tensor:
    (tokens, width), taps, size = x.shape, weight.shape[1], states.data.shape[2]
    out, new_states, where = x.new_empty(x.shape), states.data.new_empty((tokens, size)), state_args(states)
    matrices = ((matrix, matrix.stride(0)) for matrix in map(dense_rows, (x, weight)))
    settings = tuning.short_conv(tokens)
    grid = cdiv(tokens, settings["BLOCK_T"]), cdiv(width, settings["BLOCK_C"])
    launch(_convolve, grid, *matrices, where, out, new_states, tokens, WIDTH=width, TAPS=taps, **settings)
    launch(_keep, (cdiv(tokens, 32), cdiv(size, 512)), new_states, where, tokens, SIZE=size, BLOCK_T=32, BLOCK_C=512)
    return out
