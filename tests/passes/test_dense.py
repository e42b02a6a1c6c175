"""Attention over whole contexts becomes `dense_mla`, and `expanded_mla` on many tokens."""

import pytest
import torch

from dsa_compile.formats.caches import CacheLayout
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.ops.storage import PagedCache
from dsa_compile.serving.explain import explain_layers
from tests.helpers import compare

MASKS = {
    "masked_fill": lambda slots, at, last: slots.masked_fill(at > last, -1),
    "where": lambda slots, at, last: torch.where(at <= last, slots, -1),
    "flipped": lambda slots, at, last: torch.where(last < at, -1, slots),
}
LOOK_ALIKES = {
    "without itself": lambda slots, at, last: slots.masked_fill(at >= last, -1),
    "a window": lambda slots, at, last: slots.masked_fill((at > last) | (at < last - 3), -1),
    "reversed": lambda slots, at, last: slots.flip(1).masked_fill(at > last, -1),
    "the first row again": lambda slots, at, last: slots.masked_fill(at > last, 0),
}


def rewritten(mask):
    def attend(q, cache, table, requests, positions):
        slots = cache.locate(table, requests)
        slots = mask(slots, torch.arange(slots.shape[1]), positions[:, None])
        keys, unused = cache.read(slots, q.dtype), slots[:, None] < 0
        shares = torch.einsum("thc,tkc->thk", q, keys).masked_fill(unused, -torch.inf).softmax(-1)
        return torch.einsum("thk,tkc->thc", shares.masked_fill(unused, 0), keys[..., :8])

    cache, table = PagedCache(torch.randn(6, 4, 10), CacheLayout("plain", 10, 4)), torch.randperm(6).view(2, 3).int()
    return compare(
        attend, torch.randn(5, 3, 10), cache, table, torch.tensor([0, 1, 1, 0, 1]), torch.tensor([6, 0, 1, 7, 5])
    )


@pytest.mark.parametrize("spelling", MASKS)
def test_causal_masks_over_a_whole_context(spelling):
    rewriting = rewritten(MASKS[spelling])
    assert rewriting.applied("dense_mla") == 1 and rewriting.ops == ["dense_mla"]
    assert not any("locate" in str(node.target) for node in rewriting.graphs[0].nodes)


@pytest.mark.parametrize("spelling", LOOK_ALIKES)
def test_other_masks_keep_their_list_of_rows(spelling):
    rewriting = rewritten(LOOK_ALIKES[spelling])
    assert rewriting.applied("dense_mla") == 0 and "whole context" in rewriting.reasons("dense_mla")


@pytest.mark.parametrize(
    ("tokens", "options", "wanted"),
    [
        (1, {}, {"absorb_query", "dense_mla", "project_values"}),
        (300, {}, {"expanded_mla"}),
        (300, {"kernels": {"expanded_mla": "reference"}}, {"absorb_query", "dense_mla", "project_values"}),
    ],
)
def test_the_form_follows_the_step_s_size(tokens, options, wanted):
    report = explain_layers(Source.open("kimi-k2").plan(layers=1), {"target": "sm90"} | options, tokens)
    kernels = {kernel["op"]: kernel["provider"] for kernel in report.to_dict()["kernels"]}
    assert kernels.keys() & {"absorb_query", "sparse_mla", "dense_mla", "expanded_mla", "project_values"} == wanted
    assert "reference" not in kernels.values() and report.to_dict()["left_to_inductor"] == []


@pytest.mark.parametrize("weights", ["mxfp8", "fp8_block"])
def test_a_gated_prefill_leaves_only_unquantized_gemms(weights):
    report = explain_layers(Source.open("hy4", weights).plan(layers=3), {"target": "sm90"}, 300)
    assert {entry["op"] for entry in report.to_dict()["left_to_inductor"]} == {"mm", "linear"}
