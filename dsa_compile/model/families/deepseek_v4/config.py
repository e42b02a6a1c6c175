"""DeepSeek-V4's sizes: presets, and config.json as DeepSeek publishes it and as transformers saves it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ....formats.errors import DsaError
from ...checkpoints.json_values import listed, nested, require_counts, require_only, scalars, without_nulls
from ...layers.rope_config import Yarn, rope_settings, yarn_of

# Beside its window, a layer attends to nothing, to the best of many compressed rows, or to all of a few.
WINDOW, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
BY_RATIO = {0: WINDOW, 4: SPARSE, 128: HEAVY}
PUBLISHED_YARN = Yarn(16.0, 65536, attention_factor=1.0)
LIMITS = {"num_hidden_layers": 512, "n_routed_experts": 4096, "hc_mult": 16, "hc_sinkhorn_iters": 100}
MAY_BE_ZERO = ("num_hash_layers", "n_shared_experts", "num_nextn_predict_layers")
ONLY = {"hidden_act": "silu", "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True}
ONLY |= {"num_key_value_heads": 1, "attention_bias": False, "mlp_bias": False, "tie_word_embeddings": False}


def require_fitting_sizes(config: Any) -> None:
    """Of attention and the experts, which DeepSeek-V4.1 has too."""
    if config.num_attention_heads % config.o_groups:
        raise DsaError(f"{config.num_attention_heads} attention heads do not make {config.o_groups} o_groups")
    if config.qk_rope_head_dim % 2 or config.qk_rope_head_dim >= min(config.head_dim, config.index_head_dim):
        raise DsaError(f"qk_rope_head_dim {config.qk_rope_head_dim} must be even, and less than a head's width")
    if config.num_experts_per_tok > config.n_routed_experts:
        raise DsaError(f"num_experts_per_tok {config.num_experts_per_tok} is more than there are experts")
    if min(config.rope_theta, config.compress_rope_theta) <= 1 or min(config.rms_norm_eps, config.hc_eps) < 0:
        raise DsaError("rope_theta and compress_rope_theta must be more than 1, and no eps may be negative")


@dataclass(frozen=True)
class V4Config:
    """Fields are named as in config.json. The defaults are those of Flash."""

    model_type: str = "deepseek_v4"
    vocab_size: int = 129280
    hidden_size: int = 4096
    num_hidden_layers: int = 43
    num_attention_heads: int = 64
    head_dim: int = 512
    qk_rope_head_dim: int = 64
    q_lora_rank: int = 1024
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    layer_types: tuple[str, ...] = (WINDOW, WINDOW, *(SPARSE, HEAVY) * 20, SPARSE)
    compress_rate_csa: int = 4
    compress_rate_hca: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 512
    moe_intermediate_size: int = 2048
    n_routed_experts: int = 256
    n_shared_experts: int = 1
    num_experts_per_tok: int = 6
    num_hash_layers: int = 3
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 1048576
    rope_theta: float = 1e4
    compress_rope_theta: float = 1.6e5
    yarn: Yarn | None = PUBLISHED_YARN  # only in the layers that compress
    num_nextn_predict_layers: int = 1
    eos_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_counts(self, LIMITS, MAY_BE_ZERO)
        if len(self.layer_types) < self.num_hidden_layers or not set(self.layer_types) <= set(BY_RATIO.values()):
            kinds = ", ".join(f"{kind} ({ratio})" for ratio, kind in BY_RATIO.items())
            raise DsaError(
                f"layer_types or compress_ratios needs, for each of {self.num_hidden_layers} layers: {kinds}"
            )
        require_fitting_sizes(self)

    def ratio(self, kind: str) -> int:
        """The tokens to a compressed row in such a layer, or 0."""
        return {WINDOW: 0, SPARSE: self.compress_rate_csa, HEAVY: self.compress_rate_hca}[kind]

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "V4Config":
        require_only(raw, ONLY)
        rates = nested(raw, "compress_rates")
        rates = without_nulls({"compress_rate_csa": rates.get(SPARSE), "compress_rate_hca": rates.get(HEAVY)})
        rope, compressing = _rope(raw)
        values = scalars(cls, rates | raw | rope | _hash_layers(raw))
        yarn = yarn_of({"attention_factor": 1.0} | compressing, values.get("max_position_embeddings", 1 << 20))
        kinds = listed(raw, "layer_types") or tuple(BY_RATIO.get(n, "") for n in listed(raw, "compress_ratios", int))
        return cls(**values, layer_types=kinds, yarn=yarn, eos_token_ids=listed(raw, "eos_token_id", int))


@dataclass(frozen=True)
class _RotatedShare:
    """transformers gives the number of RoPE columns as a share of a head."""

    head_dim: int = V4Config.head_dim
    qk_rope_head_dim: int | None = None
    partial_rotary_factor: float | None = None

    @property
    def columns(self) -> int:
        if self.partial_rotary_factor is not None:
            return int(self.partial_rotary_factor * self.head_dim)
        return self.head_dim // 8 if self.qk_rope_head_dim is None else self.qk_rope_head_dim


def _rope(raw: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """RoPE's keys of the config, and the settings of the layers that compress.

    DeepSeek publishes one object of settings, and transformers saves one for each kind of layer.
    """
    settings = rope_settings(raw)
    main, compressing = nested(settings, "main"), nested(settings, "compress")
    beside = {} if "rope_theta" in raw else {"rope_theta": settings.get("rope_theta")}  # where an override puts it
    if not (main and compressing):
        main, compressing = {}, settings
    elif yarn_of(main, 1):
        raise DsaError("rope_parameters has YaRN for the layers that do not compress, which is not implemented")
    elif main.get("partial_rotary_factor") != compressing.get("partial_rotary_factor"):
        raise DsaError("rope_parameters has two values of partial_rotary_factor, which is not implemented")
    share = _RotatedShare(**scalars(_RotatedShare, raw | without_nulls(main)))
    bases = {"rope_theta": main.get("rope_theta"), "compress_rope_theta": compressing.get("rope_theta")} if main else {}
    keys = without_nulls(bases) | without_nulls(beside) | {"qk_rope_head_dim": share.columns}
    return keys, without_nulls(compressing)


def _hash_layers(raw: dict[str, Any]) -> dict[str, Any]:
    kinds = listed(raw, "mlp_layer_types")
    count = kinds.count("hash_moe")
    if set(kinds[count:]) - {"moe"}:
        raise DsaError("mlp_layer_types must have hash_moe for the first layers, and moe for the rest")
    return {"num_hash_layers": count} if kinds else {}


FLASH = V4Config(eos_token_ids=(1,))
PRO = dataclasses.replace(
    FLASH,
    hidden_size=7168,
    num_hidden_layers=61,
    num_attention_heads=128,
    q_lora_rank=1536,
    o_groups=16,
    layer_types=(HEAVY, HEAVY, *(SPARSE, HEAVY) * 29, SPARSE),
    index_topk=1024,
    moe_intermediate_size=3072,
    n_routed_experts=384,
    routed_scaling_factor=2.5,
)
TINY = V4Config(
    vocab_size=512,
    hidden_size=256,
    num_hidden_layers=3,
    num_attention_heads=4,
    head_dim=128,
    qk_rope_head_dim=32,
    q_lora_rank=128,
    o_groups=2,
    o_lora_rank=128,
    sliding_window=16,
    layer_types=(WINDOW, SPARSE, HEAVY),
    compress_rate_hca=16,
    index_n_heads=16,
    index_topk=8,
    moe_intermediate_size=256,
    n_routed_experts=8,
    num_experts_per_tok=2,
    num_hash_layers=1,
    hc_sinkhorn_iters=3,
    max_position_embeddings=4096,
)
