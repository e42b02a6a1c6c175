"""The adapters for hardware that we lack, against strict doubles of their libraries."""

import dataclasses
import importlib
import sys
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsa_compile.backends import targets
from dsa_compile.backends.checks.check import contracted, fault, row_error
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.kernels.attention.triton_attention import as_bfloat16
from dsa_compile.backends.launches import Launch, load
from dsa_compile.backends.vendors.flashinfer.contracts import PER_TENSOR
from dsa_compile.formats.weights import Weight
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.linear import HeadRows, Projection, project_values
from tests.backends.doubles.machine import needs_interpreter, pretend

pytestmark = needs_interpreter
SIZES = dataclasses.replace(
    PRESETS["tiny"],
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    index_n_heads=32,
    index_topk=128,
    moe_intermediate_size=256,
    n_routed_experts=4,
    n_group=1,
    topk_group=1,
    num_experts_per_tok=2,
)


def call(target, provider, case, format="fp8_block", tokens=4, requests=2, arranged=True, **settings):
    samples = Samples(SIZES, tokens, 200, torch.device("cpu"), requests, format, target=target, **settings)
    op = dataclasses.replace(samples, device=torch.device("meta")).cases()[case]()[0]
    kernel = next(kernel for kernel in Chooser.of(target).installed(op.name) if kernel.provider == provider)
    return (
        op,
        kernel,
        dataclasses.replace(samples, format=kernel.wants(format) if arranged else format).cases()[case]()[1],
    )


def check(*args, **settings):
    op, kernel, args = call(*args, **settings)
    assert kernel.refuses(*args) is None
    assert fault(Launch(op, kernel), args) is None


@pytest.mark.parametrize(
    ("target", "provider", "case", "format", "tolerance"),
    [
        *((t, "deep_gemm", c, "fp8_block", 0.08) for t in ("sm100", "sm120") for c in ("output GEMM", "experts")),
        *(("sm100", "deep_gemm", c, "mxfp4", 0.08) for c in ("output GEMM", "experts")),
        ("sm90", "flashinfer", "routed experts", "fp8_block", 0.015),
        ("sm100", "flashinfer", "routed experts", "fp8_block", 0.05),
        *((t, "flashinfer", "routed experts", PER_TENSOR, 0.08) for t in ("sm90", "sm100", "sm120")),
        *((t, "flashinfer", "routed experts", "nvfp4", 0.25) for t in ("sm100", "sm120")),
        *((t, "aiter", c, "fp8_block", 0.015) for t in ("gfx942", "gfx950") for c in ("output GEMM", "routed experts")),
        ("gfx950", "aiter", "output GEMM", "mxfp4", 0.2),
        ("gfx950", "aiter", "routed experts", "mxfp4", 0.015),
    ],
)
def test_gemms_and_experts(monkeypatch, target, provider, case, format, tolerance):
    pretend(monkeypatch, target)
    op, kernel, args = call(target, provider, case, format)
    assert kernel.refuses(*args) is None
    if op.name == "moe":
        args[1][2] = args[1][2, 1]  # a pick of weight 0 may repeat an expert
    args = contracted(kernel, args)
    assert row_error(load(kernel)(*args), op.reference(*args)) < tolerance


@pytest.mark.parametrize("size", [1e-3, 1e4])
def test_nvfp4_activations_far_from_1_need_their_calibration(monkeypatch, size):
    pretend(monkeypatch, "sm100")
    op, kernel, (x, ids, weights, routed, _) = call("sm100", "flashinfer", "routed experts", "nvfp4")
    gate, up = (w._replace(tensor_scale=w.tensor_scale / size, input_scale=w.input_scale * size) for w in routed[:2])
    fitted = routed._replace(gate=gate, up=up)
    bare = fitted._replace(up=up._replace(input_scale=None))
    good, bad = (fault(Launch(op, kernel), (x * size, ids, weights, mlp, None)) for mlp in (fitted, bare))
    assert good is None and bad


