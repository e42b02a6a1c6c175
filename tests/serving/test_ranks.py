"""Two CPU ranks on gloo. Starting them is slow, so one pair does everything that needs no command line."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

import dsa_compile
from dsa_compile.benchmarks.blocks import random_block
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.layers import Linear
from dsa_compile.model.ranks import ALONE
from dsa_compile.model.sharding import MODES, shard
from tests import checkpoints
from tests.helpers import Rewriting, in_runner

CPU = torch.device("cpu")
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
PROMPTS = [list(range(3, 40)), [9, 4, 202], [7] * 20]
ODD = {"vocab_size": 203, "attention_bias": True, "tie_word_embeddings": True, "first_k_dense_replace": 0}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests name Linux's loopback interface")


def share_of(mode, ranks):
    source = Source("tiny", dataclasses.replace(PRESETS["tiny"], num_hidden_layers=1, **ODD), None)
    return source.load(shard(source.plan(torch.float32, mtp=True), mode, ranks), CPU)


def generated(model, backend="eager", **settings):
    return dsa_compile.generate(model, PROMPTS, max_new_tokens=5, prefill_chunk=24, backend=backend, **settings)


def in_turns(model):
    model.config = dataclasses.replace(model.config, eos_token_ids=tuple(range(0, 203, 5)))
    prompts, settings = [*PROMPTS, [5, 6], [8]], {"temperature": 100.0, "seed": 1, "prompt_logprobs": True}
    return dsa_compile.generate(model, prompts, max_new_tokens=5, backend="eager", **settings)


def picks_as_lists(model):
    return [
        {name: t.sort().values.tolist() for name, t in each.items()}
        for each in generated(model, return_picks=True).picks
    ]


def refusal_of_one_peer(model):
    if model.peers.rank:
        model.model.norm.weight[0] = torch.nan
    with pytest.raises(dsa_compile.DsaError) as refusal:
        generated(model)
    return str(refusal.value)


def into_buffer(x):
    dist.all_gather_into_tensor(rows := x.new_empty(2 * len(x), x.shape[1]), x)
    return rows


def gathered_in_fp8(ranks):
    """For each spelling: how often the pass fired, and whether the results are the same without it."""
    import tests.interpreter  # noqa: F401

    linear, found = random_block(lambda: Linear(256, 128), "fp8_block", CPU), []
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(ranks.rank)).bfloat16() * (1 + 9 * ranks.rank)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    for gather in (ranks.gather, lambda x: collectives.all_gather_tensor(x, 0, dist.group.WORLD), into_buffer):
        on, off = Rewriting(target="sm90"), Rewriting(target="sm90", disable=["gather_fp8"])
        got, want = (torch.compile(lambda x, f: linear(f(x)), backend=b, fullgraph=True)(x, gather) for b in (on, off))
        found.append((on.applied("gather_fp8"), off.applied("gather_fp8"), got.equal(want)))
        torch._dynamo.reset()
    return found


@torch.no_grad()
def on_each_rank(ranks):
    found = {"fp8": gathered_in_fp8(ranks)}
    for mode in MODES:
        model = share_of(mode, ranks)
        with in_runner(rewriting := Rewriting()):
            results = generated(model, "dsa"), generated(model, mtp=2)
        ops = [str(node.target).split(".")[1] for node in rewriting.graphs[1].nodes if "c10d" in str(node.target)]
        counts = [2 * rewriting.applied(name) / len(rewriting.graphs) for name in ("indexer", "sparse_mla", "moe")]
        found[mode] = results, sorted(op for op in ops if op != "wait_tensor"), counts
    for mode in ("tensor", "data"):
        with pytest.MonkeyPatch.context() as patch:  # rank 1 has room for one request at a time
            patch.setattr("dsa_compile.serving.scheduler.free_memory", lambda device: 1 if ranks.rank else 1 << 40)
            found[f"{mode} in turns"] = in_turns(share_of(mode, ranks))
            found[f"{mode} picks"] = picks_as_lists(share_of(mode, ranks))
    found["overflow"] = refusal_of_one_peer(share_of("data", ranks))
    torch.manual_seed(ranks.rank)
    found["sampled"] = generated(share_of("tensor", ranks), temperature=2.0).tokens
    dist.all_gather_object(everyone := [None, None], found)
    return everyone


def test_two_ranks_give_the_tokens_of_one_in_every_mode(monkeypatch):
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    want = generated(share_of("tensor", ALONE), mtp=2)
    first, second = run_on_ranks(on_each_rank, 2)
    assert first == second
    for mode in MODES:
        (got, drafted), traced, counts = first[mode]
        assert got.tokens == drafted.tokens == want.tokens and counts == [1, 1, 1], mode
        torch.testing.assert_close(got.logprobs, want.logprobs, rtol=0, atol=1e-3)
        assert traced == ([] if mode == "data" else ["all_reduce"])
    alone = in_turns(share_of("tensor", ALONE))
    assert len(set(map(len, alone.tokens))) > 1 and "prompt 2 are not finite" in first["overflow"]
    for got in first["tensor in turns"], first["data in turns"]:
        assert got.tokens == alone.tokens
        torch.testing.assert_close(got.prompt_logprobs, alone.prompt_logprobs, rtol=0, atol=1e-3)
    assert first["tensor picks"] == first["data picks"] == picks_as_lists(share_of("tensor", ALONE))
    assert first["fp8"] == [(1, 0, True)] * 3


def start(*args, launcher=()):
    command = [sys.executable, *launcher, "-m", "dsa_compile", "generate", *map(str, args), "--ignore-eos", "--json"]
    return subprocess.Popen(command, env=os.environ | ON_CPU, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [((), "--tp 2 --parallel data"), ((*TORCHRUN, "--local-addr=127.0.0.1"), "--backend eager")],
    ids=["tp", "torchrun"],
)
def test_the_command_gives_transformers_tokens(folders, launcher, flags):
    ids = [arg for prompt in checkpoints.PROMPTS for arg in ("--prompt-ids", ",".join(map(str, prompt)))]
    command = start(folders["deepseek"], *ids, "--max-new-tokens", 6, *flags.split(), launcher=launcher)
    out, err = command.communicate(timeout=900)
    assert command.returncode == 0, err
    assert json.loads(out)["tokens"] == checkpoints.oracle(folders["deepseek"])[0]


def test_a_dead_rank_ends_the_command():
    command = start("tiny", "--prompt-ids", 1, "--max-new-tokens", 4000, "--backend", "eager", "--tp", 2)
    deadline, ranks = time.monotonic() + 120, []
    while len(ranks) < 2 and time.monotonic() < deadline:  # a rank that has a connection has joined the group
        time.sleep(0.2)
        children = psutil.Process(command.pid).children()
        ranks = [child for child in children if any(c.status == "ESTABLISHED" for c in child.net_connections())]
    ranks[1].send_signal(signal.SIGKILL)
    out, err = command.communicate(timeout=60)
    assert (command.returncode, out) == (1, "") and "error: rank" in err
    assert not ranks[0].is_running()
