"""The experts in CUDA C++, and the launchers of fp8_experts.cu, ordered_up.cu and ordered_down.cu."""

from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import Activations, cdiv
from ....ops.experts import Mlp
from ....ops.formula import SWIGLU, Formula
from ... import tuning
from ...codegen import cuda_body
from ...table import DECODE_TOKENS
from ...tuning import expert_rules
from ..cuda.launch import aligned, build, launch
from . import few_experts, fp4_prefill
from . import triton_experts as grouped
from .fp4_experts import matrix_argument
from .prefill_experts import prefill_moe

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
        launch(up, (values // settings["UP_VALUES"], 1), 32 * cdiv(width, 1024), *args, tokens)
    else:
        launch(build(SOURCE, "experts_up", device, **defines), (tokens * picks, inner // 8), 256, *args)

    down, grid = build(SOURCE, "experts_down", device, **defines), (tokens, rows // (16 * settings["DOWN_TILES"]))
    downs = (matrix_argument(mlp.down, 2) for mlp in (routed, other))
    launch(down, grid, 32 * picks, hidden, experts, weights, out, *downs, k, count, rows)
    return out


def _in_order(
    x: Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula,
    preload: bool,
) -> Tensor:
    """With the bits of the Triton kernels."""
    (tokens, k), (count, rows, inner) = experts.shape, routed.down.data.shape
    if not expert_rules.fuses_down_and_sum(tokens, k, inner):
        return grouped.moe(x, experts, weights, routed, shared, activation)
    choices, picks = (experts.long().contiguous(), weights.float().contiguous()), k + bool(shared)

    def down_and_sum(hidden: Tensor, tile: int) -> Tensor:
        out, parts = hidden.new_empty((1, rows)), picks * inner // 128
        shared_bytes = cdiv(parts, 2) * 2 * (4096 + 132) + cdiv(parts, 8) * 1024 + 8  # sizeof(Shared)
        kernel = build("ordered_down.cu", "down_and_sum", out.device, shared_bytes, INNER=inner, TOP_K=k, PICKS=picks)
        downs = (matrix_argument(mlp.down, 2) for mlp in (routed, shared or routed))
        launch(kernel, (rows // 32, 1), 128, hidden, *choices, out, *downs, count, tile * inner)
        return out

    if activation != SWIGLU:  # two compilers would not round a model's own formula alike
        return grouped.moe(x, *choices, routed, shared, activation, finish=down_and_sum)
    hidden, width = experts.new_empty((picks, inner), dtype=torch.bfloat16), routed.gate.columns
    defines = {"WIDTH": width, "INNER": inner, "TOP_K": k, "PICKS": picks, "PRELOAD": int(preload)}
    shared_bytes = cdiv(width, 1024) * (9 * 1024 + 320) + 32  # sizeof(Shared)
    kernel = build("ordered_up.cu", "gate_and_up", hidden.device, shared_bytes, **defines)
    matrices = (matrix_argument(matrix, 2) for matrix in (*routed[:2], *(shared or routed)[:2]))
    inputs = aligned(x.codes), x.scales.contiguous(), *choices
    launch(kernel, (picks * inner // 4, 1), 128, *inputs, hidden, *matrices, count)
    return down_and_sum(hidden, 1)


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
        if routed.gate.is_4_bit and len(x) > DECODE_TOKENS:
            return fp4_prefill.moe(x, experts, weights, routed, shared, activation)
        return few_experts.moe(x, experts, weights, routed, shared, activation, preload)
    if tuning.is_invariant():
        return _in_order(x, experts, weights, routed, shared, activation, preload)
    (tokens, k), (count, inner, width) = experts.shape, routed.gate.data.shape
    if routed.down.rows == width and (in_tiles := expert_rules.prefill_experts(tokens, k / count, inner, width)):
        return prefill_moe(x, experts, weights, routed, shared, activation, in_tiles)
    settings = expert_rules.cuda_experts(tokens, inner, width)
    if settings.pop("GROUPED"):
        return grouped.moe(x, experts, weights, routed, shared, activation)
    choices = experts.long().contiguous(), weights.float().contiguous()
    return _fp8(x, *choices, routed, shared, cuda_body(activation), settings, preload)
