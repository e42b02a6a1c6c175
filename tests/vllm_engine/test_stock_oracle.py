"""transformers has no DeepSeek-V4.1, so our plain model is held to vLLM's own, at one rank's widths."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.benchmarks.vllm_race import checkpoint
from dsa_compile.benchmarks.vllm_race.logprobs import planted
from dsa_compile.benchmarks.vllm_race.setups import Setup

pytestmark = pytest.mark.gpu
SETUP = Setup("deepseek-v4.1-flash", layers=5, tp=8)
PROMPT_TOKENS, NEW = 2000, 24
STOCK = {
    "kv_cache_dtype": "fp8",  # on Hopper it has no other
    "swa_bounded_replay": False,  # an approximation
    "language_model_only": True,
    "engram_config": {"cpu_offload": False},
    "enforce_eager": True,
    "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False},
    "max_model_len": 4096,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 1,
    "kv_cache_memory_bytes": 1 << 30,
}


def scored_by_vllm(llm, prompt):
    """The prompt with its answer, and the log-probabilities of all its tokens but the first."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True, prompt_logprobs=0, logprobs=0)
    (done,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    text, found = prompt + list(done.outputs[0].token_ids), done.prompt_logprobs[1:] + done.outputs[0].logprobs
    return text, torch.tensor([scores[token].logprob for token, scores in zip(text[1:], found, strict=True)])


def scored(model, text, **settings):
    """Chunks end inside groups of two tokens."""
    settings |= {"max_new_tokens": 1, "prompt_logprobs": True, "prefill_chunk": 31, "backend": "eager"}
    return torch.tensor(dsa_compile.generate(model, [text], **settings).prompt_logprobs[0][1 - len(text) :])


def test_v41_is_close_to_vllms_own_model_and_a_fault_is_not(start_on_gpu, tmp_path, monkeypatch):
    """The prompt is past the window and the top-k, and has twice as many blocks as are candidates."""
    monkeypatch.setenv("VLLM_PLUGINS", "")
    config = dataclasses.replace(SETUP.config, candidate_topk_blocks=128)
    checkpoint.write(tmp_path, config)
    llm = start_on_gpu(tmp_path, **STOCK)
    assert llm.apply_model(lambda model: type(model).__module__)[0].startswith("vllm.")
    text, theirs = scored_by_vllm(llm, torch.randint(3, config.vocab_size, (PROMPT_TOKENS,)).tolist())

    def gap(name, ours, others=theirs):
        mean = float((ours - others)[PROMPT_TOKENS // 2 :].abs().mean())
        print(f"{name}: {mean:.4f}")
        return mean

    model = dsa_compile.load_model(tmp_path, dtype=torch.float32, device="cuda")
    exact = scored(model, text)
    ours, faults = gap("float32 to vLLM", exact), []
    for name, fault in SETUP.family.faults.items():
        with planted(model, *fault):
            faults.append(gap(name, scored(model, text)))
    rounded = scored(model.to(torch.bfloat16), text, kv_cache="fp8")
    gap("for scale, float32 to bfloat16 on the FP8 cache", exact, rounded)
    assert ours < 0.025 and min(faults) > 2.5 * ours  # vLLM also rounds its experts' inputs to FP8
