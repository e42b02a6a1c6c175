"""Traced with no process group. tests/serving/test_ranks.py checks the numbers on two ranks."""

import pytest
import torch
from torch import nn

import dsa_compile
from dsa_compile.benchmarks.blocks import random_block
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.layers import Linear, MoE
from dsa_compile.model.ranks import Ranks
from tests.helpers import Rewriting

META, PEERS = torch.device("meta"), Ranks(0, 2)


class Gathering(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = Linear(256, 128), Linear(256, 192), body

    def forward(self, x):
        return self.body(self, x)


def explained(block, dtype=torch.bfloat16, **options):
    report = dsa_compile.explain(
        block, torch.empty(3, 256, dtype=dtype, device=META), options={"target": "sm90"} | options
    )
    (entry,) = (entry for entry in report.to_dict()["passes"] if entry["name"] == "gather_fp8")
    return entry["applied"], " ".join(site["reason"] for site in entry["declined"]), report.to_dict()["kernels"]


@pytest.mark.parametrize(
    ("format", "options", "applied"),
    [
        ("fp8_block", {}, 1),
        ("fp8_block", {"kernels": {"moe": "reference"}}, 0),
        ("fp8_block", {"dtype": torch.float32}, 0),
        ("mxfp4", {}, 0),
        ("bf16", {}, 0),
    ],
)
def test_rows_travel_in_fp8_only_to_a_kernel_that_takes_it(format, options, applied):
    block = random_block(lambda: MoE(PRESETS["tiny"]), format, META)
    block.peers = PEERS
    assert explained(block, **options)[:2] == (applied, "")


def test_a_failed_self_check_may_not_change_what_travels(monkeypatch):
    block = random_block(lambda: Gathering(lambda m, x: m.a(PEERS.gather(x))), "fp8_block", torch.device("cpu"))
    monkeypatch.setattr("dsa_compile.compiler.backend._failures", lambda *_: {("quantized_linear", "triton"): "off"})
    compiled = torch.compile(block, backend=Rewriting(self_check=True, target="sm90"))
    with pytest.warns(RuntimeWarning), pytest.raises(Exception, match="would send other bytes than its peers"):
        compiled(torch.zeros(3, 256).bfloat16())


def test_a_local_reader_shares_the_quantization():
    block = random_block(lambda: Gathering(lambda m, x: (m.a(PEERS.gather(x)), m.b(x))), "fp8_block", META)
    applied, _, kernels = explained(block)
    assert applied == 1 and [kernel["op"] for kernel in kernels].count("quantize_activations") == 1


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: (m.a(rows := PEERS.gather(x)), rows.sum()), "reads the gathered rows unquantized"),
        (lambda m, x: m.a(PEERS.gather(x)[1:]), "not the rows as they were gathered"),
        (lambda m, x: m.a(PEERS.gather(x.T[:128].contiguous()).T), "not the rows as they were gathered"),
    ],
)
def test_look_alikes_are_declined(body, reason):
    applied, reasons, _ = explained(random_block(lambda: Gathering(body), "fp8_block", META))
    assert applied == 0 and reason in reasons
