"""What ranks send each other, on two CPU ranks with FlashInfer's double. One pair runs every check."""

import contextlib
import dataclasses
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dsa_compile
from dsa_compile.backends import targets
from dsa_compile.backends.checks.check import row_error
from dsa_compile.backends.vendors import group_setup
from dsa_compile.benchmarks.blocks import random_block
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.compiler.options import Options
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.checkpoints.tensor_names import entries
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.layers import Linear, RMSNorm
from dsa_compile.model.ranks import ALONE
from dsa_compile.model.sharding import shard
from dsa_compile.ops.exchange import Deal
from dsa_compile.serving import rank_sync
from tests.backends.doubles import flashinfer_comm
from tests.backends.doubles.machine import pretend
from tests.helpers import Rewriting, in_runner
from tests.serving.test_ranks import CPU, ON_CPU

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests name Linux's loopback interface")
CONFIG = dataclasses.replace(PRESETS["tiny"], num_hidden_layers=1, first_k_dense_replace=0, moe_intermediate_size=128)


def share_of(mode, ranks, weights="bf16", dtype=torch.float32, config=CONFIG):
    source = Source("tiny", config, None, weights)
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
    assert sum("shared_experts" in entry.name for entry in entries(model)) == 3


@contextlib.contextmanager
def with_flashinfer():
    import tests.interpreter  # noqa: F401

    modules = flashinfer_comm.modules()
    sys.modules.update(modules)
    sys.modules.pop("dsa_compile.backends.vendors.flashinfer.collectives", None)
    torch._dynamo.reset()
    present = mock.patch("dsa_compile.backends.choose.missing", lambda name: name not in ("triton", "flashinfer"))
    with mock.patch("tests.helpers.only_triton", lambda: present), mock.patch("dsa_compile.compiler.emit._CALLS", {}):
        yield modules


def on_sm90(function, *args, **options):
    rewriting = Rewriting(target="sm90", **options)
    return torch.compile(function, backend=rewriting, fullgraph=True)(*args), rewriting


def rows(seed, count=3):
    return torch.randn(count, 256, generator=torch.Generator().manual_seed(seed)).bfloat16()


SUMS = []  # the rows of each call of an engine's all-reduce


@torch.library.custom_op("dsa_test_engine::all_reduce", mutates_args=())
def engines_all_reduce(x: torch.Tensor, reduce_op: str, group_name: str) -> torch.Tensor:
    SUMS.append(len(x))
    dist.all_reduce(total := x.clone())
    return total


engines_all_reduce.register_fake(lambda x, *_: torch.empty_like(x))


def normed_after_a_sum(ranks, kept, tokens=3):
    """Returns whether the engine's all-reduce served."""
    norm, linear = (
        random_block(make, "fp8_block", CPU) for make in (lambda: RMSNorm(256, 1e-6), lambda: Linear(256, 128))
    )

    def function(x, residual):
        y = norm(total := engines_all_reduce(x, "sum", ranks.group) + residual)
        return total, *[y] * ("value" in kept), *([linear(y)] if "fp8" in kept else [])

    args = rows(ranks.rank, tokens), rows(7, tokens)
    SUMS.clear()
    torch._dynamo.reset()
    got, rewriting = on_sm90(function, *args)
    was_plain = [tokens] == SUMS
    assert rewriting.applied("fuse_all_reduce") == 1 and rewriting.ops[0] == "all_reduce_norm"
    assert max(map(row_error, got, function(*args))) < 0.06
    return was_plain


@contextlib.contextmanager
def no_kernel_dropped():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def spy_on_the_all_reduce(modules):
    spy = modules["flashinfer.comm"].allreduce_fusion = mock.Mock(side_effect=flashinfer_comm.allreduce_fusion)
    return spy


def an_all_reduce_with_its_norm_keeps_the_numbers(ranks):
    with with_flashinfer() as modules, no_kernel_dropped():
        spy = spy_on_the_all_reduce(modules)
        for kept in ("value", "fp8", "value and fp8"):
            assert not normed_after_a_sum(ranks, kept)
        assert {(c.args[1].backend, c.kwargs["launch_with_pdl"]) for c in spy.call_args_list} == {("mnnvl", True)}


