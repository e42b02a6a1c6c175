"""The CUDA kernel for 4-bit experts: each way of tiling at small sizes anywhere, the real models' sizes on a GPU."""

import dataclasses

import pytest
import torch
import triton

from dsa_compile.backends import tuning
from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.kernels.cuda.launch import runtime
from dsa_compile.backends.kernels.experts import cuda_experts
from dsa_compile.backends.table import GPUS
from dsa_compile.backends.tuning import expert_rules
from dsa_compile.formats.weights import Weight
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.experts import Mlp

pytestmark = pytest.mark.usefixtures("cuda_kernels")

META = torch.device("meta")
SMALL = dataclasses.replace(
    PRESETS["tiny"], hidden_size=512, moe_intermediate_size=128, n_routed_experts=4, num_experts_per_tok=2
)


def both_stages(**settings):
    return {f"{stage}_{name}": value for stage in ("up", "down") for name, value in settings.items()}


BY_MMA = {"WGMMA": 0, "GRAIN": 8} | both_stages(WARPS_M=2, WARPS_K=2, STEPS=1, STAGES=3)
BY_WGMMA = {"WGMMA": 1, "SORTED": 1} | both_stages(WARPS_M=4, WARPS_K=1, STEPS=1, STAGES=3)


def force(monkeypatch, settings):
    monkeypatch.setattr(tuning, "tuned", lambda default, *_: default | settings)
    monkeypatch.setattr(expert_rules, "few_experts", lambda *_: None)


def check(launch, args):
    assert launch.kernel.refuses(*args) is None
    assert fault(launch, args) is None


@pytest.mark.parametrize(
    ("format", "case", "tokens", "settings"),
    [
        ("mxfp4", "experts", 1, {}),
        ("nvfp4", "experts", 7, BY_MMA | {"SORTED": 0, "TILE": 4, "M_TILES": 1, "up_STEPS": 2, "down_PASSES": 4}),
        ("mxfp4", "experts", 11, BY_MMA | {"SORTED": 1, "TILE": 16, "up_WARPS_K": 1, "up_STAGES": 2}),
        ("nvfp4", "routed experts", 35, BY_WGMMA | {"TILE": 32, "GRAIN": 16, "down_PASSES": 2}),
        ("int4", "experts", 2, {}),
        ("int4", "routed experts", 19, BY_WGMMA | {"TILE": 16, "GRAIN": 16, "down_PASSES": 2}),
    ],
    ids=["one token", "several tiles an expert", "sorted", "wgmma", "int4", "int4 by wgmma"],
)
def test_each_tiling(device, monkeypatch, format, case, tokens, settings):
    force(monkeypatch, settings)
    check(*Samples(SMALL, tokens, 64, device, format=format).launch(case, "cuda"))


@pytest.mark.parametrize(("tokens", "last_launch"), [(1, "few_down"), (9, "sum")])
def test_an_inner_width_in_32s_beside_a_shared_expert_in_fp8(device, tokens, last_launch):
    samples = Samples(dataclasses.replace(SMALL, moe_intermediate_size=160), tokens, 64, device, format="mxfp4")
    launch, (*args, shared) = samples.launch("experts", "cuda")
    args.append(shared._make(Weight.encode(weight.decode(torch.float32), "fp8_block") for weight in shared))
    check(launch, args)
    assert launch.kernel.launches(tokens, *args)[-1] == last_launch


@pytest.mark.parametrize(
    ("format", "inner", "tokens", "settings"),
    [
        ("mxfp4", 288, 9, BY_WGMMA | {"TILE": 16, "GRAIN": 16, "down_PASSES": 2}),
        ("nvfp4", 160, 3, BY_MMA | {"SORTED": 0, "TILE": 4, "M_TILES": 1, "down_STEPS": 2, "down_PASSES": 3}),
        ("int4", 224, 2, BY_MMA | {"SORTED": 0, "TILE": 4, "down_WARPS_K": 2}),
    ],
    ids=["wgmma", "two steps a stage", "two warps a row"],
)
def test_rows_that_end_inside_a_step(device, monkeypatch, format, inner, tokens, settings):
    force(monkeypatch, settings)
    sizes = dataclasses.replace(SMALL, moe_intermediate_size=inner)
    check(*Samples(sizes, tokens, 64, device, format=format).launch("experts", "cuda"))


@pytest.mark.parametrize(
    ("format", "inner", "tokens", "shared_format"),
    [("mxfp4", 96, 41, "fp8_block"), ("nvfp4", 128, 3, "nvfp4"), ("int4", 32, 3, "plain")],
    ids=["two tiles an expert", "a piece with idle warpgroups", "a shared expert in bfloat16"],
)
def test_the_kernels_for_many_tokens(device, monkeypatch, format, inner, tokens, shared_format):
    monkeypatch.setattr(expert_rules, "FP4_PREFILL_PICKS", 0)
    monkeypatch.setattr(cuda_experts, "DECODE_TOKENS", 0)
    monkeypatch.setattr(tuning, "processors", lambda: 2)
    force(monkeypatch, {"TILE": 32, "up_STAGES": 3, "down_WARPGROUPS": 3, "down_PARTS": 2})
    sizes = dataclasses.replace(SMALL, moe_intermediate_size=inner, num_experts_per_tok=1)
    launch, (x, experts, weights, routed, shared) = Samples(sizes, tokens, 64, device, format=format).launch(
        "experts", "cuda"
    )
    experts[1:], weights[5:] = 1, 0.5
    shared = shared._make(Weight.encode(weight.decode(x.dtype), shared_format) for weight in shared)
    check(launch, (x, experts, weights, routed, shared))


