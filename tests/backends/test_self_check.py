"""A kernel that has not run on a target's hardware is checked before use, and dropped if it fails."""

import contextlib
import itertools
import sys
import warnings
from unittest import mock

import pytest
import torch

from dsa_compile.backends import choose, codegen
from dsa_compile.backends.checks import proven, self_check
from dsa_compile.backends.checks.check import fault, row_error
from dsa_compile.backends.checks.proven import PROVEN
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.kernels.linear import linear
from dsa_compile.backends.launches import Launch
from dsa_compile.backends.registry import KERNELS, Contract
from dsa_compile.benchmarks import blocks
from dsa_compile.formats.errors import DsaError
from dsa_compile.formats.fp8 import Activations
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.families.deepseek.transformer import Layer
from dsa_compile.model.layers import Linear
from dsa_compile.ops.experts import Biases
from dsa_compile.ops.formula import SWIGLU
from dsa_compile.ops.pooling import PooledWrite
from dsa_compile.ops.rows import Norm, Row, fused_norm
from tests.helpers import Rewriting


@pytest.fixture(autouse=True)
def nothing_is_proven(monkeypatch):
    monkeypatch.setattr(proven, "PROVEN", {})
    monkeypatch.setattr(self_check, "ROWS", 256)


def compiled(module, *args):
    torch._dynamo.reset()
    rewriting = Rewriting(self_check=True, target="sm90")
    return torch.compile(module, backend=rewriting)(*args), rewriting.report.to_dict()["kernels"]


def test_a_whole_layer_passes_and_is_checked_once(device, monkeypatch):
    layer = blocks.random_block(lambda: Layer(PRESETS["tiny"], True, True), "fp8_block", device)
    args, checked = blocks.attention_inputs(blocks.Case("tiny", 1, 3, 128, 3), device, True), []
    monkeypatch.setattr(self_check, "fault", lambda op, *rest: checked.append(op.name) or fault(op, *rest))
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dsa:")
        kernels = compiled(layer, *args)[1]
    assert {kernel["provider"] for kernel in kernels} == {"triton"} and state.equal(torch.get_rng_state())
    assert set(checked) == {kernel["op"] for kernel in kernels} - {"cache_write"}
    checked.clear()
    compiled(layer, *args)
    assert not checked


@pytest.mark.parametrize(
    ("broken", "reason"), [(lambda out: out.roll(1, 1), "is off by"), (lambda out: 1 / 0, "ZeroDivisionError")]
)
def test_a_failing_kernel_is_dropped_by_name_and_the_next_serves(device, monkeypatch, broken, reason):
    real = linear.quantized_linear
    monkeypatch.setattr(linear, "quantized_linear", lambda *args: broken(real(*args)))
    module, x = (
        blocks.random_block(lambda: Linear(256, 64), "fp8_block", device),
        torch.randn(2, 256, device=device).bfloat16(),
    )
    with pytest.warns(RuntimeWarning, match=f"the triton kernel for quantized_linear is dropped.*{reason}"):
        got, (kernel,) = compiled(module, x)
    assert row_error(got, module(x)) < 0.01
    reasons = {rejected["provider"]: rejected["reason"] for rejected in reversed(kernel["rejected"])}
    assert kernel["provider"] == "reference" and "self-check" in reasons["triton"]


def test_a_proven_kernel_whose_library_does_not_import_is_dropped(device, monkeypatch):
    monkeypatch.setattr(proven, "PROVEN", PROVEN)
    monkeypatch.setattr("tests.helpers.only_triton", lambda: mock.patch.object(choose, "missing", return_value=None))
    monkeypatch.setitem(sys.modules, "dsa_compile.backends.vendors.deep_gemm.adapter", None)
    module = blocks.random_block(lambda: Linear(256, 128), "fp8_block", device)
    x = torch.randn(260, 256, device=device).bfloat16()
    with pytest.warns(RuntimeWarning, match="the deep_gemm kernel for quantized_linear is dropped.*ModuleNotFound"):
        got, kernels = compiled(module, x)
    assert row_error(got, module(x)) < 0.06 and kernels[-1]["provider"] == "triton"


def logarithmic_norm(x):
    return torch.nn.functional.rms_norm(x.log(), (64,))


