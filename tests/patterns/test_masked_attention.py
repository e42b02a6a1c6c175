"""Dense attention under a mask that is scattered from picks, with keys that the heads share."""

import pytest
import torch

from tests.helpers import Rewriting, compare

INF, LEAST = -torch.inf, torch.finfo(torch.float32).min


def scattered(picks, blank, mark, spare=0):
    """With a `spare` column, pick 20 is no key."""
    return torch.full((*picks.shape[:2], 20 + spare), blank).scatter_(-1, picks, mark)[..., :20]


def absorbed(hide):
    def run(q, q_rope, latents, ropes, picks, extra):
        latents, ropes = latents[:2, :20], ropes[:2, :20]
        scores = (torch.einsum("bshc,btc->bsht", q, latents) + torch.einsum("bshr,btr->bsht", q_rope, ropes)) * 0.3
        return torch.einsum("bsht,btc->bshc", hide(scores, picks, extra).softmax(-1), latents)

    return run


def adding(mask):
    return absorbed(lambda scores, picks, extra: scores.add_(mask(picks, extra)[:, :, None]))


def filling(mask, fill):
    return absorbed(lambda scores, picks, extra: scores.masked_fill(mask(picks, extra)[:, :, None], fill))


def inputs(tokens, spare):
    """Picks repeat. One token picks no key if there is a `spare` column, and `extra` hides all from another."""
    picks, extra = torch.randint(20, (2, tokens, 5)), torch.randn(2, tokens, 20)
    picks[..., 1], picks[0, 0] = picks[..., 0], 19 + spare
    extra[1, 0], extra[1, 1:] = INF, LEAST
    queries = torch.randn(2, tokens, 3, 8), torch.randn(2, tokens, 3, 4)
    return *queries, torch.randn(3, 32, 8), torch.randn(3, 32, 4), picks, extra


MASKS = {
    "-inf": (adding(lambda picks, _: scattered(picks, INF, 0)), 0),
    "-inf, from a top-k": (adding(lambda _, extra: scattered(extra.topk(4)[1], INF, 0)), 0),
    "-inf, and an empty row": (adding(lambda picks, _: scattered(picks, INF, 0, 1)), 1),
    "-inf, plus another": (adding(lambda picks, extra: scattered(picks, INF, 0).add_(extra)), 0),
    "the least float": (adding(lambda picks, _: torch.where(scattered(picks, False, True, 1), 0.0, LEAST)), 1),
    "a finite fill": (filling(lambda picks, _: scattered(picks, True, False, 1), -1e9), 1),
    "two booleans": (filling(lambda picks, extra: ~(scattered(picks, False, True) & (extra > 0)), INF), 0),
}


@pytest.mark.parametrize(("name", "tokens"), [("-inf", 1), *((name, 2) for name in MASKS)])
def test_masks_match_and_keep_their_empty_rows(name, tokens):
    rewriting = compare(MASKS[name][0], *inputs(tokens, MASKS[name][1]))
    assert rewriting.applied("sparse_mla") == 1, rewriting.reasons("sparse_mla")
    ops = [str(node.target) for node in rewriting.graphs[0].nodes]
    assert not any("softmax" in op for op in ops) and any("sort" in op for op in ops) == ("top-k" not in name)


def test_the_lengths_may_be_dynamic():
    def run(q, keys, ranks):
        mask = torch.full_like(ranks, INF).scatter(-1, ranks.topk(4)[1], 0)
        return (q @ keys.T + mask[:, None]).softmax(-1) @ keys

    args = torch.randn(3, 2, 8), torch.randn(20, 8), torch.randn(3, 20)
    assert compare(run, *args, dynamic=True).applied("sparse_mla") == 1


def test_picks_that_may_repeat_leave_the_tokens_dynamic():
    def run(q, keys, picks):
        return (q @ keys.T + torch.full((len(picks), 20), INF).scatter(-1, picks, 0)[:, None]).softmax(-1) @ keys

    compiled = torch.compile(run, backend=(rewriting := Rewriting()))
    for tokens in (3, 7):
        q, picks = torch.randn(tokens, 2, 8), torch.randint(20, (tokens, 4))
        torch._dynamo.mark_dynamic(q, 0), torch._dynamo.mark_dynamic(picks, 0)
        torch.testing.assert_close(compiled(q, keys := torch.randn(20, 8), picks), run(q, keys, picks))
    assert rewriting.applied("sparse_mla") == 1


def with_weights(q, q_rope, latents, ropes, picks, extra):
    keys = latents[:2, None, :20]
    weights = (q @ keys.mT + scattered(picks, INF, 0)[:, :, None]).softmax(-1)
    return weights @ keys, weights


@pytest.mark.parametrize(
    ("function", "spare", "reason"),
    [
        (adding(lambda picks, _: scattered(picks, -2.0, 0)), 0, "does not hide them"),
        (adding(lambda picks, _: scattered(picks, -1e4, 0, 1)), 1, "a row that sees no pick"),
        (filling(lambda picks, _: scattered(picks, False, True), INF), 0, "may leave more keys visible"),
        (filling(lambda picks, extra: scattered(picks, True, False) & (extra < 1), INF), 0, "more keys visible"),
        (with_weights, 0, "the attention weights are used too"),
    ],
)
def test_look_alikes_are_declined(function, spare, reason):
    rewriting = compare(function, *inputs(2, spare))
    assert rewriting.applied("sparse_mla") == 0 and reason in rewriting.reasons("sparse_mla")


def test_picks_that_are_written_to_may_repeat():
    def run(q, keys, ranks):
        picks = ranks.topk(4)[1]
        picks[:, 1] = picks[:, 0]
        return (q @ keys.T + torch.full_like(ranks, INF).scatter(-1, picks, 0)[:, None]).softmax(-1) @ keys

    compare(run, torch.randn(3, 2, 8), torch.randn(20, 8), torch.randn(3, 20))
