"""DeepGEMM's Mega MoE: sorting, both GEMMs, SwiGLU and the weighted sum in one kernel.

It could also send tokens between ranks. Here each rank is a group of its own, and runs the experts that it holds.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..formats.weights import PLAIN, Weight
from ..ops.experts import Mlp, live_picks
from ..ops.forms import Swiglu
from ..ops.formula import SWIGLU, Formula
from ..ops.op import chunks
from .deep_gemm import library
from .triton.quantize import quantize_activations, quantize_nvfp4

CAPACITY = 3840  # tokens in a launch: two of the library's units
MMA_TYPES = {"mxfp4": "fp8xfp4", "nvfp4": "fp4xfp4", PLAIN: "bf16xbf16"}
ALONE = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)  # all that it asks of a process group


@functools.cache
def _buffer(device: torch.device, experts: int, picks: int, width: int, inner: int, kind: str) -> Any:
    """Layers take turns in it. It is never freed, since CUDA graphs hold its address."""
    with torch.inference_mode(False):
        return library.SymmBuffer(ALONE, experts, CAPACITY, picks, width, inner, mma_type=kind)


def _operand(weight: Weight) -> Tensor | tuple[Tensor, Tensor]:
    if weight.scale is None:
        return weight.data
    return weight.data.view(torch.int8), weight.scale.view(torch.int32).view(len(weight.data), -1, weight.rows).mT


def _nvfp4_scales(routed: Mlp, like: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The input's scale, and the kernel's arguments."""
    first, second = (like.new_ones(()) if w.input_scale is None else w.input_scale.float() for w in routed[1:3])
    gate, up, down = (w.tensor_scale for w in routed[:3] if w.tensor_scale is not None)
    alphas = torch.stack([gate, up], 1) * first
    return first, {"l1_alphas": alphas, "l2_alphas": down.contiguous(), "a2_scales": second.repeat(len(down))}


def moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: None, activation: Formula = SWIGLU) -> Tensor:
    first, second, swiglu = routed.gate.followed_by(routed.up), routed.down, Swiglu.of(activation)
    assert swiglu is not None
    count, base, weights = len(first.data), first.base, weights.float()
    buffer = _buffer(x.device, count, experts.shape[1], second.rows, second.columns, MMA_TYPES[base])
    picks, out = live_picks(experts, weights, count), x.new_empty((len(x), second.rows))
    picks, limit = picks.masked_fill(picks == count, -1), swiglu.limit if swiglu.limit < math.inf else None
    if base == "nvfp4":
        step, scales = _nvfp4_scales(routed, weights)
        run = functools.partial(library.fp4_fp4_mega_moe, **scales)
    else:
        kernel = library.bf16_mega_moe if base == PLAIN else library.fp8_fp4_mega_moe
        run = functools.partial(kernel, activation_alpha=swiglu.alpha, activation_beta=swiglu.beta)
    for rows in chunks(len(x), 1, CAPACITY):
        tokens = rows.stop - rows.start
        if base == PLAIN:
            buffer.x[:tokens] = x[rows]
        elif base == "nvfp4":
            quantize_nvfp4(x[rows], step, buffer.x[:tokens], buffer.x_sf[:tokens].view(torch.uint8))
        else:  # it takes an exponent for each 32 values, and ours cover 128
            coded = quantize_activations(x[rows], None, power_of_two=True)
            buffer.x[:tokens] = coded.codes
            exponents = buffer.x_sf[:tokens].view(torch.uint8).unflatten(1, (-1, 4))
            exponents.copy_(coded.scales.T[:tokens, :, None].view(torch.int32) >> 23)
        buffer.topk_idx[:tokens], buffer.topk_weights[:tokens] = picks[rows], weights[rows]
        run(out[rows], _operand(first), _operand(second), buffer, activation_clamp=limit)
    return out