@pytest.mark.parametrize("format", ["fp8_block", PER_TENSOR])
def test_flashinfer_takes_a_step_in_which_no_token_picks_this_ranks_experts(monkeypatch, format):
    pretend(monkeypatch, "sm90")
    _, kernel, (x, ids, weights, routed, _) = call("sm90", "flashinfer", "routed experts", format)
    assert not load(kernel)(x, ids, weights * 0, routed, None).any()


def test_trtllm_takes_a_rank_with_fewer_experts_than_a_token_picks(monkeypatch):
    pretend(monkeypatch, "sm100")
    op, kernel, (x, ids, weights, routed, _) = call("sm100", "flashinfer", "routed experts")
    one = routed._make(w._replace(data=w.data[:1], scale=w.scale[:1]) for w in routed)
    assert fault(Launch(op, kernel), (x, ids * 0, weights * (ids == 0), one, None)) is None


@pytest.mark.parametrize(("tokens", "requests"), [(3, 3), (65, 1)], ids=["paged", "dense"])
@pytest.mark.parametrize(
    ("target", "build", "page_size"),
    [("sm100", "sgl", 32), ("sm100", "vllm", 64), ("sm120", "sgl", 64), ("sm120", "vllm", 32)],
)
def test_deep_gemm_scores_in_each_build(monkeypatch, target, build, page_size, tokens, requests):
    pretend(monkeypatch, target, build)
    adapter = importlib.import_module("dsa_compile.backends.vendors.deep_gemm.adapter")
    monkeypatch.setattr(adapter, "DECODE_TOKENS", 4)
    monkeypatch.setattr(adapter, "SHORTEST_RUN", 8)
    monkeypatch.setattr(adapter, "write_scores", lambda *_: None)
    check(target, "deep_gemm", "indexer", tokens=tokens, requests=requests, page_size=page_size)


@pytest.mark.parametrize(
    ("target", "build", "tokens", "requests"),
    [("sm100", "sgl", 3, 3), ("sm100", "vllm", 65, 1), ("sm120", "sgl", 3, 3)],
)
def test_deep_gemm_scores_fp4_keys(monkeypatch, target, build, tokens, requests):
    pretend(monkeypatch, target, build)
    adapter = importlib.import_module("dsa_compile.backends.vendors.deep_gemm.adapter")
    monkeypatch.setattr(adapter, "DECODE_TOKENS", 4)
    monkeypatch.setattr(adapter, "SHORTEST_RUN", 8)
    monkeypatch.setattr(adapter, "write_scores", lambda *_: None)
    check(target, "deep_gemm", "indexer", tokens=tokens, requests=requests, fp4_keys=True)


