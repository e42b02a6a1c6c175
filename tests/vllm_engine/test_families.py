"""The families whose caches, configs or drafters are unlike DeepSeek-V3's."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.backends.targets import default_device
from dsa_compile.benchmarks.vllm_race import checkpoint
from dsa_compile.model.registry import PRESETS
from tests.model.test_kimi import published  # noqa: F401
from tests.vllm_engine.test_weights import generated, served

NEW = 16
DENSE = dataclasses.replace(PRESETS["tiny"].config, model_type="deepseek_v3", index_topk=0, num_hidden_layers=2)
# By name: the config, its format, and how it drafts.
FAMILIES = {
    "v4": (*PRESETS["tiny-v4"], "mtp"),
    "v4.1": (*PRESETS["tiny-v4.1"], "dspark"),
    "glm-flash": (*PRESETS["tiny-glm-flash"], "mtp"),
    "kimi-k2.5": (dataclasses.replace(DENSE, model_type="kimi_k25"), "int4", None),
    "moonlight": (dataclasses.replace(DENSE, q_lora_rank=None), "bf16", None),
}


def served_with_a_preemption(llm, prompts):
    """Each prompt's tokens and their log-probabilities, and how many tokens the steps gave.

    While all requests decode, the pool once seems to be empty, so the last of them has to give up its blocks.
    """
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine, scheduler = llm.llm_engine, llm.llm_engine.engine_core.engine_core.scheduler
    manager, has_preempted = scheduler.kv_cache_manager, False
    params = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True, logprobs=0)
    params.output_kind = RequestOutputKind.DELTA
    for i, prompt in enumerate(prompts):
        engine.add_request(str(i), {"prompt_token_ids": prompt}, params)
    tokens, logprobs, step_sizes = [[] for _ in prompts], [[] for _ in prompts], set()

    def refuse_once(*args, **kwargs):
        del manager.allocate_slots

    while engine.has_unfinished_requests():
        for output in engine.step():
            i, new = int(output.request_id), output.outputs[0]
            tokens[i] += new.token_ids
            logprobs[i] += [found[token].logprob for token, found in zip(new.token_ids, new.logprobs)]
            step_sizes.add(len(new.token_ids))
        has_preempted |= any(request.num_preemptions for request in scheduler.requests.values())
        if len(tokens[-1]) > 3 and not has_preempted:
            manager.allocate_slots = refuse_once
    assert has_preempted
    return tokens, logprobs, step_sizes


def check_family(start, folder, monkeypatch, family, longest, gap_limits, **settings):
    """The plain model scores the engine's tokens, so a near tie that rounding turns the other way does no harm."""
    from vllm import SamplingParams

    config, format, method = FAMILIES[family]
    monkeypatch.setattr(checkpoint, "SUCCESSOR", 4.5)  # some drafts hold, and some do not
    checkpoint.write(folder, dataclasses.replace(config, max_position_embeddings=8192), format)
    ids = torch.randint(2, 512, (2, longest), generator=torch.Generator().manual_seed(3)).tolist()
    prompts = [ids[0][:20], ids[1]]
    drafts = {"method": method, "num_speculative_tokens": 2} if method else None
    llm = start(folder, enable_prefix_caching=True, speculative_config=drafts, **settings)
    tokens, logprobs, step_sizes = served_with_a_preemption(llm, prompts)
    assert step_sizes > {1} if method else step_sizes == {1}

    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
    (again,) = llm.generate({"prompt_token_ids": prompts[-1]}, params, use_tqdm=False)
    assert again.num_cached_tokens
    tokens.append(list(again.outputs[0].token_ids))
    logprobs.append([found[token].logprob for token, found in zip(tokens[-1], again.outputs[0].logprobs)])

    model = dsa_compile.load_model(folder, dtype=torch.float32, device=default_device())
    texts = [prompt + answer for prompt, answer in zip([*prompts, prompts[-1]], tokens)]
    scored = dsa_compile.generate(model, texts, max_new_tokens=1, prompt_logprobs=True, backend="eager")
    want = [score for answer, scores in zip(tokens, scored.prompt_logprobs) for score in scores[-len(answer) :]]
    gaps = (torch.tensor([score for scores in logprobs for score in scores]) - torch.tensor(want)).abs()
    print(f"{family}: the largest gap is {gaps.max():.4f}, and the mean {gaps.mean():.4f}")
    assert gaps.max() < gap_limits[0] and gaps.mean() < gap_limits[1], gaps
    return model, prompts, tokens[:-1]


@pytest.mark.parametrize(("family", "page_size"), [("v4", 4), ("glm-flash", 16)])
def test_rejected_drafts_preemption_and_the_prefix_cache_leave_the_caches_right(
    start, tmp_path, monkeypatch, family, page_size
):
    from vllm.platforms.cpu import CpuPlatform

    def keep_page_size(config, update=CpuPlatform.check_and_update_config):
        update(config)
        config.cache_config.block_size = page_size  # vLLM's own V4 needs 256 on a CPU

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_page_size))
    monkeypatch.setattr("dsa_compile.serving.runner.compiled", lambda function, *_: function)
    model, prompts, tokens = check_family(start, tmp_path, monkeypatch, family, 139, (1e-3, 1e-4), block_size=page_size)
    assert tokens == dsa_compile.generate(model, prompts, max_new_tokens=NEW, ignore_eos=True, backend="eager").tokens


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_in_cuda_graphs_and_16_bits(start_on_gpu, tmp_path, monkeypatch, family):
    """A hit in the prefix cache takes up to two blocks of 2,048 tokens."""
    sizes = {"max_model_len": 4608, "kv_cache_memory_bytes": 512 << 20}
    check_family(start_on_gpu, tmp_path, monkeypatch, family, 4150, (0.3, 0.06), **sizes)


@pytest.mark.gpu
def test_the_same_in_graphs_that_prune(start_on_gpu, tmp_path, monkeypatch):
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    from dsa_compile.serving.vllm.pruned_steps import PrunedGraph

    replayed, run = set(), ModelCudaGraphManager.run_fullgraph
    monkeypatch.setattr(
        ModelCudaGraphManager, "run_fullgraph", lambda self, graph: replayed.add(type(graph)) or run(self, graph)
    )
    sizes = {"max_model_len": 4608, "kv_cache_memory_bytes": 512 << 20, "max_num_batched_tokens": 2048}
    sizes["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": [8, 128, 2048]}
    check_family(start_on_gpu, tmp_path, monkeypatch, "v4.1", 4000, (0.3, 0.06), **sizes)
    assert PrunedGraph in replayed


def test_kimi_k25_serves_text_and_refuses_an_image(start, published):  # noqa: F811
    from PIL import Image

    _, folder = published
    llm = start(folder)
    assert served(llm) == generated(folder)
    with pytest.raises(ValueError, match="text-only models"):
        llm.generate({"prompt_token_ids": [2, 3], "multi_modal_data": {"image": Image.new("RGB", (8, 8))}})
