"""What these families' checkpoints call their tensors, and which of them the model has no use for."""

import re

from .config import Config

# Hy4's names, and ours for them. transformers has others in its modules, and yet others in the files that it saves.
PUBLISHED = {
    ".hc_attn_layer.hc_pre.hc_": ".attn_hc.",
    ".hc_mlp_layer.hc_pre.hc_": ".ffn_hc.",
    ".hc_head.hc_head_": ".hc_head.",
    ".learnable_sink_param": ".sinks",
}
RENAMED = PUBLISHED | {
    ".hc_head.hc_": ".hc_head.",
    ".self_attn.gate_proj.": ".self_attn.linear_gate.",
    ".hc_pre.hc_attn_layer.hc_": ".attn_hc.",
    ".hc_pre.hc_mlp_layer.hc_": ".ffn_hc.",
    ".hc_pre.hc_head.hc_head_": ".hc_head.",
    ".mlp.linear_gate.": ".mlp.gate_proj.",
    ".shared_experts.linear_gate.": ".shared_experts.gate_proj.",
}


def aliases(config: Config) -> dict[str, str]:
    """They apply in order, and one spelling may lie inside another, so the longest comes first."""
    spellings = sorted(RENAMED, key=len, reverse=True) if config.model_type == "hy_v4" else ()
    return {re.escape(theirs): RENAMED[theirs] for theirs in spellings}


def ignored(config: Config, has_drafter: bool) -> list[str]:
    """`config` has all the checkpoint's layers. The drafters are stored as the layers after those."""
    depth = config.num_hidden_layers
    unused_drafters = range(depth + has_drafter, depth + max(1, config.num_nextn_predict_layers))
    without_indexer = [i for i in range(depth) if config.is_sparse and not config.has_indexer(i)]
    return [
        rf"model\.layers\.({'|'.join(map(str, unused_drafters))})\.",
        rf"model\.layers\.({'|'.join(map(str, without_indexer))})\.self_attn\.indexer\.",
        r"layers\.\d+\.(embed_tokens|shared_head\.head)\.",  # the drafter's copies
        r"model\.mtp_layers\.",  # Hy4's drafter
    ]