def a_large_message_goes_to_the_engines_all_reduce(ranks):
    record = targets.current()._replace(fused_sum_bytes={2: 4 * 256 * 2})
    with with_flashinfer(), no_kernel_dropped(), mock.patch.object(targets, "current", lambda: record):
        assert [normed_after_a_sum(ranks, "value and fp8", tokens) for tokens in (5, 4)] == [True, False]
    record = record._replace(fused_sum_bytes={8: 1 << 20})
    with with_flashinfer(), no_kernel_dropped(), mock.patch.object(targets, "current", lambda: record):
        assert normed_after_a_sum(ranks, "value")


def without_multicast_on_one_rank_both_take_the_other_backend(ranks):
    with with_flashinfer() as modules, no_kernel_dropped():
        modules["flashinfer.comm.mnnvl"].is_multicast_supported = lambda device: ranks.rank == 0
        spy = spy_on_the_all_reduce(modules)
        assert not normed_after_a_sum(ranks, "value")
        assert {(c.args[1].backend, c.kwargs["use_oneshot"]) for c in spy.call_args_list} == {("trtllm", True)}


def a_collective_that_is_wrong_on_one_rank_is_dropped_on_both(ranks):
    def wrong(*args, **kwargs):
        flashinfer_comm.allreduce_fusion(*args, **kwargs)
        kwargs["norm_out"].mul_(1 + ranks.rank)

    with with_flashinfer() as modules, pytest.warns(RuntimeWarning, match="on rank 1 it differs from the plain"):
        modules["flashinfer.comm"].allreduce_fusion = wrong
        assert normed_after_a_sum(ranks, "value")


def a_workspace_that_fails_on_one_rank_is_dropped_on_both(ranks):
    def failing(**keywords):
        keywords["comm_backend"].barrier()
        assert ranks.rank == 0, "no memory"
        return flashinfer_comm.create_allreduce_fusion_workspace(**keywords)

    with with_flashinfer() as modules, pytest.warns(RuntimeWarning, match="on rank 1 it raised .*no memory"):
        modules["flashinfer.comm"].create_allreduce_fusion_workspace = failing
        assert normed_after_a_sum(ranks, "value")


def ranks_leave_a_step_together_however_one_fails(ranks):
    released = threading.Event()

    def talk(step, times=3):
        return [step.allgather(ranks.rank) for _ in range(times)]

    def persist(step):
        with contextlib.suppress(RuntimeError):
            talk(step)
        talk(step)

    others = {
        "ZeroDivisionError": (talk, lambda step: talk(step, 2) and 1 / 0),
        "on rank 1 it raised Zero": (persist, lambda step: 1 / 0),
        "in different ways": (talk, lambda step: talk(step, 1)),
        "on rank 1 it was still waiting": (talk, lambda step: released.wait() and talk(step)),
    }
    for reason, works in others.items():
        with pytest.raises(group_setup.Failed, match=reason):
            group_setup.together(ranks.group, works[ranks.rank], 0.1 if ranks.rank and "waiting" in reason else None)
    released.set()  # the thread that was left behind must not speak again
    assert group_setup.together(ranks.group, talk) == [(0, 1)] * 3


def either_all_to_all_carries_fp8_to_the_experts(ranks):
    block, whole = (share_of("data", r, "fp8_block", torch.bfloat16).model.layers[0].mlp for r in (ranks, ALONE))
    x, slots = rows(ranks.rank, 4), torch.tensor([0, 1, 2, -ranks.rank])
    with with_flashinfer(), no_kernel_dropped():
        for provider in ("flashinfer", "reference"):
            got, rewriting = on_sm90(block, x, slots, kernels={"dispatch": provider})
            assert rewriting.applied("gather_fp8") == 1 and rewriting.ops.count("quantized_linear") == 0
            assert row_error(got[slots >= 0], whole(x)[slots >= 0]) < 0.1 and not got[slots < 0].any(), provider


