"""A module of a user's own, with all four kinds of cache, served by `generate`, `Runner` and `explain`."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dsa_compile
from dsa_compile import Batch, Compressed, DsaError, Paged, PageTable, RequestState, Runner, Windowed
from dsa_compile.serving import scheduler
from dsa_compile.serving.blocks import find_blocks
from dsa_compile.serving.explain import explain_layers

WIDTH, WINDOW, RATIO, DECAY = 8, 5, 3, 0.75
PROMPTS = [[(7 * i + 3 * length) % 11 for i in range(length)] for length in (1, 23, 2, 9, 14)]


def attend(x, rows, unused):
    scores = torch.einsum("tc,tsc->ts", x, rows).masked_fill(unused, -torch.inf)
    return torch.einsum("ts,tsc->tc", scores.softmax(-1).masked_fill(unused, 0), rows)


class Block(nn.Module):
    """Attention over all tokens, over a window and over groups' means, and a decaying sum."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4 * WIDTH, WIDTH)
        self.cache = Paged(WIDTH), Windowed(WIDTH, WINDOW), Compressed(WIDTH, RATIO), RequestState((2, WIDTH // 2))

    def forward(self, x, batch, cache):
        everything, recent, groups, state = cache
        everything.append(batch, x)
        recent.append(batch, x)
        groups.append(batch, recent.read(recent.visible(batch), x.dtype)[:, -RATIO:].mean(1))
        parts = []
        for rows in (everything, recent, groups):
            slots = rows.visible(batch)
            parts.append(attend(x, rows.read(slots, x.dtype), slots < 0))
        age = batch.positions[:, None] - batch.positions
        counts = (batch.requests[:, None] == batch.requests) & (age >= 0) & (batch.slots >= 0)
        before = state.load(batch).flatten(1)[batch.requests]
        sums = torch.where(counts, DECAY**age, 0) @ x + before * DECAY ** counts.sum(1, keepdim=True)
        state.store(batch, sums.unflatten(1, (2, -1)))
        return self.mix(torch.cat([*parts, sums], -1)).tanh() + x

    def whole(self, x):
        """The same for one whole text, with no cache."""
        place = torch.arange(len(x))
        age, means = place[:, None] - place, x[: len(x) // RATIO * RATIO].unflatten(0, (-1, RATIO)).mean(1)
        incomplete = (torch.arange(len(means)) + 1) * RATIO > place[:, None] + 1
        views = (x, age < 0), (x, (age < 0) | (age >= WINDOW)), (means, incomplete)
        parts = [attend(x, rows.expand(len(x), -1, -1), unused) for rows, unused in views]
        return self.mix(torch.cat([*parts, torch.where(age >= 0, DECAY**age, 0) @ x], -1)).tanh() + x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.config = SimpleNamespace(vocab_size=11)
        self.wte, self.h, self.out = nn.Embedding(11, WIDTH), nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, 11)

    def hidden_states(self, tokens, batch, caches):
        x = self.wte(tokens)
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, batch, cache)
        return x

    def logits(self, hidden):
        return self.out(hidden)

    def whole(self, tokens):
        x = self.wte(torch.tensor(tokens))
        for block in self.h:
            x = block.whole(x)
        return self.out(x).log_softmax(-1)


class Drafting(Net):
    def __init__(self):
        super().__init__()
        self.mtp = Block()

    def draft(self, tokens, hidden, picks, batch, caches):
        return self.mtp(self.wte(tokens), batch, caches[0]), tokens[:, None]


def assert_serves(model, prompts=PROMPTS, **settings):
    result = dsa_compile.generate(model, prompts, **{"max_new_tokens": 14, "backend": "eager"} | settings)
    for prompt, tokens, logprobs in zip(prompts, result.tokens, result.logprobs):
        best = model.whole(prompt + tokens)[len(prompt) - 1 : -1].max(-1)
        assert tokens == best.indices.tolist() and logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
    return result


@pytest.mark.parametrize(("page_size", "chunk"), [(1, 1), (2, 4), (4, 7), (64, None)])
def test_every_kind_of_cache_gives_the_whole_texts_result(page_size, chunk):
    assert_serves(Net(), page_size=page_size, prefill_chunk=chunk)


def test_pages_and_states_pass_from_one_request_to_the_next(monkeypatch):
    monkeypatch.setattr(scheduler, "free_memory", lambda device: 1)
    assert_serves(Net(), page_size=2, prefill_chunk=4)


@pytest.mark.parametrize("drafts", [1, 3])
def test_rejected_drafts_leave_windows_and_states_right(drafts):
    assert 0 < assert_serves(Drafting(), mtp=drafts, page_size=1, prefill_chunk=2).acceptance_rate < 1


def test_a_window_takes_no_more_pages_for_a_longer_text():
    paging = scheduler.Paging(Net(), page_size=2, chunk=3, drafts=0)
    assert paging.pages(1200) == {"paged": 600, "window:5": 4, "compressed:3": 200, "state": 1}


def test_its_layers_are_compiled_once():
    model = Net()
    assert list(find_blocks(model, True)) == [(block, "forward") for block in model.h]
    torch._dynamo.utils.counters.clear()
    assert_serves(model, [PROMPTS[3], PROMPTS[4]], backend="dsa", page_size=2, prefill_chunk=8, max_new_tokens=6)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 2


def test_explain_names_its_layers():
    kernels = explain_layers(Net(), {"target": "sm90"}, tokens=4).to_dict()["kernels"]
    assert {kernel["where"] for kernel in kernels} == {"h.0", "h.1"}


def without(name):
    return type("Mine", (Net,), {name: None})()


def changed(**attributes):
    model = Net()
    for block in model.h:
        vars(block).update(attributes)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: without("logits"), r"Mine cannot be served. It lacks a method logits\(hidden\)$"),
        (lambda: type("Mine", (Net,), {"hidden_states": lambda self, x: x})(), r"where it has hidden_states\(x\)"),
        (lambda: nn.Linear(2, 2), "hidden_states.*; a method logits.*; a module that declares.*; a `config`"),
        (lambda: changed(keys=Paged(4)), "the name `cache` for h.0.keys"),
        (lambda: changed(cache=(Paged(4), torch.ones(3))), "a declaration in place of the Tensor in h.0.cache"),
        (lambda: type("Mine", (Drafting,), {"draft": None})(), r"lacks a method draft\("),
        (lambda: changed(cache=Windowed(8, 0)), "Windowed needs an integer window of at least 1, got 0"),
        (lambda: changed(cache=Paged(8, holds="keys")), "not 'keys'"),
        (lambda: "tiny", "must be an nn.Module"),
    ],
)
def test_a_module_is_told_what_it_lacks(model, message):
    with pytest.raises(DsaError, match=message):
        dsa_compile.generate(model(), [[1]])


