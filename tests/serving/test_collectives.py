"""What ranks send each other, on two CPU ranks with FlashInfer's double. One pair runs every check."""

import contextlib
import dataclasses
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dsa_compile
from dsa_compile.backends.check import row_error
from dsa_compile.cli.bench.blocks import random_block
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.compiler.options import Options
from dsa_compile.model import build
from dsa_compile.model.config import PRESETS
from dsa_compile.model.layers import Linear, RMSNorm
from dsa_compile.model.ranks import ALONE
from dsa_compile.model.sharding import shard
from dsa_compile.model.source import Source
from dsa_compile.ops.exchange import Deal
from dsa_compile.serving import lockstep
from tests.backends.doubles import flashinfer_comm
from tests.helpers import Rewriting, in_runner
from tests.serving.test_ranks import CPU, ON_CPU

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests name Linux's loopback interface")
CONFIG = dataclasses.replace(PRESETS["tiny"], num_hidden_layers=1, first_k_dense_replace=0, moe_intermediate_size=128)


def share_of(mode, ranks, weights="bf16", dtype=torch.float32):
    source = Source("tiny", CONFIG, None, weights)
    return source.load(shard(source.plan(dtype), mode, ranks), CPU)


def hidden(model, tokens, backend="eager"):
    positions = torch.arange(len(tokens))
    batch = dsa_compile.Batch(positions, positions * 0, positions, torch.arange(5)[None])
    return dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 5), backend=backend).hidden(tokens, batch)


def a_dealt_indexer_picks_the_same(ranks):
    tokens = torch.arange(259)
    with in_runner(rewriting := Rewriting()):
        got = hidden(share_of("tensor", ranks), tokens, "dsa")
    errors = (got - hidden(share_of("tensor", ALONE), tokens)).abs().amax(1)
    assert rewriting.applied("deal_indexer") == 1 and errors.max() < 1e-3, errors


def peers_bring_any_number_of_tokens_and_send_only_what_is_wanted(ranks):
    model, whole, moved = share_of("data", ranks), share_of("data", ALONE), Deal._moved
    for counts in ((9, 4), (0, 6), (0, 0)):
        tokens = torch.arange(counts[ranks.rank]) + 50 * ranks.rank
        with mock.patch.object(Deal, "_moved", autospec=True, side_effect=moved) as spy:
            got = hidden(model, tokens)
        assert got.shape == (len(tokens), 256)
        if len(tokens):
            torch.testing.assert_close(got, hidden(whole, tokens), rtol=0, atol=1e-4)
        assert len(spy.call_args_list[0].args[1]) == len(tokens)  # a token's picks are in one group, so on one rank


def sending_every_row_gives_the_same(ranks):
    model, tokens = share_of("data", ranks), torch.arange(3 + ranks.rank) + 50 * ranks.rank
    with mock.patch("dsa_compile.ops.exchange._sends_all", return_value=True):
        got = hidden(model, tokens)
    torch.testing.assert_close(got, hidden(model, tokens), rtol=0, atol=1e-5)


def the_shared_expert_is_updated_in_its_stack(ranks):
    model, name = share_of("data", ranks), "model.layers.0.mlp.shared_experts.up_proj.weight"
    dsa_compile.update_weights(model, {name: torch.ones(128, 256)})
    assert model.model.layers[0].mlp.experts.gate_up_proj[4, 128:].eq(1).all()
    assert sum("shared_experts" in entry.name for entry in build.entries(model)) == 3


@contextlib.contextmanager
def with_flashinfer():
    import tests.interpreter  # noqa: F401

    modules = flashinfer_comm.modules()
    sys.modules.update(modules)
    sys.modules.pop("dsa_compile.backends.flashinfer_comm", None)
    torch._dynamo.reset()
    present = mock.patch("dsa_compile.backends.choose.missing", lambda name: name not in ("triton", "flashinfer"))
    with mock.patch("tests.helpers.only_triton", lambda: present), mock.patch("dsa_compile.compiler.emit._CALLS", {}):
        yield modules["flashinfer.comm"]


def on_sm90(function, *args, **options):
    rewriting = Rewriting(target="sm90", **options)
    return torch.compile(function, backend=rewriting, fullgraph=True)(*args), rewriting


