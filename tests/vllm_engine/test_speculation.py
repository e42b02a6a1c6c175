"""vLLM's speculative decoding gives the tokens of plain decoding, and its drafts are those of `generate`."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.benchmarks.vllm_race import checkpoint
from dsa_compile.benchmarks.vllm_race.setups import Setup
from dsa_compile.model.families.deepseek.config import PRESETS
from tests.vllm_engine import drafters

NEW, DRAFTS = 24, 3
_ids = torch.randint(2, 512, (4, 110), generator=torch.Generator().manual_seed(3)).tolist()
PROMPTS = [ids[:n] for ids, n in zip(_ids, (110, 55, 20, 1))]  # in chunks, over a page's edge, and around index_topk


def written(folder, monkeypatch, **changes):
    """The head leans to the next token id, but so little that some drafts hold and some do not."""
    monkeypatch.setattr(checkpoint, "SUCCESSOR", 4.5)
    checkpoint.write(folder, dataclasses.replace(PRESETS["tiny"], num_hidden_layers=2, **changes))
    return dsa_compile.load_model(folder, dtype=torch.float32, mtp="hc_mult" not in changes)


def by_step(llm, prompts):
    """For each prompt, the tokens that each step gave it."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    params = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    engine, steps = llm.llm_engine, [[] for _ in prompts]
    for i, prompt in enumerate(prompts):
        engine.add_request(str(i), {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            steps[int(output.request_id)].append(list(output.outputs[0].token_ids))
    return steps


def generated(model, prompts, new=NEW, **settings):
    return dsa_compile.generate(model, prompts, max_new_tokens=new, ignore_eos=True, backend="eager", **settings)


GLM = {"model_type": "glm_moe_dsa", "yarn": None, "index_topk_freq": 2, "index_skip_topk_offset": 1}
GLM |= {"indexer_rope_interleave": True, "index_share_for_mtp_iteration": True}
FAMILIES = {"deepseek": {}, "glm-sharing-the-top-k": GLM, "dense": {"model_type": "deepseek_v3", "index_topk": 0}}


@pytest.mark.parametrize("family", FAMILIES)
def test_mtp(start, rewriting, tmp_path, monkeypatch, family):
    model = written(tmp_path, monkeypatch, **FAMILIES[family])
    llm = start(tmp_path, speculative_config={"method": "mtp", "num_speculative_tokens": DRAFTS})
    compiled, steps = len(rewriting.graphs), by_step(llm, PROMPTS)
    assert len(rewriting.graphs) == compiled, "a request waited for the compiler"
    assert [[token for step in each for token in step] for each in steps] == generated(model, PROMPTS).tokens
    assert {len(step) for each in steps for step in each[1:-1]} == {1, 2, 3, 4}
    for prompt, each in zip(PROMPTS, steps):
        held = [len(step) - 1 for step in each[1:-1]]  # the last step may be cut short
        want = generated(model, [prompt], 1 + sum(held) + len(held), mtp=DRAFTS).acceptance_rate
        assert sum(held) / (DRAFTS * len(held)) == pytest.approx(want)


HY4 = {
    "model_type": "hy_v4",
    "hc_mult": 4,
    "gated_mla": True,
    "learnable_sink": True,
    "swiglu_limit": 1.0,
    "yarn": None,
}


@pytest.mark.parametrize(
    ("family", "method"),
    [({}, {"method": "suffix"}), (HY4, {"method": "ngram", "prompt_lookup_max": 2})],
    ids=["deepseek-suffix", "hy4-ngram"],
)
def test_drafts_that_need_no_model(start, tmp_path, monkeypatch, family, method):
    model = written(tmp_path, monkeypatch, **family)
    prompts = [[*range(100, 140), *range(100, 104)], PROMPTS[1]]  # the model often goes on counting
    llm = start(tmp_path, speculative_config=method | {"num_speculative_tokens": 2})
    steps = by_step(llm, prompts)
    assert [[token for step in each for token in step] for each in steps] == generated(model, prompts).tokens
    assert max(map(len, steps[0])) > 1


def check_eagle3(start, folder):
    checkpoint.write(target := folder / "target", Setup("tiny", 2, 1).config)
    drafter = drafters.write_counting(folder / "drafter", target)
    eagle3 = {"method": "eagle3", "model": str(drafter), "num_speculative_tokens": 2}
    steps = by_step(start(target, speculative_config=eagle3), [list(range(50, 120)), [200]])
    tokens = [[token for step in each for token in step] for each in steps]
    assert tokens == [list(range(first, first + NEW)) for first in (120, 201)]
    assert {len(step) for each in steps for step in each[1:-1]} == {2}  # its first draft holds, and its second does not


def test_an_eagle3_drafter_reads_our_layers_and_its_drafts_hold(start, tmp_path, monkeypatch):
    drafters.stand_in_for_cpu_kernels(monkeypatch)
    check_eagle3(start, tmp_path)


@pytest.mark.gpu
def test_an_eagle3_drafter_on_vllms_attention_in_cuda_graphs(start_on_gpu, tmp_path):
    check_eagle3(start_on_gpu, tmp_path)
