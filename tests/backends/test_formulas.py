"""Kernels that inline a model's own formula, against their references."""

import dataclasses

import pytest
import torch

from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.codegen import CUDA
from dsa_compile.backends.kernels.rows.rows import run_rows
from dsa_compile.backends.launches import Launch
from dsa_compile.backends.registry import KERNELS
from dsa_compile.backends.tuning import attention_rules
from dsa_compile.formats.weights import Weight
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.attention import Softmax
from dsa_compile.ops.experts import Biases, Mlp, moe
from dsa_compile.ops.formula import FUNCTIONS, IDENTITY, SOFTMAX, Formula
from dsa_compile.ops.rows import Row

SIZES = dataclasses.replace(
    PRESETS["tiny"], kv_lora_rank=512, qk_rope_head_dim=64, index_topk=128, n_routed_experts=4, n_group=1, topk_group=1
)
SOFT_CAP = Formula(("tanh x0", "mul v0 2.0"), ("v1",))
GATED = Formula(("minimum x0 0.5", "erf v0", "add x1 1.0", "mul v1 v2"), ("v3",))


def check(op, provider, args):
    kernel = next(k for k in KERNELS if (k.op, k.provider) == (op.name, provider))
    assert kernel.refuses(*args) is None and fault(Launch(op, kernel), args) is None


def using(function):
    if function in ("gt", "ge", "where"):
        return Formula((f"{'gt' if function == 'where' else function} x0 x1", "where v0 x0 -2.0"), ("v1",))
    arguments = "x0 x1" if function in ("add", "sub", "mul", "div", "maximum", "minimum") else "x0"
    return Formula((f"{function} {arguments}", "mul v0 x1"), ("v1",))


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if not name.startswith(("row_", "column_"))])
def test_every_function_in_triton(device, function):
    x, y = torch.randn(2, 3, 200, device=device) * torch.logspace(-4, 1, 200, device=device)
    x[1, 5], y[2, 7], y[0, :9] = torch.nan, torch.nan, x[0, :9]
    x = x.nan_to_num() if function == "amax" else x
    (got,) = run_rows(Row(x, torch.float32, (y,), using(function), emits=("value",)))
    torch.testing.assert_close(got, using(function).apply(x, y)[0], rtol=1e-3, atol=1e-7, equal_nan=True)


@pytest.mark.usefixtures("cuda_kernels")
def test_every_function_in_cuda(device):
    steps = ["abs x0", "add v0 0.5", "gt x0 x1", "ge x1 0.0", "where v2 x0 x1", "where v3 v4 v1"]
    for function in CUDA.keys() - {"gt", "ge", "where"}:
        steps += [f"{function} v1" + " x0" * (function in ("add", "sub", "mul", "maximum", "minimum"))]
        steps[-1] = "div x1 v1" if function == "div" else steps[-1]
        steps += [f"add v{len(steps) - 2} v{len(steps) - 1}"]
    op, args = Samples(SIZES, 1, 64, device).cases()["experts"]()
    check(op, "cuda", (*args, Formula(tuple(steps), (f"v{len(steps) - 1}",))))


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(
    ("provider", "format", "tokens"),
    [("triton", "fp8_block", 1), ("triton", "fp8_block", 20), ("triton", "plain", 3), ("cuda", "mxfp4", 1)],
)
def test_experts_with_another_activation(device, provider, format, tokens):
    op, args = Samples(SIZES, tokens, 64, device, format=format).cases()["experts"]()
    check(op, provider, (*args, GATED))


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(
    ("provider", "tiles", "splits"), [("triton", 1, 1), ("cuda", 1, 1), ("cuda", 1, 2), ("cuda", 4, 2)]
)
def test_attention_with_a_soft_cap_and_sinks(device, monkeypatch, provider, tiles, splits):
    settings = attention_rules.cuda_attention(2, 16, "fp8_latent") | {"TILES": tiles, "splits": splits}
    monkeypatch.setattr(attention_rules, "cuda_attention", lambda *_: settings)
    op, (q, selected, *rest) = Samples(SIZES, 2, 200, device, 2).cases()["attention"]()
    selected.slots[1, 3:] = -1
    sinks = torch.linspace(-2, 6, q.shape[1], device=device).bfloat16()
    check(op, provider, (q, selected._replace(softmax=Softmax(SOFT_CAP, sinks)), *rest))


@pytest.mark.parametrize("biased", [False, True])
def test_routing_with_another_scoring_function(device, biased):
    sizes = dataclasses.replace(PRESETS["tiny"], n_routed_experts=12, n_group=3, topk_group=2, num_experts_per_tok=3)
    op, (logits, bias, routing) = Samples(sizes, 5, 64, device).cases()["routing"]()
    check(op, "triton", (logits, bias if biased else None, routing._replace(scoring=SOFTMAX)))
    for ranked_by in (1, 3):
        check(op, "triton", (logits, bias if biased else None, routing._replace(scoring=SOFTMAX, ranked_by=ranked_by)))
    check(op, "triton", (logits, None, routing._replace(scoring=IDENTITY, weighting=SOFTMAX, normalize=False)))


def biased_experts(order, tokens, inner, width, device):
    """The arguments of `moe`, on four experts whose weights are stored as [in, out] unless `order` is "rows"."""
    shapes = (tokens, width), (4, width, 2 * inner), (4, inner, width), (4, 2 * inner), (4, width)
    x, both, down, early, late = ((torch.randn(shape, device=device) / 4).bfloat16() for shape in shapes)
    halves = (slice(inner), slice(inner, None)) if order == "columns" else (slice(0, None, 2), slice(1, None, 2))
    both, down = (stack.mT.contiguous() if order == "rows" else stack.mT for stack in (both, down))
    routed = Mlp(*(Weight(both[:, half]) for half in halves), Weight(down))
    weights, ids = torch.rand(tokens, 4, device=device).topk(2)
    return x, ids, weights, routed, None, GATED, Biases(*(early[:, half] for half in halves), late)


@pytest.mark.parametrize(
    ("order", "tokens", "inner"), [("interleaved", 1, 40), ("interleaved", 3, 520), ("columns", 3, 40), ("rows", 1, 40)]
)
def test_experts_with_biases_in_any_order_in_memory(device, order, tokens, inner):
    check(moe, "triton", biased_experts(order, tokens, inner, 136, device))


def test_a_vendor_is_not_given_a_formula():
    op, args = Samples(PRESETS["glm-5"], 4096, 64, torch.device("meta")).cases()["experts"]()
    chooser = dataclasses.replace(Chooser.of("sm90"), here=False)
    choice = chooser.choose(op, (*args, GATED))
    assert choice.provider == "triton" and "only the usual form" in dict(choice.rejected)["deep_gemm"]


@pytest.mark.usefixtures("cuda_kernels")
def test_the_value_gemm_has_an_epilogue(device):
    launch, (latent, projection) = Samples(dataclasses.replace(SIZES, v_head_dim=128), 11, 64, device).launch(
        "values", "cuda"
    )
    gate = torch.randn(11, 8 + projection.rows.heads * 128, device=device).bfloat16()[:, 8:]
    args = latent, projection._replace(epilogue=Formula(("sigmoid x1", "mul x0 v0"), ("v1",)), others=(gate,))
    assert launch.kernel.refuses(*args) is None and fault(launch, args) is None
