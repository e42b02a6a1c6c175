"""The launcher of experts.cu."""

import ctypes
from typing import Any

from torch import Tensor

from ...formats.weights import Weight
from ...ops.experts import Mlp
from ..triton.experts import weighted_sum
from .launch import aligned, launch, runtime


def _matrix(weight: Weight) -> Any:
    tensors = [t for t in weight[:3] if isinstance(t, Tensor)]
    pointers = [t.data_ptr() for t in tensors] + [0]
    strides = [t.stride(0) if weight.data.ndim == 3 else 0 for t in tensors] + [0]
    return (ctypes.c_int64 * 6)(*pointers[:3], *strides[:3])


def moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None) -> Tensor:
    k, experts, other = experts.shape[1], experts.long().contiguous(), shared or routed
    picks, x, weights = k + bool(shared), aligned(x), weights.float().contiguous()
    for gated, matrices in ((1, (*routed[:2], *other[:2])), (0, (routed.down, routed.down, other.down, other.down))):
        weight = matrices[0]
        defines = {"COLUMNS": weight.columns, "NVFP4": int(weight.base == "nvfp4"), "GATED": gated}
        kernel, out = (
            runtime().function("experts.cu", "fp4_experts", x.device, **defines),
            x.new_empty((picks, weight.rows)),
        )
        grid, threads = (weight.rows // (16 if gated else 32), picks), 256 if gated else 128
        launch(
            kernel, grid, threads, x, experts, weights, out, *map(_matrix, matrices), k, len(weight.data), weight.rows
        )
        x = out
    return weighted_sum(x, x[k:] if shared else None, None, weights, 1)
