"""FlashInfer's experts: the CUTLASS kernels, and TRT-LLM's for FP8 blocks on sm100. All take up before gate."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ....formats.arrangements import traits_of
from ....formats.fp8 import Activations, cdiv, saturate
from ....formats.weights import Weight
from ....ops.experts import Mlp, live_picks
from ....ops.formula import SWIGLU, Formula

library: Any = importlib.import_module("flashinfer.fused_moe")
RENORMALIZE = 1  # a routing method without groups. Given the picks, the kernel only sorts them


def _block_scales(first: Weight, second: Weight) -> list[Tensor]:
    """The vanishing scales of unused experts would give NaN."""
    return [w.scale.clamp_min(1e-10).contiguous() for w in (first, second) if w.scale is not None]


def _nvfp4_scales(weight: Weight) -> list[Tensor]:
    """What multiplies the activations, the blocks' scales, and what multiplies the product."""
    assert weight.scale is not None and weight.tensor_scale is not None
    step = weight.tensor_scale.new_ones(()) if weight.input_scale is None else weight.input_scale.float()
    return [1 / step, weight.scale.contiguous().view(torch.int32), weight.tensor_scale * step]


def _tensor_scales(routed: Mlp) -> list[Tensor]:
    """The first GEMM has one scale, and is given gate's. SwiGLU is linear in up, so up's is made good afterwards."""
    gate, up, down = (w.scale[:, 0, 0] for w in routed[:3] if w.scale is not None)
    first, second = (w.input_scale.float() for w in (routed.gate, routed.down) if w.input_scale is not None)
    gate = gate.clamp_min(1e-10)
    return [gate * first, up / (gate * second), down * second, first]


def _trtllm(x: Activations, picks: Tensor, weights: Tensor, first: Weight, second: Weight) -> Tensor:
    """Its sort wants experts in fours, and more of them than a token picks. The added ones are no rank's."""
    (tokens, k), count, scales = picks.shape, len(first.data), _block_scales(first, second)
    out = x.codes.new_empty((tokens, second.rows), dtype=x.dtype)
    library.trtllm_fp8_block_scale_routed_moe(
        topk_ids=(picks.masked_fill(picks == count, -1), weights),
        routing_bias=None,
        hidden_states=x.codes.contiguous(),
        hidden_states_scale=x.scales[:, :tokens].contiguous(),
        gemm1_weights=first.data,
        gemm1_weights_scale=scales[0],
        gemm2_weights=second.data,
        gemm2_weights_scale=scales[1],
        num_experts=cdiv(max(count, k + 1), 4) * 4,
        top_k=k,
        n_group=None,
        topk_group=None,
        intermediate_size=second.columns,
        local_expert_offset=0,
        local_num_experts=count,
        routed_scaling_factor=None,
        routing_method_type=RENORMALIZE,
        output=out,
    )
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
    first, second = routed.up.followed_by(routed.gate), routed.down
    picks, weights = live_picks(experts, weights, len(first.data)), weights.float().contiguous()
    if isinstance(x, Activations):
        return _trtllm(x, picks, weights, first, second)
    out, matrices, blocks = x.new_empty((len(x), second.rows)), [first.data, second.data], False
    if first.base == "nvfp4":
        matrices, scales = [m.view(torch.int64) for m in matrices], _nvfp4_scales(first) + _nvfp4_scales(second)
    elif "per_tensor" in traits_of(first.format):
        scales = _tensor_scales(routed)
        x = saturate(x.float() / scales[-1])
    else:
        scales, blocks = _block_scales(first, second), True
    library.cutlass_fused_moe(
        input=x.contiguous(),
        token_selected_experts=picks,
        token_final_scales=weights,
        fc1_expert_weights=matrices[0],
        fc2_expert_weights=matrices[1],
        output_dtype=out.dtype,
        quant_scales=scales,
        output=out,
        ep_size=2,  # skipped picks name a second rank's expert. Only then may FP8 blocks be left with no row at all
        use_deepseek_fp8_block_scale=blocks,
        use_fused_finalize=False,  # the fused sum uses atomics, so its results would not repeat
    )
    return out
