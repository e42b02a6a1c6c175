"""Row-wise work, generated from its formula: one program for each token of each row computation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import Parameter

from ....formats.caches import KINDS, Pages
from ....formats.fp8 import FP8, GROUP, Activations, cdiv
from ....ops.formula import IDENTITY
from ....ops.rows import Row
from ...codegen import triton_function
from ...launches import Partial
from ...tuning import is_invariant, power_of_two, row_rules
from ..common import (
    FP4_KEYS,
    FP8_LATENT,
    FP8_PLAIN,
    FP8_SCALED,
    MX_KEYS,
    TYPES,
    constant,
    dense_rows,
    key_places,
    launch,
    narrowed,
    partner,
    pdl_wait,
    power_of_two_above,
    rotate,
    rotation_args,
    scale_stride,
    separate_roundings,
    to_fp8,
    vector_scale,
)
from ..fp4 import to_mxfp4


class RowInput(NamedTuple):
    """One input of a formula."""

    pointer: Any
    token_stride: Any
    head_stride: Any
    split_stride: Any
    SPLITS: Any  # 0 unless it is a split GEMM's partial sums
    DTYPE: Any  # to which those are rounded
    STEP: Any  # between columns
    EARLY: Any  # it is a parameter, which no kernel of this step writes


class Part(NamedTuple):
    sources: Any
    FORMULA: Any
    COUNT: Any
    BLOCK: Any


class RowJob(NamedTuple):
    """A `Row` as kernel arguments."""

    head: Any
    tail: Any
    rotation: Any
    cache: Any  # (data, slots, pages, kind, page size, FP8 values in a row, row size, fnuz)
    kept: Any
    value: Any
    codes: Any
    scales: Any
    DTYPE: Any
    WIDTH: Any
    HEADS: Any
    FLAT: Any  # the heads that share a row of `codes`


@triton.jit
def _read(source: tl.tuple, token: tl.tensor, head: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    pointers = source.pointer + token * source.token_stride + head * source.head_stride + columns * source.STEP
    x = tl.load(pointers, columns < COUNT, 0.0).to(tl.float32)
    if source.SPLITS > 0:
        for split in tl.static_range(1, source.SPLITS):
            x += tl.load(pointers + split * source.split_stride, columns < COUNT, 0.0)
        x = x.to(source.DTYPE).to(tl.float32)
    return x


@triton.jit
def _inputs(part: tl.tuple, token: tl.tensor, head: tl.tensor, columns: tl.tensor, early: tl.tuple) -> tl.tuple:
    """Without `early`, the parameters among a part's inputs. Given those, all of its inputs."""
    values = ()
    for i in tl.static_range(len(part.sources)):
        if (early is None) == part.sources[i].EARLY:
            values += (_read(part.sources[i], token, head, columns, part.COUNT),)
        elif early is None:
            values += (columns,)
        else:
            values += (early[i],)
    return values


@triton.jit
def rotated_row(x: tl.tensor, token: tl.tensor, FIRST: tl.constexpr, rotation: tl.tuple) -> tl.tensor:
    columns = FIRST + tl.arange(0, x.shape[0])
    return rotate(x, tl.gather(x, partner(columns, rotation) - FIRST, 0), token, columns, rotation)


@triton.jit
def _codes(x: tl.tensor, cache: tl.tuple) -> tl.tensor:
    if cache[7]:  # minus zero is NaN in fnuz
        x = tl.where(tl.abs(x) <= 0.0009765625, 0.0, x)
    return narrowed(x, cache[0])


