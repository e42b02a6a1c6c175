"""Build the libraries' kernels on many cores. An engine builds them one by one, a few seconds of nvcc apiece.

DeepGEMM, FlashInfer and TileLang all keep what they build on disk, where the engines find it.
"""

import collections
import multiprocessing
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...backends.table import DECODE_TOKENS
from ...backends.tuning import size_classes
from ...formats.fp8 import Activations, cdiv
from ...formats.weights import Weight
from ...model import protocol
from ...model.checkpoints import tensor_names
from ...serving.pruning import GRAIN
from . import checkpoint
from .setups import Job, Setup

WORKERS, WORKER_GPU_BYTES = 6, 1e9
# DeepGEMM picks a kernel by the number of tiles of rows. Neighbouring counts mostly share one, so they share a task.
ANY_ROWS = (1, 16, 32, 48, 64, 128, 192, 256), range(320, 1025, 64), range(1088, 3073, 64), range(3136, 8193, 64)
FLASHINFER_ROWS = 32  # vLLM gives fewer rows than these to FlashInfer's GEMM
# Each engine merges some matrices that share an input into another's GEMM, and gives some to other kernels.
STOCK_MERGES = {"kv_a_proj_with_mqa": "q_a_proj", "wkv": "wq_a", "up_proj": "gate_proj", "w3": "w1"}
OUR_MERGES = STOCK_MERGES | {"indexer.wk": "q_a_proj", "indexer.wq_b": "q_b_proj"}
NOT_FOR_STOCK = re.compile(r"\.experts\.|indexer\.wk|wo_a|language_model\..*self_attn")
NOT_FOR_OURS = re.compile(r"experts\.|kv_b_proj|wo_a|embed")


class Build(NamedTuple):
    function: Callable[..., None]
    sizes: tuple[Any, ...]
    token_counts: Sequence[int]


def _fp8_matrices(setup: Setup, job: Job) -> list[tuple[int, int]]:
    """The rows and columns of an engine's GEMMs on FP8 blocks. The plugin regroups finer blocks into those."""
    formats = ("fp8_block", "fp8_block_32x32", "mxfp8") if job.ours else ("fp8_block",)
    merges = OUR_MERGES if job.ours else STOCK_MERGES
    rows: collections.Counter[tuple[str, int]] = collections.Counter()
    for entry in tensor_names.entries(checkpoint.plan(setup.config, setup.format, job.speculative)):
        if entry.weight.base in formats and not (NOT_FOR_OURS if job.ours else NOT_FOR_STOCK).search(entry.name):
            name = entry.name.replace(".attn.wq_b.", ".attn.q_b_proj.")  # V4's name
            for merged, into in merges.items():
                name = name.replace(f".{merged}.", f".{into}.")
            rows[name, entry.weight.columns] += entry.weight.rows
    return list(dict.fromkeys((count, columns) for (_, columns), count in rows.items()))


def _token_counts(setup: Setup, job: Job) -> list[Sequence[int]]:
    """Of the job's steps, the largest first, as an engine meets them."""
    step = job.step_tokens or setup.sizes.max_num_batched_tokens
    if job.graph_requests is None:
        return [within for counts in ANY_ROWS[::-1] if (within := [count for count in counts if count <= step])]
    counts = {step, *(min(step, case.tokens) for case in job.cases if case.requests == 1)}
    counts |= {requests * (1 + setup.family.drafts * job.speculative) for requests in job.graph_requests}
    counts |= {size for size in size_classes(step) if size > DECODE_TOKENS} if job.ours else {128}
    if job.ours and (reach := protocol.max_reach(checkpoint.plan(setup.config, setup.format))):
        counts |= set(range(GRAIN, min(step, reach + 5 * GRAIN), GRAIN))  # what pruning leaves of a prompt
    return [(count,) for count in sorted(counts, reverse=True)]


def _our_gemm(n: int, k: int, tokens: int) -> None:
    from ...backends.vendors.deep_gemm.adapter import quantized_linear

    weight = Weight(torch.empty(n, k, dtype=torch.float8_e4m3fn), torch.ones(cdiv(n, 128), k // 128), None, "fp8_block")
    if tokens > DECODE_TOKENS:
        quantized_linear(Activations.empty(weight.data, tokens, k, torch.bfloat16), weight, None)


def _stock_gemm(n: int, k: int, tokens: int) -> None:
    from vllm.utils.deep_gemm import fp8_gemm_nt
    from vllm.utils.flashinfer import flashinfer_fp8_blockscale_gemm

    weight, scales = torch.empty(n, k, dtype=torch.float8_e4m3fn), torch.ones(cdiv(n, 128), k // 128)
    if tokens < FLASHINFER_ROWS:
        x = torch.zeros(tokens, k, dtype=torch.bfloat16)
        flashinfer_fp8_blockscale_gemm(input=x, weight=weight, weight_scale=scales, out_dtype=torch.bfloat16)
    else:
        x, x_scales = torch.empty(tokens, k, dtype=torch.float8_e4m3fn), torch.ones(tokens, k // 128)
        fp8_gemm_nt((x, x_scales), (weight, scales), torch.empty(tokens, n, dtype=torch.bfloat16))


def _stock_streams(config: Any, tokens: int) -> None:
    """vLLM's hyper-connections, whose kernels are built for each split of their GEMM."""
    from vllm.model_executor.kernels.mhc import tilelang as mhc

    count, width, eps = config.hc_mult, config.hidden_size, config.rms_norm_eps
    x, streams = (torch.ones(tokens, *shape, dtype=torch.bfloat16) for shape in ((width,), (count, width)))
    mixes = (2 + count) * count
    weights = torch.zeros(mixes, count * width), torch.ones(3), torch.zeros(mixes)
    settings = eps, config.hc_eps, config.hc_eps, 2.0, config.hc_sinkhorn_iters
    norm = {"norm_weight": x[0], "norm_eps": eps}
    if config.model_type == "deepseek_v4":
        summed = torch.zeros(mixes, width)
        _, post, mixing, _ = mhc.mhc_pre_broadcast_tilelang(x, *weights, *settings, **norm, fn_broadcast=summed)
    else:
        post, mixing, _ = mhc.mhc_pre_tilelang(streams, *weights, *settings, **norm)
    mhc.mhc_fused_post_pre_tilelang(x, streams, post, mixing, *weights, *settings, **norm)


def builds_for(setup: Setup, job: Job) -> Iterator[Build]:
    matrices = _fp8_matrices(setup, job)
    for counts in _token_counts(setup, job):
        if not job.ours and setup.config.model_type in ("deepseek_v4", "glm5_next"):
            yield Build(_stock_streams, (setup.config,), tuple(counts))
        for matrix in matrices:
            yield Build(_our_gemm if job.ours else _stock_gemm, matrix, tuple(counts))


def _run(build: Build) -> None:
    with torch.device("cuda"):
        for tokens in build.token_counts:
            build.function(*build.sizes, tokens)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def build(jobs: list[tuple[Setup, Job]]) -> None:
    """FlashInfer's GEMM needs a library that takes a minute to build, so one such build comes first."""
    builds = list(dict.fromkeys(each for setup, job in jobs for each in builds_for(setup, job)))
    slow = [each for each in builds if each.function is _stock_gemm and min(each.token_counts) < FLASHINFER_ROWS]
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        pool.map(_run, slow[:1] + builds, chunksize=1)
