"""The two examples that define a model: they load real checkpoints, give transformers' tokens, and fuse."""

import functools
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

from dsa_compile import DsaError, generate, load_model
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.serving.explain import explain_layers
from tests import checkpoints
from tests.helpers import Rewriting, in_runner
from tests.serving.test_ranks import ON_CPU

EXAMPLES = Path(__file__).parents[1] / "examples"
LLAMA, CAPPED = f"{EXAMPLES}/llama.py:Llama", f"{EXAMPLES}/own_dsa_model.py:CappedModel"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"vocab_size": 200, "hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    return model.generate(ids, do_sample=False, min_new_tokens=count, max_new_tokens=count)[0, len(prompt) :].tolist()


def write_llama(folder, **settings):
    config = transformers.LlamaConfig(**SMALL, initializer_range=0.1, eos_token_id=None, **settings)
    model = transformers.LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


def plan_of(model, tokens):
    report = explain_layers(model, {"target": "sm90"}, tokens).to_dict()
    return [launch["symbol"] for launch in report["launches"]], [entry["op"] for entry in report["left_to_inductor"]]


def test_smollm_gives_the_tokens_of_transformers():
    texts = "The capital of France is", "def fibonacci(n):\n    if n < 2:\n"
    prompts = transformers.AutoTokenizer.from_pretrained(SMOLLM)(list(texts))["input_ids"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model = load_model(SMOLLM, model_class=LLAMA, dtype=torch.float32)
    with in_runner(rewriting := Rewriting()):
        ours = generate(model, prompts, max_new_tokens=6)
    assert ours.tokens == [greedy(theirs, prompt, 6) for prompt in prompts]
    assert set(rewriting.ops) == {"cache_write", "paged_attention"}


def test_llama_with_scaled_rope_biases_and_a_head_of_its_own(tmp_path):
    theirs = write_llama(tmp_path, rope_parameters=LLAMA_3, attention_bias=True, mlp_bias=True)
    prompt = checkpoints.PROMPTS[0]
    ours = generate(load_model(tmp_path, model_class=LLAMA), [prompt], prompt_logprobs=True, backend="eager")
    logprobs = theirs(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    wanted = logprobs.gather(1, torch.tensor(prompt)[1:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(ours.prompt_logprobs[0]), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "linear"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"model_type": "granite"}, "model_type"),
    ],
)
def test_llama_refuses_what_it_lacks(tmp_path, setting, named):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | setting))
    with pytest.raises(DsaError, match=named):
        load_model(tmp_path, model_class=LLAMA, random_weights=True)


def test_a_small_llama_decodes_on_our_kernels_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    model = Source.open(tmp_path, model_class=LLAMA, random=True).plan(torch.bfloat16, layers=1)
    launches, left = plan_of(model, 1)
    assert len(launches) == 10 and left == []
    assert {"mm", "linear"} <= set(plan_of(model, 300)[1])  # a prefill's GEMMs stay with cuBLAS


def test_llama_on_the_gpus_kernels(tmp_path, device):
    write_llama(tmp_path)
    model, prompt = load_model(tmp_path, model_class=LLAMA, dtype=torch.bfloat16, device=device, layers=1), [3, 9, 4]
    wanted = generate(model, [prompt], max_new_tokens=1, prompt_logprobs=True, backend="eager")
    with in_runner(rewriting := Rewriting(target="sm90")):
        got = generate(model, [prompt], max_new_tokens=1, prompt_logprobs=True)
    assert rewriting.applied("plain_gemms") == 4
    assert got.prompt_logprobs[0] == pytest.approx(wanted.prompt_logprobs[0], abs=0.05)


def test_the_dsa_model_loads_fp8(folders, tmp_path):
    stored = checkpoints.quantized(folders["deepseek"], tmp_path, "fp8_block")
    models = [load_model(folder, model_class=CAPPED, dtype=torch.float32) for folder in stored]
    assert models[0].model.layers[0].self_attn.q_a_proj.weight_packed.dtype == torch.float8_e4m3fn
    packed, plain = (generate(model, checkpoints.PROMPTS[2:], max_new_tokens=3, backend="eager") for model in models)
    assert packed.tokens == plain.tokens and packed.logprobs[0] == pytest.approx(plain.logprobs[0], abs=1e-4)


def test_the_dsa_model_is_deepseek_but_for_its_cap(folders, monkeypatch):
    model_class = runpy.run_path(str(EXAMPLES / "own_dsa_model.py"))["CappedModel"]
    model, prompts = load_model(folders["deepseek"], model_class=model_class), checkpoints.PROMPTS[1:]

    def scores(model, **how):
        return torch.tensor(generate(model, prompts, max_new_tokens=1, prompt_logprobs=True, **how).prompt_logprobs[0])

    uncapped = scores(load_model(folders["deepseek"]), backend="eager")
    monkeypatch.setitem(model_class.__init__.__globals__, "SOFT_CAP", 1e4)
    torch.testing.assert_close(scores(model, backend="eager"), uncapped, atol=1e-3, rtol=1e-3)
    monkeypatch.setitem(model_class.__init__.__globals__, "SOFT_CAP", 1.0)
    capped = scores(model, backend="eager")
    assert (capped - uncapped).abs().max() > 0.05
    with in_runner(rewriting := Rewriting()):
        torch.testing.assert_close(scores(model), capped, atol=1e-3, rtol=1e-3)
    assert {"indexer", "sparse_mla", "moe"} <= set(rewriting.ops)


def test_the_dsa_model_has_the_launches_of_deepseek(tmp_path):
    config = {"model_type": "deepseek_v32", "first_k_dense_replace": 0, "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sources = (Source.open(tmp_path, "fp8_block", model_class=name, random=True) for name in (CAPPED, None))
    own, deepseek = (plan_of(source.plan(layers=1), 1) for source in sources)
    assert own == deepseek and own[1] == []


def largest_change_on_ranks(models, ranks):
    def logprobs(folder, model_class, parallel):
        model = load_model(folder, model_class=model_class, parallel=parallel)
        return torch.tensor(generate(model, checkpoints.PROMPTS[1:], max_new_tokens=2, backend="eager").logprobs)

    return max(float((logprobs(*model, "tensor") - logprobs(*model, None)).abs().max()) for model in models)


@pytest.mark.skipif(sys.platform != "linux", reason="the test names Linux's loopback interface")
def test_both_run_on_two_ranks(monkeypatch, folders, tmp_path):
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    write_llama(tmp_path, attention_bias=True)
    models = (tmp_path, LLAMA), (folders["deepseek"], CAPPED)
    assert run_on_ranks(functools.partial(largest_change_on_ranks, models), 2) < 1e-4
