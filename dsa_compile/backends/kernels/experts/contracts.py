"""The contracts of our kernels for routing and experts."""

from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import GROUP
from ....formats.weights import PLAIN, Weight
from ....ops.experts import Biases, Mlp, Routing
from ....ops.formula import SIGMOID, SWIGLU, Formula, own_formulas
from ... import tuning
from ...contract import (
    Reason,
    bf16,
    first,
    fp8_experts,
    half,
    is_fp8,
    one_format,
    static,
)
from ..contracts import in_cuda, own_kernel, readable


def _triton_route(logits: Tensor, bias: Tensor, routing: Routing) -> Reason:
    return first(static(logits.shape[-1])) or first((logits.shape[-1] <= 4096, "takes at most 4096 experts"))


def _cuda_route(logits: Tensor, bias: Tensor | None, routing: Routing) -> Reason:
    count, has_groups = logits.shape[-1], routing.kept_groups < routing.groups
    return (
        first(static(count))
        or first(
            (count <= 1024, "takes at most 1024 experts"),
            (not has_groups or count == 32 * routing.groups, "takes groups of 32 experts"),
            (logits.dtype == torch.float32 and (bias is None or bias.dtype == torch.float32), "takes float32"),
            (routing.weighting is None, "takes the scores as the weights"),
        )
        or in_cuda(routing.scoring or SIGMOID)
    )


def _triton_moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Reason:
    any_strides = routed.gate.format == PLAIN and not shared
    unreadable = next(filter(None, (readable(w, any_strides) for w in (*routed, *(shared or ())))), None)
    packed_rows = any_strides or all(w.data.stride(-2) == w.data.shape[-1] for w in (*routed, *(shared or ())))
    return (
        first(half(x), static(experts.shape[1]))
        or unreadable
        or one_format(routed, shared)
        or first(
            (packed_rows, "the weights' rows are not packed"),
            (not (shared and biases), "has no biases beside a shared expert"),
            (
                routed.gate.format != PLAIN or routed.gate.data.dtype == x.dtype,
                "weights and activations differ in dtype",
            ),
        )
    )


def _cuda_moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Reason:
    matrices, fp8 = (*routed, *(shared or ())), is_fp8(routed.gate)
    scales = [w.scale for w in matrices if w.scale is not None]
    return (
        first((fp8 or routed.gate.is_4_bit, f"takes FP8 or 4-bit weights, not {routed.gate.format}"), bf16(x))
        or first((biases is None, "has no biases"))
        or _triton_moe(x, experts, weights, routed, shared)
        or in_cuda(activation)
        or first(
            (fp8 or routed.down.rows % GROUP == 0, "needs rows in 128s on 4-bit weights"),
            (all(w.rows % 64 == 0 and w.columns % GROUP == 0 for w in routed), "needs rows in 64s and columns in 128s"),
            (max(w.columns for w in routed) <= 16384, "takes at most 16384 columns"),
            (all(scale.stride(-2) == scale.shape[-1] for scale in scales), "the scales have gaps"),
            (not fp8 or all(scale.dtype == torch.float32 for scale in scales), "needs float32 scales"),
            (
                not fp8 or (experts.shape[1] < 16 and (experts.shape[1] + 1) * max(routed.gate.rows, 640) <= 20480),
                "a token's hidden rows do not fit in shared memory",
            ),
        )
    )


def _sorting_launches(tokens: int, experts: Tensor) -> list[str]:
    return ["count"] * (tuning.bucket(tokens) * experts.shape[1] > tuning.SORTED_AT_ONCE) + ["group"] * (tokens > 1)


def _grouped_launches(tokens: int, x: Tensor, experts: Tensor, *_: Any) -> list[str]:
    return [*_sorting_launches(tokens, experts), "up", "down", "sum"]


def _cuda_moe_launches(tokens: int, x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, *rest: Any) -> list[str]:
    sizes = routed.gate.rows, routed.gate.columns
    if not is_fp8(routed.gate):
        up, _down = tuning.fp4_experts(tokens, experts.shape[1], routed.gate.data.shape[0], *sizes)
        sorting = ["fp4_experts_permute", *_sorting_launches(tokens, experts)] if up["SORTED"] else []
        return [*sorting, "fp4_experts_up", "fp4_experts_down", "sum"]
    if tuning.is_invariant() and tuning.fuses_down_and_sum(tokens, experts.shape[1], routed.gate.rows):
        return ["up" if own_formulas(rest) else "gate_and_up", "down_and_sum"]
    settings = tuning.cuda_experts(tokens, *sizes)
    if settings["GROUPED"] or tuning.is_invariant():
        return _grouped_launches(tokens, x, experts)
    return ["experts_up_at_once" if settings["AT_ONCE"] else "experts_up", "experts_down"]


def _shared_gate_and_up(x: Any, experts: Any, weights: Any, routed: Mlp, shared: Mlp | None, *_: Any) -> list[Weight]:
    return [shared.gate, shared.up] if shared and is_fp8(shared.gate) else []


KERNELS = (
    own_kernel("route", "kernels.experts.cuda_routing:route", _cuda_route, "route", sums=True, invariant=True),
    own_kernel("route", "kernels.experts.routing:route", _triton_route, "route", sums=True, invariant=True),
    own_kernel(
        "route_by_table",
        "kernels.experts.table_routing:route_by_table",
        _triton_route,
        "route_by_table",
        sums=True,
        invariant=True,
    ),
    own_kernel(
        "moe",
        "kernels.experts.triton_experts:moe",
        _triton_moe,
        _grouped_launches,
        takes_fp8=fp8_experts,
        invariant=True,
    ),
    own_kernel(
        "moe",
        "kernels.experts.cuda_experts:moe",
        _cuda_moe,
        _cuda_moe_launches,
        takes_fp8=fp8_experts,
        invariant=lambda *args: not fp8_experts(*args),
        same_bits_as="triton",  # on FP8 weights
        preloads=_shared_gate_and_up,
    ),
)
