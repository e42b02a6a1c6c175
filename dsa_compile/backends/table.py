"""For each target and op, the providers to try in order. Every chain ends in the reference.

`provider@when` serves only for `one` token, for `decode` (up to DECODE_TOKENS), or for `few_heads` (up to FEW_HEADS).
"""

DECODE_TOKENS, FEW_HEADS = 64, 32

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
    "sm80": TRITON,
    "sm90": TRITON
    | {
        "quantized_linear": ("triton@decode", "deep_gemm", "triton"),
        "indexer": ("triton@decode", "deep_gemm", "triton"),
        "topk": ("cuda", "triton"),
        "sparse_mla": ("cuda@one", "cuda@few_heads", "flash_mla", "cuda", "triton"),
        "project_values": ("cuda@decode", "triton"),
        "moe": ("cuda", "triton@decode", "deep_gemm", "triton"),
    },
    "sm100": TRITON,
    "sm120": TRITON,
    "gfx942": TRITON,
    "gfx950": TRITON,
}
TARGETS = tuple(TABLE)

# The (op, provider) pairs that have matched their reference on real hardware. Any other must pass a self-check.
PROVEN: dict[str, set[tuple[str, str]]] = {}
