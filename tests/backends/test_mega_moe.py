"""Mega MoE against its double: from a model's experts, through their arrangement, to the result."""

import copy
import dataclasses
import functools
import gc
import importlib

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile.backends.checks.check import fault, row_error
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.launches import Launch
from dsa_compile.backends.vendors.deep_gemm.contracts import mega_moe_kernel
from dsa_compile.compiler.options import Options
from dsa_compile.formats.weights import Weight
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.ranks import Ranks
from dsa_compile.model.sharding import shard
from dsa_compile.ops.forms import Swiglu
from dsa_compile.ops.formula import Formula
from dsa_compile.serving.arrange import wanted_formats
from tests.backends.doubles import mega_moe as double
from tests.backends.doubles.machine import needs_interpreter, pretend
from tests.backends.test_adapters import SleepingPool, call
from tests.helpers import Rewriting
from tests.serving.test_arrange import CONFIG, logits, model_in, providers

pytestmark = needs_interpreter


WIDE = dataclasses.replace(CONFIG, hidden_size=512, swiglu_limit=0.5)


@pytest.mark.parametrize(
    ("target", "format", "traits", "tolerance"),
    [
        ("sm100", "mxfp4", "utccp", 0.1),
        ("sm100", "nvfp4", "utccp", 0.25),
        ("sm90", "fp8_block", "transposed", 0.1),
        ("sm90", "mxfp4", "lookup+utccp", 0.1),
    ],
)
def test_clamped_experts_are_arranged_for_it_and_keep_their_values(monkeypatch, target, format, traits, tolerance):
    pretend(monkeypatch, target)
    monkeypatch.setattr("dsa_compile.backends.checks.self_check.EXPERTS", 4)
    model, rewriting = model_in(format, WIDE, fitting=False), Rewriting()
    experts, args = model.model.layers[0].mlp.experts, (torch.randn(3, 512).bfloat16(), *torch.rand(3, 4).topk(2))
    want, saved = experts(*args), copy.deepcopy(experts.state_dict())
    dsa_compile.arrange_weights(model, {"kernels": {"moe": "mega_moe"}} if target == "sm90" else None)
    assert experts.formats == {"gate_up_proj": f"{format}+interleaved+{traits}", "down_proj": f"{format}+{traits}"}
    assert experts(*args).equal(want)
    assert all(tensor.float().equal(saved[name].float()) for name, tensor in experts.state_dict().items())
    compiled = torch.compile(experts, backend=rewriting)
    assert row_error(compiled(*args), want) < tolerance and providers(rewriting)["moe"] == "mega_moe"

    up = {f"model.layers.0.mlp.experts.{e}.up_proj.weight": torch.randn(256, 512) / 16 for e in range(4)}
    gate = experts.matrix("gate_up_proj", torch.float32)[:, :256]
    dsa_compile.update_weights(model, up)
    assert experts.matrix("gate_up_proj", torch.float32)[:, :256].equal(gate)
    assert row_error(compiled(*args), experts(*args)) < tolerance < row_error(experts(*args), want)


def bf16_model(monkeypatch, config=CONFIG, **options):
    """Arranged on sm100, with a copy from before."""
    pretend(monkeypatch, "sm100")
    monkeypatch.setattr("dsa_compile.backends.checks.self_check.EXPERTS", 4)
    plain = copy.deepcopy(model := model_in("bf16", config))
    dsa_compile.arrange_weights(model, options)
    return model, plain


def same_state(model, other):
    state = other.state_dict()
    return all(tensor.equal(state[name]) for name, tensor in model.state_dict().items())


def test_bf16_experts_are_interleaved_in_place_and_keep_their_values(monkeypatch):
    model, plain = bf16_model(monkeypatch)
    dsa_compile.arrange_weights(model)
    held, given = (each.model.layers[0].mlp.experts for each in (model, plain))
    assert held.formats == {"gate_up_proj": "plain+interleaved", "down_proj": "plain"}
    for start, source in ((0, 0), (8, 256), (16, 8), (504, 504)):
        assert held.gate_up_proj[:, start : start + 8].equal(given.gate_up_proj[:, source : source + 8])
    assert logits(model).equal(want := logits(plain)) and same_state(model, plain)
    with pytest.raises(dsa_compile.DsaError, match="only be decoded together"):
        held.stored("gate_up_proj").decode(torch.float32)

    rewriting = Rewriting()
    assert row_error(logits(model, rewriting), want) < 0.05 and providers(rewriting)["moe"] == "mega_moe"
    rewriting = Rewriting()
    assert row_error(logits(model, rewriting, kernels={"moe": "reference"}), want) < 0.05


