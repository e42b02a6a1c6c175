"""GLM-5.3-Flash's sizes: presets, and config.json as it is published and as transformers saves it."""

from dataclasses import dataclass
from typing import Any

from ....formats.errors import DsaError
from ...checkpoints.json_values import listed, nested, require_counts, require_only, scalars

LINEAR, INDEXED = "linear_attention", "indexed_attention"
KINDS = {LINEAR: LINEAR} | dict.fromkeys((INDEXED, "deepseek_sparse_attention", "full_attention"), INDEXED)
LIMITS = {"num_hidden_layers": 512, "n_routed_experts": 4096, "hc_mult": 16, "hc_sinkhorn_iters": 100}
MAY_BE_ZERO = ("n_shared_experts", "num_nextn_predict_layers")
ONLY = {"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "qk_rope_head_dim": 0}
ONLY |= {"attention_bias": False, "tie_word_embeddings": False, "index_topk_freq": 1, "index_topk_pattern": None}
ONLY |= dict.fromkeys(("mhc", "index_kpool_compress", "index_kpool_always_select_tail"), True)
LINEAR_KEYS = {"num_heads": "linear_num_heads", "head_dim": "linear_head_dim"}
LINEAR_KEYS |= {"short_conv_kernel_size": "linear_conv_kernel_dim", "gate_lower_bound": "linear_lower_bound"}


@dataclass(frozen=True)
class GlmFlashConfig:
    """Fields are named as in transformers. The defaults are the published sizes."""

    model_type: str = "glm5_next"
    vocab_size: int = 154880
    hidden_size: int = 4096
    num_hidden_layers: int = 45
    layer_types: tuple[str, ...] = (*(LINEAR, LINEAR, LINEAR, INDEXED) * 11, LINEAR)
    mlp_layer_types: tuple[str, ...] = ("dense",) * 3 + ("sparse",) * 42
    linear_num_heads: int = 64
    linear_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    linear_lower_bound: float = -5.0
    num_attention_heads: int = 64
    q_lora_rank: int = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 256
    v_head_dim: int = 256
    index_n_heads: int = 32
    index_head_dim: int = 128
    index_topk: int = 2048
    index_kpool: int = 4
    intermediate_size: int = 12288
    moe_intermediate_size: int = 2048
    n_routed_experts: int = 288
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5
    swiglu_limit: float = 10.0
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    rms_norm_eps: float = 1e-5
    max_position_embeddings: int = 1048576
    num_nextn_predict_layers: int = 1
    eos_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_counts(self, LIMITS, MAY_BE_ZERO)
        for name, kinds in (("layer_types", {LINEAR, INDEXED}), ("mlp_layer_types", {"dense", "sparse"})):
            if len(given := getattr(self, name)) < self.num_hidden_layers or not set(given) <= kinds:
                raise DsaError(f"{name} needs {' or '.join(sorted(kinds))} for each of {self.num_hidden_layers} layers")
        if self.index_topk % self.index_kpool:
            raise DsaError(f"index_topk {self.index_topk} is no multiple of index_kpool {self.index_kpool}")
        in_group, rest = divmod(self.n_routed_experts, self.n_group)
        if rest or self.topk_group > self.n_group or self.num_experts_per_tok > in_group * self.topk_group:
            raise DsaError("n_routed_experts must make n_group equal groups, and topk_group of them a token's experts")
        if self.linear_conv_kernel_dim < 2 or self.linear_lower_bound >= 0:
            raise DsaError("linear attention needs a convolution of two taps or more, and a negative lower bound")
        if min(self.rms_norm_eps, self.hc_eps) < 0:
            raise DsaError("no eps may be negative")

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "GlmFlashConfig":
        require_only(raw, ONLY)
        if set(listed(raw, "indexer_types")) - {"full"}:
            raise DsaError(
                "indexer_types has layers that reuse another's top-k, which is not implemented for glm5_next"
            )
        if "index_kpool" not in raw:  # transformers' default is not the published one
            raise DsaError("config.json lacks index_kpool")
        linear = nested(raw, "linear_attn_config")
        values = scalars(cls, raw | {ours: linear[key] for key, ours in LINEAR_KEYS.items() if key in linear})
        return cls(
            **values,
            layer_types=tuple(KINDS.get(kind, kind) for kind in listed(raw, "layer_types")),
            mlp_layer_types=listed(raw, "mlp_layer_types"),
            eos_token_ids=listed(raw, "eos_token_id", int),
        )


GLM_FLASH = GlmFlashConfig()
TINY_GLM_FLASH = GlmFlashConfig(
    vocab_size=512,
    hidden_size=256,
    num_hidden_layers=2,
    layer_types=(LINEAR, INDEXED),
    mlp_layer_types=("dense", "sparse"),
    linear_num_heads=4,
    linear_head_dim=64,
    num_attention_heads=4,
    q_lora_rank=128,
    kv_lora_rank=128,
    qk_nope_head_dim=128,
    v_head_dim=128,
    index_n_heads=16,
    index_topk=32,
    intermediate_size=512,
    moe_intermediate_size=256,
    n_routed_experts=8,
    num_experts_per_tok=2,
    hc_sinkhorn_iters=3,
    max_position_embeddings=4096,
)
