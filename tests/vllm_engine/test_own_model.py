"""A user's own class in vLLM: with every kind of cache, and as the examples have it."""

import pytest
import torch

from tests.vllm_engine import documented, own_models

NEW = 10
_ids = torch.randint(11, (5, 200), generator=torch.Generator().manual_seed(0)).tolist()
LONG = _ids[4]
PROMPTS = [ids[:n] for ids, n in zip(_ids, (1, 15, 47, 70))]
LLAMA = {"dsa": {"model_class": f"{documented.ROOT}/examples/llama.py:Llama"}}


def answers(llm, prompts):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True, logprobs=0)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def assert_follows(logprobs_of, requests, tolerance=1e-4):
    """Each token is the likeliest that the model finds for the whole text, and has its log-probability."""
    for request in requests:
        prompt, answer = request.prompt_token_ids, request.outputs[0]
        tokens = list(answer.token_ids)
        want = logprobs_of(prompt + tokens)[len(prompt) - 1 : -1]
        got = [step[token].logprob for token, step in zip(tokens, answer.logprobs, strict=True)]
        assert got == pytest.approx(want[range(NEW), tokens].tolist(), abs=tolerance)
        assert got == pytest.approx(want.amax(-1).tolist(), abs=tolerance)


def check_four_kinds(llm, model, hit):
    """Prefill in chunks, beside other requests, and then prompts that go on from cached states, windows and groups."""
    assert_follows(model.whole, answers(llm, [*PROMPTS, LONG[:150]]))
    again = answers(llm, [LONG[:150], LONG[:150] + PROMPTS[1]])
    assert [request.num_cached_tokens for request in again] == [hit, hit]
    assert_follows(model.whole, again)


@pytest.mark.parametrize(
    ("scale", "drafts", "hit"), [(1, 0, 144), (2, 3, 96)], ids=["a-page-a-block", "longer-blocks-and-drafts"]
)
def test_every_kind_of_cache_with_a_shared_prefix(start, rewriting, tmp_path, monkeypatch, scale, drafts, hit):
    monkeypatch.delenv("VLLM_PLUGINS")  # the key alone switches the plugin on
    monkeypatch.setattr("dsa_compile.serving.vllm.blocks.SCALES", (scale,))
    model = own_models.write_four_kinds(tmp_path)
    ngram = {"method": "ngram", "prompt_lookup_max": 2, "prompt_lookup_min": 1, "num_speculative_tokens": drafts}
    llm = start(
        tmp_path,
        additional_config=own_models.named("FourKinds"),
        block_size=16,
        num_gpu_blocks_override=64,  # so few that blocks pass from one table to another
        speculative_config=ngram if drafts else None,
    )
    compiled = len(rewriting.graphs)
    check_four_kinds(llm, model, hit)
    assert len(rewriting.graphs) == compiled, "a request waited for the compiler"


@pytest.mark.gpu
def test_every_kind_of_cache_in_cuda_graphs(start_on_gpu, tmp_path):
    model = own_models.write_four_kinds(tmp_path)
    llm = start_on_gpu(tmp_path, additional_config=own_models.named("FourKinds"), block_size=16, dtype="float32")
    check_four_kinds(llm, model, 144)


def logprobs_by(reference):
    return torch.no_grad()(lambda tokens: reference(torch.tensor([tokens])).logits[0].log_softmax(-1))


def test_the_llama_example_on_two_ranks_follows_transformers(start, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    reference = own_models.write_llama(tmp_path)
    worker = "tests.vllm_engine.cpu_worker.WithoutInductor"
    llm = start(tmp_path, additional_config=LLAMA, tensor_parallel_size=2, worker_cls=worker)
    assert_follows(logprobs_by(reference), answers(llm, [*PROMPTS, LONG[:150]]), 1e-3)
    (again,) = answers(llm, [LONG[:140]])
    assert again.num_cached_tokens == 128
    assert_follows(logprobs_by(reference), [again], 1e-3)


@pytest.mark.gpu
def test_the_llama_example_in_cuda_graphs_follows_transformers(start_on_gpu, tmp_path):
    reference = own_models.write_llama(tmp_path)
    llm = start_on_gpu(tmp_path, additional_config=LLAMA, dtype="float16")
    assert_follows(logprobs_by(reference), answers(llm, [*PROMPTS, LONG[:150]]), 0.1)
