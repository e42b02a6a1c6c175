"""Sparse attention on many tokens becomes `expanded_sparse_mla`, if its rows are picked by position."""

from unittest import mock

import pytest
import torch

import dsa_compile
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.registry import Contract
from dsa_compile.benchmarks import blocks
from dsa_compile.compiler.options import Options
from dsa_compile.formats.caches import CacheLayout
from dsa_compile.ops.attention import sparse_mla
from dsa_compile.ops.expanded_sparse import expanded_sparse_mla
from dsa_compile.ops.linear import absorb_query, project_values
from dsa_compile.ops.storage import PagedCache
from tests.helpers import PER_HEAD_GEMMS, compare

META, TOKENS = torch.device("meta"), 257
OPS = absorb_query, sparse_mla, project_values, expanded_sparse_mla
ON_REFERENCES = Chooser(
    "cpu", "cpu", {op.name: ("triton",) for op in OPS}, extra=[Contract(op.name, "triton", op.reference) for op in OPS]
)


def located(cache, table, requests, picks):
    return cache.locate(table, requests, picks)


def rewritten(product=PER_HEAD_GEMMS["bmm"], slots_of=located, score_mod=lambda scores: scores):
    def attend(q, weight, cache, table, requests, picks):
        to_key, to_value = weight.unflatten(0, (3, -1)).split([4, 5], 1)
        q = torch.cat([product(q[..., :4], to_key), q[..., 4:]], -1)
        slots = slots_of(cache, table, requests, picks)
        keys, unused = cache.read(slots, q.dtype), slots[:, None] < 0
        shares = score_mod(torch.einsum("thc,tkc->thk", q, keys)).masked_fill(unused, -torch.inf).softmax(-1)
        mixed = torch.einsum("thk,tkc->thc", shares.masked_fill(unused, 0), keys[..., :8])
        return product(mixed, to_value.mT).flatten(1)

    cache, table = PagedCache(torch.randn(6, 4, 10), CacheLayout("plain", 10, 4)), torch.randperm(6).view(2, 3).int()
    where = table, torch.randint(2, (TOKENS,)), torch.randint(-1, 12, (TOKENS, 7), dtype=torch.int32)
    with mock.patch.object(Options, "chooser", return_value=ON_REFERENCES):
        return compare(attend, torch.randn(TOKENS, 3, 6), torch.randn(27, 8), cache, *where)


@pytest.mark.parametrize("spelling", PER_HEAD_GEMMS)
def test_located_picks_are_attended_in_the_expanded_form(spelling):
    rewriting = rewritten(PER_HEAD_GEMMS[spelling])
    assert rewriting.applied("expand_prefill") == 1 and "expanded_sparse_mla" in rewriting.ops


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"slots_of": lambda *where: located(*where).flip(0)}, "not looked up in a block table"),
        ({"slots_of": lambda *where: (located(*where) - 1).clamp_min(-1)}, "not looked up in a block table"),
        ({"score_mod": torch.tanh}, "the usual softmax"),
    ],
    ids=["another token's rows", "the rows before", "a soft cap"],
)
def test_other_rows_stay_in_the_latent_space(edit, reason):
    rewriting = rewritten(**edit)
    assert rewriting.applied("expand_prefill") == 0 and reason in rewriting.reasons("expand_prefill")


@pytest.mark.parametrize(
    ("tokens", "options", "wanted"),
    [
        (300, {}, "expanded_sparse_mla"),
        (200, {}, "sparse_mla"),
        (300, {"kernels": {"sparse_mla": "triton"}}, "sparse_mla"),
        (300, {"batch_invariant": True}, "sparse_mla"),
    ],
)
def test_a_rank_of_few_heads_takes_the_form_unless_the_options_rule_it_out(tokens, options, wanted):
    case = blocks.Case("glm-5.2", 8, tokens, 4096, 1)
    block = blocks.random_block(lambda: blocks.AttentionBlock(case.config), "fp8_block", META)
    report = dsa_compile.explain(
        block, *blocks.attention_inputs(case, META, fp8=True), options={"target": "sm90"} | options
    )
    ops = {kernel["op"] for kernel in report.to_dict()["kernels"]}
    assert ops & {"sparse_mla", "expanded_sparse_mla"} == {wanted}
