"""Baselines for 4-bit experts: Marlin and Humming, as vLLM calls them. Importing this needs vLLM.

Both keep 16-bit activations, and take the shared expert as one more routed one.
"""

import json
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingIndexedExperts
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import humming as humming_utils
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types

from ..formats.arrangements import DATA, SCALE, TENSOR_SCALE
from ..ops.experts import Mlp

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # of the tokens, and what `with_shared_pick` gives
HUMMING_SCHEMES: dict[str, dict[str, Any]] = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "type": "int",
        "num_bits": 4,
        "strategy": "group",
        "group_size": 32,
    },
}


def with_shared_pick(weights: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return F.pad(weights.float(), (0, 1), value=1), F.pad(experts.int(), (0, 1), value=count)


def _stacked(routed: Mlp, shared: Mlp) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Gate and up, and down, under vLLM's names."""

    def joined(matrix: int, field: int) -> Tensor:
        stack: Any = routed[matrix][field]
        last: Any = shared[matrix][field]
        return torch.cat([stack, last[None]])

    fields = {"weight": DATA, "weight_scale": SCALE}
    first = {name: torch.cat([joined(0, field), joined(1, field)], 1) for name, field in fields.items()}
    second = {name: joined(2, field) for name, field in fields.items()}
    if routed.gate.base == "nvfp4":  # vLLM has one tensor scale for gate and up, so down makes up for up's own
        gate, up, down = (joined(matrix, TENSOR_SCALE) for matrix in range(3))
        first["weight_scale_2"], second["weight_scale_2"] = gate, down * up / gate
    if routed.gate.base == "int4":
        for tensors in (first, second):
            tensors["weight_packed"] = tensors.pop("weight").view(torch.int32)
    return first, second


def marlin(routed: Mlp, shared: Mlp, k: int, token_counts: Collection[int]) -> Experts:
    if routed.gate.base == "int4":
        raise RuntimeError("this baseline prepares only FP4 weights")
    first, second = _stacked(routed, shared)
    layer = SimpleNamespace(params_dtype=torch.bfloat16, num_experts=len(first["weight"]))
    layer.hidden_size, layer.intermediate_size_per_partition = routed.gate.columns, routed.gate.rows
    if routed.gate.base == "nvfp4":
        prepared = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *first.values(), *second.values(), True)
    else:
        given = first["weight"], second["weight"], first["weight_scale"], second["weight_scale"]
        w1, w2, scale1, scale2, *_ = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(layer, *given, None, None)
        prepared = w1, scale1, None, w2, scale2, None
    arguments = dict(zip(("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2"), prepared))
    arguments |= {"bias1": None, "bias2": None, "quant_type_id": scalar_types.float4_e2m1f.id}
    arguments["workspace"] = marlin_utils.marlin_make_workspace_new(routed.gate.data.device, 4)
    return lambda x, weights, experts: fused_marlin_moe(x, topk_weights=weights, topk_ids=experts, **arguments)


class _LoneHumming(HummingIndexedExperts):
    """With no engine around it."""

    def get_global_valid_shape_m(self, topk_ids: Tensor) -> int:
        return topk_ids.numel()

    def build_only_for(self, pick_counts: Collection[int]) -> None:
        """Its first call would compile the kernels of every size. Each launch also looks up the one for one pick."""
        pick_counts = [1, *pick_counts]
        for name in ("w13_tuning_config", "w2_tuning_config"):
            ranges = getattr(self, name)
            wanted = [(low, high, tiles) for low, high, tiles in ranges if any(low < n <= high for n in pick_counts)]
            setattr(self, f"{name}_str", json.dumps(wanted))


def humming(routed: Mlp, shared: Mlp, k: int, token_counts: Collection[int]) -> Experts:
    count, picks, silu = len(routed.gate.data) + 1, k + 1, MoEActivation.SILU
    layer: Any = nn.Module()
    layer.params_dtype, layer.layer_name = torch.bfloat16, "experts"
    layer.moe_config = config.FusedMoEConfig(
        num_experts=count,
        experts_per_token=picks,
        hidden_dim=routed.gate.columns,
        intermediate_size=routed.gate.rows,
        num_local_experts=count,
        num_logical_experts=count,
        activation=silu,
        device=routed.gate.data.device,
        routing_method=config.RoutingMethodType.DeepSeekV3,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
    )
    for prefix, tensors in zip(("w13", "w2"), _stacked(routed, shared)):
        for name, tensor in tensors.items():
            layer.register_parameter(f"{prefix}_{name}", nn.Parameter(tensor, requires_grad=False))
    humming_utils.convert_to_humming_moe_kernel_format(layer, quant_config=HUMMING_SCHEMES[routed.gate.base])
    kernel = _LoneHumming(layer.moe_config, humming_utils.get_humming_moe_quant_config(layer))
    kernel.build_only_for([tokens * picks for tokens in token_counts])

    def run(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        *workspaces, out = map(x.new_empty, kernel.workspace_shapes(len(x), 0, 0, picks, count, count, None, silu))
        inputs = x, layer.w13_weight, layer.w2_weight, weights, experts
        kernel.apply(out, *inputs, silu, count, None, None, None, *workspaces, None, False)
        return out

    return run


PEERS = {"marlin": marlin, "humming": humming}
