"""Sums over three CPU ranks on gloo, which by itself adds in an order that depends on a value's place."""

import dataclasses
import sys
from unittest import mock

import pytest
import torch

from dsa_compile.backends.fixed_order import collectives
from dsa_compile.backends.fixed_order.mode import FixedOrder
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.sharding import shard
from tests.invariance.schedules import random_prompts, runner_of, tokens_that_differ
from tests.serving.test_ranks import CPU, ON_CPU

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the test names Linux's loopback interface")
SIZES = {"num_attention_heads": 3, "n_routed_experts": 6, "moe_intermediate_size": 384, "first_k_dense_replace": 0}


def sums_are_in_rank_order(ranks):
    terms = torch.randn(ranks.size, 7, 100, generator=torch.Generator().manual_seed(0))
    own, want = terms[ranks.rank], terms[0] + terms[1] + terms[2]
    assert not ranks.sum(own).equal(want)
    with FixedOrder():
        assert ranks.sum(own).equal(want)
        with mock.patch.object(collectives, "GATHERED_BYTES", 0):
            assert ranks.sum(own).equal(want)


def the_ways_back_from_the_experts_agree(ranks):
    """A GPU sends every row in a decode step, and only those that are wanted in a long one."""
    experts = torch.tensor([[0, 2, 4], [1, 5, 0], [3, 2, -1]]).repeat(ranks.size, 1)
    results = torch.randn(9, 50, generator=torch.Generator().manual_seed(ranks.rank))
    results *= (experts // 2 == ranks.rank).any(1, keepdim=True)
    with FixedOrder():
        some = ranks.combine(results, experts, 2)
        with mock.patch("dsa_compile.ops.exchange._sends_all", return_value=True):
            assert ranks.combine(results, experts, 2).equal(some)


def a_cut_model_is_invariant(ranks):
    torch.manual_seed(0)
    source = Source("tiny", dataclasses.replace(PRESETS["tiny"], num_hidden_layers=1, **SIZES), None, "bf16")
    model = source.load(shard(source.plan(torch.float32), "expert", ranks), CPU)
    runner, prompts = runner_of(model, 8, 4, options={"batch_invariant": True}), random_prompts([9, 6], 0, 512)
    assert not tokens_that_differ(runner, prompts, 4, (2, 3), [1])


def on_each_rank(ranks):
    with torch.no_grad():
        sums_are_in_rank_order(ranks)
        the_ways_back_from_the_experts_agree(ranks)
        a_cut_model_is_invariant(ranks)
    return ranks.size


def test_three_ranks(monkeypatch):
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    assert run_on_ranks(on_each_rank, 3) == 3
