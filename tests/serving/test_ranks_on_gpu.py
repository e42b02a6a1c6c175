"""Two and four ranks on one card. Each test starts its own."""

import os

import pytest
import torch
import torch.distributed as dist

import dsa_compile
from dsa_compile.backends.targets import default_device
from dsa_compile.cli.launch import run_on_ranks, world_size
from dsa_compile.model.sharding import shard
from dsa_compile.serving.cuda_graphs import graphed
from tests import one_card

pytestmark = pytest.mark.gpu


def as_the_command_does(job, *args):
    results = []
    run_on_ranks(lambda ranks: results.append(job(ranks, *args)), world_size(None))
    return results[0]


def exchanged(ranks, tokens, captured):
    """Each rank holds one expert, which multiplies by its number. Gives the largest error of three steps."""
    with torch.device(default_device()):
        x, weights, out = torch.empty(tokens, 128), torch.empty(tokens, 2), torch.empty(tokens, 128)
        experts, errors = torch.empty(tokens, 2, dtype=torch.int64), []

    def step():
        rows, shares, picks = ranks.dispatch(x, weights, experts, 1)
        results = rows * (shares * picks * (picks == ranks.rank)).sum(1, keepdim=True)
        out.copy_(ranks.combine(results, picks, 1) * ranks.sum(torch.ones_like(x)) / ranks.size)

    step = graphed(step) if captured else step
    torch.manual_seed(ranks.rank)
    for _ in range(3):
        x.normal_(), weights.uniform_(), experts.random_(-1, ranks.size)
        step()
        errors.append(float((out - x * (weights * experts.clamp_min(0)).sum(1, keepdim=True)).abs().max()))
    return max(errors)


def collectives(ranks):
    return {(tokens, captured): exchanged(ranks, tokens, captured) for captured in (False, True) for tokens in (3, 300)}


@pytest.mark.parametrize("size", [2, 4])
def test_collectives_alone_in_and_out_of_cuda_graphs(tmp_path, size):
    for errors in one_card.run(size, tmp_path, as_the_command_does, collectives):
        assert max(errors.values()) < 1e-4, errors


def generated(ranks, folder, mode):
    source, replays = one_card.source(folder), one_card.count_replays()
    model = source.load(shard(source.plan(), mode, ranks), default_device())
    settings = {"options": one_card.OPTIONS, "prefill_chunk": 356, "ignore_eos": True}
    return dsa_compile.generate(model, one_card.PROMPTS, max_new_tokens=12, **settings), len(replays)


def loaded_over_gloo():
    dist.init_process_group("gloo", rank=int(os.environ["RANK"]))
    with pytest.raises(dsa_compile.DsaError) as refusal:
        dsa_compile.load_model("tiny", device="cuda", parallel="tensor")
    dist.barrier()
    return str(refusal.value)


def checked_replays(folder, results):
    first = results[0][0]
    assert all(result == first for result, _ in results), results
    one_card.assert_follows_one_rank(folder, one_card.PROMPTS, first.tokens, first.logprobs)
    return min(replays for _, replays in results)


@pytest.mark.parametrize(("mode", "size"), [("tensor", 4), ("expert", 2), ("data", 2), ("data", 4)])
def test_generate_over_nccl_replays_cuda_graphs(tmp_path, mode, size):
    """With four ranks in `data`, one has no request."""
    folder = one_card.write_config(tmp_path / "model")
    assert checked_replays(folder, one_card.run(size, tmp_path, as_the_command_does, generated, folder, mode)) >= 8


def test_gloo_is_refused_before_its_gather_crashes_the_process(tmp_path):
    assert all("with the backend nccl" in message for message in one_card.run(2, tmp_path, loaded_over_gloo))
