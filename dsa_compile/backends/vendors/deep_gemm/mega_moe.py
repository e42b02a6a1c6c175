"""DeepGEMM's Mega MoE: sorting, both GEMMs, SwiGLU and the weighted sum in one kernel.

Between ranks, the same kernel also fetches the tokens and returns the results, over NVLink.
"""

import functools
import math
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import Activations, rows_of
from ....formats.weights import PLAIN, Weight
from ....ops import experts as expert_ops
from ....ops.collectives import held_picks, through_all_to_all
from ....ops.exchange import Deal
from ....ops.experts import Mlp
from ....ops.forms import Swiglu
from ....ops.formula import SWIGLU, Formula
from ....ops.op import chunks
from ...checks.check import ROUNDING, row_error
from ...checks.self_check import warn_dropped
from ...kernels.staging.around_vendors import stage
from ...kernels.staging.quantize import quantize_activations, quantize_nvfp4
from ..group_setup import Failed, SetupStep, require_close, seeded_rows, shared_workspace, together
from ..workspace import outside_pools
from .adapter import library

CAPACITY = 9600  # tokens in a launch. The library counts in 1,920s, and this covers a step of 8,192
MMA_TYPES = {"fp8_block": "fp8xfp8", "mxfp4": "fp8xfp4", "nvfp4": "fp4xfp4", PLAIN: "bf16xbf16"}
ALONE = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)  # all that it asks of a process group

# Layers of one shape take turns in a buffer. It lives as long as their weights, since CUDA graphs hold the addresses
# of both. So the one for a self-check's weights is freed with them.
_BUFFERS: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_KEPT: weakref.WeakKeyDictionary[torch.UntypedStorage, set[Any]] = weakref.WeakKeyDictionary()
_SHARED_BUFFERS: dict[Any, Any] = {}  # None where the plain all-to-all serves


def _new_buffer(group: Any, routed: Mlp, picks: int) -> Any:
    down = routed.down
    sizes = group.size() * len(down.data), CAPACITY, picks, down.rows, down.columns
    return library.get_symm_buffer_for_mega_moe(group, *sizes, mma_type=MMA_TYPES[down.base])


def _own_buffer(routed: Mlp, picks: int) -> Any:
    data = routed.down.data
    key = data.device, data.shape, routed.down.base, picks
    buffer = _BUFFERS[key] = _BUFFERS.get(key) or outside_pools(lambda: _new_buffer(ALONE, routed, picks))
    _KEPT.setdefault(data.untyped_storage(), set()).add(buffer)
    return buffer


def _operand(weight: Weight) -> Tensor | tuple[Tensor, Tensor]:
    if weight.scale is None:
        return weight.data
    count = len(weight.data)
    if weight.base == "fp8_block":
        return weight.data, weight.scale.view(count, -1, weight.scale.shape[1]).mT
    return weight.data.view(torch.int8), weight.scale.view(torch.int32).view(count, -1, weight.rows).mT


def _input_scale(weight: Weight) -> Tensor:
    return weight.data.new_ones((), dtype=torch.float32) if weight.input_scale is None else weight.input_scale.float()


def _kernel(routed: Mlp, activation: Formula) -> Callable[..., None]:
    """The library's function for these weights, with its keywords."""
    swiglu = Swiglu.of(activation)
    assert swiglu is not None
    limit = swiglu.limit if swiglu.limit < math.inf else None
    if routed.gate.base == "nvfp4":
        gate, up, down = (w.tensor_scale for w in routed if w.tensor_scale is not None)
        return functools.partial(
            library.fp4_fp4_mega_moe,
            activation_clamp=limit,
            l1_alphas=torch.stack([gate, up], 1) * _input_scale(routed.up),
            l2_alphas=down.contiguous(),
            a2_scales=_input_scale(routed.down).repeat(len(down)),
        )
    kernel = library.bf16_mega_moe if routed.gate.base == PLAIN else library.fp8_fp4_mega_moe
    return functools.partial(kernel, activation_clamp=limit, activation_alpha=swiglu.alpha, activation_beta=swiglu.beta)


