"""Traced with no process group. tests/serving/test_collectives.py checks the numbers on two ranks."""

import dataclasses

import pytest
import torch
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F

import dsa_compile
from dsa_compile.backends.vendors.deep_gemm.contracts import MEGA_MOE
from dsa_compile.formats.arrangements import unstacked
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.layers import Experts
from dsa_compile.model.ranks import Ranks
from dsa_compile.model.sharding import shard
from dsa_compile.serving.explain import explain_layers

RANKS = Ranks(1, 2)
pytestmark = pytest.mark.usefixtures("every_library")


def outcome(report, name):
    (entry,) = (entry for entry in report.to_dict()["passes"] if entry["name"] == name)
    return entry["applied"], " ".join(site["reason"] for site in entry["declined"])


def layer_report(mode, tokens):
    config = dataclasses.replace(PRESETS["tiny"], num_hidden_layers=1, first_k_dense_replace=0)
    return explain_layers(shard(Source("tiny", config, None).plan(), mode, RANKS), {"target": "sm90"}, tokens)


def traffic(report):
    return [(entry["op"], entry["bytes_in"], entry["bytes_out"]) for entry in report.to_dict()["collectives"]]


def test_a_prefill_deals_the_indexer_out_and_the_report_gives_the_bytes():
    report, rows, picks = layer_report("tensor", 301), 301 * 256 * 2, 151 * 16 * 4
    assert outcome(report, "deal_indexer") == (1, "")
    gather = "all_gather_into_tensor", picks, 2 * picks
    assert traffic(report) == [("all_reduce", rows, rows), gather, ("all_reduce", rows, rows)]
    assert f"all_gather_into_tensor, {picks:,} bytes in, {2 * picks:,} out" in str(report)


def test_a_decode_step_keeps_the_indexer_whole_and_fuses_both_all_reduces():
    report = layer_report("tensor", 3)
    assert outcome(report, "deal_indexer") == (0, "") and traffic(report) == [("all_reduce_norm", 1536, 1536)] * 2


def test_peers_repeat_no_indexer_and_send_fp8():
    report, row = layer_report("data", 300), 256 + 2 * 4 + 2 * (4 + 8)
    assert outcome(report, "deal_indexer") == (0, "") and outcome(report, "all_to_all") == (1, "")
    assert traffic(report) == [("dispatch", 300 * row, 600 * row), ("combine", 600 * 512, 300 * 512)]


def explained(function, *shapes, dtype=torch.bfloat16, **options):
    args = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    return dsa_compile.explain(function, *args, options={"target": "sm90"} | options)


def test_a_promise_about_another_top_k_is_declined():
    def function(x):
        RANKS.all_compute(picks := x.topk(4).indices)
        return picks

    assert outcome(explained(function, (300, 64)), "deal_indexer") == (
        0,
        "what the ranks repeat is not an indexer's picks",
    )


def norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def reduced(x, how="sum"):
    return functional.wait_tensor(torch.ops._c10d_functional.all_reduce(x, how, ""))


FUSED = {
    "the sum is a result": lambda x, r, w: (norm(total := RANKS.sum(x) + r, w), total),
    "the residual comes first": lambda x, r, w: norm(r + RANKS.sum(x), w),
    "torch's norm": lambda x, r, w: F.rms_norm(torch.add(reduced(x), r), (256,), w, 1e-5),
}
DECLINED = {
    "not a sum over ranks plus a residual": lambda x, r, w: norm(reduced(x, "max") + r, w),
    "plus a residual": lambda x, r, w: norm(torch.add(RANKS.sum(x), r, alpha=2), w),
    "used on its own too": lambda x, r, w: (norm((summed := RANKS.sum(x)) + r, w), summed),
    "has another form": lambda x, r, w: norm(RANKS.sum(x) + r[0], w),
    "not an RMSNorm with a weight": lambda x, r, w: F.rms_norm(RANKS.sum(x) + r, (256,)),
    "used before the norm": lambda x, r, w: ((total := RANKS.sum(x) + r).sin(), norm(total, w)),
    "writes to one of its operands": lambda x, r, w: (total := RANKS.sum(x) + r, r.zero_(), norm(total, w))[2],
    "takes one dtype": lambda x, r, w: norm(RANKS.sum(x) + r, w.float() + 1),
}


@pytest.mark.parametrize("name", FUSED)
def test_an_all_reduce_joins_its_norm(name):
    report = explained(FUSED[name], (3, 256), (3, 256), (256,))
    assert outcome(report, "fuse_all_reduce") == (1, "") and report.to_dict()["left_to_inductor"] == []


@pytest.mark.parametrize("reason", DECLINED)
def test_look_alikes_keep_the_plain_all_reduce(reason):
    report = explained(DECLINED[reason], (3, 256), (3, 256), (256,))
    applied, reasons = outcome(report, "fuse_all_reduce")
    assert applied == 0 and reason in reasons and traffic(report) == [("all_reduce", 1536, 1536)]


def narrowed(weights, experts, first=4):
    local = experts - first
    return weights.masked_fill(local.clamp(0, 3) != local, 0), local.clamp(0, 3)


def named_once(weights, experts, first=4, mask=lambda weights, here: weights.masked_fill(~here, 0)):
    clamped = (local := experts - first).clamp(0, 3)
    return mask(weights, local == clamped), clamped


def between_ranks(narrow=named_once, rows=lambda x: x, extra=lambda *arrived: (), format=MEGA_MOE["sm90"][0]):
    """The report on a layer whose rank 1 of 2 holds four experts."""
    with torch.device("meta"):
        stack = Experts(4, 512, 256)
        stack.declare("gate_up_proj", (4, 512, 512), format, parts=2)
        stack.declare("down_proj", (4, 512, 256), unstacked(format))
        args = torch.empty(3, 512, dtype=torch.bfloat16), torch.empty(3, 2), torch.empty(3, 2, dtype=torch.int64)

    def layer(*inputs):
        x, weights, experts = arrived = RANKS.dispatch(*inputs, 4)
        return RANKS.combine(stack(rows(x), *narrow(weights, experts)), experts, 4), *extra(*arrived)

    return dsa_compile.explain(layer, *args, options={"target": "sm90"})


@pytest.mark.parametrize(
    "narrow", [named_once, narrowed, lambda *picks: named_once(*picks, mask=lambda w, here: torch.where(here, w, 0))]
)
def test_mega_moe_takes_over_the_all_to_all(narrow):
    report = between_ranks(narrow)
    assert outcome(report, "fuse_all_to_all") == (1, "")
    assert traffic(report) == [("expert_parallel_moe", 3 * (512 + 4 * 4 + 2 * (4 + 8)), 3 * 512 * 2)]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"narrow": lambda *picks: named_once(*picks, first=3)}, "not just narrowed"),
        ({"narrow": lambda weights, experts: named_once(weights * 2, experts)}, "not just narrowed"),
        ({"narrow": lambda *picks: named_once(*picks, mask=lambda w, here: w.masked_fill(here, 0))}, "not just"),
        ({"rows": lambda x: x * 2}, "other rows"),
        ({"extra": lambda x, weights, experts: [experts.amax()]}, "used by more than the experts"),
        ({"format": "fp8_block"}, ""),
    ],
)
def test_look_alikes_keep_the_all_to_all(change, reason):
    report = between_ranks(**change)
    applied, reasons = outcome(report, "fuse_all_to_all")
    assert applied == 0 and reason in reasons and [op for op, *_ in traffic(report)] == ["dispatch", "combine"]
