"""The report's `launches` are the kernels that a step really starts."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.backends.symbols import current_symbol
from dsa_compile.benchmarks import blocks, timing
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.families.deepseek.transformer import Layer
from tests.helpers import Rewriting


def layer_and_inputs(preset, tokens, device, **sizes):
    layer = blocks.random_block(
        lambda: Layer(dataclasses.replace(PRESETS[preset], **sizes), True, True), "fp8_block", device
    )
    return layer, blocks.attention_inputs(
        blocks.Case(preset, 1, tokens, 128 if preset == "tiny" else 4096, tokens), device, True
    )


def symbols(report):
    return [launch["symbol"] for launch in report.to_dict()["launches"]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches Triton's interpreter")
@pytest.mark.parametrize("tokens", [1, 3])
def test_against_the_interpreter(device, monkeypatch, tokens):
    from triton.runtime.interpreter import GridExecutor

    (layer, args), rewriting, started = layer_and_inputs("tiny", tokens, device), Rewriting(target="sm90"), []
    monkeypatch.setattr(
        GridExecutor, "__call__", lambda self, *_, **__: started.append(current_symbol(self.fn.__name__))
    )
    torch.compile(layer, backend=rewriting, fullgraph=True)(*args)
    assert started == symbols(rewriting.report) and len(started) > 10
    assert {name for name in started if started.count(name) > 1} == {"dsa_fused_norm_rows"}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_against_the_profiler(device, tokens):
    layer, args = layer_and_inputs("glm-5", tokens, device, n_routed_experts=16)
    compiled, report = torch.compile(layer, backend="dsa", fullgraph=True), dsa_compile.explain(layer, *args)
    assert [launch.name for launch in timing.launches([lambda: compiled(*args)])] == symbols(report)
