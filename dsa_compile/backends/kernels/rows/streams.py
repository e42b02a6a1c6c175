"""A hyper-connection's gates. One pass over the streams updates them, and sums their products and squares in splits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.formula import IDENTITY
from ....ops.rows import Row
from ....ops.streams import GateReaders, Gating
from ...codegen import triton_function
from ...tuning import power_of_two, row_rules
from ..common import TYPES, constant, dense_rows, launch, pdl_wait, prefetch


@triton.jit(do_not_specialize=["tokens"])
def _mix(
    sources: tl.tuple,
    weight: tl.tensor,
    out: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    tokens: tl.tensor,
    FORMULA: tl.constexpr,
    DTYPE: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A source is (pointer, token stride, stream stride, whether it varies along a row)."""
    chosen, gates = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_G)
    real, start = (chosen < tokens)[:, None], tl.program_id(1) * BLOCK_C
    if PDL and WIDTH % BLOCK_C == 0:
        WEIGHT_BYTES: tl.constexpr = BLOCK_C * weight.dtype.element_ty.primitive_bitwidth // 8
        for stream in tl.static_range(STREAMS):
            wanted = (gates < GATES) & (tl.program_id(0) == 0)
            prefetch(weight + (gates * STREAMS + stream) * WIDTH + start, wanted, WEIGHT_BYTES)
    pdl_wait(PDL)
    total, power = tl.zeros((BLOCK_T, BLOCK_G), tl.float32), tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for first in range(start, WIDTH, tl.num_programs(1) * BLOCK_C):
        columns = first + tl.arange(0, BLOCK_C)[None, :]
        inside = real & (columns < WIDTH)
        tiles = ()  # type: tuple
        for stream in tl.static_range(STREAMS):  # every load comes before the first store, so that they overlap
            inputs = ()  # type: tuple
            for i in tl.static_range(len(sources)):
                row = sources[i][0] + chosen[:, None] * sources[i][1] + stream * sources[i][2]
                if sources[i][3]:
                    inputs += (tl.load(row + columns, inside, 0.0).to(tl.float32),)
                else:
                    inputs += (tl.broadcast_to(tl.load(row, real, 0.0).to(tl.float32), (BLOCK_T, BLOCK_C)),)
            tiles += (tl.where(inside, FORMULA(inputs, True)[0], 0.0).to(DTYPE),)
        for stream in tl.static_range(STREAMS):
            where = (gates[:, None] * STREAMS + stream) * WIDTH + columns
            exact = tl.load(weight + where, (gates < GATES)[:, None] & (columns < WIDTH), 0.0).to(tl.float32)
            high = exact.to(DTYPE)  # two 16-bit terms stand for a float32 weight on the tensor cores
            total = tl.dot(tiles[stream], tl.trans(high), total)
            total = tl.dot(tiles[stream], tl.trans((exact - high.to(tl.float32)).to(DTYPE)), total)
            power += tiles[stream].to(tl.float32) * tiles[stream].to(tl.float32)
        for stream in tl.static_range(0 if out is None else STREAMS):
            tl.store(out + (chosen[:, None] * STREAMS + stream) * WIDTH + columns, tiles[stream], inside)
    at = chosen * tl.num_programs(1) + tl.program_id(1)
    tl.store(products + at[:, None] * BLOCK_G + gates[None, :], total, real)
    tl.store(squares + at, tl.sum(power, 1), chosen < tokens)


@triton.jit
def _gates(
    products: tl.tensor,
    squares: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    whole: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    GATES: tl.constexpr,
    GATED: tl.constexpr,
    EACH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first GATED of the products become gates. `whole` takes them all, unless it is None."""
    pdl_wait(PDL)
    token, gates, splits = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_S)
    at, inside = token * SPLITS + splits, gates < GATED
    parts = tl.load(products + at[:, None] * BLOCK_G + gates[None, :], (splits < SPLITS)[:, None], 0.0)
    powers = tl.load(squares + at, splits < SPLITS, 0.0)
    factors = tl.load(scale + gates // EACH, inside, 0.0).to(tl.float32)
    offsets = tl.load(bias + gates, inside, 0.0).to(tl.float32)
    mixes = tl.sum(parts, 0) * tl.rsqrt(tl.sum(powers, 0) / COUNT + eps)
    tl.store(out + token * GATED + gates, tl.sigmoid(mixes * factors + offsets), inside)
    if whole is not None:
        tl.store(whole + token * GATES + gates, mixes, gates < GATES)


def _source(x: Any, shape: torch.Size) -> tuple[Any, ...]:
    spread = dense_rows(x).expand(shape)
    return spread, *spread.stride()[:2], constant(x.shape[-1] > 1)


def stream_gates(row: Row, gating: Gating, readers: GateReaders) -> list[Tensor]:
    x: Any = row.x
    (tokens, streams, width), count = x.shape, gating.weight.shape[:2].numel()
    settings = row_rules.stream_gates(tokens, streams, width)
    splits, sizes = settings.pop("splits"), {"GATES": count, "BLOCK_G": power_of_two(count, 16)}
    shapes = (tokens, *gating.bias.shape), (tokens, splits, sizes["BLOCK_G"]), (tokens, splits)
    gates, *sums = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
    whole = gates.new_empty((tokens, *gating.weight.shape[:2])) if gating.has_further_kinds else None
    total = x.new_empty(x.shape, dtype=row.dtype) if row.emits else None
    weight, *affine = (t.contiguous() for t in gating[:3])
    launch(
        _mix,
        (cdiv(tokens, settings["BLOCK_T"]), splits),
        *(tuple(_source(t, x.shape) for t in (x, *row.others)), weight, total, *sums, tokens),
        FORMULA=triton_function(row.formula or IDENTITY),
        DTYPE=TYPES[row.dtype],
        STREAMS=streams,
        WIDTH=width,
        **sizes | settings,
    )
    sizes |= {
        "COUNT": streams * width,
        "GATED": gating.bias.numel(),
        "EACH": gating.bias.shape[1],
        "SPLITS": splits,
        "BLOCK_S": power_of_two(splits, 2),
    }
    launch(_gates, (tokens,), *sums, *affine, gates, whole, gating.eps, **sizes, num_warps=2)
    return [result for result in (gates, whole, total) if result is not None]
