"""The report says what you got: launches, what is left, and why a near miss missed."""

import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dsa_compile
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.serving.explain import explain_layers


def test_a_fused_layer_lists_its_launches_and_leaves_nothing():
    report = explain_layers(Source.open("deepseek-v3.2").plan(layers=1), {"target": "sm90"}, 1, "fp8")
    found = report.to_dict()
    assert found["left_to_inductor"] == [] and found["version"] == 1
    assert found["launches"][0] == {
        "name": "triton:rows",
        "ops": ["fused_norm", "add", "norm", "quantize_activations"],
        "where": "layers.0.input_layernorm",
        "symbol": "dsa_fused_norm_rows",
    }
    served = [kernel for kernel in found["kernels"] if kernel["op"] != "cache_write"]
    assert [launch["ops"][0] for launch in found["launches"]] == [kernel["op"] for kernel in served]
    summary = report.summary()
    assert str(report).startswith(summary) and len(summary.splitlines()) < 10
    assert f"launches: {len(served)} (" in summary and "lossy: " in summary and "activation_quant" in summary


def test_what_is_left_to_inductor_has_its_line_and_no_views():
    model = nn.Sequential(nn.Tanh(), nn.Flatten(0))
    report = dsa_compile.explain(lambda x: model(x.T[1:]).cos(), torch.randn(3, 4))
    left = report.to_dict()["left_to_inductor"]
    assert [entry["op"] for entry in left if entry["op"] != "flatten"] == ["tanh", "cos"]
    assert re.fullmatch(r"test_report\.py:\d+", line := left[-1]["line"]) and f"{line}: tanh" in report.summary()


def attend(change=lambda s: s, then=lambda p: p):
    def run(q, table, picks):
        rows = table[picks]
        return then(change(q @ rows.mT).softmax(-1)) @ rows

    return run, torch.randn(3, 2, 8), torch.randn(20, 8), torch.randint(20, (3, 5))


def attend_under_a_mask(q, keys, ranks):
    allowed = torch.full_like(ranks, -torch.inf).scatter(-1, ranks.topk(4).indices, 0.0)
    return ((q @ keys.T).cumsum(-1) + allowed[:, None]).softmax(-1) @ keys


def experts(activate):
    def run(x, ids, shares, gate, up, down):
        hidden = activate(*(torch.einsum("td,tkid->tki", x, w[ids]) for w in (gate, up)))
        return torch.einsum("tki,tkdi,tk->td", hidden, down[ids], shares)

    return run, torch.randn(3, 8), torch.randint(4, (3, 2)), torch.rand(3, 2), *(torch.randn(4, 8, 8) for _ in range(3))


def router(choose):
    return choose, torch.randn(3, 16)


NEAR_MISSES = {
    "the scores are passed through sin before softmax": ("sparse_mla", attend(lambda s: (s.tanh() / 30).sin() * 30)),
    "the scores are joined with other values before softmax": (
        "sparse_mla",
        attend(lambda s: torch.cat([s, s.new_zeros(3, 2, 2)], -1), lambda p: p[..., :-2]),
    ),
    "the attention weights are clamped after softmax": ("sparse_mla", attend(then=lambda p: p.clamp(max=0.5))),
    "the scores are passed through cumsum before softmax": (
        "sparse_mla",
        (attend_under_a_mask, torch.randn(3, 2, 8), torch.randn(20, 8), torch.randn(3, 20)),
    ),
    "the gate is passed through cumsum before SiLU": ("moe", experts(lambda g, u: F.silu(g.cumsum(-1)) * u)),
    "the up projection is passed through sin": ("moe", experts(lambda g, u: F.silu(g.clamp(max=7)) * u.sin())),
    "the router's scores are passed through cumsum after softmax": (
        "routing",
        router(lambda x: x.softmax(-1).cumsum(-1).topk(2)[1]),
    ),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_has_a_reason_in_the_users_terms(reason):
    name, call = NEAR_MISSES[reason]
    report = dsa_compile.explain(*call)
    (miss,) = ((p["name"], d) for p in report.to_dict()["passes"] for d in p["declined"])
    assert miss[0] == name and miss[1]["reason"] == f"{reason}, at {miss[1]['line']}"
    assert f"near miss: {name} in (top): {reason}, at test_report.py:" in report.summary()


@pytest.mark.parametrize("disabled", [[], ["split_k"]])
def test_a_gemm_that_joins_anothers_launch_later_is_no_near_miss(disabled):
    report = explain_layers(Source.open("glm-5.2").plan(layers=1), {"target": "sm90", "disable": disabled})
    assert ("near miss: concat_gemms in layers.0.self_attn.indexer.weights_proj" in report.summary()) == bool(disabled)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ x.T / 3).masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ x,
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
        lambda x: (F.silu(x @ x) * (x @ x.T)) @ x,
        lambda x: x.repeat(1, 1000).softmax(-1).topk(5),
        lambda x: x.gather(1, x.argmax(1, keepdim=True)).sigmoid() * 2,
        lambda x: torch.cat([x.sin(), x.cos()], -1).pow(2).sum(-1).sqrt(),
    ],
)
def test_code_that_resembles_nothing_gets_no_reason(function):
    assert not any(p["declined"] for p in dsa_compile.explain(function, torch.randn(8, 8)).to_dict()["passes"])


def test_explain_changes_nothing_in_a_model_that_breaks_the_graph_and_holds_a_lock():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lock, self.calls, self.total = threading.Lock(), 0, torch.zeros(4)

        @torch.compiler.disable
        def count(self, x):
            self.calls += 1
            self.total += x

        def forward(self, x):
            self.count(x + 1)
            return F.rms_norm(x, (4,))

    model = Counting()
    assert dsa_compile.explain(model, torch.randn(4)).applied("rms_norm") == 1
    assert model.calls == 0 and not model.total.any()
