"""Model sizes: presets, and config.json as people save it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ....formats.errors import DsaError
from ...checkpoints.json_values import listed, scalars, without_nulls
from ...layers.rope_config import Yarn, rope_settings, yarn_of

DENSE = ("deepseek_v3", "kimi_k2", "kimi_k25")
HEAD_DTYPES = ("model", "float32", "bfloat16", "float16")
INDEX_NORM_EPS = 1e-6  # of the indexer's keys, whatever `rms_norm_eps` is
# The most of each size: many times what any published model has. Every other integer is below 2 ** 31.
LIMITS = {"num_hidden_layers": 512, "n_routed_experts": 4096, "vocab_size": 1 << 22, "index_topk": 1 << 20}
LIMITS |= dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 1 << 18)
LIMITS |= dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 1 << 16)
LIMITS |= dict.fromkeys(("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 4096)
LIMITS |= dict.fromkeys(("index_n_heads", "index_head_dim"), 4096)
LIMITS |= dict.fromkeys(("n_shared_experts", "hc_mult"), 64)


def foreign_keys(model_type: str) -> tuple[str, ...]:
    """The settings of parts that a family does not have."""
    hy4 = "gated_mla", "learnable_sink", "hc_mult", "hc_magnitude", "hc_eps", "swiglu_limit"
    return () if model_type == "hy_v4" else (*hy4, "index_topk") if model_type in DENSE else hy4


@dataclass(frozen=True)
class Config:
    """Fields are named as in config.json. The defaults are DeepSeek-V3.2's, without YaRN."""

    model_type: str = "deepseek_v32"
    vocab_size: int = 129280
    hidden_size: int = 7168
    num_hidden_layers: int = 61
    num_attention_heads: int = 128
    q_lora_rank: int | None = 1536  # None if one projection makes the queries, with no latent
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 2048  # 0 in the families with dense attention
    intermediate_size: int = 18432
    moe_intermediate_size: int = 2048
    first_k_dense_replace: int = 3
    n_routed_experts: int = 256
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int = 8
    topk_group: int = 4
    routed_scaling_factor: float = 2.5
    norm_topk_prob: bool = True
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 163840
    rope_theta: float = 1e4
    rope_interleave: bool = True
    indexer_rope_interleave: bool = False
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    num_nextn_predict_layers: int = 1
    index_share_for_mtp_iteration: bool = False
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    head_dtype: str = "model"  # of the logits. The head's weight stays in the model's dtype
    gated_mla: bool = False
    learnable_sink: bool = False
    hc_mult: int = 0  # residual streams, or 0 for the usual single one
    hc_magnitude: float = 2.0
    hc_eps: float = 1e-6
    swiglu_limit: float = 0.0  # clamps the routed experts' gate and up, if positive
    yarn: Yarn | None = None
    indexer_types: tuple[str, ...] = ()
    mlp_layer_types: tuple[str, ...] = ()
    eos_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        may_be_zero = {"first_k_dense_replace", "n_shared_experts", "index_skip_topk_offset"}
        may_be_zero |= {"num_nextn_predict_layers", *foreign_keys(self.model_type)}
        for name, value in vars(self).items():
            if type(value) is int and not (name not in may_be_zero) <= value < 2**31:
                raise DsaError(f"{name} cannot be {value}")
            if name in LIMITS and value is not None and value > LIMITS[name]:
                raise DsaError(f"{name} cannot be {value}: the limit is {LIMITS[name]}")
        if self.q_lora_rank is None and self.is_sparse:
            raise DsaError("q_lora_rank is null, but the indexer makes its queries from that latent")
        if self.head_dtype not in HEAD_DTYPES:
            raise DsaError(f"unknown head_dtype {self.head_dtype!r}; known: {', '.join(HEAD_DTYPES)}")
        if self.rope_theta <= 1:
            raise DsaError(f"rope_theta must be more than 1, got {self.rope_theta}")
        if self.rms_norm_eps < 0:
            raise DsaError(f"rms_norm_eps cannot be {self.rms_norm_eps}")
        for name, allowed in (("indexer_types", {"full", "shared"}), ("mlp_layer_types", {"dense", "sparse"})):
            kinds = getattr(self, name)
            if kinds and (len(kinds) < self.num_hidden_layers or not set(kinds) <= allowed):
                got = next((repr(kind) for kind in kinds if kind not in allowed), f"only {len(kinds)}")
                raise DsaError(
                    f"{name} needs one of {sorted(allowed)} for each of {self.num_hidden_layers} layers, got {got}"
                )
        if self.is_sparse and not self.has_indexer(0):
            raise DsaError("layer 0 shares an indexer, but no layer comes before it")
        if self.n_routed_experts % self.n_group or self.topk_group > self.n_group:
            raise DsaError(f"cannot keep {self.topk_group} of {self.n_group} groups of {self.n_routed_experts} experts")
        if self.topk_group < self.n_group == self.n_routed_experts:
            raise DsaError(
                f"n_group {self.n_group} leaves one expert in a group, but groups are ranked by their best two"
            )
        if self.num_experts_per_tok > self.n_routed_experts // self.n_group * self.topk_group:
            raise DsaError(f"num_experts_per_tok {self.num_experts_per_tok} is more than the kept groups hold")
        if self.qk_rope_head_dim % 2 or (self.is_sparse and self.qk_rope_head_dim > self.index_head_dim):
            raise DsaError(f"qk_rope_head_dim {self.qk_rope_head_dim} must be even and at most index_head_dim")

    @property
    def is_sparse(self) -> bool:
        return self.index_topk > 0

    @property
    def indexer_rope_last(self) -> bool:
        """Whether the indexer rotates the last columns of a head, and not the first."""
        return self.model_type == "hy_v4"

    def has_indexer(self, layer: int) -> bool:
        if not self.is_sparse:
            return False
        if self.indexer_types:
            return self.indexer_types[layer] == "full"
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def has_experts(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "sparse" if self.mlp_layer_types else layer >= self.first_k_dense_replace

    @property
    def softmax_scale(self) -> float:
        magnitude = self.yarn.magnitude(self.yarn.mscale_all_dim) if self.yarn else 1.0
        return (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * magnitude**2

    @staticmethod
    def from_json(raw: dict[str, Any]) -> "Config":
        return parse_config(raw)


_GLM = Config(
    model_type="glm_moe_dsa",
    vocab_size=154880,
    hidden_size=6144,
    num_hidden_layers=78,
    num_attention_heads=64,
    q_lora_rank=2048,
    qk_nope_head_dim=192,
    v_head_dim=256,
    index_n_heads=32,
    intermediate_size=12288,
    n_group=1,
    topk_group=1,
    rms_norm_eps=1e-5,
    max_position_embeddings=202752,
    rope_theta=1e6,
    indexer_rope_interleave=True,
)
_V3 = Config(model_type="deepseek_v3", index_topk=0, max_position_embeddings=4096)
_HY4 = dataclasses.replace(
    _GLM,
    model_type="hy_v4",
    vocab_size=120832,
    hidden_size=2816,
    num_hidden_layers=34,
    num_attention_heads=32,
    q_lora_rank=1536,
    index_n_heads=16,
    index_topk_freq=4,
    intermediate_size=6912,
    moe_intermediate_size=768,
    first_k_dense_replace=1,
    routed_scaling_factor=2.827,
    max_position_embeddings=262144,
    head_dtype="float32",
    gated_mla=True,
    learnable_sink=True,
    hc_mult=4,
    swiglu_limit=10.0,
)
# What each family's config.json means by leaving a key out.
FAMILIES = {"deepseek_v32": Config(), "glm_moe_dsa": _GLM, "hy_v4": _HY4}
FAMILIES |= {name: dataclasses.replace(_V3, model_type=name) for name in DENSE}
PRESETS = {
    "tiny": Config(
        vocab_size=512,
        hidden_size=256,
        num_hidden_layers=3,
        num_attention_heads=8,
        q_lora_rank=128,
        kv_lora_rank=128,
        qk_nope_head_dim=64,
        qk_rope_head_dim=32,
        v_head_dim=128,
        index_n_heads=16,
        index_topk=16,
        intermediate_size=256,
        moe_intermediate_size=256,
        first_k_dense_replace=1,
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
        max_position_embeddings=4096,
        yarn=Yarn(4.0, 1024, mscale=1.0, mscale_all_dim=1.0),
    ),
    "deepseek-v3.2": Config(yarn=Yarn(40.0, 4096, mscale=1.0, mscale_all_dim=1.0)),
    "glm-5": _GLM,
    "glm-5.2": dataclasses.replace(
        _GLM,
        rope_theta=8e6,
        max_position_embeddings=1048576,
        index_topk_freq=4,
        index_skip_topk_offset=3,
        index_share_for_mtp_iteration=True,
    ),
}
PRESETS["glm-5.3"] = PRESETS["glm-5.2"]
PRESETS["deepseek-v3"] = dataclasses.replace(PRESETS["deepseek-v3.2"], model_type="deepseek_v3", index_topk=0)
PRESETS["kimi-k2"] = dataclasses.replace(
    FAMILIES["kimi_k2"],
    vocab_size=163840,
    num_attention_heads=64,
    first_k_dense_replace=1,
    n_routed_experts=384,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=2.827,
    max_position_embeddings=131072,
    rope_theta=5e4,
    num_nextn_predict_layers=0,
    yarn=Yarn(32.0, 4096, beta_fast=1.0, mscale=1.0, mscale_all_dim=1.0),
)
PRESETS["moonlight"] = dataclasses.replace(
    FAMILIES["deepseek_v3"],
    vocab_size=163840,
    hidden_size=2048,
    num_hidden_layers=27,
    num_attention_heads=16,
    q_lora_rank=None,
    intermediate_size=11264,
    moe_intermediate_size=1408,
    first_k_dense_replace=1,
    n_routed_experts=64,
    n_shared_experts=2,
    num_experts_per_tok=6,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=2.446,
    rms_norm_eps=1e-5,
    max_position_embeddings=8192,
    rope_theta=5e4,
    num_nextn_predict_layers=0,
)
PRESETS["hy4"] = dataclasses.replace(
    _HY4,
    hidden_size=6144,
    num_hidden_layers=78,
    num_attention_heads=64,
    q_lora_rank=2048,
    index_n_heads=32,
    intermediate_size=18432,
    moe_intermediate_size=2048,
    max_position_embeddings=1048576,
    rope_theta=1e7,
)

# Settings that the plain model implements in one way only.
_FIXED = {"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_FIXED |= {"gating_type": "elementwise", "enable_ihc": True}
# The same for those that only an engine reads, or that a null leaves unset. They may stand among RoPE's settings.
_FIXED_IF_SET: dict[str, Any] = {"partial_rotary_factor": 1, "attn_factor": 1, "extrapolation_factor": 1}
_FIXED_IF_SET |= {"apply_yarn_scaling": True, "apply_scale": True}
_FIXED_IF_SET |= {"index_k_norm_type": "layer", "index_k_norm_eps": INDEX_NORM_EPS}
# Parts that transformers, vLLM or SGLang add to these families when the config asks, and the plain model lacks.
_LACKING = ["mlp_bias", "llama_4_scaling", "soft_logits_capping", "attn_post_proj_norm", "num_hash_layers", "mla_nope"]
_LACKING += ["indexer_ssmax_scaling", "index_init_tokens", "index_local_tokens"]
_NULL_IS_ZERO = ("n_shared_experts", "num_nextn_predict_layers", "swiglu_limit")


def _indexer_types(raw: dict[str, Any]) -> tuple[str, ...]:
    pattern = "".join({"full": "F", "shared": "S"}.get(kind, kind) for kind in listed(raw, "index_topk_pattern"))
    if kinds := listed(raw, "indexer_types"):
        return kinds
    if set(pattern) - {"F", "S"}:
        raise DsaError(f"index_topk_pattern needs an F or an S for each layer, got {raw['index_topk_pattern']!r}")
    return tuple("full" if letter == "F" else "shared" for letter in pattern)


def _head_dtype(raw: dict[str, Any], family: Config) -> str:
    """With vLLM's other names for a dtype, and Hy4's switch for its default."""
    default = family.head_dtype if raw.get("enable_lm_head_fp32", True) else "model"
    name = str(raw.get("head_dtype") or default).lower().removeprefix("torch.")
    return {"float": "float32", "half": "float16"}.get(name, name)


def _refuse_unimplemented(raw: dict[str, Any], rope: dict[str, Any], family: Config) -> None:
    for settings, fixed in ((raw, _FIXED), (without_nulls(raw) | rope, _FIXED_IF_SET)):
        for key, only in fixed.items():
            if (value := settings.get(key, only)) != only:
                raise DsaError(f"{key} is {value!r}, but only {only!r} is implemented")
    if lacking := next(filter(raw.get, _LACKING), None):
        raise DsaError(f"{lacking} is set, but is not implemented")
    if not family.is_sparse and raw.get("index_topk"):  # vLLM takes such a model for sparse, and transformers for dense
        raise DsaError(f"{family.model_type} has dense attention, but index_topk is set: is it deepseek_v32?")
    if family.model_type == "hy_v4" and "full_attention" in listed(raw, "layer_types"):
        raise DsaError("layer_types has 'full_attention', but only sparse attention is implemented for hy_v4")


def parse_config(raw: dict[str, Any]) -> Config:
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        raise DsaError(f"unknown model type {raw.get('model_type')!r}; known: {', '.join(FAMILIES)}")
    # transformers has one default base for every family, and reads the original length at the top level first.
    length = without_nulls({"original_max_position_embeddings": raw.get("original_max_position_embeddings")})
    rope = {"rope_theta": 1e4} | rope_settings(raw) | length
    _refuse_unimplemented(raw, rope, family)
    raw = raw | {key: 0 for key in _NULL_IS_ZERO if key in raw and raw[key] is None}
    raw = {key: value for key, value in raw.items() if key not in foreign_keys(family.model_type)}
    experts = without_nulls({"n_routed_experts": raw.get("num_experts") or raw.get("num_local_experts")})
    config = dataclasses.replace(
        family,
        **scalars(Config, experts | raw | {"rope_theta": rope["rope_theta"]}),
        head_dtype=_head_dtype(raw, family),
        indexer_types=_indexer_types(raw),
        mlp_layer_types=listed(raw, "mlp_layer_types"),
        eos_token_ids=listed(raw, "eos_token_id", int),
    )
    return dataclasses.replace(config, yarn=yarn_of(rope, config.max_position_embeddings))
