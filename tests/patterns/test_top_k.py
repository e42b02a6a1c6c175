"""The top-k after an indexer's scores on contiguous keys."""

import pytest
import torch

from tests.helpers import Rewriting, compare

K = 6


def ranking(use):
    """`use` gets scores [batch, tokens, keys], which are -inf past each token's last key."""

    def run(q, weights, keys, last):
        scores = (torch.einsum("bthd,bsd->bths", q, keys).relu() * weights[..., None]).sum(2)
        return use(scores.masked_fill(torch.arange(keys.shape[1], device=q.device) > last[..., None], -torch.inf))

    return run


def inputs(least=K):
    last = torch.randint(least - 1, 40, (2, 3))
    last[0, 0] = least - 1
    return torch.randn(2, 3, 16, 32), torch.rand(2, 3, 16), torch.randn(2, 40, 32), last


def marked(picks, width=41):
    return picks.new_zeros((*picks.shape[:-1], width), dtype=torch.bool).scatter_(-1, picks.long(), True)[..., :40]


def without_hidden(scores):
    best, picks = scores.topk(K)
    picks = picks.masked_fill(best == -torch.inf, -1).int()
    return marked(torch.where((picks >= 0) & (picks < 40), picks, 40))


def checked_by_lookup(scores):
    picks = scores.topk(K).indices
    return marked(torch.where(scores.isfinite().gather(2, picks), picks, 40))


def past_padding(scores):
    """Ranks among real tokens become positions, as in transformers."""
    picks, counts = scores.topk(K).indices, (torch.arange(40) % 7 > 0).cumsum(0).repeat(2, 1)
    return marked(torch.searchsorted(counts, picks.flatten(1), right=True).reshape_as(picks))


SPELLINGS = {
    "a mask": (lambda s: marked(s.topk(K).indices), K),
    "an additive mask": (lambda s: torch.full_like(s, -torch.inf).scatter(2, torch.topk(s, K, 2)[1], 0), K),
    "for all heads": (lambda s: marked(s.topk(K).indices[:, None]), K),
    "flat rows": (lambda s: marked(s.flatten(0, 1).topk(K).indices.view(2, 3, K)), K),
    "hidden picks dropped": (without_hidden, 2),
    "hidden picks looked up": (checked_by_lookup, 2),
    "past padding": (past_padding, K),
    "unsorted": (lambda s: [x.sort().values for x in s.topk(K, sorted=False)], K),
    "tokens first": (lambda s: s.transpose(0, 1).topk(K, sorted=False).values.view(6, K).sum(1), K),
}


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize(("name", "dynamic"), [("hidden picks dropped", True), *((name, False) for name in SPELLINGS)])
def test_spellings_match(name, dynamic):
    use, least = SPELLINGS[name]
    q, weights, keys, last = inputs(least)
    function = ranking(use)
    if dynamic:
        torch._dynamo.mark_dynamic(keys, 1)
    rewriting = compare(function, q, weights, keys, last)
    assert rewriting.applied("top_k") == 1 and rewriting.ops == ["index_scores", "dense_topk"]


def weighted_by_rank(scores):
    return torch.zeros_like(scores).scatter(2, scores.topk(K).indices, torch.arange(K).float().expand(2, 3, K))


def by_another_rows_scores(scores):
    best, picks = scores.topk(K)
    return marked(picks[:, None].masked_fill(best[:, :, None] < 40, 40))


def written_through_a_view(scores):
    picks = scores.topk(K).indices
    picks.view(6, K)[:, 0] = 40
    return marked(picks)


IN_ORDER = {
    "the picks are returned": lambda s: s.topk(K).indices,
    "the scores are returned": lambda s: (marked((found := s.topk(K)).indices), found.values),
    "the best few": lambda s: marked(s.topk(K).indices[..., :2]),
    "a test of the rank": lambda s: marked(s.topk(K).indices.masked_fill(torch.arange(K) > 2, 40)),
    "a value for each rank": weighted_by_rank,
    "another row's scores": by_another_rows_scores,
    "rows cut anew": lambda s: marked(s.topk(K).indices.view(2, 6, K // 2)),
    "a search among them": lambda s: marked(torch.searchsorted(s.topk(K).indices, torch.full((2, 3, K), 20))),
    "a scatter along tokens": lambda s: torch.zeros(2, 40, K).scatter(1, s.topk(K).indices, 1.0),
    "a write through a view": written_through_a_view,
}


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("name", IN_ORDER)
def test_a_top_k_whose_order_counts_stays(name):
    rewriting = compare(ranking(IN_ORDER[name]), *inputs())
    assert rewriting.applied("top_k") == 0 and "their order counts" in rewriting.reasons("top_k")


OTHERS = {
    "the smallest": lambda s: s.topk(K, largest=False, sorted=False).values.sum(2),
    "among tokens": lambda s: s.topk(2, 1, sorted=False).values.sum(1),
    "float64": lambda s: s.double().topk(K, sorted=False).values.sum(2),
}


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("name", OTHERS)
def test_other_rankings_stay_without_a_reason(name):
    rewriting = compare(ranking(OTHERS[name]), *inputs())
    assert rewriting.ops == ["index_scores"] and not rewriting.reasons("top_k")


@pytest.mark.parametrize(("shape", "k"), [((), 1), ((3, 5), 0), ((0, 5), 2)])
def test_a_top_k_of_nothing(shape, k):
    assert compare(lambda x: x.topk(k).indices + 1, torch.randn(shape)).ops == []


@pytest.mark.usefixtures("any_kernel")
def test_an_unsorted_one_needs_no_canonical_forms():
    assert compare(ranking(SPELLINGS["unsorted"][0]), *inputs(), disable=["canonicalise"]).applied("top_k") == 1


def test_it_stays_when_the_reference_is_asked_for():
    rewriting = compare(ranking(without_hidden), *inputs(), target="sm90", kernels={"dense_topk": "reference"})
    assert rewriting.ops == ["index_scores"] and "no kernel takes" in rewriting.reasons("top_k")


def test_without_a_kernel_it_stays():
    assert compare(ranking(without_hidden), *inputs()).ops == ["index_scores"]


def test_on_our_kernels(device):
    """With small whole numbers every sum is exact, and a tiny slope breaks their ties."""
    q, weights, keys, last = (x.to(device) for x in inputs(2))
    q, keys, weights = q.sign().bfloat16(), keys.sign().bfloat16(), (weights * 3).ceil()

    def run(q, weights, keys, last):
        def use(scores):
            return without_hidden(scores + torch.arange(40, device=device) / 64)

        return ranking(use)(q.float(), weights, keys.float(), last)

    rewriting = Rewriting(target="sm90")
    assert torch.compile(run, backend=rewriting, fullgraph=True)(q, weights, keys, last).equal(
        run(q, weights, keys, last)
    )
    assert [launch["name"] for launch in rewriting.report.to_dict()["launches"]] == ["triton:scores", "triton:topk"]
