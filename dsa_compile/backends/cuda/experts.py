"""The launchers of fp8_experts.cu and fp4_experts.cu."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ...formats.fp8 import Activations
from ...formats.weights import Weight
from ...ops.experts import Mlp
from ...ops.formula import SWIGLU, Formula
from .. import tuning
from ..generate import cuda_body
from ..triton import experts as grouped
from .launch import aligned, launch, runtime


def _matrix(weight: Weight, fields: int) -> Any:
    """The addresses of a weight's first tensors, then their strides between experts."""
    tensors = [t if isinstance(t, Tensor) else None for t in weight[:fields]]
    pointers = (0 if t is None else t.data_ptr() for t in tensors)
    strides = (0 if t is None or weight.data.ndim == 2 else t.stride(0) for t in tensors)
    return (ctypes.c_int64 * (2 * fields))(*pointers, *strides)


def _fp4(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None, body: str) -> Tensor:
    k, other, x = experts.shape[1], shared or routed, aligned(x)
    for gated, matrices in ((1, (*routed[:2], *other[:2])), (0, (routed.down, routed.down, other.down, other.down))):
        weight = matrices[0]
        defines = {"COLUMNS": weight.columns, "NVFP4": int(weight.base == "nvfp4"), "GATED": gated, "ACTIVATION": body}
        kernel = runtime().function("fp4_experts.cu", "fp4_experts", x.device, **defines)
        out = x.new_empty((k + bool(shared), weight.rows))
        grid, threads = (weight.rows // (16 if gated else 32), len(out)), 256 if gated else 128
        stored = (_matrix(matrix, 3) for matrix in matrices)
        launch(kernel, grid, threads, x, experts, weights, out, *stored, k, len(weight.data), weight.rows)
        x = out
    return grouped.weighted_sum(x, x[k:] if shared else None, None, weights, 1)


def _fp8(
    x: Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    body: str,
    settings: tuning.Settings,
) -> Tensor:
    (tokens, k), (count, inner, width), rows = experts.shape, routed.gate.data.shape, routed.down.rows
    picks, other, device = k + bool(shared), shared or routed, experts.device
    defines = settings | {"WIDTH": width, "INNER": inner, "PICKS": picks, "ACTIVATION": body}
    defines |= {"SHARED_INNER": other.gate.rows}
    up, down = (runtime().function("fp8_experts.cu", f"experts_{name}", device, **defines) for name in ("up", "down"))
    hidden, out = (experts.new_empty(shape, dtype=torch.bfloat16) for shape in ((tokens, picks, inner), (tokens, rows)))
    inputs = aligned(x.codes), x.scales.contiguous(), experts, weights
    stored = (_matrix(matrix, 2) for matrix in (*routed[:2], *other[:2]))
    launch(up, (tokens * picks, inner // 8), 256, *inputs, hidden, *stored, k, count)
    grid, stored = (tokens, rows // (16 * settings["DOWN_TILES"])), (_matrix(mlp.down, 2) for mlp in (routed, other))
    launch(down, grid, 32 * picks, hidden, experts, weights, out, *stored, k, count, rows)
    return out


def moe(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
) -> Tensor:
    settings = tuning.cuda_experts(len(experts), routed.gate.rows, routed.gate.columns)
    if settings.pop("GROUPED"):
        return grouped.moe(x, experts, weights, routed, shared, activation)
    args = experts.long().contiguous(), weights.float().contiguous(), routed, shared, cuda_body(activation)
    return _fp8(x, *args, settings) if isinstance(x, Activations) else _fp4(x, *args)
