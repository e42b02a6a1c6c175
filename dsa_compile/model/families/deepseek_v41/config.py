"""DeepSeek-V4.1's sizes: presets, and config.json as DeepSeek publishes it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ....formats.errors import DsaError
from ...checkpoints.json_values import listed, require_counts, require_only, scalars
from ...layers.rope_config import Yarn, rope_settings, yarn_of
from ..deepseek_v4.config import ONLY, PUBLISHED_YARN, require_fitting_sizes

LIMITS = {"num_hidden_layers": 512, "n_routed_experts": 4096, "hc_mult": 16, "hc_sinkhorn_iters": 100}
LIMITS |= {"num_nextn_predict_layers": 16, "dspark_n_routed_experts": 4096}
LIMITS |= {"engram_max_ngram_size": 16, "engram_n_heads": 64, "engram_vocab_size": 1 << 30}
MAY_BE_ZERO = ["n_shared_experts", "num_nextn_predict_layers", "engram_pad_token_id", "dspark_noise_token_id"]
MAY_BE_ZERO += ["candidate_source_layer_id", "dspark_n_routed_experts", "dspark_num_experts_per_tok"]
LISTS = ["compress_ratios", "kv_source_layer_ids", "index_source_layer_ids", "dspark_target_layer_ids"]
LISTS += ["engram_layer_ids", "engram_num_embeddings"]


@dataclass(frozen=True)
class V41Config:
    """Fields are named as in config.json. The defaults are those of Flash."""

    model_type: str = "deepseek_v41"
    vocab_size: int = 129280
    hidden_size: int = 5120
    num_hidden_layers: int = 40
    num_attention_heads: int = 64
    head_dim: int = 512
    qk_rope_head_dim: int = 64
    q_lora_rank: int = 1280
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    compress_ratios: tuple[int, ...] = (0, 0, *[2] * 18, *[1] * 20)  # tokens to a shared row; 0 is a window alone
    kv_source_layer_ids: tuple[int, ...] = (2, 8, 14, 20)  # these make the rows that the layers after them read
    index_source_layer_ids: tuple[int, ...] = (2, 8, 14, 20, 24, 28, 32, 36)  # and these pick among them
    index_n_heads: int = 32
    index_head_dim: int = 128
    index_topk: int = 512
    candidate_source_layer_id: int | None = 20  # the indexers after this one pick only within its best blocks
    candidate_topk_blocks: int = 2048
    candidate_block_size: int = 8
    moe_intermediate_size: int = 2304
    n_routed_experts: int = 384
    n_shared_experts: int = 1
    num_experts_per_tok: int = 6
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    rms_norm_eps: float = 1e-20
    max_position_embeddings: int = 1048576
    rope_theta: float = 1e4
    compress_rope_theta: float = 1.6e5
    yarn: Yarn | None = PUBLISHED_YARN  # only in the layers that read shared rows
    engram_layer_ids: tuple[int, ...] = (1, 14)
    engram_num_embeddings: tuple[int, ...] = (384006168, 384016682)
    engram_max_ngram_size: int = 4
    engram_vocab_size: int = 16000000  # each head of each n-gram size has a prime number of rows, from here on
    engram_n_heads: int = 8
    engram_head_dim: int = 256
    engram_pad_token_id: int = 2
    engram_compressed_vocab_size: int = 99092
    num_nextn_predict_layers: int = 3
    dspark_target_layer_ids: tuple[int, ...] = (37, 38, 39)
    dspark_noise_token_id: int = 128799
    dspark_markov_rank: int = 256
    dspark_n_routed_experts: int = 128
    dspark_num_experts_per_tok: int = 3
    eos_token_ids: tuple[int, ...] = ()
    _name_or_path: str = ""  # the checkpoint's folder, whose tokenizer says which tokens are alike in an n-gram

    def __post_init__(self) -> None:
        require_counts(self, LIMITS, MAY_BE_ZERO)
        require_fitting_sizes(self)
        if len(self.engram_num_embeddings) != len(self.engram_layer_ids):
            raise DsaError("engram_num_embeddings needs one size for each of engram_layer_ids")
        if self.engram_layer_ids and (self.engram_max_ngram_size < 2 or self.engram_pad_token_id >= self.vocab_size):
            raise DsaError("engram_max_ngram_size must be at least 2, and engram_pad_token_id in the vocabulary")
        if negative := [name for name in LISTS if min(getattr(self, name), default=0) < 0]:
            raise DsaError(f"{negative[0]} has a negative entry")
        self._check_sharing()

    def _check_sharing(self) -> None:
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise DsaError(f"compress_ratios needs an entry for each of {self.num_hidden_layers} layers")
        shared_ratio, has_candidates = None, False
        for layer, ratio in enumerate(self.compress_ratios[: self.num_hidden_layers]):
            makes_rows, picks = layer in self.kv_source_layer_ids, layer in self.index_source_layer_ids
            if (picks and not ratio) or (makes_rows and not picks):
                raise DsaError(f"layer {layer} is a source, so it needs a compress ratio and an indexer")
            if makes_rows and has_candidates:
                raise DsaError(f"layer {layer} makes new rows, after candidate_source_layer_id chose among older ones")
            shared_ratio = ratio if makes_rows else shared_ratio
            if ratio not in (0, shared_ratio):
                raise DsaError(f"layer {layer} has the compress ratio {ratio}, but its last kv source does not")
            if layer == self.candidate_source_layer_id:
                has_candidates = True
                if not picks or (self.candidate_topk_blocks - 1) * self.candidate_block_size + 1 < self.index_topk:
                    raise DsaError(f"layer {layer} chooses candidates, so it needs an indexer, and index_topk of them")

    def of_drafter(self) -> "V41Config":
        """The drafter's layers are like the first one, but have experts in numbers of their own."""
        if not (self.num_nextn_predict_layers and self.dspark_target_layer_ids):
            raise DsaError("--mtp needs a drafter, but num_nextn_predict_layers or dspark_target_layer_ids has none")
        if self.dspark_noise_token_id >= self.vocab_size:
            raise DsaError(f"dspark_noise_token_id {self.dspark_noise_token_id} is not in the vocabulary")
        return dataclasses.replace(
            self,
            num_hidden_layers=self.num_nextn_predict_layers,
            compress_ratios=(0,) * self.num_nextn_predict_layers,
            kv_source_layer_ids=(),
            index_source_layer_ids=(),
            candidate_source_layer_id=None,
            engram_layer_ids=(),
            engram_num_embeddings=(),
            n_routed_experts=self.dspark_n_routed_experts or self.n_routed_experts,
            num_experts_per_tok=self.dspark_num_experts_per_tok or self.num_experts_per_tok,
        )

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "V41Config":
        require_only(raw, ONLY | {"num_hash_layers": 0})
        rope = rope_settings(raw)
        optional = {"candidate_source_layer_id": None, "dspark_n_routed_experts": 0, "dspark_num_experts_per_tok": 0}
        values: dict[str, Any] = optional | scalars(cls, rope | raw)
        if (values["candidate_source_layer_id"] or 0) < 0:
            values["candidate_source_layer_id"] = None
        values |= {name: listed(raw, name, int) for name in LISTS}
        yarn = yarn_of({"attention_factor": 1.0} | rope, values.get("max_position_embeddings", 1 << 20))
        ends, folder = listed(raw, "eos_token_id", int), raw.get("_name_or_path", "")
        return cls(**values, yarn=yarn, eos_token_ids=ends, _name_or_path=folder)


