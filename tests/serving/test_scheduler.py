"""Requests leave the batch and wait their turn, and no token changes for it."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

import dsa_compile
from dsa_compile import DsaError, Runner, generate
from dsa_compile.serving import scheduler
from dsa_compile.serving.paging import Paging
from dsa_compile.serving.sampling import Draw
from dsa_compile.serving.session import Session
from tests.serving.test_generate import tiny

PROMPTS = [[(7 * i + 3 * j) % 512 for j in range(2 + 5 * i % 23)] for i in range(20)]
SETTINGS = {"max_new_tokens": 20, "backend": "eager", "page_size": 4}
SAMPLING = {"temperature": 1.0, "top_k": 100, "seed": 3}
ENDS = tuple(range(0, 512, 8))


@pytest.fixture(scope="module")
def model():
    return tiny(mtp=True, num_hidden_layers=1, eos_token_ids=ENDS)


@pytest.fixture(scope="module")
def answers(model):
    """From one batch that no request leaves, cut at each end-of-sequence token afterwards."""

    def answer(**settings):
        rows = generate(model, PROMPTS, ignore_eos=True, **SETTINGS, **settings).tokens
        return [row[: next((i + 1 for i, token in enumerate(row) if token in ENDS), None)] for row in rows]

    return {"greedy": answer(), "sampled": answer(**SAMPLING)}


@pytest.fixture
def rows(monkeypatch):
    """How many rows each decode step runs."""
    counts, decode = [], Session.decode
    monkeypatch.setattr(Session, "decode", lambda self: counts.append(len(self.requests)) or decode(self))
    return counts


def with_memory_for(share, monkeypatch):
    monkeypatch.setattr(scheduler, "cache_bytes", lambda *args: 1 << 50)
    monkeypatch.setattr(scheduler, "free_memory", lambda device: int(share * (1 << 50)))


def as_if_captured(monkeypatch):
    """A replay reads the memory that its capture did. No two rows share a page. Gives each capture's rows."""
    sizes = []

    def graphed(step):
        session = step.__self__
        sizes.append(len(session.requests))
        captured = {name: buffer.data_ptr() for name, buffer in session.buffers().items()}

        def replay():
            scratch = len(session.runner.caches[0].latent.data) - 1
            pages = [page for row in session.tables["paged"].tolist() for page in set(row) - {scratch}]
            assert len(pages) == len(set(pages)) and (session.tables["paged"][session.position == 0] == scratch).all()
            step()
            assert captured == {name: buffer.data_ptr() for name, buffer in session.buffers().items()}

        return replay

    monkeypatch.setattr(scheduler, "captures", lambda model: True)
    monkeypatch.setattr(scheduler, "graphed", graphed)
    return sizes


def test_finished_requests_leave_the_batch(model, answers, rows):
    tokens = generate(model, PROMPTS, **SETTINGS).tokens
    assert tokens == answers["greedy"] and len(set(map(len, tokens))) > 5
    assert sum(rows) == sum(len(row) - 1 for row in tokens)


def test_torchs_generator_gives_the_same_sample_when_others_leave(model):
    results = []
    for ignore_eos in (False, True):
        torch.manual_seed(1)
        results.append(generate(model, PROMPTS[:5], temperature=1.0, ignore_eos=ignore_eos, **SETTINGS).tokens)
    assert results[0] != results[1] and all(long[: len(short)] == short for short, long in zip(*results))


@pytest.mark.parametrize(("answer", "settings"), [("sampled", SAMPLING), ("greedy", {"mtp": 2})])
def test_more_prompts_than_fit_wait_their_turn(model, answers, rows, monkeypatch, answer, settings):
    with_memory_for(0.4, monkeypatch)
    assert generate(model, PROMPTS, **SETTINGS, **settings).tokens == answers[answer]
    assert 3 < max(rows) <= 6


def test_one_request_runs_on_the_least_memory(model, answers, rows, monkeypatch):
    with_memory_for(1e-9, monkeypatch)
    assert generate(model, PROMPTS[:3], **SETTINGS).tokens == answers["greedy"][:3] and set(rows) == {1}


@pytest.mark.parametrize(("share", "captures"), [(2, [16, 8]), (0.7, [8, 11])])
def test_captured_steps_have_few_sizes_and_fixed_buffers(model, answers, monkeypatch, share, captures):
    with_memory_for(share, monkeypatch)
    sizes = as_if_captured(monkeypatch)
    monkeypatch.setattr(scheduler, "STEPS_BETWEEN_CHECKS", 3)
    assert generate(model, PROMPTS, **SETTINGS, **SAMPLING).tokens == answers["sampled"]
    assert sizes == captures


@pytest.mark.parametrize(
    ("drafts", "temperature", "draw"), [(2, 0.0, Draw()), (0, 1.0, Draw(5, 0.9, True)), (0, 1.0, Draw(crowd=4))]
)
def test_a_decode_step_reads_nothing_on_the_host(drafts, temperature, draw):
    """Meta tensors have no values to read."""
    plan = dsa_compile.load_model("tiny", device="meta", layers=1)
    runner = SimpleNamespace(model=plan, caches=dsa_compile.allocate_caches(plan, 2, target="cpu"))
    embed = plan.model.embed_tokens
    runner._outputs = lambda tokens, *_: (embed(tokens), lambda rows: plan.logits(embed(tokens)[rows]))
    runner._draft = lambda tokens, hidden, topk, batch: (hidden, hidden)
    runner._draft_logits = plan.logits
    session = Session(runner, Paging(plan, 64, 1, drafts), 2, 64, 4, temperature, draw)
    session.decode()
    with pytest.raises(NotImplementedError, match="meta tensor"):
        session.news([0, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [SAMPLING | {"top_p": 0.95}, {"mtp": 2}])
def test_captured_steps_equal_uncaptured_ones_as_requests_come_and_go(device, monkeypatch, settings):
    model = dsa_compile.load_model("tiny", device=device, layers=1, mtp=True)
    model.config = dataclasses.replace(model.config, eos_token_ids=ENDS)
    settings = settings | {"max_new_tokens": 20, "prompt_logprobs": True, "options": {"deterministic": True}}
    with_memory_for(0.7, monkeypatch)
    got = generate(model, PROMPTS, **settings)
    monkeypatch.setattr(scheduler, "graphed", lambda step: step)
    assert got == generate(model, PROMPTS, **settings) and len(set(map(len, got.tokens))) > 2


@pytest.mark.gpu
def test_logits_that_turn_nan_in_a_replay_are_an_error(device, monkeypatch):
    model, hidden = dsa_compile.load_model("tiny", device=device, layers=1), Runner._hidden

    def spoiled(self, tokens, batch):
        return hidden(self, tokens, batch).masked_fill(batch.positions[:, None] == 7, torch.nan)

    monkeypatch.setattr(Runner, "_hidden", spoiled)
    with pytest.raises(DsaError, match="the logits for prompt 2 are not finite"):
        generate(model, [[1], [2, 3, 4]], max_new_tokens=6, options={"deterministic": True})
