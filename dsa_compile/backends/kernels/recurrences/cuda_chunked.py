"""The launcher of chunked.cu. A step of short runs goes to the Triton kernel, which takes its tokens one by one."""

from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.recurrences import UNIT_EPS, CarriedStates
from ...tuning import recurrence_rules
from ..cuda.launch import build, in_words, launch
from . import delta_rule as token_by_token
from .contracts import takes_chunks
from .cuda_states import states_argument, struct

SOURCE, TILE, SLICES = "chunked.cu", 16, 8
COMMON_BYTES, SLICE_BYTES = 13392, 512  # sizeof(Common), and one slice of a record's values


def _rows(tensor: Tensor) -> Any:
    return struct(tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:2]))


def delta_rule(v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates) -> Tensor:
    if not takes_chunks(len(v), v, k, states):
        return token_by_token.delta_rule(v, q, k, log_decay, rate, states)
    (tokens, heads, width), requests, tiles = v.shape, len(states.starts), cdiv(len(v), TILE)
    settings = recurrence_rules.cuda_chunks(tokens, heads)
    defines: dict[str, Any] = {**settings, "UNIT_EPS": f"{UNIT_EPS}f"}
    defines |= {"DECAY_IN_FLOAT": int(log_decay.itemsize == 4), "RATE_IN_FLOAT": int(rate.itemsize == 4)}

    records = v.new_empty((heads, tiles, COMMON_BYTES + SLICES * SLICE_BYTES), dtype=torch.uint8)
    kept, spans = (
        v.new_empty((heads, tokens, width), dtype=torch.float32),
        v.new_empty((requests, 2), dtype=torch.int32),
    )
    inputs, where, out = [*map(in_words, (v, q, k, log_decay)), rate], states_argument(states), v.new_empty(v.shape)
    prepare = build(SOURCE, "prepare", v.device, **defines)
    launch(
        prepare, (cdiv(tiles * heads, 2), 1), 64, *map(_rows, inputs), where, records, kept, spans, out, tokens, heads
    )

    warps = settings["WARPS"]
    shared_bytes = settings["STAGES"] * (COMMON_BYTES + warps * SLICE_BYTES + 16)  # sizeof(Shared)
    carry, grid = build(SOURCE, "carry", v.device, shared_bytes, **defines), (heads * SLICES // warps, requests)
    launch(carry, grid, 32 * warps + 32, records, kept, spans, where, out, tokens, heads)
    return out
