"""What a CPU engine lacks: weights that change under captured CUDA graphs, sleep, and cache offloading."""

import pytest
import torch

from dsa_compile.benchmarks.vllm_race import checkpoint
from dsa_compile.benchmarks.vllm_race.setups import Setup
from tests.vllm_engine.test_weights import reload, served

pytestmark = pytest.mark.gpu


def test_dummy_weights_then_real_ones_survive_sleep_and_offloading(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from vllm import LLM, SamplingParams

    checkpoint.write(folder := tmp_path / "model", Setup("tiny", 2, 1).config)
    sizes = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 256, "kv_cache_memory_bytes": 64 << 20}
    llm = LLM(
        str(folder),
        load_format="dummy",
        enable_sleep_mode=True,
        kv_offloading_size=0.1,
        skip_tokenizer_init=True,
        gpu_memory_utilization=0.02,
        **sizes,
    )
    with torch.compiler.set_stance("fail_on_recompile"):
        dummy = served(llm)
        reload(llm, weights_path=str(folder))
        assert (real := served(llm)) != dummy
        llm.sleep(1)
        llm.wake_up()
        assert served(llm) == real
        llm.sleep(2)
        llm.wake_up()
        reload(llm)
        assert served(llm) == real

        prompt = {"prompt_token_ids": torch.randint(2, 500, (200,)).tolist()}
        scores = []
        for _ in range(3):  # computed, from the GPU's prefix cache, and from the host's copy
            (done,) = llm.generate([prompt], SamplingParams(max_tokens=8, temperature=0, logprobs=0), use_tqdm=False)
            scores.append((done.num_cached_tokens, done.outputs[0].cumulative_logprob))
            if len(scores) == 2:
                assert llm.reset_prefix_cache()
        assert scores[0][0] == 0 and scores[1][0] == 192 and scores[2] == scores[1]


def test_with_batch_invariance_a_request_scores_the_same_alone_and_in_company(start_on_gpu, monkeypatch, tmp_path):
    from vllm import SamplingParams

    checkpoint.write(tmp_path, Setup("tiny", 2, 1).config)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # vLLM patches torch's ops for the life of its process
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    llm = start_on_gpu(tmp_path, enable_prefix_caching=False)
    ids = torch.randint(2, 500, (3, 100), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [{"prompt_token_ids": row[:length]} for row, length in zip(ids, (29, 7, 100))]
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)
    alone, together = (llm.generate(some, params, use_tqdm=False)[-1].outputs[0] for some in (prompts[2:], prompts))
    assert alone.cumulative_logprob == together.cumulative_logprob
