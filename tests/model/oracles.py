"""Hold `generate` to a transformers model, which reads each whole text once and with no cache."""

import functools
import os
from unittest import mock

import pytest
import torch

import dsa_compile
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.sharding import MODES, shard
from tests.checkpoints import PROMPTS
from tests.serving.test_ranks import ON_CPU


def with_random_weights(model):
    """At sizes that let every weight matter, which transformers' own zeros and ones do not."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            spread = 0.2 if tensor.ndim == 1 else 1 if "embed" in name else tensor.shape[-1] ** -0.5
            tensor.normal_(float(tensor.ndim == 1 and name.endswith(("weight", "scale"))), spread)
    return model.eval()


def generated(model, prompts=PROMPTS, **settings):
    defaults = {"max_new_tokens": 6, "ignore_eos": True, "backend": "eager", "prompt_logprobs": True}
    return dsa_compile.generate(model, prompts, **defaults | settings)


@torch.no_grad()
def _drafted_in_each_mode(folder, ranks):
    source = Source.open(folder)
    models = (source.load(shard(source.plan(mtp=True), mode, ranks), torch.device("cpu")) for mode in MODES)
    return [generated(model, prefill_chunk=17, mtp=1) for model in models]


def drafted_on_two_ranks(folder):
    """A result for each parallel mode."""
    with mock.patch.dict(os.environ, ON_CPU):
        return run_on_ranks(functools.partial(_drafted_in_each_mode, folder), 2)


def assert_same_answers(oracle, result, prompts=PROMPTS):
    for prompt, tokens, logprobs, earlier in zip(prompts, result.tokens, result.logprobs, result.prompt_logprobs):
        text = torch.tensor(prompt + tokens)
        table = oracle(input_ids=text[None, :-1], use_cache=False).logits[0].log_softmax(-1)
        assert tokens == table[len(prompt) - 1 :].argmax(-1).tolist()
        got = [value for value in (*earlier, *logprobs) if value is not None]
        assert got == pytest.approx(table.gather(1, text[1:, None])[:, 0].tolist(), abs=1e-3)
