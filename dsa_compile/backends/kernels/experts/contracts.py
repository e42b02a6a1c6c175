"""The contracts of our kernels for routing and experts."""

from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import GROUP, cdiv
from ....formats.weights import PLAIN, Weight, describe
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
from ...table import DECODE_TOKENS, NARROW_EXPERTS
from ...tuning import expert_rules, linear_rules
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


PIECES = {"PLAIN": 8, "FP8_BLOCKS": 16, "PACKED": 32}  # for each `Kind` of few_experts.cu, the columns in 16 bytes


def kind_of(weight: Weight) -> str:
    return "PACKED" if weight.is_4_bit else "FP8_BLOCKS" if is_fp8(weight) else "PLAIN"


def few_experts_settings(tokens: int, k: int, routed: Mlp, shared: Mlp | None) -> tuning.Settings | None:
    """None unless few_experts.cu takes the step. A block of its second kernel must hold whole rows."""
    pieces = PIECES[kind_of(routed.gate)], PIECES[kind_of((shared or routed).gate)]
    if not (settings := expert_rules.few_experts(tokens, k, routed.gate.data.shape[0], routed.gate.columns, pieces)):
        return None
    loads, most_warps = settings.pop("LOADS"), settings.pop("most_down_warps")
    in_a_row = k * routed.gate.rows // pieces[0], shared.gate.rows // pieces[1] if shared else 0
    for each in (1, 2, 4):
        warps = sum(cdiv(count, 32 * each) for count in in_a_row)
        if warps <= (most_warps if each < 4 else 24):
            return settings | {"DOWN_PIECES": each, "DOWN_ROWS": loads // each, "DOWN_WARPS": warps}
    return None


def fp4_prefill_settings(tokens: int, k: int, routed: Mlp) -> tuple[tuning.Settings, tuning.Settings] | None:
    """None unless fp4_prefill_up.cu and fp4_prefill_down.cu take the step."""
    (count, inner, _), width, spec = routed.gate.data.shape, routed.gate.columns, describe(routed.gate.format)
    scale_bytes = 32 // spec.block_columns * spec.scale_dtype.itemsize
    return expert_rules.fp4_prefill(tokens, k / count, inner, width, scale_bytes) if routed.down.rows == width else None


def _shared_apart(x: Tensor, routed: Mlp, shared: Mlp) -> Reason:
    """Beside experts that take 16-bit activations, a shared expert of another size or format."""
    is_plain = all(w.format == PLAIN and w.data.dtype == torch.bfloat16 for w in shared)
    in_blocks = all(is_fp8(w) and w.scale is not None and w.scale.dtype == torch.float32 for w in shared)
    tensors = [tensor for weight in shared for tensor in weight[:2] if tensor is not None]
    is_narrow = routed.gate.is_4_bit and shared.gate.rows <= NARROW_EXPERTS
    return next(filter(None, map(readable, shared)), None) or first(
        (is_plain or in_blocks, str(one_format(routed, shared))),
        (all(tensor.is_contiguous() for tensor in tensors), "the shared expert's rows are not packed"),
        (shared.gate.rows % 16 == 0, "needs the shared expert's rows in 16s"),
        (is_narrow or x.shape[0] <= DECODE_TOKENS, f"takes such a shared expert only on up to {DECODE_TOKENS} tokens"),
    )


def _cuda_moe_in_bf16(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None) -> Reason:
    return _triton_moe(x, experts, weights, routed, shared) or first(
        (all(w.data.stride()[1:] == (w.columns, 1) for w in routed), "the weights' rows are not packed"),
        (all(w.rows % 16 == w.columns % 16 == w.data.stride(0) % 8 == 0 for w in routed), "needs sizes in 16s"),
        (routed.gate.columns <= 16384, "takes at most 16384 columns"),
        (x.shape[0] <= DECODE_TOKENS, f"takes bfloat16 weights only on up to {DECODE_TOKENS} tokens"),
    )


def _fitting_sizes(routed: Mlp) -> Reason:
    if is_fp8(routed.gate):
        fits = all(w.rows % 64 == 0 and w.columns % GROUP == 0 for w in routed)
        return first((fits, "needs rows in 64s and columns in 128s"))
    inner = routed.gate.rows
    return first(
        (routed.down.rows % GROUP == routed.gate.columns % GROUP == 0, "needs rows in 128s on 4-bit weights"),
        (inner % GROUP == 0 or (inner % 32 == 0 and inner < 1024), "needs hidden values in 128s, or under 1024 in 32s"),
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
    if shared and not is_fp8(routed.gate) and one_format(routed, shared) is not None:
        return _cuda_moe(x, experts, weights, routed, None, activation, biases) or _shared_apart(x, routed, shared)
    if routed.gate.format == PLAIN:
        usual = first(bf16(x), (biases is None, "has no biases")) or in_cuda(activation)
        return usual or _cuda_moe_in_bf16(x, experts, weights, routed, shared)
    matrices, fp8 = (*routed, *(shared or ())), is_fp8(routed.gate)
    scales = [w.scale for w in matrices if w.scale is not None]
    return (
        first((fp8 or routed.gate.is_4_bit, f"takes bfloat16, FP8 or 4-bit weights, not {routed.gate.format}"), bf16(x))
        or first((biases is None, "has no biases"))
        or _triton_moe(x, experts, weights, routed, shared)
        or in_cuda(activation)
        or _fitting_sizes(routed)
        or first(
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
    counts_first = tuning.bucket(tokens) * experts.shape[1] > expert_rules.SORTED_AT_ONCE
    return ["count"] * counts_first + ["group"] * (tokens > 1)


def _grouped_launches(tokens: int, x: Tensor, experts: Tensor, *_: Any) -> list[str]:
    return [*_sorting_launches(tokens, experts), "up", "down", "sum"]


def _launches_on_16_bit_rows(tokens: int, x: Tensor, experts: Tensor, routed: Mlp, shared: Mlp | None) -> list[str]:
    if few_experts_settings(tokens, experts.shape[1], routed, shared):
        return ["few_up", "few_down"]
    is_prefill = routed.gate.is_4_bit and tokens > DECODE_TOKENS
    in_tiles = is_prefill and fp4_prefill_settings(tokens, experts.shape[1], routed)
    before, after = [], []  # the shared expert's own
    if shared and (in_tiles or one_format(routed, shared) is not None):
        if is_prefill:
            after = ["unpack", "cublas", "rows", "cublas"]
        elif linear_rules.takes_gate_and_up_apart(tokens, shared.up.rows, shared.up.columns, shared.up.format):
            before = ["cublas", "cublas", "rows", "cublas"]
        else:
            before = [*["linear"] * (1 if shared.up.format == PLAIN else 2), "rows", "linear"]
    if not routed.gate.is_4_bit:
        return [*before, *_grouped_launches(tokens, x, experts)]
    sizes = routed.gate.data.shape[0], routed.gate.rows, routed.gate.columns
    stem = "fp4_prefill" if in_tiles else "fp4_experts"
    is_sorted = in_tiles or expert_rules.fp4_experts(tokens, experts.shape[1], *sizes)[0]["SORTED"]
    sorting = [f"{stem}_permute", *_sorting_launches(tokens, experts)] if is_sorted else []
    return [*before, *sorting, f"{stem}_up", f"{stem}_down", "sum", *after]


def _cuda_moe_launches(tokens: int, x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, *rest: Any) -> list[str]:
    sizes = routed.gate.rows, routed.gate.columns
    if not is_fp8(routed.gate):
        return _launches_on_16_bit_rows(tokens, x, experts, routed, rest[0])
    if tuning.is_invariant() and expert_rules.fuses_down_and_sum(tokens, experts.shape[1], routed.gate.rows):
        return ["up" if own_formulas(rest) else "gate_and_up", "down_and_sum"]
    share = experts.shape[1] / routed.gate.data.shape[0]
    if routed.down.rows == routed.gate.columns and expert_rules.prefill_experts(tokens, share, *sizes):
        return [*_sorting_launches(tokens, experts), "experts_up_tiles", "experts_down_tiles", "sum"]
    settings = expert_rules.cuda_experts(tokens, *sizes)
    if settings["GROUPED"] or tuning.is_invariant():
        return _grouped_launches(tokens, x, experts)
    return ["experts_up_at_once" if settings["AT_ONCE"] else "experts_up", "experts_down"]


def _shared_gate_and_up(x: Any, experts: Any, weights: Any, routed: Mlp, shared: Mlp | None, *_: Any) -> list[Weight]:
    return [shared.gate, shared.up] if shared else []


def _is_invariant(x: Any, experts: Any, weights: Any, routed: Mlp, shared: Mlp | None, *_: Any) -> bool:
    return routed.gate.is_4_bit and one_format(routed, shared) is None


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
        invariant=_is_invariant,
        same_bits_as="triton",  # on FP8 weights
        preloads=_shared_gate_and_up,
    ),
)
