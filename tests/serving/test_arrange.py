"""Whole models on vendors' kernels, with their weights arranged for them."""

import copy
import dataclasses

import pytest
import torch
from torchao.prototype.mx_formats.utils import to_blocked

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.backends.checks.check import row_error
from dsa_compile.formats.arrangements import SCALE, rearranged
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.serving.explain import explain_layers
from tests.backends.doubles.machine import needs_interpreter, pretend
from tests.backends.test_adapters import SIZES
from tests.helpers import PER_HEAD_GEMMS, Rewriting, in_runner, respell_per_head_gemms

pytestmark = needs_interpreter
CONFIG = dataclasses.replace(SIZES, num_hidden_layers=1, first_k_dense_replace=0)


def model_in(format, config=CONFIG, fitting=True):
    source = Source("test", config, None, format)
    model = source.load(source.plan(), torch.device("cpu"))
    for name, parameter in model.named_parameters() if fitting else ():
        if name.endswith("scale_inv"):
            parameter.copy_(parameter.log2().round().exp2())
        elif name.endswith("gate_up_proj_scale_2"):
            parameter[:, 1] = parameter[:, 0]
    return model


def logits(model, rewriting=None, **options):
    caches, tokens = dsa_compile.allocate_caches(model, 2, kv_cache="fp8"), torch.arange(3)
    with in_runner(rewriting):
        runner = dsa_compile.Runner(model, caches, backend="dsa" if rewriting else "eager", options=options)
        return runner.step(tokens + 5, dsa_compile.Batch(tokens, tokens * 0, tokens, torch.tensor([[0, 1]])))


def providers(rewriting):
    return {kernel["op"]: kernel["provider"] for kernel in rewriting.report.to_dict()["kernels"]}


@pytest.mark.parametrize(
    ("target", "format", "arranged", "provider"),
    [
        ("gfx942", "fp8_block", "fp8_block+fnuz+shuffled", "aiter"),
        ("gfx950", "mxfp4", "mxfp4+shuffled", "aiter"),
        ("sm100", "fp8_block", "fp8_block+pow2", "deep_gemm"),
        ("sm120", "nvfp4", "nvfp4+one_scale+up_first+swizzled", "flashinfer"),
        ("sm90", "fp8_block", "fp8_block+up_first", "flashinfer"),
    ],
)
def test_arranging_changes_no_value_and_the_vendors_kernel_serves(monkeypatch, target, format, arranged, provider):
    pretend(monkeypatch, target)
    model, options = model_in(format), {"kernels": {"moe": provider}}
    want, saved = logits(model), copy.deepcopy(model.state_dict())
    addresses = [p.data_ptr() for p in model.parameters()]
    for _ in range(2):
        dsa_compile.arrange_weights(model, options)
    assert model.model.layers[0].mlp.experts.formats["gate_up_proj"] == arranged
    assert logits(model).equal(want) and addresses == [p.data_ptr() for p in model.parameters()]
    assert all(tensor.float().equal(saved[name].float()) for name, tensor in model.state_dict().items())
    model.load_state_dict(saved)
    assert logits(model).equal(want)

    rewriting = Rewriting()
    assert row_error(logits(model, rewriting, **options), want) < 0.25
    assert providers(rewriting)["moe"] == provider and "reference" not in providers(rewriting).values()


def test_scales_are_never_rounded_to_fit_a_kernel(monkeypatch):
    pretend(monkeypatch, "sm100")
    free, fitting = model_in("fp8_block", fitting=False), model_in("fp8_block")
    for model in (free, fitting):
        dsa_compile.arrange_weights(model)
    report = explain_layers(free, {"target": "sm100"}).to_dict()
    served = {(k["op"], k["provider"]) for k in report["kernels"] if k["op"] in ("moe", "quantized_linear")}
    assert served == {("moe", "flashinfer"), ("quantized_linear", "triton")}
    with pytest.raises(DsaError, match="do not have scales that are powers of two"):
        fitting.load_state_dict(free.state_dict())


def test_a_wrong_library_is_caught_before_any_byte_moves(monkeypatch):
    library = pretend(monkeypatch, "gfx950")["aiter.fused_moe"]
    real, model = library.fused_moe, model_in("fp8_block", dataclasses.replace(CONFIG, num_hidden_layers=2))
    library.fused_moe = lambda **given: real(**given | {"w1_scale": given["w1_scale"].flip(1)})
    with pytest.warns(RuntimeWarning, match="the aiter kernel for moe is dropped.*is off by") as warned:
        dsa_compile.arrange_weights(model)
    assert sum("is dropped" in str(warning.message) for warning in warned) == 1
    assert [layer.mlp.experts.formats["gate_up_proj"] for layer in model.model.layers] == ["fp8_block"] * 2


