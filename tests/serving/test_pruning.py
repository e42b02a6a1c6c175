"""Leaving tokens out of a model's last layers changes no result. Every row that is not written holds NaN."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.model.caches import leaves
from dsa_compile.serving import pruning
from dsa_compile.serving.paging import Paging
from dsa_compile.serving.session import Session
from tests.checkpoints import PROMPTS
from tests.helpers import in_runner
from tests.model import whole_v41
from tests.model.oracles import generated, with_random_weights


def poison(monkeypatch, model_class):
    """Before each step, its tokens' rows of every window become NaN. Gives each step's tokens, at first and at last."""
    sizes, hidden_states, restore = [], model_class.hidden_states, dsa_compile.Batch.restore

    def poisoned(model, tokens, batch, caches):
        for cache in leaves(caches):
            if cache.window:
                cache.append(batch, cache.data.new_full((len(tokens), cache.layout.width), torch.nan))
        sizes.append([len(tokens)])
        return hidden_states(model, tokens, batch, caches).nan_to_num()

    def counted(batch, x):
        sizes[-1].append(len(x))
        return restore(batch, x)

    monkeypatch.setattr(model_class, "hidden_states", poisoned)
    monkeypatch.setattr(dsa_compile.Batch, "restore", counted)
    monkeypatch.setattr(pruning, "GRAIN", 1)
    return sizes


def assert_same(got, want):
    assert got.tokens == want.tokens
    torch.testing.assert_close(got.logprobs, want.logprobs, atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    """Two layers follow the last one that makes rows, with windows of 6. One has an indexer, and one n-grams."""
    sizes = whole_v41.SIZES | {"engram_layer_ids": [0, 5]}
    folder = whole_v41.write(tmp_path_factory.mktemp("v41"), whole_v41.random_tensors(sizes), sizes)
    return dsa_compile.load_model(folder, mtp=True)


@pytest.mark.parametrize(("chunk", "page_size", "drafts"), [(None, 64, 0), (17, 4, 3), (64, 1, 3)])
def test_generate_gives_the_same_tokens_and_drafts(v41, monkeypatch, chunk, page_size, drafts):
    settings, blocks, draft_block = (
        {"prefill_chunk": chunk, "page_size": page_size, "mtp": drafts},
        [],
        Session.draft_block,
    )
    monkeypatch.setattr(Session, "draft_block", lambda s: draft_block(s) or blocks.append(s.pending.tolist()))
    sizes = poison(monkeypatch, type(v41))
    want = generated(v41, prompt_logprobs=True, **settings)
    assert all(first == last for first, last in sizes), "scoring a prompt reads every token"

    want_blocks, blocks[:], sizes[:] = blocks[:], [], []
    assert_same(generated(v41, prompt_logprobs=False, **settings), want)
    assert blocks == want_blocks
    assert sizes[0] == {None: [116, 6 + 6 + 5], 17: [17, 1], 64: [64, 1]}[chunk]


def test_one_token_less_would_show(v41, monkeypatch):
    want, within = generated(v41), dsa_compile.Batch.within
    poison(monkeypatch, type(v41))
    monkeypatch.setattr(dsa_compile.Batch, "within", lambda batch, reach: within(batch, reach - (reach == 10)))
    with pytest.raises(AssertionError):
        assert_same(generated(v41, prompt_logprobs=False), want)


def test_picks_and_hooks_get_every_token(v41, monkeypatch):
    sizes = poison(monkeypatch, type(v41))
    generated(v41, prompt_logprobs=False, max_new_tokens=1, return_picks=True)
    with v41.layers[5].register_forward_hook(lambda *_: None):
        generated(v41, prompt_logprobs=False, max_new_tokens=1)
    assert sizes == [[116, 116]] * 2


class Smoother(nn.Module):
    """Adds the mean of a window's rows."""

    def __init__(self):
        super().__init__()
        self.row, self.cache = nn.Linear(16, 16), dsa_compile.Windowed(16, 4)

    def forward(self, x, batch, cache):
        cache.append(batch, self.row(x).tanh())
        return x + cache.read(cache.visible(batch), x.dtype).mean(1)


class Smoothers(nn.Module):
    config = SimpleNamespace(vocab_size=200)
    max_reach = 9

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(200, 16), nn.Linear(16, 200)
        self.blocks = nn.ModuleList(Smoother() for _ in range(3))

    def hidden_states(self, tokens, batch, caches):
        x = self.embed(tokens)
        for i, (block, cache) in enumerate(zip(self.blocks, caches)):
            x, batch = batch.within((3 - i) * 3)(x, batch)
            x = block(x, batch, cache)
        return batch.restore(x)

    def logits(self, hidden):
        return self.head(hidden)


def test_a_model_of_ones_own_compiles_nothing_more(monkeypatch):
    model, graphs = with_random_weights(Smoothers()), []
    sizes = poison(monkeypatch, Smoothers)
    with in_runner(lambda graph, *_, **__: graphs.append(graph) or graph.forward):
        want, compiled = generated(model, backend="dsa"), len(graphs)
        assert_same(generated(model, backend="dsa", prompt_logprobs=False), want)
    assert [116, 12] in sizes and len(graphs) == compiled


def test_a_runner_prunes_only_by_the_distances_that_it_is_given(monkeypatch):
    model, positions, tokens = with_random_weights(Smoothers()), torch.arange(40), torch.tensor(PROMPTS[0][:40])
    sizes, paging = poison(monkeypatch, Smoothers), Paging(model, 64, 40, 0)
    batch = paging.batch(paging.tables_in_order([40], "cpu")[0], positions, positions * 0, None)
    runner, rows = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 2), backend="eager"), [19, 39]
    want, distances = runner.step(tokens, batch, rows), 19 - positions % 20
    torch.testing.assert_close(runner.step(tokens, batch, rows, distances), want)
    assert sizes == [[40, 40], [40, 8]]

    for wrong in (distances[1:], distances - 1, distances.float()):
        with pytest.raises(DsaError, match="distances must be 40 integers on the CPU, none negative"):
            runner.step(tokens, batch, rows, wrong)
    monkeypatch.setattr(dsa_compile.Batch, "restore", lambda _, x: x)
    with pytest.raises(DsaError, match=r"gave 8 rows for 40 tokens: end it with batch\.restore"):
        runner.step(tokens, batch, rows, distances)
    model.max_reach = -1
    with pytest.raises(DsaError, match="a count of tokens as its `max_reach`, where it has -1"):
        generated(model)
