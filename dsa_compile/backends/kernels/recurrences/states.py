"""How the Triton kernels find each token's request, and its states."""

from typing import Any

import triton
import triton.language as tl

from ....ops.recurrences import CarriedStates


def state_args(states: CarriedStates) -> tuple[Any, ...]:
    """(data, its stride, starts, their stride, requests, slots, real)."""
    by_token = (tensor.contiguous() for tensor in (states.requests, states.slots, states.real))
    return states.data, states.data.stride(0), states.starts, states.starts.stride(0), *by_token


@triton.jit
def owner_of(states: tl.tuple, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """A token's request. It is -1 for padding, and outside the step."""
    inside = (token >= 0) & (token < tokens)
    request = tl.load(states[4] + token, inside, -1).to(tl.int32)
    return tl.where(tl.load(states[6] + token, inside, -1) >= 0, request, -1)


@triton.jit
def slot_of(states: tl.tuple, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Where the state after a token is kept, or -1."""
    return tl.load(states[5] + token, (token >= 0) & (token < tokens), -1).to(tl.int64)


@triton.jit
def start_of(states: tl.tuple, request: tl.tensor) -> tl.tensor:
    """The slot of a request's state before this step, or -1."""
    return tl.load(states[2] + request.to(tl.int64) * states[3], request >= 0, -1).to(tl.int64)


@triton.jit
def load_state(states: tl.tuple, slot: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(states[0] + slot * states[1] + offsets, inside & (slot >= 0), 0.0).to(tl.float32)


@triton.jit
def keep_state(states: tl.tuple, slot: tl.tensor, offsets: tl.tensor, inside: tl.tensor, state: tl.tensor) -> None:
    if slot >= 0:
        tl.debug_barrier()  # another thread may still be reading what lay there
        tl.store(states[0] + slot * states[1] + offsets, state, inside)
