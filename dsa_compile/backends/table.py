"""For each target and op, the providers to try in order. Every chain ends in the reference.

`provider@when` serves only for `decode` (up to DECODE_TOKENS), for `few_heads` (up to FEW_HEADS), or for `narrow`
experts (up to NARROW_EXPERTS hidden values, as tensor parallelism leaves them).
"""

DECODE_TOKENS, FEW_HEADS, NARROW_EXPERTS = 256, 32, 512

Chains = dict[str, tuple[str, ...]]

TRITON: Chains = dict.fromkeys(
    (
        *("quantize_activations", "fused_norm", "cache_write", "row_group"),
        *("quantized_linear", "split_linear", "absorb_query", "project_values"),
        *("indexer", "index_scores", "topk", "sparse_mla", "route", "moe"),
    ),
    ("triton",),
)
HOPPER: Chains = TRITON | {
    "quantized_linear": ("triton@decode", "deep_gemm", "triton"),
    "project_values": ("cuda@decode", "triton"),
    "indexer": ("triton@decode", "deep_gemm", "triton"),
    "topk": ("cuda", "triton"),
    "sparse_mla": ("cuda@decode", "cuda@few_heads", "flash_mla", "cuda", "triton"),
    "moe": ("cuda@decode", "triton@decode", "triton@narrow", "deep_gemm", "flashinfer", "triton"),
}
BLACKWELL: Chains = TRITON | {
    "quantized_linear": ("deep_gemm", "triton"),
    "indexer": ("deep_gemm", "triton"),
    "topk": ("cuda", "triton"),
    "moe": ("deep_gemm", "flashinfer", "triton"),
}
AMD: Chains = TRITON | {
    "quantized_linear": ("aiter", "triton"),
    "project_values": ("aiter", "triton"),
    "indexer": ("aiter@decode", "triton"),
    "sparse_mla": ("aiter", "triton"),
    "moe": ("aiter", "triton"),
}

TABLE: dict[str, Chains] = {
    "cpu": {},
    "sm80": TRITON,
    "sm90": HOPPER,
    "sm100": BLACKWELL | {"sparse_mla": ("flash_mla", "triton")},
    "sm120": BLACKWELL,
    "gfx942": AMD,
    "gfx950": AMD,
}
TARGETS = tuple(TABLE)

# The providers whose kernels have matched their references on a target's hardware. Others must pass a self-check.
PROVEN: dict[str, tuple[str, ...]] = {"sm90": ("triton", "cuda", "deep_gemm", "flash_mla")}
