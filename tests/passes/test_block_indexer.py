"""An indexer that ranks blocks of rows, and one that picks within them."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.backends.checks.check import row_error
from dsa_compile.backends.kernels.indexer import blocks as kernels
from dsa_compile.formats.caches import CacheLayout
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek_v41.config import TINY
from dsa_compile.model.families.deepseek_v41.model import Picked, best_blocks, within_blocks
from dsa_compile.model.layers.hyper_connections import MixedStreams
from dsa_compile.ops.block_indexer import Blocks
from dsa_compile.ops.indexer import Context
from dsa_compile.ops.storage import PagedCache
from dsa_compile.serving.paging import Paging
from tests.helpers import Rewriting, compare

SIZE, COUNT, K = 4, 3, 5


def step():
    """Queries, their weights, a cache, its table, requests and positions. Each token sees more than is chosen."""
    torch.manual_seed(0)
    cache = PagedCache(torch.randn(10, 8, 16), CacheLayout("plain", 16, 8))
    table, last = torch.randperm(10).int().view(2, 5), torch.tensor([13, 22, 39])
    return torch.randn(3, 12, 16), torch.randn(3, 12), cache, table, torch.tensor([0, 1, 1]), last


def scored(q, weights, cache, table, requests, last):
    keys = cache.read(cache.locate(table, requests), q.dtype)
    scores = (torch.einsum("thd,tsd->ths", q, keys).relu() * weights[:, :, None]).sum(1)
    return scores.masked_fill(torch.arange(scores.shape[1]) > last[:, None], -torch.inf)


def picked(scores, last):
    best = scores.topk(K, sorted=False).indices
    return best.masked_fill(best > last[:, None], -1).sort().values


def ranking(choose):
    def function(*inputs):
        scores, last = scored(*inputs), inputs[-1]
        return choose(scores, last).sort().values, picked(scores, last)

    return function


def as_in_the_model(scores, last):
    return best_blocks(scores, last, SIZE, COUNT)


def respelled(scores, last, pinned=lambda last: torch.div(last, SIZE, rounding_mode="floor"), pool=torch.amax):
    peaks = pool(scores.view(len(scores), -1, SIZE), 2)
    is_pinned = pinned(last).unsqueeze(1) == torch.arange(peaks.shape[1])
    return torch.topk(torch.where(is_pinned, torch.inf, peaks), COUNT, sorted=False)[1]


@pytest.mark.parametrize(("choose", "dynamic"), [(as_in_the_model, False), (as_in_the_model, True), (respelled, False)])
def test_blocks_are_ranked_by_the_indexer_that_picks_rows(choose, dynamic):
    *_, table, _, _ = inputs = step()
    if dynamic:
        torch._dynamo.mark_dynamic(table, 1)
    rewriting = compare(ranking(choose), *inputs)
    assert rewriting.applied("block_indexer") == 1
    assert [kernel.op for kernel in rewriting.report._kernels] == ["block_indexer"]


@pytest.mark.parametrize(
    ("choose", "reason"),
    [
        (lambda *args: respelled(*args, pinned=lambda last: last // 8), "the pinned block is not the newest one"),
        (lambda scores, last: respelled(scores.view(3, SIZE, -1).mT.flatten(1), last), "not runs of neighbouring rows"),
        (lambda *args: respelled(*args, pool=lambda x, dim: x.clamp_min(-99).mean(dim)), None),
    ],
)
def test_other_rankings_of_blocks_stay(choose, reason):
    rewriting = compare(ranking(choose), *step())
    assert rewriting.applied("block_indexer") == 0 and (reason or "") in str(rewriting.report)


def respelled_within(scores, blocks, size, fill=-torch.inf):
    by_block = scores.view(len(scores), -1, size)
    is_outside = torch.ones(by_block.shape[:2], dtype=torch.bool).scatter(1, blocks.long(), False)
    return torch.where(is_outside.unsqueeze(2), fill, by_block).view(scores.shape)


@pytest.mark.parametrize(
    ("keep", "applied"),
    [(within_blocks, 1), (respelled_within, 1), (lambda *args: respelled_within(*args, 9.0) + 0, 0)],
)
def test_picks_within_given_blocks(keep, applied):
    def function(blocks, *inputs):
        return picked(keep(scored(*inputs), blocks, SIZE), inputs[-1])

    blocks = torch.tensor([[3, 0, 2], [5, 1, 1], [9, 4, 0]], dtype=torch.int32)
    assert compare(function, blocks, *step()).applied("block_indexer") == applied


def test_a_layer_with_n_grams_and_two_levels_is_left_to_our_kernels_alone(device):
    """Every row is picked, so that rounding cannot change a choice."""
    layers = {"num_hidden_layers": 1, "compress_ratios": (2,), "candidate_source_layer_id": 0, "engram_layer_ids": (0,)}
    layers |= {"kv_source_layer_ids": (0,), "index_source_layer_ids": (0,), "n_routed_experts": 2}
    source = Source("test", dataclasses.replace(TINY, **layers), None, "fp8_block")
    model, positions = source.load(source.plan(), device), torch.arange(3, device=device)
    paging, (layer,) = Paging(model, 16, 64, 0), model.layers
    batch = paging.batch(paging.tables_in_order([3], device)[0], positions, 0 * positions, None)
    result, streams, places = model.begin(model.embed(positions), positions)
    streams, ngram_rows = streams._make(map(torch.rand_like, streams)), torch.randn(3, 384).to(result)
    result = torch.randn_like(result)

    def attend(cache):
        recalled = MixedStreams(layer.recall(result, streams, ngram_rows), streams.gates, streams.mixing)
        return layer.attend(result, recalled, places[2], batch, cache, Picked())

    rewriting = Rewriting(target="sm90")
    got, want = (
        run(dsa_compile.allocate_caches(model, 2, page_size=16, target="sm90")[1])
        for run in (torch.compile(attend, backend=rewriting, fullgraph=True), attend)
    )
    assert {entry["op"] for entry in rewriting.report.to_dict()["left_to_inductor"]} <= {"cat"}  # of tiny scales
    assert row_error(got[0], want[0]) < 0.12 and row_error(got[1].values, want[1].values) < 0.04
    assert got[2].slots.sort().values.equal(want[2].slots.sort().values)


def test_the_kernel_ahead_of_the_blocks_top_k_does_not_write_its_positions(device, monkeypatch):
    """On Hopper the two overlap until the top-k waits, and it reads its positions first."""
    launched, launch = [], kernels.launch
    monkeypatch.setattr(kernels, "launch", lambda *args, **sizes: launched.append(args) or launch(*args, **sizes))

    def select(peaks, context, page_size, k):
        assert not any(arg is context.positions for arg in launched[-1])
        return context.positions, peaks

    positions = torch.tensor([-1, 3, 40, 63, 500], device=device)
    context, scores = Context(None, positions * 0, positions), torch.randn(5, 64, device=device)
    assert kernels._best_blocks(scores, context, 64, Blocks(8, 3, None), select).tolist() == [2, 2, 5, 7, 7]
