"""Expert parallelism leaves a rank whole routed experts, and a cut of the shared one."""

import dataclasses

import pytest

from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.experts import Mlp

SIZES = dataclasses.replace(PRESETS["tiny"], hidden_size=128, moe_intermediate_size=640, n_routed_experts=4)


def case(provider, tokens, format, cut, device):
    samples = Samples(SIZES, tokens, 64, device, format=format)
    launch, args = samples.launch("experts", provider)
    return launch, (*args[:4], Mlp(samples.weight(cut, 128), samples.weight(cut, 128), samples.weight(128, cut)))


@pytest.mark.parametrize(
    ("provider", "tokens", "format", "cut"),
    [
        ("cuda", 1, "fp8_block", 256),
        ("cuda", 2, "mxfp4", 128),
        ("triton", 3, "fp8_block", 128),
        pytest.param("cuda", 40, "fp8_block", 256, marks=pytest.mark.gpu),
        pytest.param("triton", 300, "fp8_block", 256, marks=pytest.mark.gpu),
        pytest.param("triton", 3, "mxfp4", 256, marks=pytest.mark.gpu),
    ],
)
def test_kernels_take_a_narrower_shared_expert(device, cuda_kernels, provider, tokens, format, cut):
    launch, args = case(provider, tokens, format, cut, device)
    assert launch.kernel.refuses(*args) is None and fault(launch, args) is None


@pytest.mark.parametrize(
    ("provider", "format", "cut"), [("triton", "fp8_block", 192), ("triton", "fp8_block", 768), ("cuda", "mxfp4", 192)]
)
def test_other_sizes_are_refused(device, provider, format, cut):
    launch, args = case(provider, 1, format, cut, device)
    assert launch.kernel.refuses(*args) == "the shared expert has another size"
