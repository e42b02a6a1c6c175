"""Build DeepGEMM's dense kernels on many cores. An engine builds them one by one, a few seconds of nvcc apiece."""

import multiprocessing
import os

import torch

from ...backends.table import DECODE_TOKENS
from ...formats.fp8 import Activations
from ...formats.weights import Weight
from ...model.families.deepseek.config import Config

Matrix = tuple[int, int, bool]  # rows, columns, and whether the plugin runs it
# DeepGEMM picks a kernel by the number of tiles of rows. Neighbouring counts mostly share one, so they share a task.
ROWS = (1, 16, 32, 48, 64, 128, 192, 256), range(320, 1025, 64), range(1088, 3073, 64), range(3136, 8193, 64)


def shapes(config: Config, ours: bool) -> list[Matrix]:
    """The FP8 matrices of an engine's model, once it has merged those that share an input."""
    width, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
    assert rank is not None, "every preset of the race has a latent for its queries"
    latents = rank + config.kv_lora_rank + config.qk_rope_head_dim
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    index_queries = config.index_n_heads * config.index_head_dim
    dense, shared = config.intermediate_size, config.moe_intermediate_size
    found = [(width, heads * config.v_head_dim), (2 * dense, width), (width, dense)]
    if config.hc_mult:  # MXFP8, which only the plugin may regroup for DeepGEMM
        found += [(latents + config.index_head_dim, width), (queries + index_queries, rank), (latents, width)]
        return [(*shape, True) for shape in (*found, (queries, rank), (2 * shared, width), (width, shared)) if ours]
    if not config.is_sparse:
        expanded = heads * (config.qk_nope_head_dim + config.v_head_dim)
        found += [(expanded, config.kv_lora_rank), (2 * shared, width), (width, shared)] * (not ours)
        return [(*shape, ours) for shape in (*found, (latents, width), (queries, rank))]
    if ours:
        found += [(latents + config.index_head_dim, width), (queries + index_queries, rank)]
    else:
        expanded = heads * (config.qk_nope_head_dim + config.v_head_dim)
        found += [(index_queries, rank), (expanded, config.kv_lora_rank), (2 * shared, width), (width, shared)]
    found += [(latents, width), (queries, rank)] * (not ours or config.index_topk_freq > 1)
    return [(*shape, ours) for shape in found]


def _run(n: int, k: int, ours: bool, counts: list[int]) -> None:
    from vllm.utils.deep_gemm import fp8_gemm_nt

    with torch.device("cuda"):
        x, weight = (torch.empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (max(counts), n))
        x_scales, scales = (torch.ones(rows, k // 128) for rows in (max(counts), -(-n // 128)))
        out = torch.empty(max(counts), n, dtype=torch.bfloat16)
    for m in counts:
        if not ours:
            fp8_gemm_nt((x[:m], x_scales[:m]), (weight, scales), out[:m])
        elif m > DECODE_TOKENS:
            from ...backends.vendors.deep_gemm.adapter import quantized_linear

            quantized_linear(Activations.empty(x, m, k, out.dtype), Weight(weight, scales, None, "fp8_block"), None)
    torch.cuda.synchronize()
    del x, weight, out
    torch.cuda.empty_cache()


def build(matrices: list[Matrix]) -> None:
    """Each worker holds a CUDA context, so there are no more than 12."""
    workers = max(1, min(12, len(os.sched_getaffinity(0)) - 4))
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        pool.starmap(_run, [(*matrix, list(counts)) for counts in ROWS for matrix in matrices], chunksize=1)