@pytest.mark.parametrize(("inner", "last_launch"), [(288, "cublas"), (512, "cublas"), (640, None)])
def test_many_tokens_take_a_shared_expert_in_fp8_only_if_it_is_narrow(inner, last_launch):
    samples = Samples(dataclasses.replace(SMALL, moe_intermediate_size=inner), 4096, 64, META, format="mxfp4")
    launch, (*args, shared) = samples.launch("experts", "cuda")
    args.append(shared._make(samples.weight(weight.rows, weight.columns, format="fp8_block") for weight in shared))
    if last_launch:
        assert launch.kernel.refuses(*args) is None and launch.kernel.launches(4096, *args)[-1] == last_launch
    else:
        assert "only on up to 256 tokens" in launch.kernel.refuses(*args)


def test_the_rings_of_weights_and_scales_wrap_within_and_between_passes(device, monkeypatch):
    force(monkeypatch, BY_MMA | both_stages(WARPS_K=1) | {"SCALES_AT_ONCE": 8, "down_PASSES": 3})
    sizes = dataclasses.replace(SMALL, hidden_size=768, moe_intermediate_size=256, num_experts_per_tok=1)
    check(*Samples(sizes, 1, 64, device, format="mxfp4").launch("routed experts", "cuda"))


def test_picks_may_repeat_count_from_the_end_or_have_no_weight(device):
    launch, (x, _, _, *mlps) = Samples(SMALL, 3, 64, device, format="mxfp4").launch("experts", "cuda")
    experts = torch.tensor([[3, -1], [0, 3], [1, 1]], device=device)
    weights = torch.tensor([[0.5, 1.5], [0.0, -1.0], [0.0, 0.0]], device=device)
    check(launch, (x, experts, weights, *mlps))


@pytest.mark.parametrize("shift", [-60, 30])
def test_scales_far_from_one(device, shift):
    launch, (x, experts, weights, routed, _) = Samples(SMALL, 1, 64, device, format="mxfp4").launch("experts", "cuda")
    gate, up = (matrix._replace(scale=(matrix.scale.int() + shift).byte()) for matrix in routed[:2])
    check(launch, (x * 2.0**-shift, experts, weights, Mlp(gate, up, routed.down), None))


@pytest.mark.parametrize("shift", [-60, 30])
def test_int4_scales_far_from_one_and_of_either_sign(device, shift):
    launch, (x, experts, weights, routed, _) = Samples(SMALL, 1, 64, device, format="int4").launch("experts", "cuda")
    gate, up = (matrix._replace(scale=matrix.scale * -(2.0**shift)) for matrix in routed[:2])
    check(launch, (x * 2.0**-shift, experts, weights, Mlp(gate, up, routed.down), None))


@pytest.mark.parametrize(
    ("count", "k", "inner"), [(256, 8, 2048), (256, 8, 256), (8, 2, 14336), (32, 8, 384), (384, 6, 288)]
)
def test_each_step_launches_what_the_report_names_within_shared_memory(monkeypatch, count, k, inner):
    built = []
    monkeypatch.setattr(runtime(), "function", lambda file, name, device, size=0, **_: built.append((name, size)))
    monkeypatch.setattr(runtime(), "start", lambda *_: None)
    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    sizes = dataclasses.replace(
        PRESETS["glm-5"], n_routed_experts=count, num_experts_per_tok=k, moe_intermediate_size=inner
    )
    launch, (x, experts, weights, *mlps) = Samples(sizes, 4096, 64, META, format="nvfp4").launch("experts", "cuda")
    for tokens in tuning.BUCKETS:
        built.clear()
        args = x[:tokens], experts[:tokens], weights[:tokens], *mlps
        launch.bind()(*args)
        names, shared_bytes = zip(*built)
        in_cuda = [name for name in launch.kernel.launches(tokens, *args) if name.startswith(("fp4", "few"))]
        assert list(names) == [f"dsa_moe_{name}" for name in in_cuda]
        assert max(shared_bytes) <= GPUS["sm90"].shared_kb * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4"])
@pytest.mark.parametrize("inner", [256, 288, 2048])
@pytest.mark.parametrize("tokens", [1, 3, 16, 40, 200, 700])
def test_real_sizes_are_right_and_repeat(device, format, inner, tokens):
    sizes = dataclasses.replace(PRESETS["glm-5"], n_routed_experts=32, moe_intermediate_size=inner)
    launch, args = Samples(sizes, tokens, 64, device, format=format).launch("experts", "cuda")
    check(launch, args)
    run = launch.bind()
    assert run(*args).equal(run(*args))
