"""A `Gate` of a linear attention layer on many tokens. A program has a tile of tokens in one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.delta_layer import Gate
from ....ops.rows import Norm
from ...codegen import triton_function
from ...tuning import power_of_two
from ..common import constant, launch, pdl_wait

BLOCK_T = 32


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    x: tl.tuple,
    up: tl.tuple,
    parameters: tl.tuple,
    recalled: tl.tensor,
    norm_weight: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    FORMULA: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    head, columns = tl.program_id(0) % HEADS, tl.arange(0, WIDTH)[None, :]
    token = tl.program_id(0).to(tl.int64) // HEADS * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    inside, places = token < tokens, (token * HEADS + head) * WIDTH + columns
    if up is None:
        given = tl.load(x[0] + token * x[1] + head * x[2] + columns * x[3], inside, 0.0)
    else:
        inner = tl.arange(0, BLOCK_K)
        low = tl.load(x[0] + token * x[1] + inner[None, :] * x[2], inside & (inner < RANK)[None, :], 0.0)
        weight = tl.load(up[0] + (head * WIDTH + columns) * up[1] + inner[:, None] * up[2], inner[:, None] < RANK, 0.0)
        given = tl.dot(low, weight).to(low.dtype)
    inputs = (given.to(tl.float32),)
    if recalled is not None:
        rows = tl.load(recalled + places, inside, 0.0).to(tl.float32)
        rows *= tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) / WIDTH + EPS)
        if norm_weight is not None:
            rows *= tl.load(norm_weight[0] + columns * norm_weight[1]).to(tl.float32)
        inputs += (rows,)
    for i in tl.static_range(len(parameters)):
        inputs += (tl.load(parameters[i][0] + head * parameters[i][1] + columns * parameters[i][2]).to(tl.float32),)
    tl.store(out + places, FORMULA(inputs, True)[0], inside)


def _strided(tensor: Tensor | None) -> tuple[object, ...] | None:
    """As constants, strides that are multiples of 8 but not of 16 allow wide loads too."""
    return None if tensor is None else (tensor, *map(constant, tensor.stride()))


def apply_gate(gate: Gate, heads: int, recalled: Tensor | None = None, norm: Norm | None = None) -> Tensor:
    """In float32. The rows of `recalled` are normed for the formula's second input, and give their dtype."""
    tokens, rank = len(gate.x), gate.up.columns if gate.up else 0
    width = gate.up.rows // heads if gate.up else gate.x.shape[2]
    out = gate.x.new_empty((tokens, heads, width), dtype=torch.float32 if recalled is None else recalled.dtype)
    inputs = _strided(gate.x), _strided(gate.up.data if gate.up else None), tuple(map(_strided, gate.parameters))
    normed = recalled, _strided(norm.weight if norm else None)
    sizes = {"HEADS": heads, "WIDTH": width, "RANK": rank, "BLOCK_T": BLOCK_T, "BLOCK_K": power_of_two(rank)}
    constants = {"FORMULA": triton_function(gate.formula), "EPS": norm.eps if norm else 0.0}
    launch(_gate, (cdiv(tokens, BLOCK_T) * heads,), *inputs, *normed, out, tokens, **sizes, **constants)
    return out