@pytest.mark.parametrize("is_wrong", [False, True])
def test_generated_code_is_checked_on_a_proven_target(device, monkeypatch, is_wrong):
    """Random inputs of both signs make every row of this formula NaN, which must neither fail it nor hide a fault."""
    monkeypatch.setattr(proven, "PROVEN", PROVEN)
    monkeypatch.setattr("dsa_compile.backends.kernels.rows.rows.triton_function", codegen.triton_function.__wrapped__)
    if is_wrong:
        monkeypatch.setitem(codegen.TRITON, "log", "tl.log({0}) + 1")
    x = torch.rand(4, 64, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got, kernels = compiled(logarithmic_norm, x)
    torch.testing.assert_close(got, logarithmic_norm(x))
    assert any("fused_norm is dropped" in str(warning.message) for warning in caught) == is_wrong
    assert any(kernel["provider"] == "triton" for kernel in kernels) != is_wrong


def test_a_few_experts_with_biases_pass(device):
    op, (x, experts, weights, routed, _) = Samples(PRESETS["tiny"], 2, 100, device, 2, "plain").case("routed experts")
    biases = Biases._make(x.new_empty(3, weight.rows) for weight in routed)
    launch = Launch(op, next(k for k in KERNELS if (k.op, k.provider) == ("moe", "triton")))
    assert self_check.failure(launch, (x, experts, weights, routed, None, SWIGLU, biases), device) is None


def test_only_the_kernels_that_have_run_are_proven():
    assert all(any((k.provider, k.op) == (p, op) for k in KERNELS) for p, ops in PROVEN["sm90"].items() for op in ops)
    op, args = CASES["top-k"]()
    launch = Launch(op, Contract(op.name, "triton", len))
    with mock.patch.object(proven, "PROVEN", {"sm90": {"triton": ("topk",)}, "sm80": {"triton": ("route",)}}):
        assert proven.is_proven(launch, args, "sm90") and not proven.is_proven(launch, args, "sm80")


def test_a_long_prefill_is_checked_on_few_tokens(device, monkeypatch):
    monkeypatch.setattr(self_check, "MOST_TOKENS", 5)
    x, seen = torch.rand(12, 64, device=device), []
    monkeypatch.setattr(self_check, "fault", lambda launch, args: seen.append(args[0].tokens))
    torch._dynamo.mark_dynamic(x, 0)
    compiled(logarithmic_norm, x)
    assert set(seen) == {5}


def test_no_check_runs_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(self_check, "_versions", lambda *_: [])
    with pytest.raises(DsaError, match="during CUDA graph capture"):
        self_check.failure(Launch(fused_norm, Contract("fused_norm", "planted", len)), [], torch.device("cuda", 0))


def one_row_from_another(x):
    rows = x.clone().flatten(0, -2)
    rows[len(rows) // 2 - 2] = rows[0]
    return rows.view(x.shape)


FAULTS = {
    "none": lambda x: x,
    "5% too large": lambda x: x * 1.05 if x.is_floating_point() else x,
    "5% too small": lambda x: x * 0.95 if x.is_floating_point() else x,
    "one wrong row": one_row_from_another,
    "a swapped layout": lambda x: x.mT.reshape(x.shape),
}
NOISE = {None: 0.0, "fp8": 0.04, "fp4": 0.15}  # of a kernel that rounds activations by itself
CASES = Samples(PRESETS["tiny"], 40, 100, torch.device("cpu"), 2).cases()
# A scale does not change what these pick.
SELECTING = ("indexer", "indexer that ranks blocks", "indexer within blocks", "slots", "slots of groups")
SELECTING += ("top-k", "dense top-k")


def planted(op, spoil, rounding):
    def spoiled(x):
        if isinstance(x, Activations):
            return Activations.encode(spoiled(x.decode()))
        if isinstance(x, list | tuple):
            return [spoiled(item) for item in x]
        return spoil(x + NOISE[rounding] * x * torch.randn_like(x) if x.is_floating_point() else x)

    def run(*args):
        results = Launch(op).reference(*args)
        for row in (row for row in args if isinstance(row, Row | PooledWrite) and row.cache):
            slots = row.slots[row.slots >= 0]
            row.cache.write(slots, spoiled(row.cache.read(slots, torch.float32)))
        return spoiled(results)

    return Launch(op, Contract(op.name, "planted", run, quantizes=lambda *_: rounding))


@pytest.mark.parametrize("case", CASES)
def test_planted_faults_are_caught_in_every_op(case):
    op, args = CASES[case]()
    rounds = op.name in ("quantized_linear", "project_values", "sparse_mla", "moe")
    for rounding, name in itertools.product(NOISE if rounds else [None], FAULTS):
        harmless = name == "none" or (case in SELECTING and "5%" in name)
        assert (fault(planted(op, FAULTS[name], rounding), args) is None) == harmless, (name, rounding)


def test_the_planted_cases_cover_every_op():
    meta = Samples(PRESETS["tiny"], 40, 100, torch.device("meta"), 2).cases()
    assert {make()[0].name for make in meta.values()} == {kernel.op for kernel in KERNELS if not kernel.collective}


def test_one_misrouted_token_among_thousands_is_caught():
    op, args = Samples(PRESETS["tiny"], 3000, 100, torch.device("cpu")).cases()["routing"]()
    assert fault(planted(op, one_row_from_another, None), args) == "1 tokens are routed otherwise"


def test_a_kernel_that_ignores_strides_is_caught():
    def run(row):
        return fused_norm.reference(row._replace(x=row.x.as_strided(row.x.shape, (row.x.shape[1], 1))))

    kernel, wide = Contract("fused_norm", "planted", run), torch.empty(4, 64, device="meta")
    found = [
        self_check.failure(
            Launch(fused_norm, kernel), [Norm(None, None, 1e-6).row(x, x.dtype, emits=("value",))], torch.device("cpu")
        )
        for x in (wide[:, :32].contiguous(), wide[:, :32])
    ]
    assert found[0] is None and "is off by" in found[1]


def test_the_check_runs_with_its_own_device_current(monkeypatch):
    current, seen = [], []

    @contextlib.contextmanager
    def make_current(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", make_current)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: contextlib.nullcontext())
    monkeypatch.setattr(self_check, "_versions", lambda *_: [])
    monkeypatch.setattr(self_check, "fault", lambda *_: seen.extend(current))
    assert (
        self_check.failure(
            Launch(fused_norm, Contract("fused_norm", "planted", len)), [], second := torch.device("cuda", 1)
        )
        is None
    )
    assert seen == [second]
