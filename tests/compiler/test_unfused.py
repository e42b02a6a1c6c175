"""Attention, top-k and expert work that stays with Inductor is in the summary, and fails `require`."""

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile import CacheLayout, DsaError, PagedCache
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.serving.explain import explain_layers
from tests.helpers import compare

R = torch.randn


def dense_attention(q, rows):
    return torch.einsum("ths,sc->thc", torch.einsum("thc,sc->ths", q, rows).softmax(-1), rows)


def gathered_attention(q, table, picks):
    rows = table[picks]
    return torch.einsum("thk,tkc->thc", torch.einsum("thc,tkc->thk", q, rows).softmax(-1), rows)


def best_of_the_heads(q, keys):
    return torch.einsum("thd,sd->ths", q, keys).amax(1).topk(4).indices


def ungated_experts(x, picks, up, down):
    return torch.einsum("tkh,tkdh->td", torch.einsum("td,tkhd->tkh", x, up[picks]).cumsum(-1), down[picks])


def one_expert_of_a_loop(x, rows, up, down):
    return torch.zeros_like(x).index_add_(0, rows, F.linear(F.linear(x[rows], up).relu(), down))


def loop_over_experts(x, picks, up, down):
    out = torch.zeros_like(x)
    for expert in range(2):
        rows, _ = torch.where(picks == expert)
        out.index_add_(0, rows, F.linear(F.linear(x[rows], up[expert]).relu(), down[expert]))
    return out


def newest_always_kept(q, weights, pages, table, requests):
    cache = PagedCache(pages, CacheLayout("plain", 8, 4))
    keys = cache.read(cache.locate(table, requests), q.dtype)
    scores = torch.einsum("ths,th->ts", torch.einsum("thd,tsd->ths", q, keys).relu(), weights)
    return scores.masked_fill(torch.arange(8) > 5, torch.inf).topk(4, sorted=False).indices


PICKS = torch.randint(4, (3, 2))
PAGED = R(3, 2, 8), R(3, 2), R(4, 4, 8), PICKS.int(), torch.arange(3)
LEFT = {
    "dense attention": (["sparse_mla"], dense_attention, R(3, 2, 8), R(20, 8)),
    "torch's attention": (["sparse_mla"], lambda x: F.scaled_dot_product_attention(x, x, x), R(1, 2, 5, 8)),
    "an indexer with a maximum": (["indexer"], best_of_the_heads, R(3, 2, 8), R(20, 8)),
    "a ReLU router": (["routing"], lambda x, w: F.linear(x, w).relu().topk(2), R(3, 8), R(16, 8)),
    "experts of another form": (["moe"], ungated_experts, R(3, 8), PICKS, R(4, 6, 8), R(4, 8, 6)),
    "a loop over experts": (["moe", "moe"], loop_over_experts, R(3, 8), PICKS, R(2, 6, 8), R(2, 8, 6)),
    "one expert's rows": (["moe"], one_expert_of_a_loop, R(5, 8), torch.arange(2), R(6, 8), R(8, 6)),
    "a copied context": (["top_k", "indexer"], newest_always_kept, *PAGED),
    "a linear layer and a softmax": ([], lambda x, w: F.linear(F.linear(x, w).softmax(-1), w), R(3, 8), R(8, 8)),
}


@pytest.mark.parametrize("name", LEFT)
def test_work_that_is_left_is_a_near_miss_at_the_users_line(name):
    passes, *call = LEFT[name]
    report = dsa_compile.explain(*call)
    found = report.to_dict()["unfused"]
    assert [work["passes"][0] for work in found] == passes
    for work in found:
        said = f"{work['what']} stays with Inductor and moves about {work['bytes']:,} bytes (test_unfused.py:"
        assert f"near miss: {work['passes'][0]} in (top): {said}" in report.summary()


def test_the_bytes_of_a_copied_context_are_its_read_and_its_write():
    assert dsa_compile.explain(newest_always_kept, *PAGED).to_dict()["unfused"][1]["bytes"] == 2 * (3 * 8 * 8 * 4)


def test_require_fails_though_another_site_was_fused():
    args, options = (R(3, 2, 8), R(20, 8), PICKS), {"require": ["sparse_mla"]}
    assert dsa_compile.explain(gathered_attention, *args, options=options).applied("sparse_mla") == 1
    with pytest.raises(DsaError, match=r"sparse_mla left a site \(test_unfused.py:\d+\): attention stays"):
        dsa_compile.explain(lambda *x: gathered_attention(*x) + dense_attention(*x[:2]), *args, options=options)


def test_require_names_the_work_that_no_pattern_noticed():
    with pytest.raises(DsaError, match=r"rewrote nothing: test_unfused.py:\d+: an indexer stays with Inductor"):
        dsa_compile.explain(best_of_the_heads, R(3, 2, 8), R(20, 8), options={"require": ["indexer"]})


def test_our_own_layers_leave_nothing():
    assert not explain_layers(Source.open("tiny").plan(), {"target": "sm90"}).to_dict()["unfused"]


@pytest.mark.parametrize(("shift", "count"), [(0, 1), (1, 0)])
def test_rope_may_compute_its_tables_twice_from_the_same_angles(shift, count):
    def rotate(x, angles):
        def table(function, offset=0):
            return function(angles + offset).to(x.dtype)[:, None]

        (a, b), cos, sin = x.chunk(2, -1), torch.cos, torch.sin
        return torch.cat([a * table(cos) - b * table(sin), b * table(cos, shift) + a * table(sin)], -1)

    assert compare(rotate, R(5, 4, 16).bfloat16(), R(5, 8), tolerance=0.03).applied("rope") == count