def test_a_wrong_library_is_dropped_when_compiling_and_triton_serves(monkeypatch):
    library = pretend(monkeypatch, "gfx950")["aiter"]
    real, linear = library.gemm_a8w8_blockscale, model_in("fp8_block").model.layers[0].self_attn.o_proj
    library.gemm_a8w8_blockscale = lambda **given: real(**given) * 2
    x, rewriting = torch.randn(2, linear.weight.shape[1]).bfloat16(), Rewriting(self_check=True)
    with pytest.warns(RuntimeWarning, match="the aiter kernel for quantized_linear is dropped"):
        assert row_error(torch.compile(linear, backend=rewriting)(x), linear(x)) < 0.05
    assert providers(rewriting)["quantized_linear"] == "triton"


def only_per_head_gemms_in_fp4(model):
    others = [name for name, _ in model.model.layers[0].named_modules() if name and "kv_b" not in name]
    return {"quantize": "mxfp4", "quantize_exclude": [*others, "mlp.*"]}


@pytest.mark.parametrize(
    ("target", "nope", "fallbacks", "reason"),
    [("gfx950", 128, 0, ""), ("gfx950", 192, 1, "K = 192"), ("gfx942", 128, 2, "gfx942 has no FP4")],
)
def test_per_head_gemms_run_batched_in_fp4_or_fall_back_to_fp8(monkeypatch, target, nope, fallbacks, reason):
    pretend(monkeypatch, target)
    model, rewriting = model_in("bf16", dataclasses.replace(CONFIG, qk_nope_head_dim=nope)), Rewriting()
    attention, options = model.model.layers[0].self_attn, only_per_head_gemms_in_fp4(model)
    assert row_error(logits(model, rewriting, **options), logits(model)) < 0.2
    assert rewriting.applied("quantize_heads") == 2 and providers(rewriting)["project_values"] == "aiter"
    assert rewriting.reasons("quantize_heads").count("to FP8") == fallbacks
    assert reason in rewriting.reasons("quantize_heads")
    before = logits(model)
    attention.kv_b_proj.weight.data.neg_()
    dsa_compile.refresh(model)
    assert row_error(logits(model, rewriting, **options), logits(model)) < 0.2 < row_error(before, logits(model))


@pytest.mark.parametrize("spelling", ["bmm", "matmul"])
def test_per_head_gemms_in_other_spellings(monkeypatch, spelling):
    pretend(monkeypatch, "gfx950")
    model, rewriting = model_in("bf16"), Rewriting()
    want = logits(model)
    respell_per_head_gemms(monkeypatch, PER_HEAD_GEMMS[spelling])
    assert row_error(logits(model, rewriting, **only_per_head_gemms_in_fp4(model)), want) < 0.2
    assert (rewriting.applied("absorb"), rewriting.applied("quantize_heads")) == (2, 2)


@pytest.mark.parametrize(("target", "quantize"), [("sm90", "mxfp4"), ("gfx950", "fp8_block")])
def test_per_head_gemms_keep_the_whole_copy_elsewhere(target, quantize):
    report = explain_layers(Source("test", CONFIG, None, "bf16").plan(), {"target": target, "quantize": quantize})
    assert (report.applied("absorb"), report.applied("quantize_heads")) == (2, 0)


def test_explaining_leaves_a_planned_model_as_it_was():
    plan = Source("test", CONFIG, None).plan()
    report = explain_layers(plan, {"target": "gfx942"}).to_dict()
    assert {k["provider"] for k in report["kernels"] if k["op"] == "moe"} == {"aiter"}
    assert set(plan.model.layers[0].mlp.experts.formats.values()) == {"fp8_block"}
    with pytest.raises(DsaError, match="with its weights loaded"):
        dsa_compile.arrange_weights(plan)


def test_swizzled_scales_are_torchaos():
    scales = torch.randint(255, (256, 12), dtype=torch.uint8)
    assert rearranged("nvfp4+swizzled", SCALE, scales).flatten().equal(to_blocked(scales))
