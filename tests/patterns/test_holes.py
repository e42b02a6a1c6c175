"""A model's own pointwise code inside attention, experts, routing and norms goes into the kernels."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile.backends.checks.check import row_error
from dsa_compile.benchmarks.blocks import in_float32, rank_of
from dsa_compile.benchmarks.edits import EDITS, Edit, block_and_inputs
from dsa_compile.model.families.deepseek.config import PRESETS
from tests.compiler.test_report import attend, experts
from tests.helpers import Rewriting, compare

CASES = [(name, edit.blocks[0]) for name, edit in EDITS.items()] + [("gelu", "dense"), ("1 + w", "experts")]
CASES += [("dynamic tanh", "experts"), ("dynamic tanh", "dense")]
LAUNCHES = {"attention": 10, "experts": 5, "dense": 4}  # as the report counts them, unedited


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_an_edit_stays_fused_at_real_widths(name, kind):
    block, args = block_and_inputs(EDITS[name], kind, rank_of("deepseek-v3.2", 8), 1, 8192, torch.device("meta"))
    report = dsa_compile.explain(block, *args, options={"target": "sm90"}).to_dict()
    assert report["left_to_inductor"] == [] and len(report["launches"]) <= LAUNCHES[kind] + 1


@pytest.mark.parametrize(("name", "kind"), [case for case in CASES if EDITS[case[0]].text])
def test_an_edit_keeps_its_numbers(device, name, kind):
    config = dataclasses.replace(PRESETS["tiny"], index_topk=64)
    block, args = block_and_inputs(EDITS[name], kind, config, 2, 64, device)
    if name == "1 + w":  # such weights lie near 0; doubled norms would sharpen the softmax, and FP8's error with it
        for norm in (module for module in block.modules() if type(module).__name__ == "RMSNorm"):
            norm.weight.sub_(1)
    got = torch.compile(block, backend=Rewriting(target="sm90"), fullgraph=True)(*args)
    want = in_float32(block)(args[0].float(), args[1].float(), *args[2:])
    assert max(row_error(got[i], want[i]) for i in (0, 1)) < 0.1


def test_the_unedited_source_is_the_model():
    block, args = block_and_inputs(Edit(()), "experts", rank_of("deepseek-v3.2", 8), 1, 64, torch.device("meta"))
    assert len(dsa_compile.explain(block, *args, options={"target": "sm90"}).to_dict()["launches"]) == 5


SINKS = torch.tensor([0.5, 3.0])
HOLES = {
    "soft cap": ("sparse_mla", attend(lambda s: (s / 2).tanh() * 2)),
    "clamped scores": ("sparse_mla", attend(lambda s: s.clamp(-1, 1))),
    "sinks": (
        "sparse_mla",
        attend(lambda s: torch.cat([s, SINKS[:, None].expand(3, 2, 1)], -1), lambda p: p[..., :-1]),
    ),
    "clamped gate": ("moe", experts(lambda g, u: F.silu(g.clamp(max=1)) * u.clamp(-1, 1))),
    "shifted up": ("moe", experts(lambda g, u: g * torch.sigmoid(1.702 * g) * (u + 1))),
    "tanh GELU": ("moe", experts(lambda g, u: u * F.gelu(g, approximate="tanh"))),
    "squared ReLU": ("moe", experts(lambda g, u: g.relu() ** 2 * u)),
    "softmax": ("routing", (lambda x: tuple(x.softmax(-1).topk(2)), torch.randn(3, 16))),
    "sigmoid": ("routing", (lambda x: tuple(x.sigmoid().topk(2)), torch.randn(3, 16))),
}


@pytest.mark.parametrize("name", HOLES)
def test_other_code_of_the_same_kinds_matches(name):
    assert compare(*HOLES[name][1]).applied(HOLES[name][0]) == 1


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("sparse_mla", attend(lambda s: s - s.mean(-1, keepdim=True) * s)),
        ("sparse_mla", attend(lambda s: s * s.flip(-1))),
        ("sparse_mla", attend(lambda s: torch.cat([SINKS[:, None].expand(3, 2, 1), s], -1), lambda p: p[..., :-1])),
        ("moe", experts(lambda g, u: F.gelu(g) * u.flip(-1).cumsum(-1))),
        ("moe", experts(lambda g, u: g.relu() * u.softmax(-1))),
        ("routing", (lambda x: tuple(x.softmax(0).topk(2)), torch.randn(3, 16))),
    ],
)
def test_code_that_mixes_elements_is_declined(name, call):
    assert compare(*call).applied(name) == 0
