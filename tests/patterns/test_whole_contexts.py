"""An indexer with a mask of its own on a paged cache, and causal latent attention against all of a cache's rows."""

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile import CacheLayout, PagedCache
from tests.helpers import compare

RANKINGS = {
    "the newest always kept": lambda s, at, last: s.masked_fill(last - at < 2, torch.inf).masked_fill(
        at > last, -torch.inf
    ),
    "by where": lambda s, at, last: torch.where(at <= last, s + (at < 1) * 100.0, -1e9),
    "by blocks": lambda s, at, last: s.masked_fill(at > last, -torch.inf).unflatten(1, (-1, 2)).amax(-1),
}
NOT_CAUSAL = {
    "no mask": lambda s, at, last: s,
    "moved before the mask": lambda s, at, last: s.flip(1).masked_fill(at > last, -torch.inf),
    "read beside the mask": lambda s, at, last: s.masked_fill(at > last, -torch.inf) + s.amax(1, keepdim=True),
    "another comparison": lambda s, at, last: s.masked_fill(at < last, -torch.inf),
}


def paged_inputs(width):
    cache = PagedCache(torch.randn(6, 4, width), CacheLayout("plain", width, 4))
    return cache, torch.randperm(6).view(2, 3).int(), torch.tensor([0, 1, 1]), torch.tensor([6, 11, 7])


def ranked(ranking):
    def best_scores(q, weights, cache, table, requests, positions):
        keys = cache.read(cache.locate(table, requests), q.dtype)
        scores = (torch.einsum("thd,tsd->ths", q, keys).relu() * weights[..., None]).sum(1)
        return ranking(scores, torch.arange(keys.shape[1]), positions[:, None]).topk(4).values

    return compare(best_scores, torch.randn(3, 2, 8), torch.randn(3, 2), *paged_inputs(8))


@pytest.mark.parametrize("name", RANKINGS)
def test_an_indexer_with_its_own_ranking_reads_the_pages_where_they_lie(name):
    rewriting = ranked(RANKINGS[name])
    assert rewriting.applied("indexer") == 1 and rewriting.ops == ["paged_index_scores"]
    assert "dsa::read_rows" not in [left["op"] for left in rewriting.report.to_dict()["left_to_inductor"]]


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_scores_past_the_position_are_computed_if_anything_can_see_them(name):
    rewriting = ranked(NOT_CAUSAL[name])
    assert rewriting.ops == ["index_scores"] and "a copy of each token's whole context" in rewriting.report.summary()


def by_hand(q, rows, visible, fill=-torch.inf, score_mod=lambda scores: scores):
    scores = score_mod(torch.einsum("bthc,bnc->bthn", q, rows) * 0.3).masked_fill(~visible[..., None, :], fill)
    return torch.einsum("bthn,bnv->bthv", scores.softmax(-1), rows[..., :8])


def in_two_products(q, rows, visible):
    scores = q[..., :8] @ rows[:, None, :, :8].mT + q[..., 8:] @ rows[:, None, :, 8:].mT
    return torch.where(visible[..., None, :], scores * 0.3, -torch.inf).softmax(-1) @ rows[:, None, :, :8]


SPELLINGS = {
    "by hand": by_hand,
    "a finite fill": lambda *args: by_hand(*args, fill=-1e30),
    "a soft cap": lambda *args: by_hand(*args, score_mod=torch.tanh),
    "two products": in_two_products,
    "SDPA": lambda q, rows, visible: F.scaled_dot_product_attention(
        q, rows[:, None], rows[:, None, :, :8], visible[..., None, :]
    ),
}


def attended(attend, positions, visible=lambda at, last: at <= last):
    def causal(q, rows, positions):
        return attend(q, rows, visible(torch.arange(rows.shape[1]), positions[..., None]))

    return compare(causal, torch.randn(2, 3, 4, 10), torch.randn(2, 12, 10), torch.tensor(positions))


@pytest.mark.parametrize("name", SPELLINGS)
def test_causal_attention_on_a_plain_tensor(any_kernel, name):
    """One token sees nothing, and one lies past the cache's end."""
    rewriting = attended(SPELLINGS[name], [[0, 5, -1], [11, 20, 3]])
    assert rewriting.applied("dense_mla") == 1 and rewriting.ops == ["dense_mla"]
    assert not rewriting.report.to_dict()["unfused"]


def test_the_batch_may_share_its_positions(any_kernel):
    assert attended(by_hand, [4, 5, 6]).applied("dense_mla") == 1


def test_a_window_is_not_taken_for_a_causal_mask(any_kernel):
    rewriting = attended(by_hand, [4, 5, 6], lambda at, last: (at <= last) & (at > last - 3))
    assert rewriting.applied("dense_mla") == 0 and "attention stays with Inductor" in rewriting.report.summary()


def test_a_causal_mask_on_the_scores_of_a_paged_context(any_kernel):
    def attend(q, cache, table, requests, positions):
        rows = cache.read(cache.locate(table, requests), q.dtype)
        scores = torch.einsum("thc,tnc->thn", q, rows)
        scores = scores.masked_fill(torch.arange(rows.shape[1]) > positions[:, None, None], -torch.inf)
        return torch.einsum("thn,tnv->thv", scores.softmax(-1), rows[..., :8])

    rewriting = compare(attend, torch.randn(3, 4, 10), *paged_inputs(10))
    assert rewriting.ops == ["dense_mla"] and "near miss" not in rewriting.report.summary()
    assert "dsa::read_rows" not in [left["op"] for left in rewriting.report.to_dict()["left_to_inductor"]]


def test_without_a_kernel_inductor_keeps_it():
    arguments = torch.randn(2, 3, 4, 10), torch.randn(2, 12, 10), torch.arange(3)
    report = dsa_compile.explain(lambda q, rows, at: by_hand(q, rows, torch.arange(12) <= at[:, None]), *arguments)
    assert report.applied("dense_mla") == 0