def mega_moe_between_ranks(ranks, config, spoil=lambda library: None):
    """Returns the number of times that the plain all-to-all ran."""
    import tests.interpreter  # noqa: F401

    model, whole = (share_of("data", r, "fp8_block", torch.bfloat16, config) for r in (ranks, ALONE))
    x, slots = rows(ranks.rank, 8).view(4, 512), torch.tensor([0, 1, 2, -ranks.rank])
    with pytest.MonkeyPatch.context() as patch:
        spoil(pretend(patch, "sm90")["deep_gemm"])
        patch.setattr("dsa_compile.backends.checks.self_check.failure", lambda *_: None)
        dsa_compile.arrange_weights(model)
        torch._dynamo.reset()
        with mock.patch.object(Deal, "combine", autospec=True, side_effect=Deal.combine) as plain:
            got = torch.compile(model.model.layers[0].mlp, backend=(rewriting := Rewriting()))(x, slots)
    assert rewriting.applied("fuse_all_to_all") == 1 and not {"dispatch", "moe"} & {*rewriting.ops}
    assert row_error(got[slots >= 0], whole.model.layers[0].mlp(x)[slots >= 0]) < 0.1 and not got[slots < 0].any()
    return plain.call_count


def mega_moe_sends_the_tokens_itself_or_leaves_that_to_the_all_to_all(ranks):
    def with_no_memory_to_share(library):
        make = library.get_symm_buffer_for_mega_moe
        library.get_symm_buffer_for_mega_moe = lambda group, *a, **k: (
            make(group, *a, **k) if group.size() == 1 else 1 / 0
        )

    config = dataclasses.replace(CONFIG, hidden_size=512, moe_intermediate_size=768)
    with no_kernel_dropped():
        for shared in (0, 1):
            assert mega_moe_between_ranks(ranks, dataclasses.replace(config, n_shared_experts=shared)) == 0
    with pytest.warns(RuntimeWarning, match="mega_moe kernel for expert_parallel_moe is dropped"):
        assert mega_moe_between_ranks(ranks, config, with_no_memory_to_share) == 1


def peers_whose_experts_are_arranged_differently_send_plain_rows(ranks):
    model = share_of("data", ranks, "fp8_block", torch.bfloat16)
    assert rank_sync.agreed(model, "dsa", None) is None
    model.model.layers[0].mlp.experts.formats["down_proj"] += "+pow2" * ranks.rank
    assert rank_sync.agreed(model, "dsa", None) == {"disable": ["fuse_all_to_all", "gather_fp8"]}


def ranks_drop_what_one_lacks_or_fails(ranks):
    model = share_of("data", ranks, "fp8_block", torch.bfloat16)

    def failure(launch, *_):
        return "it is off" if (ranks.rank, launch.provider) == (1, "deep_gemm") else None

    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="deep_gemm .* on rank 1 it is off"):
        patch.setattr(rank_sync, "target_of", lambda device: "sm90")
        patch.setattr("dsa_compile.backends.checks.proven.PROVEN", {})
        patch.setattr(rank_sync.self_check, "failure", failure)
        patch.setattr("dsa_compile.backends.choose.missing", lambda name: (ranks.rank, name) == (0, "flashinfer"))
        chooser = Options.parse(rank_sync.agreed(model, "dsa", None)).chooser("sm90", "sm90")
        assert [kernel.provider for kernel in chooser.installed("moe")] == ["triton", "mega_moe", "cuda"]
        assert not chooser.installed("dispatch") and "deep_gemm" in chooser.chain("quantized_linear")
        with pytest.raises(dsa_compile.DsaError, match=r"rank 1 has .*gather_fp8"):
            rank_sync.agreed(model, "dsa", {"disable": ["gather_fp8"] * ranks.rank})


CHECKS = [
    a_dealt_indexer_picks_the_same,
    peers_bring_any_number_of_tokens_and_send_only_what_is_wanted,
    sending_every_row_gives_the_same,
    the_shared_expert_is_updated_in_its_stack,
    an_all_reduce_with_its_norm_keeps_the_numbers,
    a_large_message_goes_to_the_engines_all_reduce,
    without_multicast_on_one_rank_both_take_the_other_backend,
    a_collective_that_is_wrong_on_one_rank_is_dropped_on_both,
    a_workspace_that_fails_on_one_rank_is_dropped_on_both,
    ranks_leave_a_step_together_however_one_fails,
    either_all_to_all_carries_fp8_to_the_experts,
    mega_moe_sends_the_tokens_itself_or_leaves_that_to_the_all_to_all,
    peers_whose_experts_are_arranged_differently_send_plain_rows,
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