def test_compiled_bf16_experts_follow_new_weights(monkeypatch):
    model, plain = bf16_model(monkeypatch, dataclasses.replace(CONFIG, swiglu_limit=0.5))
    held, given = (each.model.layers[0].mlp.experts for each in (model, plain))
    args, rewriting = (torch.randn(3, 256).bfloat16(), *torch.rand(3, 4).topk(2)), Rewriting()
    compiled, before = torch.compile(held, backend=rewriting), copy.deepcopy(plain.state_dict())
    assert row_error(compiled(*args), want := given(*args)) < 0.015 and providers(rewriting) == {"moe": "mega_moe"}

    prefix, in_fp8 = "model.layers.0.mlp.experts", Weight.encode(torch.randn(256, 256) / 16, "fp8_block")
    new = {f"{prefix}.{e}.up_proj.weight": torch.randn(256, 256) / 16 for e in range(4)}
    new |= {f"{prefix}.1.gate_proj.weight": in_fp8.data, f"{prefix}.1.gate_proj.weight_scale_inv": in_fp8.scale}
    for each in (model, plain):
        dsa_compile.update_weights(each, new | {f"{prefix}.1.gate_proj.input_scale": torch.ones(())})
    assert same_state(model, plain)
    assert row_error(compiled(*args), given(*args)) < 0.015 < row_error(given(*args), want)
    model.load_state_dict(before)
    assert held(*args).equal(want) and row_error(compiled(*args), want) < 0.015


@pytest.mark.parametrize("options", [{"quantize": "fp8_block"}, {"kernels": {"moe": "triton"}}])
def test_bf16_experts_stay_as_they_are_for_another_kernel(monkeypatch, options):
    model, plain = bf16_model(monkeypatch, **options)
    assert all(mine.equal(theirs) for mine, theirs in zip(model.parameters(), plain.parameters()))


def test_no_bf16_row_moves_for_a_kernel_that_fails_its_self_check(monkeypatch):
    right = double.bf16_mega_moe

    @functools.wraps(right)
    def wrong(y, first, *args, **keywords):
        right(y, first.roll(8, 1), *args, **keywords)

    monkeypatch.setattr(double, "bf16_mega_moe", wrong)
    with pytest.warns(RuntimeWarning, match="the mega_moe kernel for moe is dropped, as a row"):
        model, plain = bf16_model(monkeypatch)
    assert all(mine.equal(theirs) for mine, theirs in zip(model.parameters(), plain.parameters()))


@pytest.mark.parametrize(
    ("sizes", "change", "reason"),
    [
        ({}, lambda w: w._replace(format="plain"), "arrange_weights"),
        ({}, lambda w: w._replace(data=w.data.half()), "differ in dtype"),
        ({}, lambda w: w._replace(data=w.data.mT), "not contiguous"),
        ({}, lambda w: w._replace(data=w.data.clone()), "in one tensor"),
        ({"moe_intermediate_size": 192}, lambda w: w, "rows in 128s"),
        ({"moe_intermediate_size": 4224}, lambda w: w, "at most 4096"),
        ({"hidden_size": 4352}, lambda w: w, "in 512s"),
    ],
)
def test_bf16_experts_that_it_cannot_read_are_refused(sizes, change, reason):
    kernel = mega_moe_kernel("sm100")
    samples = Samples(dataclasses.replace(CONFIG, **sizes), 4, 64, torch.device("meta"), format="plain+interleaved")
    *inputs, routed, _ = samples.case("routed experts")[1]
    assert reason in kernel.refuses(*inputs, routed._make(map(change, routed)), None)


