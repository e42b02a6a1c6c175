"""Every vendor's kernel for experts turns down the forms of `moe` that it lacks."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.registry import KERNELS
from dsa_compile.ops.experts import Biases, moe
from dsa_compile.ops.forms import Swiglu
from dsa_compile.ops.formula import SWIGLU, Formula, Steps
from dsa_compile.serving import rank_sync
from tests.backends.doubles.machine import needs_interpreter, pretend
from tests.backends.test_adapters import SIZES
from tests.serving.test_arrange import CONFIG, model_in

CASES = [
    pytest.param(kernel, target, format, id=f"{kernel.provider}-{target}-{format}")
    for kernel in KERNELS
    if kernel.op == moe.name and kernel.provider not in ("triton", "cuda")
    for target in kernel.targets
    for format in kernel.formats
]


def reglu():
    steps = Steps()
    result = steps("mul", steps("maximum", "x0", 0.0), "x1")
    return Formula(tuple(steps), (result,), ("reglu",))


@pytest.mark.parametrize(("kernel", "target", "format"), CASES)
def test_biases_and_other_activations_are_refused(kernel, target, format):
    sizes = dataclasses.replace(SIZES, hidden_size=512)
    args = Samples(sizes, 300, 64, torch.device("meta"), format=format, target=target).case("routed experts")[1]
    biases = Biases(*(args[0].new_empty(weight.data.shape[:2]) for weight in args[3]))
    assert kernel.refuses(*args) is None
    assert "SwiGLU" in kernel.refuses(*args, reglu())
    assert kernel.refuses(*args, SWIGLU, biases) == "has no biases"
    assert (kernel.refuses(*args, Swiglu(limit=7).formula()) is None) == (kernel.provider == "mega_moe")

    chooser = dataclasses.replace(Chooser.of(target), here=False, forced={moe.name: kernel.provider})
    assert chooser.choose(moe, args).kernel == kernel
    for own in ((reglu(),), (SWIGLU, biases)):
        assert chooser.choose(moe, (*args, *own), strict=False).kernel is None


@needs_interpreter
@pytest.mark.parametrize("target", ["sm90", "sm100", "gfx950"])
def test_ranks_check_no_vendors_kernel_that_lacks_the_models_clamp(monkeypatch, target):
    pretend(monkeypatch, target)
    monkeypatch.setattr(rank_sync.self_check, "failure", lambda *_: "it was checked")
    model = model_in("fp8_block", dataclasses.replace(CONFIG, swiglu_limit=7.0))
    assert set(rank_sync._failures(model, Chooser.of(target))) <= {"triton"}


@needs_interpreter
def test_a_default_start_on_hopper_never_builds_flashinfers_experts(monkeypatch):
    """That takes nvcc over ten minutes, and a self-check would start it."""
    pretend(monkeypatch, "sm90")
    checked = []
    monkeypatch.setattr(rank_sync.self_check, "failure", lambda launch, *_: checked.append(launch.provider))
    dsa_compile.arrange_weights(model := model_in("fp8_block"))
    assert not rank_sync._failures(model, Chooser.of("sm90")) and "flashinfer" not in checked
