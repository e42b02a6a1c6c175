"""Real engines, with SGLang's scheduler and radix cache, give the tokens of `generate`."""

import json
from pathlib import Path

import pytest
import torch

from tests import checkpoints
from tests.sglang_engine.conftest import GREEDY, PROMPTS, generated, served
from tests.vllm_engine.own_models import write_llama

LLAMA = f"{Path(__file__).parents[2]}/examples/llama.py:Llama"


def test_concurrent_requests_with_shared_prefixes(start, rewriting, folders, tmp_path):
    folder, _ = checkpoints.quantized(folders["deepseek"], tmp_path / "model", "fp8_block")
    want = generated(folder)
    with start(folder, dtype="float32") as engine:
        graphs = rewriting.count.value
        assert served(engine) == want.tokens

        again = engine.generate(input_ids=PROMPTS[3], sampling_params=GREEDY, return_logprob=True)
        assert again["meta_info"]["cached_tokens"] == 128 and again["output_ids"] == want.tokens[3]
        logprobs = [logprob for logprob, *_ in again["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(want.logprobs[3], abs=1e-3)

        whole = PROMPTS[3] + want.tokens[3]
        scored = engine.generate(input_ids=whole, sampling_params=GREEDY, return_logprob=True, logprob_start_len=0)
        logprobs = [logprob for logprob, *_ in scored["meta_info"]["input_token_logprobs"][len(PROMPTS[3]) :]]
        assert logprobs == pytest.approx(want.logprobs[3], abs=1e-3)
        assert rewriting.count.value == graphs > 0, "a request waited for the compiler"


@pytest.mark.parametrize(
    ("family", "settings"),
    [("glm", {"enable_mixed_chunk": True}), ("deepseek", {"ep_size": 2, "page_size": 32})],
    ids=["tensor", "expert"],
)
def test_two_ranks(start, folders, monkeypatch, family, settings):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")  # or SGLang wants a NUMA node for each rank
    with start(folders[family], dtype="float32", tp_size=2, **settings) as engine:
        assert served(engine) == generated(folders[family]).tokens


def test_a_model_of_ones_own_in_a_pool_that_fills_up(start, tmp_path):
    """Five pages hold one or two requests, so pages are evicted and used again."""
    write_llama(tmp_path)
    settings = {"model_loader_extra_config": json.dumps({"model_class": LLAMA}), "max_total_tokens": 320}
    with start(tmp_path, dtype="float32", **settings) as engine:
        assert served(engine) == generated(tmp_path, model_class=LLAMA).tokens


def test_the_fp8_cache_with_no_radix_cache(start, folders, monkeypatch):
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.mem_cache import kv_cache_configurator

    # On a CPU, SGLang allows FP8 only to its own kernels for AMX.
    monkeypatch.setattr(kv_cache_configurator, "cpu_has_amx_support", lambda: True)
    monkeypatch.setattr(kv_cache_configurator, "attention_backends", lambda: ("intel_amx", "intel_amx"))
    options = {"batch_invariant": True}  # in 16 bits, a token would depend on what else is in its step
    folder = folders["deepseek"]
    want = generated(folder, torch.bfloat16, kv_cache="fp8", backend="dsa", options=options)
    settings = {"kv_cache_dtype": "fp8_e4m3", "model_loader_extra_config": json.dumps(options)}
    with start(folder, dtype="bfloat16", disable_radix_cache=True, **settings) as engine:
        embedded = GenerateReqInput(input_embeds=[[0.0] * 160], sampling_params=GREEDY)  # SGLang now allows these
        with pytest.raises(ValueError, match="cannot have input_embeds"):
            engine.loop.run_until_complete(anext(engine.tokenizer_manager.generate_request(embedded, None)))
        answers = engine.generate(input_ids=PROMPTS, sampling_params=GREEDY, return_logprob=True)
    assert [answer["output_ids"] for answer in answers] == want.tokens
    logprobs = [[logprob for logprob, *_ in answer["meta_info"]["output_token_logprobs"]] for answer in answers]
    torch.testing.assert_close(logprobs, want.logprobs, atol=1e-4, rtol=0)


def test_weight_updates(start, rewriting, folders, tmp_path):
    folder, tensors = folders["deepseek"], checkpoints.tensors_of(folders["deepseek"])
    changed = {name: tensor.flip(0) for name, tensor in tensors.items() if "o_proj" in name or "gate.weight" in name}
    other = checkpoints.variant(folder, tmp_path / "other", tensors | changed)
    before, after = generated(folder).tokens, generated(other).tokens
    with start(folder, dtype="float32", load_format="dummy") as engine:
        graphs = rewriting.count.value
        assert served(engine) != before != after
        assert engine.update_weights_from_disk(str(folder))[0]
        assert served(engine) == before

        is_done, message, *_ = engine.update_weights_from_disk(str(folders["glm"]))
        assert not is_done and "differs from the model being served" in message
        engine.begin_weight_update()
        is_done, message = engine.update_weights_from_tensor([("model.no_such.weight", torch.ones(2))])
        assert not is_done and "no_such" in message
        assert not engine.end_weight_update()[0]
        assert served(engine) == before

        engine.begin_weight_update()
        for pair in changed.items():
            assert engine.update_weights_from_tensor([pair])[0]
        assert engine.end_weight_update()[0]
        assert served(engine) == after
        assert rewriting.count.value == graphs