@pytest.mark.parametrize("format", ["mxfp4", "plain"])
def test_alpha_and_beta_and_more_tokens_than_a_launch_takes(monkeypatch, format):
    pretend(monkeypatch, "sm100")
    monkeypatch.setattr(importlib.import_module("dsa_compile.backends.vendors.deep_gemm.mega_moe"), "CAPACITY", 3)
    op, kernel, args = call("sm100", "mega_moe", "routed experts", format, tokens=5)
    activation = Swiglu(1.702, 1.0, 1.5).formula()
    assert kernel.refuses(*args, activation) is None and fault(Launch(op, kernel), (*args, activation)) is None
    assert "alpha or beta" in kernel.refuses(*call("sm100", "mega_moe", "routed experts", "nvfp4")[2], activation)
    assert "arrange_weights" in kernel.refuses(*call("sm100", "mega_moe", "routed experts", format, arranged=False)[2])


def on_hopper(format, tokens, **sizes):
    kernel = mega_moe_kernel("sm90")
    samples = Samples(dataclasses.replace(WIDE, **sizes), tokens, 64, torch.device("cpu"), format=kernel.wants(format))
    op, args = samples.case("routed experts")
    return Launch(op, kernel), args


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_hopper_takes_more_tokens_than_a_launch_and_experts_counted_from_the_end(monkeypatch, format):
    pretend(monkeypatch, "sm90")
    monkeypatch.setattr(importlib.import_module("dsa_compile.backends.vendors.deep_gemm.mega_moe"), "CAPACITY", 3)
    launch, args = on_hopper(format, 7)
    args[1][0] -= WIDE.n_routed_experts
    assert launch.kernel.refuses(*args) is None and fault(launch, args) is None


@pytest.mark.parametrize("sizes", [{"hidden_size": 768}, {"moe_intermediate_size": 128}])
def test_fp8_blocks_whose_scales_would_need_padding_are_refused(sizes):
    launch, args = on_hopper("fp8_block", 1, **sizes)
    assert "rows in 256s and columns in 512s" in launch.kernel.refuses(*args)


def test_scales_too_far_apart_for_hoppers_tables_stay_as_they_are(monkeypatch):
    pretend(monkeypatch, "sm90")
    model = model_in("mxfp4", WIDE, fitting=False)
    experts = model.model.layers[0].mlp.experts
    scales = experts.stored("down_proj").scale
    scales[1, 5, 0] = scales[1, 5].max() - 12
    dsa_compile.arrange_weights(model, {"kernels": {"moe": "mega_moe"}})
    assert set(experts.formats.values()) == {"mxfp4"}


def test_layers_share_a_buffer_that_lives_as_long_as_their_weights(monkeypatch):
    pretend(monkeypatch, "sm90")
    buffers = importlib.import_module("dsa_compile.backends.vendors.deep_gemm.mega_moe")._BUFFERS
    calls = [on_hopper("fp8_block", 1) for _ in range(2)]
    assert not any(fault(*call) for call in calls)
    for left in (1, 1, 0):
        gc.collect()
        assert len(buffers) == left
        del calls[:1]


def test_the_buffer_outlives_the_memory_pool_of_its_first_call(monkeypatch):
    pretend(monkeypatch, "sm90")
    adapter, routed = (
        importlib.import_module("dsa_compile.backends.vendors.deep_gemm.mega_moe"),
        on_hopper("fp8_block", 1)[1][3],
    )
    with SleepingPool() as pool:
        buffer = adapter._own_buffer(routed, 2)
    assert not pool.holds(buffer.x)


@pytest.mark.parametrize(
    ("mode", "size", "weights", "options", "chosen"),
    [
        ("data", 8, "fp8_block", {}, True),
        ("data", 16, "fp8_block", {}, False),
        ("data", 8, "mxfp4", {}, False),
        ("data", 8, "fp8_block", {"target": "sm100"}, False),
        ("data", 8, "fp8_block", {"kernels": {"moe": "triton"}}, False),
        ("data", 8, "fp8_block", {"kernels": {"dispatch": "flashinfer"}}, False),
        ("expert", 8, "fp8_block", {}, False),
        ("tensor", 8, "fp8_block", {}, False),
    ],
)
def test_on_hopper_it_comes_first_where_it_can_send_the_tokens(every_library, mode, size, weights, options, chosen):
    config = dataclasses.replace(PRESETS["deepseek-v3.2"], num_hidden_layers=1, first_k_dense_replace=0)
    model = shard(Source("test", config, None, weights).plan(), mode, Ranks(0, size))
    formats = wanted_formats(model, Options.parse({"target": "sm90"} | options)).get(model.model.layers[0].mlp.experts)
    assert ("interleaved" in str(formats)) == chosen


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
