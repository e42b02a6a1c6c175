"""How each preset is raced: its depth, its share of the widths, its drafter, and the faults that are planted in it.

A model with fewer layers keeps each kind of layer, as nearly in the published proportion as the count allows.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# The widths that tensor parallelism divides. vLLM also shares out the heads of V4.1's n-gram tables.
DIVIDED = ("num_attention_heads", "linear_num_heads", "o_groups", "intermediate_size", "moe_intermediate_size")
DIVIDED += ("vocab_size", "engram_n_heads")  # type: ignore[assignment]


class Fault(NamedTuple):
    """The parameters whose names end so are scaled by a factor that can be undone exactly."""

    ending: str
    factor: float


def _one_dense_layer(whole: Any, layers: int) -> dict[str, Any]:
    """Shared indexers follow the pattern of the model's middle."""
    return {"first_k_dense_replace": 1, "index_skip_topk_offset": 1}


def _v4_layers(whole: Any, layers: int) -> dict[str, Any]:
    """One layer with only a window, and one that routes by a table."""
    if layers == whole.num_hidden_layers:
        return {}
    window, *_, heavy, sparse = whole.layer_types
    return {"layer_types": (window, *(sparse, heavy) * layers)[:layers], "num_hash_layers": 1}


def _v41_layers(whole: Any, layers: int) -> dict[str, Any]:
    """The first half shares rows of two tokens and the second half rows of one. Each makes them in its first layer."""
    if layers == whole.num_hidden_layers:
        return {}
    if layers < 5:
        raise ValueError(f"DeepSeek-V4.1 needs at least 5 layers, for one of each kind; got {layers}")
    half = layers // 2
    first_sources, engram_layers = range(1, half, 6), (1, 2)[: half - 1]
    return {
        "compress_ratios": (0, *[2] * (half - 1), *[1] * (layers - half)),
        "kv_source_layer_ids": (*first_sources, half),
        "index_source_layer_ids": (*first_sources, half, *range(half + 2, layers, 4)),
        "candidate_source_layer_id": half,
        "engram_layer_ids": engram_layers,
        "engram_num_embeddings": whole.engram_num_embeddings[: len(engram_layers)],
        "dspark_target_layer_ids": tuple(range(layers - len(whole.dspark_target_layer_ids), layers)),
    }


def _glm_flash_layers(whole: Any, layers: int) -> dict[str, Any]:
    if layers == whole.num_hidden_layers:
        return {}
    if len(set(kinds := (whole.layer_types * layers)[:layers])) < 2:
        raise ValueError(f"GLM-5.3-Flash needs at least 4 layers, for one with an indexer; got {layers}")
    return {"layer_types": kinds, "mlp_layer_types": ("dense", *["sparse"] * (layers - 1))}


WORST_KEYS = {"indexers keep the worst keys": Fault("indexer.weights_proj.weight", -1.0)}
FP8_EXPERTS = {"one layer's routed experts doubled": Fault("layers.1.mlp.experts.down_proj_scale_inv", 2.0)}
NEGATED_NORM = {"one layer's experts' input negated": Fault("layers.1.post_attention_layernorm.weight", -1.0)}
NEGATED_GATES = {"one layer's output gates negated": Fault("1.self_attn.linear_gate.weight", -1.0)}
NEGATED_QUERIES = {"one layer's queries negated": Fault("layers.1.attn.q_norm.weight", -1.0)}
NEGATED_NGRAM_GATE = {"one n-gram gate negated": Fault("layers.1.engram.q_weight", -1.0)}


class Family(NamedTuple):
    layers: int = 24
    tp: int = 8
    layer_kinds: Callable[[Any, int], dict[str, Any]] = _one_dense_layer  # the config's changes for so many layers
    engines: tuple[str, ...] = ("vllm-auto", "dsa-fp8")  # vLLM's with the cache that its recipe has on Hopper
    drafts: int = 3  # as in that recipe; 0 if the checkpoint has no drafter that the plugin runs
    draft_method: str = "mtp"
    faults: Mapping[str, Fault] = WORST_KEYS | FP8_EXPERTS
    block_size: int | None = None  # of vLLM's own model, if its recipe has one
    working_bytes: float = 5e9  # an engine's graphs, activations and workspaces
    # The most that either engine's cache takes in one layer, with what paging wastes.
    token_bytes: int = 1300
    request_bytes: int = 0
    keeps_states: bool = False  # a request then has one more for each draft

    def share(self, whole: Any, layers: int, tp: int) -> Any:
        """The config of one rank, as a model of its own."""
        widths = {name: getattr(whole, name) for name in DIVIDED if hasattr(whole, name)}
        block = 32 if whole.model_type == "deepseek_v41" else 128
        if tp < 1 or whole.moe_intermediate_size % (block * tp) or any(width % tp for width in widths.values()):
            raise ValueError(
                f"--tp {tp} does not cut the model into whole heads, and its experts into blocks of {block}"
            )
        if layers < 2:
            raise ValueError(f"--layers must be at least 2, for a dense and an expert layer; got {layers}")
        changes = {name: width // tp for name, width in widths.items()}
        if whole.model_type == "deepseek_v41" and tp > 1:
            changes["dspark_noise_token_id"] = changes["vocab_size"] - 1
            changes["engram_compressed_vocab_size"] = whole.engram_compressed_vocab_size // tp
            changes["engram_num_embeddings"] = tuple(rows // tp for rows in whole.engram_num_embeddings)
        rank = dataclasses.replace(whole, **changes)
        return dataclasses.replace(rank, num_hidden_layers=layers, **self.layer_kinds(rank, layers))


BOTH_16_BITS, BOTH_FP8 = ("vllm-auto", "dsa-auto"), ("vllm-fp8", "dsa-fp8")
DENSE = Family(layers=8, engines=BOTH_16_BITS, drafts=0, faults=NEGATED_NORM)
V4 = Family(
    layers=7,
    layer_kinds=_v4_layers,
    engines=BOTH_FP8,
    drafts=1,
    faults=WORST_KEYS | NEGATED_QUERIES,
    block_size=256,
    token_bytes=500,
    request_bytes=2_100_000,
)
V41 = Family(
    layers=8,
    layer_kinds=_v41_layers,
    engines=BOTH_FP8,
    drafts=5,
    draft_method="dspark",
    faults=WORST_KEYS | NEGATED_QUERIES | NEGATED_NGRAM_GATE,
    working_bytes=11e9,
    token_bytes=400,
    request_bytes=1_000_000,
)
GLM_FLASH = Family(
    layers=8,
    layer_kinds=_glm_flash_layers,
    engines=BOTH_16_BITS,
    request_bytes=2_000_000,
    keeps_states=True,
)
FAMILIES = {
    "deepseek-v3.2": Family(),
    "glm-5.2": Family(),
    "deepseek-v3": Family(faults=FP8_EXPERTS),
    "hy4": Family(drafts=0, faults=WORST_KEYS | NEGATED_GATES),
    "kimi-k2.5": DENSE,
    "moonlight": DENSE._replace(tp=1),  # it fits one card, and is served so
    "deepseek-v4-flash": V4,
    "deepseek-v4.1-flash": V41,
    "glm-5.3-flash": GLM_FLASH,
    "tiny": Family(layers=2, tp=1),
    "tiny-v4": V4._replace(layers=3, tp=1),
    "tiny-v4.1": V41._replace(layers=5, tp=1),
    "tiny-glm-flash": GLM_FLASH._replace(layers=2, tp=1),
}
