"""The launcher of fp4_experts.cu."""

import ctypes
import math
from typing import Any

from torch import Tensor

from ....formats.fp8 import cdiv
from ....formats.weights import Weight, describe
from ....ops.experts import Mlp
from ....ops.formula import Formula
from ... import tuning
from ...codegen import cuda_body
from ...tuning import expert_rules
from ..cuda.launch import aligned, build, launch
from .routing import group
from .triton_experts import weighted_sum

SOURCE = "fp4_experts.cu"
STEP = 128  # the columns that a warp multiplies at a time


def matrix_argument(weight: Weight, fields: int) -> Any:
    """The addresses of a weight's first tensors, then their strides between experts."""
    tensors = [t if isinstance(t, Tensor) else None for t in weight[:fields]]
    pointers = (0 if t is None else t.data_ptr() for t in tensors)
    strides = (0 if t is None or weight.data.ndim == 2 else t.stride(0) for t in tensors)
    return (ctypes.c_int64 * (2 * fields))(*pointers, *strides)


def _dividing(total: int, settings: tuning.Settings, *names: str) -> tuning.Settings:
    """The named settings, cut down in turn until their product divides the total."""
    cut = {}
    for name in names:
        cut[name] = math.gcd(settings[name], total)
        total //= cut[name]
    return cut


def _in_steps(size: int) -> int:
    return cdiv(size, STEP) * STEP


def _shared_bytes(defines: tuning.Settings, columns_per_byte: int) -> int:
    """The size of the kernel's `Shared`. `columns_per_byte` is that of the scales."""
    tile, stages, scale_chunks = defines["TILE"], defines["STAGES"], defines["SCALE_CHUNKS"]
    rows, chunk = 16 * defines["M_TILES"] * defines["WARPS_M"], STEP * defines["STEPS"] * defines["WARPS_K"]
    inputs = min(stages * chunk, defines["COLUMNS"]) * tile * 2
    codes = stages * rows * chunk // 2
    scales = (cdiv(stages - 1, scale_chunks) + 1) * rows * scale_chunks * chunk // columns_per_byte
    if not defines["GATED"] and (defines["INNER"] % STEP or defines["SHARED_INNER"] % STEP):
        scales = max(scales, rows * defines["PASSES"] * defines["INNER"] // columns_per_byte)
    partial_sums = ((defines["WARPS_K"] - 1) * rows * max(tile, defines["GRAIN"]) + 32) * 4
    return inputs + codes + scales + partial_sums + cdiv(tile + 2, 4) * 16


class _Stage:
    """Gate and up, or down, with settings that divide both the routed and the shared matrices."""

    def __init__(self, routed: tuple[Weight, ...], shared: tuple[Weight, ...], settings: tuning.Settings) -> None:
        weight, other, gated = routed[0], shared[0], len(routed) == 2
        self.name = "fp4_experts_up" if gated else "fp4_experts_down"
        self.matrices = [matrix_argument(matrix, 3) for matrix in (weight, routed[-1], other, shared[-1])]

        spec = describe(weight.format)
        columns_per_byte = spec.block_columns // spec.scale_dtype.itemsize
        chunk_scales = STEP * settings["STEPS"] * settings["WARPS_K"] // columns_per_byte
        defines = settings | {"SCALE_CHUNKS": max(1, settings["SCALES_AT_ONCE"] // chunk_scales)}
        rows, columns, shared_rows, shared_columns = (
            _in_steps(n) for w in (weight, other) for n in (w.rows, w.columns)
        )
        steps = math.gcd(columns, shared_columns) // STEP
        defines |= _dividing(steps, defines, "STEPS", "WARPS_K", "SCALE_CHUNKS")
        warp_outputs = settings["M_TILES"] * (8 if gated else 16)
        warp_rows = math.gcd(rows, shared_rows) // warp_outputs
        defines |= _dividing(warp_rows, defines, "WARPS_M")
        passes = range(1, settings["PASSES"] + 1)
        defines["PASSES"] = max(count for count in passes if warp_rows % (count * defines["WARPS_M"]) == 0)
        defines |= {"ROWS": rows, "COLUMNS": columns, "SHARED_ROWS": shared_rows, "SHARED_COLUMNS": shared_columns}
        inner, shared_inner = (w.rows if gated else w.columns for w in (weight, other))
        defines |= {"INNER": inner, "SHARED_INNER": shared_inner, "GATED": int(gated)}
        shared_bytes = _shared_bytes(defines, columns_per_byte)
        self.defines: dict[str, Any] = {**defines, "SHARED_BYTES": shared_bytes, "FORMAT": weight.base.upper()}

        self.threads = 32 * defines["WARPS_M"] * defines["WARPS_K"]
        self.blocks_per_tile = rows // (warp_outputs * defines["WARPS_M"] * defines["PASSES"])


def fp4_moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula,
    *,
    added: Tensor | None = None,
) -> Tensor:
    """`added` takes the place of a shared expert's results."""
    (tokens, k), count, other = experts.shape, len(routed.gate.data), shared or routed
    first, second = expert_rules.fp4_experts(tokens, k, count, routed.gate.rows, routed.gate.columns)
    up, down = _Stage(routed[:2], other[:2], first), _Stage(routed[2:], other[2:], second)
    x, experts, weights = aligned(x), experts.long().contiguous(), weights.float().contiguous()
    common: dict[str, Any] = {"TOP_K": k, "ACTIVATION": cuda_body(activation)}

    inputs, tiles, sorted_tiles = x, tokens * k, (0, 0)
    if first["SORTED"]:
        inputs, threads = x.new_empty(x.shape), x.numel() // 32
        permute = build(SOURCE, "fp4_experts_permute", x.device, **up.defines | common)
        launch(permute, (cdiv(threads, 128), 1), 128, x, inputs, threads)
        groups = group(experts, weights, count, first["TILE"])
        tiles, sorted_tiles = len(groups.experts), (groups.experts.data_ptr(), groups.picks.data_ptr())
    shared_tiles = cdiv(tokens, first["TILE"]) if shared else 0
    routing = (ctypes.c_int64 * 7)(experts.data_ptr(), weights.data_ptr(), *sorted_tiles, tokens, count, shared_tiles)

    picks = tokens * (k + bool(shared))
    hidden, results = x.new_empty((picks, _in_steps(routed.gate.rows))), x.new_empty((picks, routed.down.rows))
    for stage, source, target in ((up, inputs, hidden), (down, hidden, results)):
        defines = stage.defines | common
        kernel = build(SOURCE, stage.name, x.device, defines["SHARED_BYTES"], **defines)
        grid = (shared_tiles + tiles) * stage.blocks_per_tile, 1
        launch(kernel, grid, stage.threads, source, target, routing, *stage.matrices)
    return weighted_sum(results, results[tokens * k :] if shared else added, None, weights, 1)
