"""DeepSeek-V4.1 with vLLM's method "dspark": shared rows, n-grams, and a drafter that proposes a block at once."""

import dataclasses
from types import SimpleNamespace

import pytest

import dsa_compile
from dsa_compile.benchmarks.vllm_race import checkpoint
from dsa_compile.model.families.deepseek_v41.config import TINY
from tests.checkpoints import PROMPTS
from tests.helpers import in_runner
from tests.model import whole_v41
from tests.vllm_engine.resolving import configured
from tests.vllm_engine.test_speculation import NEW, by_step, generated

DSPARK = {"method": "dspark", "num_speculative_tokens": 3}
SIZES = whole_v41.SIZES | whole_v41.TWO_LAYERS


def joined(steps):
    return [token for step in steps for token in step]


@pytest.fixture
def rewriting():
    """Dynamo traces, and the passes, which other tests hold to this model, are spared."""
    graphs = []
    with in_runner(lambda graph, *_, **__: graphs.append(graph) or graph.forward):
        yield SimpleNamespace(graphs=graphs)


@pytest.fixture
def folder(tmp_path):
    return whole_v41.write(tmp_path, whole_v41.random_tensors(SIZES), SIZES)


def test_tokens_and_drafts_are_right_after_rejections_prefix_hits_and_preemptions(
    start, rewriting, folder, monkeypatch
):
    from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

    want = generated(dsa_compile.load_model(folder), PROMPTS, NEW + 2).tokens
    llm = start(folder, block_size=16, speculative_config=DSPARK, enable_prefix_caching=True)
    compiled, scheduler = len(rewriting.graphs), llm.llm_engine.engine_core.engine_core.scheduler
    text, blocks, propose = PROMPTS[0] + want[0], {}, DSparkSpeculator.propose

    def noting(speculator, *args, **kwargs):
        """Random weights rarely agree, so some blocks are given a right first draft."""
        drafts, position = propose(speculator, *args, **kwargs), int(speculator.input_buffers.positions[0])
        blocks[position] = drafts[0].tolist()
        if position % 3 == 0 and position + 1 < len(text):
            drafts[0, 0] = text[position + 1]
        return drafts

    with monkeypatch.context() as patch:
        patch.setattr(DSparkSpeculator, "propose", noting)
        (steps,) = by_step(llm, PROMPTS[:1])
    assert joined(steps) == want[0][:NEW] and {1, 2} <= set(map(len, steps))
    oracle = whole_v41.Whole(whole_v41.random_tensors(SIZES), SIZES)
    for position in [position for position in blocks if position >= len(PROMPTS[0])][:6]:
        assert blocks[position] == oracle.drafts(text[: position + 1], 3)[1]

    hits, engine, step = [], llm.llm_engine, llm.llm_engine.step

    def step_and_preempt():
        outputs = step()
        hits.extend(output.num_cached_tokens for output in outputs)
        if len(scheduler.running) == 3 and 12 <= len(hits) < 15:
            assert engine.reset_prefix_cache(reset_running_requests=True)
            hits.extend([-1] * 3)
        return outputs

    monkeypatch.setattr(engine, "step", step_and_preempt)
    assert list(map(joined, by_step(llm, PROMPTS))) == [tokens[:NEW] for tokens in want]
    assert max(hits) >= 32 and -1 in hits
    assert len(rewriting.graphs) == compiled, "a request waited for the compiler"

    from PIL import Image

    with pytest.raises(ValueError, match="text-only models"):
        llm.generate({"prompt_token_ids": [2, 3], "multi_modal_data": {"image": Image.new("RGB", (8, 8))}})


def test_vllm_still_encodes_its_chats(folder):
    assert configured(folder).model_config.tokenizer_mode == "deepseek_v41"


@pytest.mark.gpu
def test_in_cuda_graphs_its_drafts_hold_and_its_log_probabilities_are_the_plain_ones(start_on_gpu, tmp_path):
    """The race's checkpoint counts upwards, and so does its drafter."""
    from vllm import SamplingParams

    layers = {"num_hidden_layers": 2, "compress_ratios": (2, 2), "kv_source_layer_ids": (0,), "engram_layer_ids": (0,)}
    layers |= {"index_source_layer_ids": (0,), "candidate_source_layer_id": 0, "dspark_target_layer_ids": (0, 1)}
    checkpoint.write(tmp_path, dataclasses.replace(TINY, **layers, index_topk=128, candidate_topk_blocks=32))
    llm, prompts = start_on_gpu(tmp_path, speculative_config=DSPARK), [list(range(50, 200)), [300]]
    steps = by_step(llm, prompts)
    assert list(map(joined, steps)) == [list(range(first, first + NEW)) for first in (200, 301)]
    assert {len(step) for each in steps for step in each[1:-1]} == {4}

    sampling = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True, logprobs=0)
    (done,) = llm.generate([{"prompt_token_ids": prompts[0]}], sampling, use_tqdm=False)
    got = [found[token].logprob for token, found in zip(done.outputs[0].token_ids, done.outputs[0].logprobs)]
    (want,) = generated(dsa_compile.load_model(tmp_path, device="cuda"), prompts[:1]).logprobs
    assert done.num_cached_tokens > 0 and got == pytest.approx(want, rel=0.4, abs=0.02)