def step_at_position_9(**tables):
    model, slot = Net(), torch.tensor([0])
    runner = Runner(model, dsa_compile.allocate_caches(model, 5, page_size=2), backend="eager")
    tables = {"window:5": [-1, -1, 0, 1, 2], "compressed:3": [0, 1], "state": [0]} | tables
    tables = {name: PageTable(slot, torch.tensor([row])) for name, row in tables.items() if row}
    return runner.step(slot, Batch(slot + 9, slot, slot, torch.arange(5)[None], tables))


def test_pages_behind_the_window_may_be_gone():
    assert step_at_position_9().isfinite().all()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"window:5": [0, 0, -1, 1, 2]}, "block table 'window:5' must hold pages from 0 to 4"),
        ({"compressed:3": [0]}, "block table 'compressed:3' must hold"),
        ({"state": [5]}, "block table 'state' must hold"),
        ({"state": None}, "a cache on the table 'state', which the batch's `tables` lack"),
    ],
)
def test_a_missing_page_is_refused_in_every_table(tables, message):
    with pytest.raises(DsaError, match=message):
        step_at_position_9(**tables)


def test_caches_must_be_the_declared_ones():
    model = Net()
    caches = [cache[::-1] for cache in dsa_compile.allocate_caches(model, 2)]
    with pytest.raises(DsaError, match=r"h\.0 declares caches with the tables and widths"):
        Runner(model, caches)
