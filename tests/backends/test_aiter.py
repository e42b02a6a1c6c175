"""What AITER's kernels need of head counts, KV splits and expert masks, against its strict double."""

import dataclasses

import pytest
import torch

from dsa_compile.backends.checks.check import fault, row_error
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.launches import Launch, load
from tests.backends.doubles.machine import needs_interpreter, pretend
from tests.backends.test_adapters import SIZES

pytestmark = needs_interpreter


def case(target, name, format="fp8_block", fp8_cache=False, **sizes):
    kernel = next(
        kernel
        for kernel in Chooser.of(target).installed("sparse_mla" if name == "attention" else "moe")
        if kernel.provider == "aiter"
    )
    sizes, cpu = dataclasses.replace(SIZES, **sizes), torch.device("cpu")
    op, args = Samples(sizes, 4, 200, cpu, 2, kernel.wants(format), target=target, fp8_cache=fp8_cache).cases()[name]()
    assert kernel.refuses(*args) is None
    return op, kernel, args


def calls_of(module, name):
    real, calls = getattr(module, name), []

    def recorded(**given):
        calls.append(given)
        return real(**given)

    setattr(module, name, recorded)
    return calls


@pytest.mark.parametrize(
    ("target", "fp8_cache", "heads", "padded", "one_split"),
    [
        ("gfx942", False, 16, 16, False),
        ("gfx942", False, 32, 32, False),
        ("gfx942", False, 48, 128, False),
        ("gfx942", False, 64, 128, False),
        ("gfx942", True, 64, 128, False),
        ("gfx950", False, 20, 32, True),
        ("gfx950", False, 32, 32, True),
        ("gfx950", False, 64, 64, False),
        ("gfx950", True, 32, 128, False),
    ],
)
def test_attention_gets_a_kernel_that_exists_and_splits_that_it_takes(
    monkeypatch, target, fp8_cache, heads, padded, one_split
):
    calls = calls_of(pretend(monkeypatch, target)["aiter.mla"], "mla_decode_fwd")
    op, kernel, args = case(target, "attention", fp8_cache=fp8_cache, num_attention_heads=heads)
    args[1].slots[0, 37:] = -1
    assert fault(Launch(op, kernel), args) is None
    assert [(call["q"].shape[1], call["num_kv_splits"] == 1) for call in calls] == [(padded, one_split)]


def test_each_attention_call_makes_its_own_splits(monkeypatch):
    """So they are made inside a graph's capture, and in its memory."""
    calls = calls_of(pretend(monkeypatch, "gfx942")["aiter.mla"], "mla_decode_fwd")
    _, kernel, args = case("gfx942", "attention")
    for _ in range(2):
        load(kernel)(*args)
    assert len({call["num_kv_splits_indptr"].data_ptr() for call in calls}) == 2


@pytest.mark.parametrize(("count", "masked"), [(8, True), (256, False)], ids=["share", "whole"])
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_only_a_share_of_the_experts_takes_the_expert_parallel_path(monkeypatch, target, count, masked):
    calls = calls_of(pretend(monkeypatch, target)["aiter.fused_moe"], "fused_moe")
    sizes = {"n_routed_experts": count, "num_experts_per_tok": 4, "hidden_size": 128, "moe_intermediate_size": 128}
    op, kernel, (x, _, _, routed, _) = case(target, "routed experts", **sizes)
    # Picks of weight 0 repeat live ones and each other, and the live ones take the lowest ids.
    ids = torch.tensor([[7, 0, 3, -2], [0, 0, 1, 0], [2, 2, 2, 2], [3, 2, 1, 1]])
    weights = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0, 0.5, 0.5, 0], [0, 0, 0, 0], [0.2, 0.3, 0.5, 0]])
    args = x, ids, weights, routed, None
    assert row_error(load(kernel)(*args), op.reference(*args)) < 0.015
    assert [(call["expert_mask"] is not None, call["topk_ids"].shape[1]) for call in calls] == [(masked, 4 + masked)]