@pytest.mark.parametrize("ratio", [1, 4], ids=["a row for each token", "compressed"])
def test_deep_gemm_scores_the_long_runs_that_fit_and_our_kernel_the_rest(monkeypatch, ratio):
    pretend(monkeypatch, "sm120")
    adapter, ours = importlib.import_module("dsa_compile.backends.vendors.deep_gemm.adapter"), []
    write_scores = adapter.write_scores
    for name, value in {"DECODE_TOKENS": 4, "SHORTEST_RUN": 8, "GATHERED_KEYS": 384}.items():
        monkeypatch.setattr(adapter, name, value)
    monkeypatch.setattr(adapter, "write_scores", lambda *args: ours.append(args[2].positions) or write_scores(*args))
    monkeypatch.setattr("dsa_compile.backends.kernels.indexer.scores.SCRATCH", 16 * 256)
    # A decoding request, two prompts with a short one between, a third for which no room is left, and padding.
    parts = [(4, 199, 1), (2, 141, 10), (0, 180, 3), (1, 122, 11), (3, 190, 9), (0, 0, 1), (0, 0, 1)]
    requests = torch.tensor([request for request, _, count in parts for _ in range(count)])
    positions = torch.cat([first + (torch.arange(count) + 1) // ratio - 1 for _, first, count in parts])
    op, kernel, (queries, cache, context, k) = call("sm120", "deep_gemm", "indexer", tokens=len(requests), requests=5)
    context = context._replace(requests=requests, positions=positions)
    assert fault(Launch(op, kernel), (queries, cache, context, k)) is None
    assert len(ours) == 3 and set(requests[torch.cat(ours) > 0].tolist()) == {0, 3, 4}


def test_vllms_copy_of_flash_mla_serves(monkeypatch):
    interface = pretend(monkeypatch, "sm100")["flash_mla"]
    monkeypatch.setitem(sys.modules, "flash_mla", types.ModuleType("flash_mla"))
    monkeypatch.setitem(sys.modules, "flash_mla.flash_mla_interface", interface)
    check("sm100", "flash_mla", "attention", tokens=3, requests=3)


class SleepingPool(TorchDispatchMode):
    """Like a memory pool, it gets what its own thread allocates."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info:
            self.tensors.append(result)
        return result

    def holds(self, tensor):
        return any(tensor.untyped_storage() is held.untyped_storage() for held in self.tensors)


def test_flash_mlas_schedule_outlives_the_memory_pool_of_its_first_call(monkeypatch):
    pretend(monkeypatch, "sm100")
    adapter = importlib.import_module("dsa_compile.backends.vendors.flash_mla.adapter")
    monkeypatch.setattr(adapter, "MOST_ROWS", 0)
    op, kernel, args = call("sm100", "flash_mla", "attention", tokens=1, requests=1)
    with SleepingPool() as pool:
        result = load(kernel)(*args)
    (schedule,) = adapter._SCHEDULES.values()
    assert pool.holds(result) and not any(map(pool.holds, (schedule.tile_scheduler_metadata, schedule.num_splits)))
    assert fault(Launch(op, kernel), args) is None


def test_expanding_a_cache_touches_only_the_rows_near_those_selected(monkeypatch):
    cache, slots = Samples(SIZES, 1, 200, torch.device("cpu")).latent_cache(), torch.tensor([[3, -1, 130]]).int()
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, *args, **kwargs: empty(x, *args, **kwargs).fill_(255))
    rows = as_bfloat16(cache, slots)
    assert (rows != 255).any(1).nonzero()[:, 0].tolist() == [*range(64), *range(128, 192)]


def put_program(folder, name, output=""):
    (folder / name).write_text(f"#!/bin/sh\necho '{output}'")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(("release", "reason"), [("12.8", "needs nvcc 12.9"), ("13.0", None)])
def test_deep_gemm_needs_a_recent_nvcc(monkeypatch, tmp_path, release, reason):
    put_program(tmp_path, "nvcc", f"Cuda compilation tools, release {release}, V{release}.1")
    monkeypatch.setenv("DG_JIT_NVCC_COMPILER", str(tmp_path / "nvcc"))
    assert reason in targets._deep_gemm_objection() if reason else targets._deep_gemm_objection() is None


def test_a_deep_gemm_with_the_older_indexer_is_refused(monkeypatch, tmp_path):
    (tmp_path / "__init__.py").write_text("from ._C import fp8_fp4_mqa_logits, fp8_mqa_logits")
    monkeypatch.setattr(targets, "find_module", lambda provider: "deep_gemm")
    monkeypatch.setattr(targets, "_folder_of", lambda module: tmp_path)
    assert "older indexer API" in targets.missing.__wrapped__("deep_gemm")


@pytest.mark.parametrize("programs", [(), ("nvcc",), ("ninja",), ("nvcc", "ninja")])
def test_flashinfer_needs_nvcc_and_ninja_or_its_built_kernels(monkeypatch, tmp_path, programs):
    for name in programs:
        put_program(tmp_path, name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("FLASHINFER_NVCC", str(tmp_path / "nvcc"))
    monkeypatch.setattr(targets, "_folder_of", lambda module: None)
    assert (targets._flashinfer_objection() is None) == (len(programs) == 2)
    monkeypatch.setattr(targets, "_folder_of", {"flashinfer_jit_cache": tmp_path}.get)
    assert targets._flashinfer_objection() is None


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_aiter_scores(monkeypatch, target, page_size):
    pretend(monkeypatch, target)
    check(target, "aiter", "indexer", page_size=page_size)


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize(("target", "provider"), [("gfx942", "aiter"), ("gfx950", "aiter"), ("sm100", "flash_mla")])
def test_attention_with_gaps_and_an_empty_row(monkeypatch, target, provider, fp8_cache):
    pretend(monkeypatch, target)
    op, kernel, args = call(target, provider, "attention", tokens=3, requests=3, fp8_cache=fp8_cache)
    args[1].slots[0, :9], args[1].slots[1], args[1].slots[2, 50:60] = -1, -1, -1
    assert kernel.refuses(*args) is None and fault(Launch(op, kernel), args) is None


@pytest.mark.parametrize(
    ("target", "provider", "case", "format", "settings", "reason"),
    [
        ("sm100", "deep_gemm", "output GEMM", "fp8_block", {"arranged": False}, "takes fp8_block+pow2 weights"),
        ("sm120", "deep_gemm", "output GEMM", "mxfp4", {}, "not mxfp4"),
        ("sm100", "deep_gemm", "indexer", "fp8_block", {"page_size": 16}, "pages of 32 or 64, not 16"),
        ("sm100", "flash_mla", "attention", "fp8_block", {"page_size": 16}, "pages of 64"),
        ("sm90", "flashinfer", "routed experts", "fp8_block", {"arranged": False}, "up first"),
        ("sm90", "flashinfer", "experts", "fp8_block", {}, "no shared expert"),
        ("sm120", "flashinfer", "routed experts", "fp8_block", {"arranged": False}, "takes fp8_block+per_tensor"),
        ("gfx942", "aiter", "output GEMM", "fp8_block", {"arranged": False}, "takes fp8_block+fnuz weights"),
        ("gfx942", "aiter", "routed experts", "mxfp4", {}, "not mxfp4"),
        ("gfx950", "aiter", "routed experts", "fp8_block", {"arranged": False}, "arrange_weights"),
        ("gfx950", "aiter", "indexer", "fp8_block", {"page_size": 8}, "pages of 8"),
        ("gfx950", "aiter", "indexer", "fp8_block", {"fp4_keys": True}, "not fp4_keys"),
        ("gfx950", "aiter", "values", "mxfp4", {}, "cannot write FP8|contiguous"),
    ],
)
def test_refusals_name_their_cause(monkeypatch, target, provider, case, format, settings, reason):
    pretend(monkeypatch, target)
    _, kernel, args = call(target, provider, case, format, **settings)
    assert any(part in kernel.refuses(*args) for part in reason.split("|"))


def test_our_kernels_refuse_tiled_weights_and_read_the_rest(monkeypatch):
    pretend(monkeypatch, "gfx942")
    _, kernel, args = call("gfx942", "triton", "routed experts", "fp8_block+fnuz+shuffled")
    assert "cannot read fp8_block+fnuz+shuffled" in kernel.refuses(*args)
    check("gfx942", "triton", "experts", "fp8_block+pow2+up_first")


def test_the_fp4_batched_gemm_is_refused_where_it_would_be_wrong(monkeypatch):
    pretend(monkeypatch, "gfx950")
    kernel = Chooser.of("gfx950").installed("project_values")[0]
    for k, wrong in ((128, False), (192, True)):
        rows = HeadRows(Weight.encode(torch.randn(2 * 64, k), "mxfp4"), 2, 0, 64)
        args = torch.randn(3, 2, k).bfloat16(), Projection(rows)
        assert ("K = 192" in str(kernel.refuses(*args))) == bool(fault(Launch(project_values, kernel), args)) == wrong