def rows(seed, count=3):
    return torch.randn(count, 256, generator=torch.Generator().manual_seed(seed)).bfloat16()


def normed_after_a_sum(ranks, kept):
    norm, linear = (
        random_block(make, "fp8_block", CPU) for make in (lambda: RMSNorm(256, 1e-6), lambda: Linear(256, 128))
    )

    def function(x, residual):
        y = norm(total := ranks.sum(x) + residual)
        return total, *[y] * ("value" in kept), *([linear(y)] if "fp8" in kept else [])

    args = rows(ranks.rank), rows(7)
    got, rewriting = on_sm90(function, *args)
    assert rewriting.applied("fuse_all_reduce") == 1 and rewriting.ops[0] == "all_reduce_norm"
    assert max(map(row_error, got, function(*args))) < 0.06


def an_all_reduce_with_its_norm_keeps_the_numbers(ranks):
    with with_flashinfer(), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for kept in ("value", "fp8", "value and fp8"):
            normed_after_a_sum(ranks, kept)


def a_collective_that_is_wrong_on_one_rank_is_dropped_on_both(ranks):
    def wrong(*args, **kwargs):
        flashinfer_comm.allreduce_fusion(*args, **kwargs)
        kwargs["norm_out"].mul_(1 + ranks.rank)

    with with_flashinfer() as library, pytest.warns(RuntimeWarning, match="on rank 1 it differs from the plain"):
        library.allreduce_fusion = wrong
        normed_after_a_sum(ranks, "value")


def either_all_to_all_carries_fp8_to_the_experts(ranks):
    block, whole = (share_of("data", r, "fp8_block", torch.bfloat16).model.layers[0].mlp for r in (ranks, ALONE))
    x, slots = rows(ranks.rank, 4), torch.tensor([0, 1, 2, -ranks.rank])
    with with_flashinfer(), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for provider in ("flashinfer", "reference"):
            got, rewriting = on_sm90(block, x, slots, kernels={"dispatch": provider})
            assert rewriting.applied("gather_fp8") == 1 and rewriting.ops.count("quantized_linear") == 0
            assert row_error(got[slots >= 0], whole(x)[slots >= 0]) < 0.1 and not got[slots < 0].any(), provider


def ranks_drop_what_one_lacks_or_fails(ranks):
    model = share_of("data", ranks, "fp8_block", torch.bfloat16)

    def failure(launch, *_):
        return "it is off" if (ranks.rank, launch.provider) == (1, "deep_gemm") else None

    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="deep_gemm .* on rank 1 it is off"):
        patch.setattr(lockstep, "target_of", lambda device: "sm90")
        patch.setattr("dsa_compile.backends.proven.PROVEN", {})
        patch.setattr(lockstep.self_check, "failure", failure)
        patch.setattr("dsa_compile.backends.choose.missing", lambda name: (ranks.rank, name) == (0, "flashinfer"))
        chooser = Options.parse(lockstep.agreed(model, "dsa", None)).chooser("sm90", "sm90")
        assert [kernel.provider for kernel in chooser.installed("moe")] == ["triton", "cuda"]
        assert not chooser.installed("dispatch") and "deep_gemm" in chooser.chain("quantized_linear")
        with pytest.raises(dsa_compile.DsaError, match=r"rank 1 has .*gather_fp8"):
            lockstep.agreed(model, "dsa", {"disable": ["gather_fp8"] * ranks.rank})


CHECKS = [
    a_dealt_indexer_picks_the_same,
    peers_bring_any_number_of_tokens_and_send_only_what_is_wanted,
    sending_every_row_gives_the_same,
    the_shared_expert_is_updated_in_its_stack,
    an_all_reduce_with_its_norm_keeps_the_numbers,
    a_collective_that_is_wrong_on_one_rank_is_dropped_on_both,
    either_all_to_all_carries_fp8_to_the_experts,
    ranks_drop_what_one_lacks_or_fails,
]


@torch.no_grad()
def on_each_rank(ranks):
    for check in CHECKS:
        check(ranks)
    dist.barrier()
    return len(CHECKS)


def test_two_ranks_pass_every_check(monkeypatch):
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    assert run_on_ranks(on_each_rank, 2) == len(CHECKS)
