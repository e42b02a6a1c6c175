"""Each target's record, with the providers to try for each op, in order. Every chain ends in the reference.

An op that a record does not list runs on its Triton kernel, if it has one.

`provider@when` serves only for `decode` (up to DECODE_TOKENS), for `few_heads` (up to FEW_HEADS), for `narrow`
experts (up to NARROW_EXPERTS hidden values, as tensor parallelism leaves them), or for `fp4` experts.
"""

from collections.abc import Mapping
from typing import NamedTuple

DECODE_TOKENS, FEW_HEADS, NARROW_EXPERTS = 256, 32, 512

MIB = 1 << 20

Chains = dict[str, tuple[str, ...]]


class Hardware(NamedTuple):
    """`processors` (SMs or CUs) and `shared_kb` (a block's most) are those of the target's usual card.

    `latent` and `keys` are the kinds of FP8 cache that its vendors' kernels read. `hopper` turns on PDL and the deep
    pipelines. `fused_sum_bytes` is, for each number of ranks, the largest message that vLLM gives to a fused
    all-reduce.
    """

    cards: tuple[str, ...]
    processors: int
    shared_kb: int
    chains: Chains
    latent: str = "fp8_latent"
    keys: str = "fp8_keys"
    fnuz: bool = False
    hopper: bool = False
    fused_sum_bytes: Mapping[int, int] = {}


NVLINK: Chains = {
    "all_reduce_norm": ("flashinfer@decode",),
    "dispatch": ("flashinfer@decode",),
    "expert_parallel_moe": ("mega_moe",),
}
HOPPER: Chains = {
    "quantized_linear": ("cuda@decode", "triton@decode", "deep_gemm", "triton"),
    "split_linear": ("cuda@decode", "triton"),
    "route": ("cuda@decode", "triton"),
    "delta_rule": ("cuda", "triton"),
    "delta_layer": ("cuda",),
    "project_values": ("cuda@decode", "triton"),
    "indexer": ("cuda@decode", "triton@decode", "deep_gemm", "triton"),
    "topk": ("cuda", "triton"),
    "dense_topk": ("cuda", "triton"),
    "sparse_mla": ("cuda@decode", "cuda@few_heads", "flash_mla", "cuda", "triton"),
    "dense_mla": ("cuda@few_heads", "flash_mla", "cuda", "triton"),
    "joint_attention": ("cuda", "triton"),
    "pooled_write": ("cuda", "triton"),
    "stream_gates": ("cuda", "triton"),
    "expanded_sparse_mla": ("cuda@few_heads",),
    "expanded_mla": ("flash_attn", "cuda", "triton"),
    "moe": (
        "cuda@decode",
        "cuda@fp4",
        "triton@decode",
        "cuda@narrow",
        "triton@narrow",
        "deep_gemm",
        "triton",
        "flashinfer",
        "mega_moe",
    ),
}
BLACKWELL: Chains = {
    "quantized_linear": ("deep_gemm", "triton"),
    "indexer": ("deep_gemm", "triton"),
    "topk": ("cuda", "triton"),
    "dense_topk": ("cuda", "triton"),
    "moe": ("deep_gemm", "flashinfer", "triton"),
}
SM100: Chains = {
    "epilogue_linear": ("deep_gemm",),
    "linear_route": ("deep_gemm",),
    "sparse_mla": ("flash_mla", "triton"),
    "moe": ("deep_gemm", "flashinfer", "mega_moe", "triton"),
}
AMD: Chains = {
    "quantized_linear": ("aiter", "triton"),
    "project_values": ("aiter", "triton"),
    "indexer": ("aiter@decode", "triton"),
    "sparse_mla": ("aiter", "triton"),
    "moe": ("aiter", "triton"),
}

GPUS = {
    "sm80": Hardware(("a100", "a800", "a30", "a10", "a40", "l4", "l40", "l40s", "rtx3090", "rtx4090"), 108, 163, {}),
    "sm90": Hardware(
        ("h100", "h200", "h800", "h20", "gh200"),
        132,
        227,
        HOPPER | NVLINK,
        hopper=True,
        fused_sum_bytes={2: 64 * MIB, 4: 2 * MIB, 8: MIB // 2},
    ),
    "sm100": Hardware(
        ("b100", "b200", "b300", "gb200", "gb300"),
        148,
        227,
        BLACKWELL | NVLINK | SM100,
        keys="fp8_keys_mx",
        fused_sum_bytes={2: 64 * MIB, 4: 32 * MIB, 8: MIB},
    ),
    "sm120": Hardware(("rtx5090", "rtxpro6000", "gb10"), 188, 99, BLACKWELL),
    "gfx942": Hardware(("mi300a", "mi300x", "mi308x", "mi325x"), 304, 64, AMD, "fp8_plain", "fp8_keys_shuffled", True),
    "gfx950": Hardware(("mi350x", "mi355x"), 256, 160, AMD, "fp8_plain", "fp8_keys_shuffled"),
}
TARGETS = ("cpu", *GPUS)
