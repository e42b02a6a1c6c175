"""The launcher of prefill_experts.cu."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import GROUP, Activations, cdiv
from ....ops.experts import Mlp
from ....ops.formula import Formula
from ... import tuning
from ...codegen import cuda_body
from ..cuda.launch import aligned, build, launch
from .fp4_experts import matrix_argument
from .routing import group
from .triton_experts import weighted_sum

SOURCE, TILE, THREADS = "prefill_experts.cu", 128, 384


def prefill_moe(
    x: Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula,
    settings: tuning.Settings,
) -> Tensor:
    (tokens, k), (count, inner, width), other = experts.shape, routed.gate.data.shape, shared or routed
    defines: dict[str, Any] = {"WIDTH": width, "INNER": inner, "TOP_K": k, "ACTIVATION": cuda_body(activation)}
    defines["SPAN"] = settings["SPAN"]
    groups, shared_tiles = group(experts, weights, count, TILE), cdiv(tokens, TILE) if shared else 0
    addresses = groups.experts.data_ptr(), groups.picks.data_ptr()
    tiles, grid = (ctypes.c_int64 * 5)(*addresses, tokens, shared_tiles, len(groups.experts)), (settings["blocks"], 1)

    picks = tokens * (k + bool(shared))
    hidden = x.codes.new_empty((picks, inner)), x.codes.new_empty((picks, inner // GROUP), dtype=torch.float32)
    stages, scales = settings["up_STAGES"], x.scales.T[:tokens].contiguous()
    up = build(SOURCE, "experts_up_tiles", experts.device, (48 * stages + 5) * 1024, STAGES=stages, **defines)
    matrices = (matrix_argument(matrix, 2) for matrix in (*routed[:2], *other[:2]))
    launch(up, grid, THREADS, aligned(x.codes), aligned(scales), tiles, *hidden, *matrices)

    results, stages = x.codes.new_empty((picks, width), dtype=torch.bfloat16), settings["down_STAGES"]
    down = build(SOURCE, "experts_down_tiles", experts.device, stages * 17 * 1024, STAGES=stages, **defines)
    launch(down, grid, THREADS, *hidden, tiles, results, *(matrix_argument(mlp.down, 2) for mlp in (routed, other)))
    return weighted_sum(results, results[tokens * k :] if shared else None, None, weights, 1)
