"""Mega MoE against its double: from a model's experts, through their arrangement, to the result."""

import copy
import dataclasses
import importlib

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile.backends.check import fault, row_error
from dsa_compile.backends.launches import Launch
from dsa_compile.ops.forms import Swiglu
from dsa_compile.ops.formula import Formula
from tests.backends.doubles.machine import needs_interpreter, pretend
from tests.backends.test_adapters import call
from tests.helpers import Rewriting
from tests.serving.test_arrange import CONFIG, model_in, providers

pytestmark = needs_interpreter


@pytest.mark.parametrize(("format", "tolerance"), [("mxfp4", 0.1), ("nvfp4", 0.25)])
def test_clamped_experts_are_arranged_for_the_one_kernel_that_has_a_clamp(monkeypatch, format, tolerance):
    pretend(monkeypatch, "sm100")
    monkeypatch.setattr("dsa_compile.backends.self_check.EXPERTS", 4)
    model, rewriting = model_in(format, dataclasses.replace(CONFIG, swiglu_limit=0.5), fitting=False), Rewriting()
    experts, args = model.model.layers[0].mlp.experts, (torch.randn(3, 256).bfloat16(), *torch.rand(3, 4).topk(2))
    want, saved = experts(*args), copy.deepcopy(experts.state_dict())
    dsa_compile.arrange_weights(model)
    assert experts.formats == {"gate_up_proj": f"{format}+interleaved+utccp", "down_proj": f"{format}+utccp"}
    assert experts(*args).equal(want)
    assert all(tensor.float().equal(saved[name].float()) for name, tensor in experts.state_dict().items())
    compiled = torch.compile(experts, backend=rewriting)
    assert row_error(compiled(*args), want) < tolerance and providers(rewriting) == {"moe": "mega_moe"}

    up = {f"model.layers.0.mlp.experts.{e}.up_proj.weight": torch.randn(256, 256) / 16 for e in range(4)}
    gate = experts.matrix("gate_up_proj", torch.float32)[:, :256]
    dsa_compile.update_weights(model, up)
    assert experts.matrix("gate_up_proj", torch.float32)[:, :256].equal(gate)
    assert row_error(compiled(*args), experts(*args)) < tolerance < row_error(experts(*args), want)


def test_alpha_and_beta_and_more_tokens_than_a_launch_takes(monkeypatch):
    pretend(monkeypatch, "sm100")
    monkeypatch.setattr(importlib.import_module("dsa_compile.backends.mega_moe"), "CAPACITY", 3)
    op, kernel, args = call("sm100", "mega_moe", "routed experts", "mxfp4", tokens=5)
    activation = Swiglu(1.702, 1.0, 1.5).formula()
    assert kernel.refuses(*args, activation) is None and fault(Launch(op, kernel), (*args, activation)) is None
    assert "alpha or beta" in kernel.refuses(*call("sm100", "mega_moe", "routed experts", "nvfp4")[2], activation)
    assert "arrange_weights" in kernel.refuses(*call("sm100", "mega_moe", "routed experts", "mxfp4", arranged=False)[2])


def gpt_oss(gate, up):
    gate = gate.clamp_max(7)
    return (up.clamp(max=7).clamp(min=-7) + 1) * (gate * torch.sigmoid(gate * 1.5))


@pytest.mark.parametrize(
    ("activation", "found"),
    [
        (lambda g, u: u.clamp(-7, 7) * F.silu(g.clamp(max=7)), Swiglu(limit=7)),
        (gpt_oss, Swiglu(1.5, 1, 7)),
        (lambda g, u: g * (1 + u) * torch.sigmoid(2 * g), Swiglu(2, 1)),
        (lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7), None),
        (lambda g, u: F.silu(g.clamp(max=7)) * u.clamp(-6, 6), None),
        (lambda g, u: F.silu(g * 2) * u, None),
        (lambda g, u: F.gelu(g) * u, None),
    ],
)
def test_only_a_swiglu_is_taken_for_one(activation, found):
    def experts(x, gate, up, down, weights, ids):
        hidden = activation(*(torch.einsum("td,tkid->tki", x, w[ids]) for w in (gate, up)))
        return (torch.einsum("tki,tkdi->tkd", hidden, down[ids]) * weights[..., None]).sum(1)

    rewriting = Rewriting()
    torch.compile(experts, backend=rewriting)(
        torch.randn(3, 8), *torch.randn(3, 4, 8, 8).unbind(), *torch.rand(3, 4).topk(2)
    )
    (formula,) = (arg for node in rewriting.graphs[0].nodes for arg in node.args if isinstance(arg, Formula))
    assert Swiglu.of(formula) == found
