"""Edits in other spellings: sinks, composite functions, and work on each head before an FP8 GEMM."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import dsa_compile
from dsa_compile.backends.checks.check import row_error
from dsa_compile.benchmarks import blocks
from dsa_compile.benchmarks.blocks import rank_of
from dsa_compile.benchmarks.edits import EDITS, block_and_inputs
from dsa_compile.compiler.options import Options
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.layers import Linear, RMSNorm
from tests.compiler.programs import _accepting_chooser
from tests.helpers import Rewriting, compare

N = 4  # tokens, heads and picks alike, so that no shape tells the axes apart


def by_hand(scores, sinks, values, other=None):
    top = torch.maximum(scores.amax(-1, keepdim=True), sinks[:, None])
    powers = (scores - top).exp()
    return powers / (powers.sum(-1, keepdim=True) + (sinks[:, None] - (top if other is None else other)).exp()) @ values


SINKS = {
    "by hand": (1, by_hand),
    "unshifted": (1, lambda s, k, v: (e := s.exp()) / (k.exp()[:, None] + e.sum(-1, keepdim=True)) @ v),
    "a gate before": (1, lambda s, k, v: s.softmax(-1) * (s.logsumexp(-1, True) - k[:, None]).sigmoid() @ v),
    "a gate after": (1, lambda s, k, v: (s.softmax(-1) @ v) * (s.logsumexp(-1) - k).sigmoid()[..., None]),
    "another shift": (0, lambda s, k, v: by_hand(s, k, v, s.mean(-1, keepdim=True))),
    "a sum over heads": (0, lambda s, k, v: (e := s.exp()) / (k.exp()[:, None] + e.sum(1, keepdim=True)) @ v),
    "the opposite gate": (0, lambda s, k, v: (s.softmax(-1) @ v) * (k - s.logsumexp(-1)).sigmoid()[..., None]),
    "a transposed gate": (0, lambda s, k, v: (s.softmax(-1) @ v) * (s.logsumexp(-1).T - k).sigmoid()[..., None]),
    "a gate on other rows": (0, lambda s, k, v: (s.softmax(-1) @ v) * (s.logsumexp(-1) - k).sigmoid()[:, None]),
}


@pytest.mark.parametrize("name", SINKS)
def test_sinks(name):
    fused, mix = SINKS[name]

    def run(q, table, picks, sinks):
        keys = table[picks]
        return mix(torch.einsum("thc,tkc->thk", q, keys) * 0.5, sinks, keys[..., :N])

    rewriting = compare(run, torch.randn(N, N, 6), torch.randn(9, 6), torch.randint(9, (N, N)), torch.randn(N))
    assert rewriting.applied("canonicalise") == fused and rewriting.applied("sparse_mla") >= fused


def two_products(q, keys):
    return q[..., :N] @ keys[..., :N].mT + torch.einsum("thc,tkc->thk", q[..., N:], keys[..., N:])


SCALES = {
    "each head": (1, lambda q, k, s: q @ k.mT * s[:, None]),
    "each token": (1, lambda q, k, s: s[:, None, None] * (q @ k.mT)),
    "made after the scores": (1, lambda q, k, s: (q @ k.mT * 0.5) / s.exp().view(N, 1)),
    "transposed": (1, lambda q, k, s: (k @ q.mT).mT * s[:, None]),
    "two products": (1, lambda q, k, s: two_products(q, k) * (s[:, None] * s)[..., None]),
    "each key": (0, lambda q, k, s: q @ k.mT * s),
    "each key, transposed": (0, lambda q, k, s: (k @ q.mT * s[:, None]).mT),
    "a divisor of the scale": (0, lambda q, k, s: s[:, None] / (q @ k.mT).exp()),
    "half of the heads": (0, lambda q, k, s: (h := (q.repeat(1, 2, 1) @ k.mT).chunk(2, 1))[0] * s[0] * 1 + h[1]),
}


@pytest.mark.parametrize("name", SCALES)
def test_a_scale_moves_to_the_queries_unless_it_varies_with_the_keys(name):
    fused, score = SCALES[name]

    def run(q, table, picks, scales):
        keys = table[picks]
        return score(q, keys, scales).softmax(-1) @ keys[..., :N]

    rewriting = compare(run, torch.randn(N, N, 6), torch.randn(9, 6), torch.randint(9, (N, N)), torch.randn(N))
    assert rewriting.applied("sparse_mla") == rewriting.applied("canonicalise") == fused


def centered(x):
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=0)
    return (x - mean) * (variance + 1e-3).rsqrt()


COMPOSITES = {
    **{f.__name__: lambda x, y, f=f: F.rms_norm(f(x), (N,)) for f in (F.mish, F.selu, F.relu6, F.hardswish)},
    "elu": lambda x, y: F.rms_norm(F.elu(x, 0.5) + F.celu(y, 2.0) + F.logsigmoid(y), (N,)),
    "powers": lambda x, y: F.rms_norm(x.relu() ** 1.5 + y**4, (N,)),
    "lerp": lambda x, y: F.rms_norm(torch.lerp(x, y, 0.3).addcmul(x, y, value=2).addcdiv(x, y.exp()), (N,)),
    "var_mean": lambda x, y: F.rms_norm(centered(x), (N,)),
    "std": lambda x, y: F.rms_norm(x / (y.std(-1, keepdim=True) + 1), (N,)),
    "normalize": lambda x, y: F.rms_norm(F.normalize(x, dim=-1) + y, (N,)),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_function_is_fused_or_left_as_it_was(device, name):
    args = torch.randn(2, N, N, device=device).mul(3).unbind()
    report = compare(COMPOSITES[name], *args, tolerance=1e-3, target="sm90").report.to_dict()
    assert len(report["launches"]) == 1 and report["left_to_inductor"] == []
    if device.type == "cpu":
        assert compare(COMPOSITES[name], *args).applied("canonicalise") == 0


def test_a_moment_over_another_axis_stays(device):
    rewriting = compare(
        lambda x: F.rms_norm(x / x.std(0, keepdim=True), (N,)), torch.randn(N, N).to(device), target="sm90"
    )
    assert [entry["op"] for entry in rewriting.report.to_dict()["left_to_inductor"]] == ["std"]


class PerHead(nn.Module):
    def __init__(self, body, width):
        super().__init__()
        self.gate, self.norm, self.out, self.body = Linear(512, 256), RMSNorm(width, 1e-6), Linear(256, 128), body

    def forward(self, x, heads):
        return self.out(self.body(self, x, heads).flatten(1))


@pytest.mark.parametrize(
    ("body", "width", "rows"),
    [
        (lambda m, x, heads: heads * m.gate(x).view_as(heads).sigmoid(), 128, 2),
        (lambda m, x, heads: heads * x[:, :2, None].sigmoid(), 128, 1),
        (lambda m, x, heads: m.norm(heads), 128, 1),
        (lambda m, x, heads: m.norm(heads), 64, 2),  # a group of FP8 values spans two heads
    ],
)
def test_work_on_each_head_shares_a_launch_with_quantization(device, body, width, rows):
    model, rewriting = blocks.random_block(lambda: PerHead(body, width), "fp8_block", device), Rewriting(target="sm90")
    args = torch.randn(5, 512, device=device).bfloat16(), torch.randn(5, 256 // width, width, device=device).bfloat16()
    args[1][:, 0] *= 30  # so that a scale in another head's place shows
    assert row_error(torch.compile(model, backend=rewriting, fullgraph=True)(*args), model(*args)) < 0.06
    report = rewriting.report.to_dict()
    assert [launch["name"] for launch in report["launches"]].count("triton:rows") == rows
    assert report["left_to_inductor"] == []


BETWEEN = {
    "on a GEMM's result": (1, lambda x, first, second: second(first(x).tanh() * 2)),
    "read twice": (1, lambda x, first, second: (second(y := F.gelu(first(x))), y)),
    "with a value kept on the way": (1, lambda x, first, second: (second((y := first(x) + x).tanh()), y)),
    "on what Inductor makes": (0, lambda x, first, second: second(first(x).flip(1).tanh())),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_pointwise_code_between_two_gemms_is_one_launch(device, name):
    (ours, run), x = BETWEEN[name], torch.randn(3, 256, device=device).bfloat16()
    linears = [blocks.random_block(lambda: Linear(256, 256), "fp8_block", device, seed) for seed in (1, 2)]
    got = torch.compile(run, backend=(rewriting := Rewriting(target="sm90")), fullgraph=True)(x, *linears)
    for mine, theirs in zip(tree_leaves(got), tree_leaves(run(x, *linears)), strict=True):
        assert row_error(mine, theirs) < 0.08
    report = rewriting.report.to_dict()
    assert len(report["launches"]) == 4 and [entry["op"] for entry in report["left_to_inductor"]] == ["flip"] * (
        not ours
    )
    assert rewriting.applied("fuse_pointwise") == isinstance(got, tuple)


def there_and_back(y):
    return y.view(len(y), 2, -1).transpose(0, 1).contiguous().transpose(0, 1)


ROUND_TRIPS = {
    "flatten": (0, lambda y, second: second(there_and_back(y).flatten(1))),
    "contiguous": (0, lambda y, second: second(there_and_back(y).contiguous().view(y.shape))),
    "in another order": (1, lambda y, second: second(there_and_back(y).transpose(1, 2).flatten(1))),
    "returned beside its source": (1, lambda y, second: (second(z := there_and_back(y).flatten(1)), y, z)),
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_a_copy_back_to_a_kernel_s_own_layout_is_skipped(device, name):
    (copies, run), x = ROUND_TRIPS[name], torch.randn(3, 256, device=device).bfloat16()
    first, second = (blocks.random_block(lambda: Linear(256, 256), "fp8_block", device, seed) for seed in (1, 2))
    got = torch.compile(lambda x: run(first(x), second), backend=(rewriting := Rewriting(target="sm90")))(x)
    for mine, theirs in zip(tree_leaves(got), tree_leaves(run(first(x), second)), strict=True):
        assert row_error(mine, theirs) < 0.08
    assert len({t.data_ptr() for t in tree_leaves(got)}) == len(tree_leaves(got))
    assert bool(rewriting.report.to_dict()["left_to_inductor"]) == copies


@pytest.mark.parametrize("written", [False, True])
def test_plain_code_reads_a_kernel_s_result_in_place_unless_its_copy_is_written(device, written):
    linear = blocks.random_block(lambda: Linear(256, 256), "fp8_block", device)

    def run(x):
        copy = there_and_back(y := linear(x)).flatten(1)
        if written:
            copy[0] = 0
        return copy.flip(0), y.flip(1)

    x, rewriting = torch.randn(3, 256, device=device).bfloat16(), Rewriting(target="sm90")
    for mine, theirs in zip(torch.compile(run, backend=rewriting, fullgraph=True)(x), run(x), strict=True):
        assert row_error(mine[:2], theirs[:2]) < 0.08
    assert ({entry["op"] for entry in rewriting.report.to_dict()["left_to_inductor"]} == {"flip"}) != written


def test_one_row_times_a_vector_whose_values_repeat(device):
    def run(x, w):
        return F.rms_norm(x * w[:, None].expand(-1, 2).flatten(), (8,))

    args = torch.randn(1, 8, device=device), torch.randn(4, device=device)
    assert compare(run, *args, tolerance=1e-3, target="sm90").applied("fuse_norm") == 1


def test_an_output_gate_joins_the_value_gemms_epilogue(monkeypatch, device):
    edit, real = EDITS["output gate"], rank_of("deepseek-v3.2", 8)
    block, args = block_and_inputs(edit, "attention", real, 1, 8192, torch.device("meta"))
    launches = dsa_compile.explain(block, *args, options={"target": "sm90"}).to_dict()["launches"]
    assert len(launches) == 10 and launches[-2]["ops"] == ["project_values", "quantize_activations", "sigmoid", "mul"]

    monkeypatch.setattr(Options, "chooser", _accepting_chooser)
    monkeypatch.setattr("tests.compiler.programs.LOSSY_ROWS", 512)
    small = dataclasses.replace(PRESETS["tiny"], hidden_size=512, index_topk=64)
    block, args = block_and_inputs(edit, "attention", small, 2, 64, device)
    got = torch.compile(block, backend=(rewriting := Rewriting()), fullgraph=True)(*args)
    assert "sigmoid + mul + quantization by the value GEMM" in str(rewriting.report) and rewriting.applied("split_k")
    assert row_error(got[0], blocks.in_float32(block)(args[0].float(), args[1].float(), *args[2:])[0]) < 0.1
