"""FlashInfer's CUTLASS experts. It quantizes the activations by itself, and takes up before gate."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ..ops.experts import Mlp, live_picks

library: Any = importlib.import_module("flashinfer.fused_moe")


def moe(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: None) -> Tensor:
    first, second = routed.up.followed_by(routed.gate), routed.down
    assert first.scale is not None and second.scale is not None
    matrices, scales = (first.data, second.data), [first.scale.contiguous(), second.scale.contiguous()]
    if first.tensor_scale is None or second.tensor_scale is None:
        scales = [scale.clamp_min(1e-10) for scale in scales]  # the vanishing scales of unused experts give NaN
    else:
        matrices, unit = (first.data.view(torch.int64), second.data.view(torch.int64)), weights.new_ones(()).float()
        both = zip(scales, (first.tensor_scale, second.tensor_scale))
        scales = [t for blocks, whole in both for t in (unit, blocks.view(torch.int32), whole.contiguous())]
    out = x.new_empty((len(x), second.rows))
    library.cutlass_fused_moe(
        input=x.contiguous(),
        token_selected_experts=live_picks(experts, weights, len(first.data)),
        token_final_scales=weights.float().contiguous(),
        fc1_expert_weights=matrices[0],
        fc2_expert_weights=matrices[1],
        output_dtype=x.dtype,
        quant_scales=scales,
        output=out,
        use_deepseek_fp8_block_scale=first.tensor_scale is None,
        use_fused_finalize=False,  # the fused sum uses atomics, so its results would not repeat
    )
    return out