def _stage_for_blackwell(buffer: Any, x: Tensor, weight: Weight) -> None:
    tokens = len(x)
    if weight.base == PLAIN:
        buffer.x[:tokens] = x
    elif weight.base == "nvfp4":
        quantize_nvfp4(x, _input_scale(weight), buffer.x[:tokens], buffer.x_sf[:tokens].view(torch.uint8))
    else:  # it takes an exponent for each 32 values, and ours cover 128
        coded = quantize_activations(x, None, power_of_two=True)
        buffer.x[:tokens] = coded.codes
        exponents = buffer.x_sf[:tokens].view(torch.uint8).unflatten(1, (-1, 4))
        exponents.copy_(coded.scales.T[:tokens, :, None].view(torch.int32) >> 23)


def _run(
    buffer: Any, x: Tensor | Activations, experts: Tensor, weights: Tensor, routed: Mlp, activation: Formula, wrap: int
) -> Tensor:
    operands = _operand(routed.gate.followed_by(routed.up)), _operand(routed.down)
    kernel, out = _kernel(routed, activation), rows_of(x).new_empty((len(experts), routed.down.rows), dtype=x.dtype)
    for rows in chunks(len(experts), 1, CAPACITY):
        if isinstance(x, Activations):
            part = x._replace(codes=x.codes[rows], scales=x.scales[:, rows.start :])
            stage(buffer, part, experts[rows], weights[rows], wrap)
        else:
            stage(buffer, None, experts[rows], weights[rows], wrap)
            _stage_for_blackwell(buffer, x[rows], routed.up)
        kernel(out[rows], *operands, buffer)
    return out


def moe(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: None,
    activation: Formula = SWIGLU,
    biases: None = None,
) -> Tensor:
    buffer = _own_buffer(routed, experts.shape[1])
    return _run(buffer, x, experts, weights, routed, activation, wrap=len(routed.down.data))


def _checked_shared_buffer(x: Tensor | Activations, picks: int, routed: Mlp, deal: Deal, activation: Formula) -> Any:
    width, device, tokens = routed.down.rows, routed.down.data.device, 4

    def sample(step: SetupStep) -> tuple[tuple[Any, Tensor, Tensor], Tensor]:
        """This rank's tokens and their results. Every rank runs the reference on all tokens, with its own experts."""
        rows = seeded_rows(deal.size * tokens, width, 0, device).to(x.dtype)
        weights, experts = seeded_rows(len(rows), deal.size * deal.held, 1, device).sigmoid().topk(picks)
        experts[1::tokens] = -1  # padding
        terms = expert_ops.moe.reference(rows, *held_picks(experts, weights, deal), routed, None, activation)
        own = slice(deal.rank * tokens, (deal.rank + 1) * tokens)
        total = torch.stack(step.allgather(terms.float().cpu())).sum(0)
        given = Activations.encode(rows[own]) if isinstance(x, Activations) else rows[own]
        return (given, experts[own], weights[own]), total[own]

    def compare(_: SetupStep) -> None:
        got = _run(buffer, given, experts, weights, routed, activation, wrap=0)
        require_close(row_error(got.cpu(), want), ROUNDING["fp4" if routed.down.base == "nvfp4" else "fp8"])

    try:
        buffer = shared_workspace(deal.group, lambda step: _new_buffer(step.ranks, routed, picks))
        (given, experts, weights), want = together(deal.group, sample)
        together(deal.group, compare)
    except Failed as reason:
        warn_dropped("expert_parallel_moe", "mega_moe", str(reason))
        return None
    return buffer


def expert_parallel_moe(
    x: Tensor | Activations, experts: Tensor, weights: Tensor, routed: Mlp, deal: Deal, activation: Formula = SWIGLU
) -> Tensor:
    key = deal, routed.down.data.shape, routed.down.base, experts.shape[1]
    if key not in _SHARED_BUFFERS:
        _SHARED_BUFFERS[key] = _checked_shared_buffer(x, experts.shape[1], routed, deal, activation)
    if _SHARED_BUFFERS[key] is None:
        return through_all_to_all(moe, x, experts, weights, routed, deal, activation)
    return _run(_SHARED_BUFFERS[key], x, experts, weights, routed, activation, wrap=0)
