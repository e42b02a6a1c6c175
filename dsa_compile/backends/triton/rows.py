"""Norms, RoPE, activation quantization and cache writes: one program for each token of each row computation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import Parameter

from ...formats.caches import KINDS
from ...formats.fp8 import FP8, GROUP, Activations, cdiv
from ...ops.rows import Row
from ..tuning import power_of_two
from .common import (
    FP8_LATENT,
    FP8_PLAIN,
    MX_KEYS,
    TYPES,
    constant,
    dense_rows,
    key_places,
    launch,
    narrowed,
    partner,
    power_of_two_above,
    rotate,
    rotation_args,
    scale_stride,
    to_fp8,
    vector_scale,
    wait_for_inputs,
)


class Job(NamedTuple):
    """A `Row` as kernel arguments. A source is (pointer, token stride, split stride, splits, width, block)."""

    x: Any
    residual: Any
    tail: Any
    norm: Any  # (eps, centered)
    weight: Any
    bias: Any
    rotation: Any
    cache: Any  # (data, slots, pages, kind, page size, FP8 values in a row, row size, fnuz)
    total: Any
    value: Any
    codes: Any
    scales: Any
    DTYPE: Any
    WIDTH: Any
    EARLY: Any  # the norm's vectors are parameters, which no kernel of this step writes


@triton.jit
def _read(source: tl.tuple, token: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    pointers, inside = source[0] + token * source[1] + columns, columns < source[4]
    x = tl.load(pointers, inside, 0.0).to(tl.float32)
    if source[3] > 0:
        for split in tl.static_range(1, source[3]):
            x += tl.load(pointers + split * source[2], inside, 0.0)
        x = x.to(DTYPE).to(tl.float32)
    return x


@triton.jit
def _summed(job: tl.tuple, token: tl.tensor, columns: tl.tensor) -> tl.tensor:
    x = _read(job.x, token, columns, job.DTYPE)
    if job.residual is not None:
        x = (x + _read(job.residual, token, columns, job.DTYPE)).to(job.DTYPE).to(tl.float32)
    return x


@triton.jit
def _affine(job: tl.tuple, columns: tl.tensor) -> tl.tuple:
    weight, bias = 1.0, 0.0
    if job.weight is not None:
        weight = tl.load(job.weight + columns, columns < job.x[4], 0.0).to(tl.float32)
    if job.bias is not None:
        bias = tl.load(job.bias + columns, columns < job.x[4], 0.0).to(tl.float32)
    return weight, bias


@triton.jit
def _codes(x: tl.tensor, cache: tl.tuple) -> tl.tensor:
    if cache[7]:  # minus zero is NaN in fnuz
        x = tl.where(tl.abs(x) <= 0.0009765625, 0.0, x)
    return narrowed(x, cache[0])


@triton.jit
def _write(
    cache: tl.tuple, slot: tl.tensor, x: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Store a row's COUNT columns from FIRST on, in the cache's layout."""
    PAGE: tl.constexpr = cache[4]
    CODED: tl.constexpr = cache[5]
    GAIN: tl.constexpr = 2.0 if cache[7] else 1.0
    BLOCK: tl.constexpr = x.shape[0]
    columns = FIRST + tl.arange(0, BLOCK)
    real = (slot >= 0) & (slot < tl.cast(cache[2], tl.int64) * PAGE)
    inside = real & (columns < FIRST + COUNT)
    row = cache[0] + slot * cache[6]
    if CODED == 0:
        tl.store(row + columns, x, inside)
    elif cache[3] == FP8_PLAIN:
        tl.store(row + columns, _codes(tl.clamp(x * GAIN, -448.0, 448.0, tl.PropagateNan.ALL), cache), inside)
    elif cache[3] != FP8_LATENT:
        page, offset = cache[0] + slot // PAGE * PAGE * cache[6], slot % PAGE
        scale = vector_scale(tl.max(tl.abs(x), 0))
        tl.store(page + key_places(offset, columns, WIDTH, cache[3]), _codes(x / scale, cache), inside)
        bits = (scale * GAIN).to(tl.uint32, bitcast=True)
        if cache[3] == MX_KEYS:
            bits = (bits >> 23) * 0x01010101
        tl.store((page + PAGE * WIDTH).to(tl.pointer_type(tl.uint32)) + offset, bits, real)
    else:
        GROUPS: tl.constexpr = (CODED + 127) // 128
        if FIRST < CODED:
            groups = tl.reshape(tl.where(columns < CODED, x, 0.0), (BLOCK // 128, 128))
            scales = power_of_two_above(tl.maximum(tl.div_rn(tl.max(tl.abs(groups), 1), 448.0), 1e-4))
            codes = narrowed(tl.reshape(groups / scales[:, None], (BLOCK,)), row)
            tl.store(row + columns, codes, real & (columns < CODED))
            index = tl.arange(0, BLOCK // 128)
            tl.store((row + CODED).to(tl.pointer_type(tl.float32)) + index, scales, real & (index < GROUPS))
        if FIRST + COUNT > CODED:
            tail = (row + CODED + 4 * GROUPS).to(tl.pointer_type(tl.bfloat16))
            tl.store(tail + columns - CODED, x.to(tl.bfloat16), inside & (columns >= CODED))


@triton.jit
def _run(job: tl.tuple, token: tl.tensor, tokens: tl.tensor, PDL: tl.constexpr) -> None:
    COUNT: tl.constexpr = job.x[4]
    BLOCK: tl.constexpr = job.x[5]
    TURNS_HEAD: tl.constexpr = job.rotation is not None and job.tail is None
    columns = tl.arange(0, BLOCK)
    inside = columns < COUNT
    wait_for_inputs(PDL and not job.EARLY)
    if job.norm is not None:
        weight, bias = _affine(job, columns)
        if TURNS_HEAD:
            other_weight, other_bias = _affine(job, partner(columns, job.rotation))
    wait_for_inputs(PDL and job.EARLY)
    # Every load comes before the first reduction, so that their latencies overlap.
    x = _summed(job, token, columns)
    if job.cache is not None:
        slot = tl.load(job.cache[1] + token).to(tl.int64)
    if TURNS_HEAD:
        other = _summed(job, token, partner(columns, job.rotation))
    if job.tail is not None:
        tail_columns = tl.arange(0, job.tail[5])
        tail = _read(job.tail, token, tail_columns, job.DTYPE)
        if job.rotation is not None:
            tail_other = _read(job.tail, token, partner(tail_columns + COUNT, job.rotation) - COUNT, job.DTYPE)
            tail = rotate(tail, tail_other, token, tail_columns + COUNT, job.rotation).to(job.DTYPE).to(tl.float32)
    if job.total is not None:
        tl.store(job.total + token * COUNT + columns, x, inside)
    if job.norm is not None:
        mean = tl.sum(x, 0) / COUNT if job.norm[1] else 0.0
        x = tl.where(inside, x - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(x * x, 0) / COUNT + job.norm[0])
        x = (x * inverse * weight + bias).to(job.DTYPE).to(tl.float32)
        if TURNS_HEAD:
            other = ((other - mean) * inverse * other_weight + other_bias).to(job.DTYPE).to(tl.float32)
    if TURNS_HEAD:
        x = rotate(x, other, token, columns, job.rotation)
    x = x.to(job.DTYPE).to(tl.float32)
    if job.value is not None:
        tl.store(job.value + token * COUNT + columns, x, inside)
    if job.codes is not None:
        codes, scales = to_fp8(tl.reshape(x, (BLOCK // 128, 128)), 1, job.codes)
        groups = tl.arange(0, BLOCK // 128)
        tl.store(job.codes + token * COUNT + columns, tl.reshape(codes, (BLOCK,)), inside)
        tl.store(job.scales + groups * scale_stride(tokens) + token, scales, groups * 128 < COUNT)
    if job.cache is not None:
        _write(job.cache, slot, x, 0, COUNT, job.WIDTH)
        if job.tail is not None:
            _write(job.cache, slot, tail, COUNT, job.tail[4], job.WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _rows(jobs: tl.tuple, tokens: tl.tensor, JOBS: tl.constexpr, PDL: tl.constexpr) -> None:
    for i in tl.static_range(JOBS):
        if tl.program_id(1) == i:
            _run(jobs[i], tl.program_id(0).to(tl.int64), tokens, PDL)


def _source(x: Tensor | None, least: int = GROUP) -> tuple[Any, ...] | None:
    if x is None:
        return None
    x, splits = dense_rows(x), x.shape[0] if x.ndim == 3 else 0
    constants = splits, x.shape[-1], power_of_two(x.shape[-1], least)
    return x, x.stride(-2), x.stride(0) if splits else 0, *map(constant, constants)


def _job(row: Row, results: dict[str, Any]) -> Job:
    norm: Any = (None,) * 3  # Triton cannot nest None in a tuple, so the vectors are fields of their own
    if row.norm:
        vectors = (v.contiguous() if isinstance(v, Tensor) else None for v in row.norm[:2])
        norm = (constant(row.norm.eps), constant(row.norm.centered)), *vectors
    cache: Any = row.cache
    if cache and row.slots is not None:
        data, layout = cache
        constants = KINDS.index(layout.kind), layout.page_size, layout.coded, layout.row_size, layout.fnuz
        cache = (
            data.view(FP8) if layout.coded else data,
            row.slots.contiguous(),
            len(data),
            *map(constant, constants),
        )
    sources = _source(row.x), _source(row.residual), _source(row.tail, 16)
    outputs = results.get("sum"), results.get("value"), *results.get("fp8", (None, None))[:2]
    early = all(isinstance(v, Parameter | None) for v in norm[1:])
    static = TYPES[row.dtype], row.width, early
    return Job(*sources, *norm, rotation_args(row.rotation), cache, *outputs, *map(constant, static))  # type: ignore[call-arg]


def run_rows(*rows: Row) -> list[Tensor | Activations]:
    results = [row.empty_results() for row in rows]
    jobs = tuple(_job(row, dict(zip(row.emits, outputs))) for row, outputs in zip(rows, results))
    tokens, widest = rows[0].tokens, max(row.width for row in rows)
    warps = power_of_two(widest // (256 if tokens <= 64 else 1024), 4, 16)
    launch(_rows, (tokens, len(rows)), jobs, tokens, JOBS=len(rows), num_warps=warps)
    return [result for outputs in results for result in outputs]


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x: tl.tensor,
    gate: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    used: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    rows, group = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64), tl.program_id(1)
    real = rows < tokens
    if used is not None:
        real &= tl.load(used + rows, real, -1) >= 0
    columns = group * 128 + tl.arange(0, 128)[None, :]
    inside = real[:, None] & (columns < WIDTH)
    values = tl.load(x + rows[:, None] * x_stride + columns, inside, 0.0).to(tl.float32)
    if gate is not None:
        opening = tl.load(gate + rows[:, None] * gate_stride + columns, inside, 0.0).to(tl.float32)
        values = (opening * tl.sigmoid(opening) * values).to(x.dtype.element_ty).to(tl.float32)
    quantized, row_scales = to_fp8(values, 1, codes, POWER_OF_TWO)
    tl.store(codes + rows[:, None] * WIDTH + columns, quantized, inside)
    tl.store(scales + group * scale_stride(tokens) + rows, row_scales, real)


def quantize_activations(
    x: Tensor, gate: Tensor | None, used: Tensor | None = None, power_of_two: bool = False
) -> Activations:
    """Rows whose entry in `used` is negative are skipped."""
    (tokens, width), x, gate = x.shape, dense_rows(x), None if gate is None else dense_rows(gate)
    out, block = Activations.empty(x, tokens, width, x.dtype), 4 if tokens <= 64 else 32
    strides = x.stride(0), 0 if gate is None else gate.stride(0)
    grid = cdiv(tokens, block), cdiv(width, GROUP)
    constants = {"WIDTH": width, "BLOCK_T": block, "POWER_OF_TWO": power_of_two}
    launch(_quantize, grid, x, gate, out.codes, out.scales, used, tokens, *strides, **constants)
    return out
