"""A token's logits have the same bits however the requests are served."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile.extend import Pass
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.serving.compiled import compiled, mark_arguments
from dsa_compile.serving.explain import explain_layers
from tests.invariance.schedules import random_prompts, runner_of, tokens_that_differ
from tests.serving.test_protocol import Net

INVARIANT = {"batch_invariant": True}


def test_random_schedules_on_a_cpu():
    model = dsa_compile.load_model("tiny", device="cpu", layers=2, dtype=torch.float32)
    prompts = random_prompts([27, 21, 6], common=9, vocabulary=512)
    assert not tokens_that_differ(runner_of(model, 32, 4, options=INVARIANT), prompts, 4, (1, 2, 5, 11), [1, 2])
    assert tokens_that_differ(runner_of(model, 32, 4, backend="eager"), prompts, 4, (1, 2, 5, 11), [1])


def test_generate_repeats_itself_with_drafts_chunks_and_other_requests(device):
    model = dsa_compile.load_model("tiny", device=device, layers=1, mtp=True)
    prompts, settings = random_prompts([19, 4], 0, 512), {"max_new_tokens": 4, "kv_cache": "fp8", "options": INVARIANT}
    alone = dsa_compile.generate(model, prompts[:1], **settings)
    among = dsa_compile.generate(model, prompts, mtp=2, prefill_chunk=7, **settings)
    assert (among.tokens[0], among.logprobs[0]) == (alone.tokens[0], alone.logprobs[0])


def test_a_recurrence_is_refused():
    with pytest.raises(dsa_compile.DsaError, match=r"the RequestState of h\.0"):
        runner_of(Net(), 4, 4, options=INVARIANT)


def test_a_block_that_is_fused_otherwise_for_one_token_is_refused():
    def norm(x):
        return F.rms_norm(x, (8,)).tanh()

    def only_for_one(graph):
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
        if isinstance(node.meta["val"].shape[0], int):
            node.replace_all_uses_with(node.args[0])
        return 1

    options = INVARIANT | {"extensions": [Pass("only_for_one", only_for_one)]}
    block, run = torch.nn.Module(), compiled(lambda block, x: norm(x), "dsa", options, mark_arguments)
    run(block, torch.randn(3, 8))
    with pytest.raises(dsa_compile.DsaError, match=r"fused otherwise at this number of tokens .* aten\.tanh"):
        run(block, torch.randn(1, 8))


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


def test_the_table_takes_one_kernel_at_every_size(every_library):
    source = Source("glm-5", PRESETS["glm-5"], None)
    options = INVARIANT | {"target": "sm90", "disable": ["same_bits"]}
    reports = [explain_layers(source.plan(layers=1), options, tokens, "fp8").to_dict() for tokens in (1, 4096)]
    few, many = ([(kernel["op"], kernel["provider"]) for kernel in report["kernels"]] for report in reports)
    assert few == many and {provider for _, provider in few} == {"triton", "cuda"}
    assert not any(report["left_to_inductor"] for report in reports)
