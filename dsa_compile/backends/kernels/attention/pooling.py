"""Softmax pooling over a window of a cache's rows, alone or as the start of a cache write."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import GROUP, cdiv
from ....ops.formula import IDENTITY
from ....ops.pooling import Pooled, PooledRun, PooledWrite
from ...codegen import triton_function
from ...tuning import power_of_two
from ..common import TYPES, constant, dense_rows, launch, pdl_wait, rotation_args
from ..rows.rows import cache_args, rotated_row, write_row
from .cache_rows import extent_of, row_pointers, source_args


class RunArgs(NamedTuple):
    bias: Any
    BIAS_STRIDE: Any
    ROWS: Any
    VALUES: Any
    GATES: Any


class PoolArgs(NamedTuple):
    source: Any
    runs: Any
    RUNS: Any
    WIDTH: Any
    BLOCK_R: Any


class PoolingJob(NamedTuple):
    """A `PooledWrite` as kernel arguments."""

    pooled: Any
    others: Any  # each is (pointer, token stride, column stride)
    rotation: Any
    cache: Any
    FORMULA: Any
    DTYPE: Any
    BLOCK: Any


@triton.jit
def _add_run(
    state: tl.tuple, pool: tl.tuple, run: tl.tuple, own: tl.tensor, start: tl.tensor, end: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    largest, total, weight = state
    for first in tl.range(0, run.ROWS, pool.BLOCK_R, loop_unroll_factor=4):
        rows = first + tl.arange(0, pool.BLOCK_R)
        pointers, _, real = row_pointers(pool.source, own, start + rows, tl.minimum(end, start + run.ROWS))
        inside = real[:, None] & (columns < pool.WIDTH)
        values = tl.load(pointers + run.VALUES + columns, inside, 0.0).to(tl.float32)
        gates = tl.load(pointers + run.GATES + columns, inside, -float("inf")).to(tl.float32)
        if run.bias is not None:
            gates += tl.load(run.bias + rows[:, None] * run.BIAS_STRIDE + columns, inside, 0.0)
        higher = tl.maximum(largest, gates)
        shares, rescale = tl.exp(gates - higher), tl.exp(largest - higher)
        total, weight, largest = total * rescale + values * shares, weight * rescale + shares, higher
    return largest, total, weight


@triton.jit
def _pooled(pool: tl.tuple, token: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Each of BLOCK_R lanes of rows keeps a softmax of its own, so that threads exchange nothing until the end."""
    own, start, end = extent_of(pool.source, token)
    zeros = tl.zeros((pool.BLOCK_R, columns.shape[0]), tl.float32)
    state = zeros - 1e38, zeros, zeros
    for i in tl.static_range(pool.RUNS):
        state = _add_run(state, pool, pool.runs[i], own, start, end, columns[None, :])
        start += pool.runs[i].ROWS
    largest, total, weight = state
    rescale = tl.exp(largest - tl.max(largest, 0)[None, :])
    return tl.sum(total * rescale, 0) / tl.sum(weight * rescale, 0)


@triton.jit
def _pool(pooled: tl.tuple, out: tl.tensor, BLOCK_C: tl.constexpr, PDL: tl.constexpr) -> None:
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    tl.store(out + token * pooled.WIDTH + columns, _pooled(pooled, token, columns), columns < pooled.WIDTH)


@triton.jit
def _write_pooled(job: tl.tuple, token: tl.tensor, slot: tl.tensor) -> None:
    WIDTH: tl.constexpr = job.pooled.WIDTH
    columns = tl.arange(0, job.BLOCK)
    inside = columns < WIDTH
    others = ()  # type: tuple
    for i in tl.static_range(len(job.others)):
        pointers = job.others[i][0] + token * job.others[i][1] + columns * job.others[i][2]
        others += (tl.load(pointers, inside, 0.0).to(tl.float32),)
    inputs = (tl.where(inside, _pooled(job.pooled, token, columns), 0.0),) + others  # noqa: RUF005
    x = tl.where(inside, job.FORMULA(inputs, inside)[0], 0.0).to(job.DTYPE).to(tl.float32)
    if job.rotation is not None:
        x = rotated_row(x, token, 0, job.rotation).to(job.DTYPE).to(tl.float32)
    write_row(job.cache, slot, 0, x, 0, WIDTH, WIDTH)


@triton.jit
def _pool_and_write(jobs: tl.tuple, JOBS: tl.constexpr, EARLY: tl.constexpr, PDL: tl.constexpr) -> None:
    """With EARLY, the kernel ahead touches nothing that this one does. It is waited for only to keep the order."""
    pdl_wait(PDL and not EARLY)
    token = tl.program_id(0).to(tl.int64)
    for i in tl.static_range(JOBS):
        if tl.program_id(1) == i:
            slot = tl.load(jobs[i].cache[1] + token).to(tl.int64)
            if slot >= 0:
                _write_pooled(jobs[i], token, slot)
    pdl_wait(PDL and EARLY)


def _rows_at_once(pooled: Pooled) -> int:
    return power_of_two(max(run.rows for run in pooled.runs), 1, 8)


def _run_args(run: PooledRun) -> RunArgs:
    bias = None if run.bias is None else dense_rows(run.bias)
    constants = 0 if bias is None else bias.stride(0), run.rows, run.values, run.gates
    return RunArgs._make((bias, *map(constant, constants)))


def _pooled_args(pooled: Pooled) -> PoolArgs:
    constants = len(pooled.runs), pooled.width, _rows_at_once(pooled)
    return PoolArgs._make((source_args(pooled.rows), tuple(map(_run_args, pooled.runs)), *map(constant, constants)))


def softmax_pool(pooled: Pooled) -> Tensor:
    out = pooled.rows.cache.data.new_empty((pooled.tokens, pooled.width), dtype=torch.float32)
    block = power_of_two(pooled.width, 16, 128)
    launch(_pool, (pooled.tokens, cdiv(pooled.width, block)), _pooled_args(pooled), out, BLOCK_C=block)
    return out


def _job(write: PooledWrite) -> PoolingJob:
    pooled = write.pooled
    others = (x.expand(pooled.tokens, pooled.width) for x in write.others)
    strided = tuple((x, 0 if len(x) == 1 else x.stride(0), constant(x.stride(1))) for x in others)
    constants = triton_function(write.formula or IDENTITY), TYPES[write.dtype], power_of_two(pooled.width, GROUP)
    where = rotation_args(write.rotation), cache_args(write.cache, write.slots)
    return PoolingJob._make((_pooled_args(pooled), strided, *where, *map(constant, constants)))


def pooled_write(*writes: PooledWrite, early: bool = False) -> list[Tensor]:
    largest_tile = max(_rows_at_once(write.pooled) * write.pooled.width for write in writes)
    warps = power_of_two(largest_tile // 256, 4, 16)
    launch(
        _pool_and_write,
        (len(writes[0].slots), len(writes)),
        tuple(map(_job, writes)),
        JOBS=len(writes),
        EARLY=early,
        num_warps=warps,
    )
    return []
