"""The CUDA kernels of a decoding step on bfloat16 weights, and attention on rows that have no RoPE columns."""

import dataclasses

import pytest

from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.experts import Mlp
from tests.backends.test_kernels import check

pytestmark = pytest.mark.usefixtures("cuda_kernels")


@pytest.mark.parametrize(("rank", "tokens"), [(512, 1), (256, 3)])
def test_attention_without_rope_and_values_in_bfloat16(device, rank, tokens):
    sizes = dataclasses.replace(PRESETS["tiny"], kv_lora_rank=rank, num_attention_heads=2)
    object.__setattr__(sizes, "qk_rope_head_dim", 0)  # which that family's config would refuse
    check(Samples(sizes, tokens, 100, device, format="plain", fp8_cache=False), "attention > values", "cuda")


def experts(device, tokens, routed_format, shared_format, inner, shared_inner, width):
    sizes = dataclasses.replace(PRESETS["tiny"], n_routed_experts=32, moe_intermediate_size=inner, hidden_size=width)
    samples = Samples(sizes, tokens, 64, device, format=routed_format)
    launch, args = samples.launch("routed experts", "cuda")
    shapes = (shared_inner, width), (shared_inner, width), (width, shared_inner)
    shared = Mlp(*(samples.weight(*shape, format=shared_format) for shape in shapes)) if shared_format else None
    return dataclasses.replace(launch, preload=True), (*args[:4], shared)


@pytest.mark.parametrize(
    ("tokens", "routed", "shared", "inner", "shared_inner", "width", "first_launch"),
    [
        (3, "plain", "plain", 16, 48, 1040, "few_up"),
        (1, "plain", None, 48, 0, 64, "few_up"),
        (2, "int4", "plain", 128, 32, 128, "few_up"),
        (1, "mxfp4", "fp8_block", 128, 144, 256, "few_up"),
        (1, "nvfp4", "nvfp4", 128, 128, 128, "few_up"),
        (9, "plain", "plain", 16, 48, 256, "linear"),
        (9, "plain", "fp8_block", 16, 48, 256, "linear"),
    ],
)
def test_experts_beside_any_shared_one(device, tokens, routed, shared, inner, shared_inner, width, first_launch):
    launch, args = experts(device, tokens, routed, shared, inner, shared_inner, width)
    assert launch.kernel.refuses(*args) is None
    assert launch.kernel.launches(tokens, *args)[0] == first_launch
    assert fault(launch, args) is None
