"""What checkpoints call DeepSeek-V4's tensors. Each table holds regular expressions and their replacements."""

# From our names to the published ones.
PUBLISHED = {
    r"^mtp\.(?!\d)": "mtp.0.",
    r"(hc_attn|hc_ffn|hc_head)\.": r"\1_",
    r"\.gate_proj\b": ".w1",
    r"\.down_proj\b": ".w2",
    r"\.up_proj\b": ".w3",
}

# To the published names, from those of transformers' modules and of the files that it saves.
ALIASES = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"\.input_layernorm\.": ".attn_norm.",
    r"\.post_attention_layernorm\.": ".ffn_norm.",
    r"\.mlp\.": ".ffn.",
    r"\.e_score_correction_bias$": ".bias",
    r"\.self_attn\.": ".attn.",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.sinks$": ".attn_sink",
    r"\.compressor\.indexer\.(scorer\.|(?=q_b_proj))": ".indexer.",
    r"\.compressor\.indexer\.": ".indexer.compressor.",
    r"\.compressor\.kv_norm\.": ".compressor.norm.",
    r"\.compressor\.gate_proj\.": ".compressor.wgate.",
    r"\.position_bias$": ".ape",
    r"\.q_a_norm\.": ".q_norm.",
    r"\.(q_a|q_b|kv|o_a|o_b)_proj\.": r".w\1.",
    r"(\.w\w+|_proj)\.scale$": r"\1.weight_scale",  # the published name of a matrix's scales
}
