"""The experts in CUDA C++, and the launcher of fp8_experts.cu."""

from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import Activations, cdiv
from ....ops.experts import Mlp
from ....ops.formula import SWIGLU, Formula
from ... import tuning
from ...codegen import cuda_body
from ..cuda.launch import aligned, build, launch
from . import triton_experts as grouped
from .fp4_experts import fp4_moe, matrix_argument

SOURCE = "fp8_experts.cu"


def _fp8(
    x: Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    body: str,
    settings: tuning.Settings,
    preload: bool,
) -> Tensor:
    (tokens, k), (count, inner, width), rows = experts.shape, routed.gate.data.shape, routed.down.rows
    picks, other, device = k + bool(shared), shared or routed, experts.device
    defines: dict[str, Any] = {**settings, "WIDTH": width, "INNER": inner, "PICKS": picks, "ACTIVATION": body}
    defines |= {"SHARED_INNER": other.gate.rows, "PRELOAD": int(preload)}
    hidden, out = (experts.new_empty(shape, dtype=torch.bfloat16) for shape in ((tokens, picks, inner), (tokens, rows)))

    gates_and_ups = (matrix_argument(matrix, 2) for matrix in (*routed[:2], *other[:2]))
    args = aligned(x.codes), x.scales.contiguous(), experts, weights, hidden, *gates_and_ups, k, count
    if settings["AT_ONCE"]:
        values = tokens * (k * inner + (shared.gate.rows if shared else 0))
        up = build(SOURCE, "experts_up_at_once", device, **defines)
        launch(up, (values // 4, 1), 32 * cdiv(width, 1024), *args, tokens)
    else:
        launch(build(SOURCE, "experts_up", device, **defines), (tokens * picks, inner // 8), 256, *args)

    down, grid = build(SOURCE, "experts_down", device, **defines), (tokens, rows // (16 * settings["DOWN_TILES"]))
    downs = (matrix_argument(mlp.down, 2) for mlp in (routed, other))
    launch(down, grid, 32 * picks, hidden, experts, weights, out, *downs, k, count, rows)
    return out


def moe(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: None = None,
    *,
    preload: bool = False,
) -> Tensor:
    if not isinstance(x, Activations):
        return fp4_moe(x, experts, weights, routed, shared, activation)
    settings = tuning.cuda_experts(len(experts), routed.gate.rows, routed.gate.columns)
    if settings.pop("GROUPED"):
        return grouped.moe(x, experts, weights, routed, shared, activation)
    choices = experts.long().contiguous(), weights.float().contiguous()
    return _fp8(x, *choices, routed, shared, cuda_body(activation), settings, preload)
