"""For each target and op, the providers to try in order. Every chain ends in the reference.

`provider@range` serves only that range of token counts: `one`, `decode` (up to DECODE_TOKENS) or `prefill`.
"""

DECODE_TOKENS = 64

Chains = dict[str, tuple[str, ...]]

TRITON: Chains = dict.fromkeys(
    (
        *("quantize_activations", "fused_norm", "cache_write", "row_group"),
        *("quantized_linear", "split_linear", "absorb_query", "project_values"),
        *("indexer", "index_scores", "topk", "sparse_mla", "route", "moe"),
    ),
    ("triton",),
)

TABLE: dict[str, Chains] = {
    "cpu": {},
    "sm90": TRITON
    | {
        "quantized_linear": ("triton@decode", "deep_gemm", "triton"),
        "indexer": ("triton@decode", "deep_gemm", "triton"),
        "topk": ("cuda", "triton"),
        "sparse_mla": ("triton@one", "flash_mla", "triton"),
        "moe": ("triton@decode", "deep_gemm", "triton"),
    },
}
