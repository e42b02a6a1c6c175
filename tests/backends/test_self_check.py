"""A kernel that has not run on a target's hardware is checked before use, and dropped if it fails."""

import warnings

import pytest
import torch

from dsa_compile.backends import self_check
from dsa_compile.backends.check import row_error
from dsa_compile.backends.triton import linear
from dsa_compile.cli.bench import blocks
from dsa_compile.model.config import PRESETS
from dsa_compile.model.layers import Linear
from dsa_compile.model.transformer import Layer
from tests.helpers import Rewriting


@pytest.fixture(autouse=True)
def nothing_is_proven(monkeypatch):
    monkeypatch.setattr("dsa_compile.compiler.backend.PROVEN", {})
    monkeypatch.setattr(self_check, "ROWS", 256)


def compiled(module, *args):
    torch._dynamo.reset()
    rewriting = Rewriting(self_check=True, target="sm90")
    return torch.compile(module, backend=rewriting)(*args), rewriting.report.to_dict()["kernels"]


def test_a_whole_layer_passes_and_is_checked_once(device, monkeypatch):
    layer = blocks.random_block(lambda: Layer(PRESETS["tiny"], True, True), "fp8_block", device)
    args, checked, fault = (
        blocks.attention_inputs(blocks.Case("tiny", 1, 3, 128, 3), device, True),
        [],
        self_check.fault,
    )
    monkeypatch.setattr(self_check, "fault", lambda op, *rest: checked.append(op.name) or fault(op, *rest))
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dsa:")
        kernels = compiled(layer, *args)[1]
    assert {kernel["provider"] for kernel in kernels} == {"triton"} and state.equal(torch.get_rng_state())
    assert set(checked) == {kernel["op"] for kernel in kernels} - {"cache_write"}
    checked.clear()
    compiled(layer, *args)
    assert not checked


@pytest.mark.parametrize(
    ("broken", "reason"), [(lambda out: out.roll(1, 1), "is off by"), (lambda out: 1 / 0, "ZeroDivisionError")]
)
def test_a_failing_kernel_is_dropped_by_name_and_the_next_serves(device, monkeypatch, broken, reason):
    real = linear.quantized_linear
    monkeypatch.setattr(linear, "quantized_linear", lambda *args: broken(real(*args)))
    module, x = (
        blocks.random_block(lambda: Linear(256, 64), "fp8_block", device),
        torch.randn(2, 256, device=device).bfloat16(),
    )
    with pytest.warns(RuntimeWarning, match=f"the triton kernel for quantized_linear is dropped.*{reason}"):
        got, (kernel,) = compiled(module, x)
    assert row_error(got, module(x)) < 0.01
    assert kernel["provider"] == "reference" and "self-check" in kernel["rejected"][0]["reason"]
