"""A token's logits have the same bits however the requests are served."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from tests.invariance.schedules import random_prompts, tokens_that_differ

INVARIANT = {"batch_invariant": True}


def runner_of(model, pages, page_size, kv_cache="auto", **settings):
    caches = dsa_compile.allocate_caches(model, pages, page_size=page_size, kv_cache=kv_cache)
    return dsa_compile.Runner(model, caches, **settings)


def test_random_schedules_on_a_cpu():
    model = dsa_compile.load_model("tiny", device="cpu", layers=2, dtype=torch.float32)
    prompts = random_prompts([27, 21, 6], common=9, vocabulary=512)
    assert not tokens_that_differ(runner_of(model, 32, 4, options=INVARIANT), prompts, 4, (1, 2, 5, 11), [1, 2])
    assert tokens_that_differ(runner_of(model, 32, 4, backend="eager"), prompts, 4, (1, 2, 5, 11), [1])


@pytest.mark.gpu
@pytest.mark.parametrize(("preset", "heads", "kv_cache"), [("deepseek-v3.2", 16, "fp8"), ("glm-5.2", 64, "auto")])
def test_random_schedules_at_real_widths(device, preset, heads, kv_cache):
    sizes = {"num_attention_heads": heads, "moe_intermediate_size": 256, "n_routed_experts": 64, "vocab_size": 4096}
    source = Source(preset, dataclasses.replace(PRESETS[preset], first_k_dense_replace=1, **sizes), None)
    model = source.load(source.plan(layers=2), device)
    prompts = random_prompts([2600, 2200, 400, *[70] * 8], common=66, vocabulary=4096)

    def differing(options):
        runner = runner_of(model, 128, 64, kv_cache, options=options)
        return tokens_that_differ(runner, prompts, 64, (1, 1, 3, 40, 300), [1, 2])

    assert not differing(INVARIANT)
    assert differing(None)