# The published n-gram tables take 200 GB, which is too much to fill with random values.
FLASH = V41Config(engram_vocab_size=62500, engram_num_embeddings=(1510000, 1520000), eos_token_ids=(1,))
TINY = V41Config(
    vocab_size=512,
    hidden_size=256,
    num_hidden_layers=5,
    num_attention_heads=4,
    head_dim=128,
    qk_rope_head_dim=32,
    q_lora_rank=128,
    o_groups=2,
    o_lora_rank=128,
    sliding_window=16,
    compress_ratios=(0, 2, 2, 1, 1),
    kv_source_layer_ids=(1, 3),
    index_source_layer_ids=(1, 3, 4),
    index_n_heads=16,
    index_topk=8,
    candidate_source_layer_id=3,
    candidate_topk_blocks=4,
    moe_intermediate_size=256,
    n_routed_experts=8,
    num_experts_per_tok=2,
    hc_sinkhorn_iters=3,
    max_position_embeddings=4096,
    engram_layer_ids=(1,),
    engram_num_embeddings=(700,),
    engram_vocab_size=100,
    engram_n_heads=2,
    engram_head_dim=64,
    engram_compressed_vocab_size=400,
    num_nextn_predict_layers=2,
    dspark_target_layer_ids=(3, 4),
    dspark_noise_token_id=511,
    dspark_markov_rank=32,
    dspark_n_routed_experts=4,
    dspark_num_experts_per_tok=2,
)
