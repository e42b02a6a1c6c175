"""4-bit experts on many tokens, and the launcher of fp4_prefill_up.cu and fp4_prefill_down.cu."""

from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.experts import Mlp
from ....ops.formula import Formula
from ... import tuning
from ...codegen import cuda_body
from ...contract import one_format
from ...targets import current
from ..cuda.launch import aligned, build, launch, struct
from .contracts import fp4_prefill_settings
from .fp4_experts import fp4_moe, matrix_argument
from .narrow_mlp import add_narrow_mlp
from .routing import group
from .triton_experts import weighted_sum

UP, DOWN = "fp4_prefill_up.cu", "fp4_prefill_down.cu"


def _narrow_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    activation: Formula,
    settings: tuple[tuning.Settings, tuning.Settings],
) -> Tensor:
    (tokens, k), count, inner, width = experts.shape, len(routed.gate.data), routed.gate.rows, routed.gate.columns
    shared_bytes, tile = current().shared_kb * 1024, settings[0]["TILE"]
    common = {"FORMAT": routed.gate.base.upper(), "WIDTH": width, "INNER": inner, "SHARED_BYTES": shared_bytes}
    up: dict[str, Any] = {**common, **settings[0], "TOP_K": k, "ACTIVATION": cuda_body(activation)}
    down: dict[str, Any] = {**common, **settings[1]}

    inputs, taken, units = x.new_empty(x.shape), x.new_empty(1, dtype=torch.int32), x.numel() // 8
    permute = build(UP, "fp4_prefill_permute", x.device, **up)
    launch(permute, (cdiv(units, 512), 1), 256, aligned(x), inputs, taken, units)
    groups = group(experts, weights, count, tile)
    tile_count = len(groups.experts)
    tiles = struct(groups.picks, groups.experts, groups.ends, tile_count)

    hidden, results = x.new_empty((tile_count, cdiv(inner, 64), tile, 64)), x.new_empty((tokens * k, width))
    gate_and_up = (matrix_argument(matrix, 3) for matrix in routed[:2])
    kernel, threads = build(UP, "fp4_prefill_up", x.device, shared_bytes, **up), 128 * (up["WARPGROUPS"] + 1)
    launch(kernel, (tuning.processors(), 1), threads, inputs, tiles, taken, hidden, *gate_and_up)
    kernel, threads = build(DOWN, "fp4_prefill_down", x.device, shared_bytes, **down), 128 * down["WARPGROUPS"]
    launch(kernel, (tile_count * down["PARTS"], 1), threads, hidden, tiles, results, matrix_argument(routed.down, 3))
    return weighted_sum(results, None, None, weights, 1)


def moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None, activation: Formula) -> Tensor:
    if settings := fp4_prefill_settings(len(x), experts.shape[1], routed):
        total = _narrow_experts(x, experts, weights, routed, activation, settings)
    elif one_format(routed, shared) is None:
        return fp4_moe(x, experts, weights, routed, shared, activation)
    else:
        total = fp4_moe(x, experts, weights, routed, None, activation)
    return add_narrow_mlp(total, x, shared, activation) if shared else total