@triton.jit
def write_row(
    cache: tl.tuple,
    slot: tl.tensor,
    head: tl.tensor,
    x: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store a row's COUNT columns from FIRST on, in the cache's layout. Only one without scales has heads."""
    PAGE: tl.constexpr = cache[4]
    CODED: tl.constexpr = cache[5]
    GAIN: tl.constexpr = 2.0 if cache[7] else 1.0
    BLOCK: tl.constexpr = x.shape[0]
    columns = FIRST + tl.arange(0, BLOCK)
    real = (slot >= 0) & (slot < tl.cast(cache[2], tl.int64) * PAGE)
    inside = real & (columns < FIRST + COUNT)
    row = cache[0] + slot * cache[6] + head * WIDTH
    if CODED == 0:
        tl.store(row + columns, x, inside)
    elif cache[3] == FP8_PLAIN:
        tl.store(row + columns, _codes(tl.clamp(x * GAIN, -448.0, 448.0, tl.PropagateNan.ALL), cache), inside)
    elif cache[3] == FP4_KEYS:
        page, offset = cache[0] + slot // PAGE * PAGE * cache[6], slot % PAGE
        codes, exponents = to_mxfp4(x[None, :], WIDTH)
        pairs = tl.arange(0, BLOCK // 2)[None, :]
        tl.store(page + offset * (WIDTH // 2) + pairs, codes, real & (pairs < WIDTH // 2))
        tl.store((page + PAGE * (WIDTH // 2)).to(tl.pointer_type(tl.int32)) + offset, tl.sum(exponents, 0), real)
    elif cache[3] == FP8_SCALED:
        VALUE_BYTES: tl.constexpr = 2 * WIDTH - CODED
        page, offset = cache[0] + slot // PAGE * PAGE * cache[6], slot % PAGE
        row = page + offset * VALUE_BYTES
        if FIRST < CODED:
            groups = tl.reshape(tl.where(columns < CODED, x, 0.0), (BLOCK // 64, 64))
            scales, index = vector_scale(tl.max(tl.abs(groups), 1)), tl.arange(0, BLOCK // 64)
            codes = narrowed(tl.reshape(groups / scales[:, None], (BLOCK,)), row)
            tl.store(row + columns, codes, real & (columns < CODED))
            exponents = (page + PAGE * VALUE_BYTES + offset * (cache[6] - VALUE_BYTES)).to(tl.pointer_type(tl.uint8))
            tl.store(exponents + index, scales.to(tl.int32, bitcast=True) >> 23, real & (index * 64 < CODED))
        if FIRST + COUNT > CODED:
            tail = (row + CODED).to(tl.pointer_type(tl.bfloat16))
            tl.store(tail + columns - CODED, x.to(tl.bfloat16), inside & (columns >= CODED))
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
def _run(job: tl.tuple, row: tl.tensor, rows: tl.tensor, PDL: tl.constexpr) -> None:
    COUNT: tl.constexpr = job.head.COUNT
    BLOCK: tl.constexpr = job.head.BLOCK
    first = tl.program_id(2) * BLOCK if BLOCK < COUNT else 0
    token, head, columns = row // job.HEADS, row % job.HEADS, first + tl.arange(0, BLOCK)
    inside = columns < COUNT
    early = _inputs(job.head, token, head, columns, None)
    pdl_wait(PDL)
    # Every load comes before the first reduction, so that their latencies overlap.
    inputs = _inputs(job.head, token, head, columns, early)
    if job.cache is not None:
        slot = tl.load(job.cache[1] + token).to(tl.int64)
    if job.tail is not None:
        ends = tl.arange(0, job.tail.BLOCK)
        tail_inputs = _inputs(job.tail, token, head, ends, _inputs(job.tail, token, head, ends, None))
        tail = job.tail.FORMULA(tail_inputs, ends < job.tail.COUNT)[0]
        tail = tl.where(ends < job.tail.COUNT, tail, 0.0).to(job.DTYPE).to(tl.float32)
        if job.rotation is not None and job.rotation[5] >= COUNT:
            tail = rotated_row(tail, token, COUNT, job.rotation).to(job.DTYPE).to(tl.float32)
    results = job.head.FORMULA(inputs, inside)
    for i in tl.static_range(len(job.kept)):
        tl.store(job.kept[i] + row * COUNT + columns, results[i + 1], inside)
    x = tl.where(inside, results[0], 0.0).to(job.DTYPE).to(tl.float32)
    if job.rotation is not None and job.rotation[5] < COUNT:
        x = rotated_row(x, token, 0, job.rotation).to(job.DTYPE).to(tl.float32)
    if job.value is not None:
        tl.store(job.value + row * job.WIDTH + columns, x, inside)
        if job.tail is not None:
            tl.store(job.value + row * job.WIDTH + COUNT + ends, tail, ends < job.tail.COUNT)
    if job.codes is not None:
        codes, scales = to_fp8(tl.reshape(x, (BLOCK // 128, 128)), 1, job.codes)
        groups = first // 128 + tl.arange(0, BLOCK // 128)
        tl.store(job.codes + row * COUNT + columns, tl.reshape(codes, (BLOCK,)), inside)
        places = (groups + row % job.FLAT * (COUNT // 128)) * scale_stride(rows // job.FLAT) + row // job.FLAT
        tl.store(job.scales + places, scales, groups * 128 < COUNT)
    if job.cache is not None:
        write_row(job.cache, slot, head, x, 0, COUNT, job.WIDTH)
        if job.tail is not None:
            write_row(job.cache, slot, head, tail, COUNT, job.tail.COUNT, job.WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _rows(jobs: tl.tuple, tokens: tl.tensor, JOBS: tl.constexpr, PDL: tl.constexpr) -> None:
    """A job with fewer heads than another leaves some programs idle."""
    for i in tl.static_range(JOBS):
        if tl.program_id(1) == i and (JOBS == 1 or tl.program_id(0) < tokens * jobs[i].HEADS):
            _run(jobs[i], tl.program_id(0).to(tl.int64), tokens * jobs[i].HEADS, PDL)


def _source(x: Tensor | Partial, rank: int) -> RowInput:
    tensor, split = dense_rows(x.filled if isinstance(x, Partial) else x), isinstance(x, Partial)
    steps = [0 if size == 1 else stride for size, stride in zip(x.shape, tensor.stride()[split:])]
    steps = [0] * (rank - len(steps)) + steps
    strides = steps[0], steps[1] if rank == 3 else 0, tensor.stride(0) if split else 0
    constants = len(tensor) if split else 0, TYPES.get(x.dtype) if split else 0, steps[-1], isinstance(x, Parameter)
    return RowInput._make((tensor, *strides, *map(constant, constants)))


def _part(row: Row, least: int, most: int = 1 << 20) -> Part:
    sources, count = tuple(_source(x, len(row.x.shape)) for x in (row.x, *row.others)), row.x.shape[-1]
    constants = triton_function(row.formula or IDENTITY, is_invariant()), count, power_of_two(count, least, most)
    return Part._make((sources, *map(constant, constants)))


def cache_args(cache: Pages, slots: Tensor) -> tuple[Any, ...]:
    data, layout = cache
    constants = KINDS.index(layout.kind), layout.page_size, layout.coded, layout.row_size, layout.fnuz
    data = data.view(FP8) if layout.kind.startswith("fp8") else data
    return data, slots.contiguous(), len(data), *map(constant, constants)


def _job(row: Row, results: list[Any], most: int) -> RowJob:
    cache = cache_args(row.cache, row.slots) if row.cache and row.slots is not None else None
    emitted, parts = dict(zip(row.emits, results)), (_part(row, GROUP, most), row.tail and _part(row.tail, 16))
    outputs = (
        tuple(results[len(emitted) :]),
        emitted.get("value"),
        *(emitted.get("fp8") or emitted.get("flat_fp8") or (None, None))[:2],
    )
    heads = row.x.shape[1] if len(row.x.shape) == 3 else 1
    static = TYPES[row.dtype], row.width, heads, heads if "flat_fp8" in emitted else 1
    return RowJob._make((*parts, rotation_args(row.rotation), cache, *outputs, *map(constant, static)))


def run_rows(*rows: Row) -> list[Tensor | Activations]:
    results, tokens, widest = [row.empty_results() for row in rows], rows[0].x.shape[0], max(row.width for row in rows)
    programs = max(row.tokens for row in rows)
    is_pointwise = len(rows) == 1 and rows[0].is_pointwise
    settings = row_rules.row_tiles(programs, widest, is_pointwise, isinstance(rows[0].x, Partial))
    most = settings.pop("columns")
    jobs = tuple(_job(row, outputs, most) for row, outputs in zip(rows, results))
    launch(
        _rows,
        (programs, len(rows), cdiv(widest, most)),
        jobs,
        tokens,
        JOBS=len(rows),
        **settings | separate_roundings(),
    )
    return [result for outputs in results for result in outputs]
