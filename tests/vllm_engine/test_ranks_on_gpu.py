"""Two and four ranks of vLLM on one card. Each test starts its own."""

import pytest
import torch

from tests import one_card

pytestmark = pytest.mark.gpu
# vLLM's own all-reduce kernels ask for peer access between different cards, so its NCCL communicator serves.
ENVIRONMENT = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
ENVIRONMENT |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
ENVIRONMENT |= {"VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
WORKER = "tests.vllm_engine.worker.OnOneCard"  # a pipeline needs an engine that starts its own workers
CAPTURED = [1, 2, 4, 288]  # the longest prompt's first chunk has no graph, and the last prompt has one


def module_of(model):
    return type(model).__module__


def served(folder, settings):
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        disable_custom_all_reduce=True,
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=320,
        gpu_memory_utilization=0.01,
        kv_cache_memory_bytes=32 << 20,
        compilation_config={"prefill_cudagraph_capture_token_sizes": CAPTURED},
        additional_config={"dsa": one_card.OPTIONS},
        **{"distributed_executor_backend": "external_launcher"} | settings,
    )
    module, *_ = llm.apply_model(module_of)
    assert module.startswith("dsa_compile"), f"vLLM loaded {module}: is dsa_compile installed beside it?"
    parallel, replays, found = llm.llm_engine.vllm_config.parallel_config, one_card.count_replays(), []
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, detokenize=False, logprobs=0)
    for prompts in (one_card.PROMPTS[:2], one_card.PROMPTS[2:]):  # in the second round, one data parallel rank idles
        own = prompts[parallel.data_parallel_rank :: parallel.data_parallel_size]
        for prompt, done in zip(own, llm.generate([{"prompt_token_ids": p} for p in own], params, use_tqdm=False)):
            tokens, steps = list(done.outputs[0].token_ids), done.outputs[0].logprobs
            found.append((prompt, tokens, [step[token].logprob for token, step in zip(tokens, steps, strict=True)]))
    if settings.get("worker_cls") == WORKER:
        return found, min(llm.collective_rpc("count_replays"))
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    from vllm.distributed import get_world_group

    get_world_group().barrier()
    return found, len(replays)


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}),
        (4, {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
        (2, {"data_parallel_size": 2}),
        (4, {"data_parallel_size": 2, "tensor_parallel_size": 2}),
        (1, {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp", "worker_cls": WORKER}),
    ],
    ids=["tp2", "ep4", "dp2", "dp2-tp2", "pp2"],
)
def test_the_engine_follows_one_rank_and_replays_cuda_graphs(tmp_path, size, settings):
    folder = one_card.write_config(tmp_path / "model")
    results = one_card.run(size, tmp_path, served, folder, settings, **ENVIRONMENT)
    found = [request for requests, _ in results for request in requests]
    assert {tuple(prompt) for prompt, *_ in found} == set(map(tuple, one_card.PROMPTS))
    one_card.assert_follows_one_rank(folder, *map(list, zip(*found)))
    assert min(replays for _, replays in results) >= 16, results
