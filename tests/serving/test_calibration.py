"""A checkpoint's activation scales, from its files to the kernel."""

import pytest
import torch

import dsa_compile
from dsa_compile import DsaError, load_model
from dsa_compile.backends.checks.check import row_error
from dsa_compile.backends.vendors.flashinfer.contracts import NVFP4, PER_TENSOR
from tests.backends.doubles.machine import needs_interpreter, pretend
from tests.checkpoints import variant
from tests.helpers import Rewriting
from tests.model.test_exporters import EXPERTS, EXPORTS, exported

WIDER = {"hidden_size": 128, "moe_intermediate_size": 128}


def stored_with(folder, target, scales, config, *encoders, key="input_scale"):
    """Expert e's projections get the three `scales`, times e + 1 eighths."""
    stored = {name: t for name, t in exported(folder, *encoders)[0].items() if "input_global" not in name}
    for e in range(8):
        for projection, scale in zip(("gate", "up", "down"), scales):
            value = torch.tensor(scale * (e + 1) / 8)
            stored[f"{EXPERTS}.{e}.{projection}_proj.{key}"] = 1 / value[None] if "global" in key else value
    return variant(folder, target, stored, **config)


def held(model):
    experts = model.model.layers[1].mlp.experts
    return [experts.stored(name).input_scale for name in ("gate_up_proj", "down_proj")]


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    """A checkpoint at widths that FlashInfer takes."""
    from tests import checkpoints

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "SIZES", checkpoints.SIZES | WIDER)
        return checkpoints.write("deepseek", tmp_path_factory.mktemp("aligned"))


@pytest.mark.parametrize(
    ("export", "key"),
    [
        ("FP8 per tensor", "input_scale"),
        ("Quark NVFP4", "input_scale"),
        ("compressed-tensors mixed", "input_global_scale"),
    ],
)
def test_a_stack_keeps_its_largest_scale(aligned, tmp_path, export, key):
    model = load_model(stored_with(aligned, tmp_path, (0.25, 0.5, 2.0), *EXPORTS[export], key=key))
    assert held(model) == [0.5, 2.0] and not any("input_scale" in name for name in model.state_dict())
    dsa_compile.update_weights(
        model, {f"{EXPERTS}.0.{name}_proj.input_scale": torch.tensor(1.0) for name in ("up", "down")}
    )
    assert held(model) == [1.0, 2.0]


def test_a_bad_scale_is_refused_and_one_never_calibrated_is_ignored(aligned, tmp_path):
    with pytest.raises(DsaError, match=r"down_proj\.input_scale holds a NaN"):
        load_model(stored_with(aligned, tmp_path, (1, 1, torch.nan), *EXPORTS["Quark NVFP4"]))
    assert held(load_model(stored_with(aligned, tmp_path, (torch.inf, 0.5, 0.0), *EXPORTS["Quark NVFP4"]))) == [0.5, 1]


@needs_interpreter
@pytest.mark.parametrize(
    ("target", "export", "scales", "arranged", "provider", "tolerance"),
    [
        ("sm120", EXPORTS["Quark NVFP4"], (1e-5, 1e-5, 1e-7), NVFP4, "flashinfer", 0.3),
        ("sm120", EXPORTS["FP8 per tensor"], (1e-4, 1e-4, 1e-6), PER_TENSOR, "flashinfer", 0.1),
        ("sm100", EXPORTS["FP8 per tensor"], (), "fp8_block+up_first", "flashinfer", 0.1),
        ("sm90", EXPORTS["FP8 per tensor"], (1e-4, 1e-4, 1e-6), "fp8_block", "triton", 0.1),
    ],
    ids=["NVFP4", "per-tensor FP8", "without scales", "our kernel"],
)  # fmt: skip
def test_small_activations_keep_their_precision(
    monkeypatch, aligned, tmp_path, target, export, scales, arranged, provider, tolerance
):
    pretend(monkeypatch, target)
    model = load_model(stored_with(aligned, tmp_path, scales, *export), dtype=torch.bfloat16)
    experts, options = model.model.layers[1].mlp.experts, {"kernels": {"moe": provider}}
    args = torch.randn(4, 128).bfloat16() * 3e-3, *torch.rand(4, 8).topk(3)
    want, rewriting = experts(*args), Rewriting(self_check=True, **options)
    dsa_compile.arrange_weights(model, options)
    assert experts.formats["gate_up_proj"] == arranged
    assert row_error(torch.compile(experts, backend=rewriting)(*args), want) < tolerance
    assert "moe" in rewriting.ops
