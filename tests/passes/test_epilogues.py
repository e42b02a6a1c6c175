"""DeepGEMM's epilogues and Mega Gate, against its double."""

import pytest
import torch
import torch.nn.functional as F

from dsa_compile.backends.checks.check import row_error
from dsa_compile.formats.weights import Weight
from dsa_compile.ops.storage import dequantize
from tests.backends.doubles.machine import needs_interpreter, pretend
from tests.helpers import Rewriting

pytestmark = needs_interpreter


def run(monkeypatch, function, format="fp8_block+pow2", machine=("sm100",), **options):
    """`function` takes x and two linear layers."""
    pretend(monkeypatch, *machine)
    weights = [Weight.encode(torch.randn(256, 256) / 16, format) for _ in range(2)]
    layers = [lambda x, w=w: F.linear(x, dequantize(*w[:4], x.dtype)) for w in weights]
    x, rewriting = torch.randn(1, 3, 256).bfloat16(), Rewriting(**options)
    got, want = torch.compile(lambda x: function(x, *layers), backend=rewriting)(x.clone()), function(x, *layers)
    assert row_error(got, want) < 0.1
    return rewriting, got


def left_over(rewriting):
    return [
        str(node.target) for node in rewriting.graphs[0].nodes if "mul" in str(node.target) or "div" in str(node.target)
    ]


@pytest.mark.parametrize(
    "function",
    [lambda x, a, b: a(x) * 0.3, lambda x, a, b: -2 * a(x), lambda x, a, b: (a(x).view(3, 2, -1) / 8).add_(1)],
    ids=["times", "from the left", "divided, then overwritten"],
)
def test_a_constant_factor_becomes_alpha(monkeypatch, function):
    rewriting, _ = run(monkeypatch, function)
    assert (rewriting.applied("epilogues"), rewriting.ops, left_over(rewriting)) == (1, ["epilogue_linear"], [])


@pytest.mark.parametrize(("format", "build"), [("fp8_block+pow2", "vllm"), ("mxfp4", "sgl")])
def test_a_gemm_writes_fp8_for_the_next(monkeypatch, format, build):
    rewriting, _ = run(monkeypatch, lambda x, a, b: b(a(x)) * 3, format, ("sm100", build), self_check=True)
    assert (rewriting.applied("epilogues"), rewriting.ops) == (1, ["epilogue_linear"])


def written_between(x, a, b):
    y = a(x)
    x.neg_()
    return b(y) + x


@pytest.mark.parametrize(
    ("function", "settings", "reason"),
    [
        (lambda x, a, b: (y := a(x)) * 2 + y, {}, ""),
        (lambda x, a, b: a(x)[..., :128] * 2, {}, ""),
        (lambda x, a, b: a(x) * x, {}, ""),
        (lambda x, a, b: torch.div(a(x) + 100, 64, rounding_mode="floor"), {}, ""),
        (lambda x, a, b: b(y := a(x)) + y, {}, ""),
        (written_between, {}, "writes to one of its operands"),
        (lambda x, a, b: a(x) * 2, {"kernels": {"quantized_linear": "reference"}}, ""),
        (lambda x, a, b: a(x), {"machine": ("sm120",), "stochastic_rounding": True}, "has no stochastic rounding"),
    ],
)
def test_look_alikes_are_declined(monkeypatch, function, settings, reason):
    rewriting, _ = run(monkeypatch, function, **settings)
    assert rewriting.applied("epilogues") == 0 and reason in rewriting.reasons("epilogues")


def test_stochastic_rounding_is_only_on_request_and_leaves_a_factor_outside(monkeypatch):
    results = []
    for wanted in (False, True):
        torch.manual_seed(0)
        rewriting, got = run(monkeypatch, lambda x, a, b: a(x) * 2, stochastic_rounding=wanted)
        assert rewriting.applied("epilogues") == 1 and len(left_over(rewriting)) == wanted
        results.append(got)
    assert 0 < row_error(*results) < 0.01


@pytest.mark.parametrize(
    ("score", "normalize", "reason"),
    [
        (lambda x: F.softplus(x).sqrt(), True, None),
        (lambda x: F.softplus(x) ** 0.5, True, None),
        (lambda x: F.softplus(x, beta=2).sqrt(), True, "scores only by"),
        (torch.sigmoid, True, "scores only by"),
        (lambda x: F.softplus(x).sqrt(), False, "always divides"),
    ],
)
def test_mega_gate(monkeypatch, score, normalize, reason):
    def router(x, weight, bias):
        scores = score(F.linear(x.float(), weight.float()))
        experts = (scores + bias).topk(3).indices
        weights = scores.gather(1, experts)
        return (weights / (weights.sum(-1, keepdim=True) + 1e-20) if normalize else weights) * 1.5, experts

    pretend(monkeypatch, "sm100")
    args = torch.randn(5, 256).bfloat16(), torch.nn.Parameter(torch.randn(16, 256).bfloat16() / 16), torch.randn(16)
    rewriting = Rewriting(self_check=not reason)
    torch.testing.assert_close(torch.compile(router, backend=rewriting)(*args), router(*args))
    assert rewriting.ops == (["split_linear", "route"] if reason else ["linear_route"])
    assert rewriting.applied("epilogues") == (not reason) and (reason or "") in rewriting.reasons("epilogues")
