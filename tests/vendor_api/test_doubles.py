"""The doubles, and so the adapters that are tested against them, use no name or parameter that a library lacks."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest

import dsa_compile
from dsa_compile.backends import targets
from dsa_compile.backends.vendors.group_setup import SetupStep
from tests.backends.doubles import aiter, deep_gemm, flash_attn, flash_mla, flashinfer, flashinfer_comm

from . import source
from .compare import faults, module_faults

VLLM_DEEP_GEMM, VLLM_FLASH_MLA = "vllm.third_party.deep_gemm", "vllm.third_party.flashmla.flash_mla_interface"
# Each case's package, and the doubles of its modules.
DOUBLES = {
    "FlashInfer's experts": ("flashinfer", flashinfer.modules("sm100")),
    "FlashInfer's collectives": ("flashinfer", flashinfer_comm.modules()),
    "vLLM's DeepGEMM": ("vllm", {VLLM_DEEP_GEMM: deep_gemm.modules("sm100", "vllm")["deep_gemm"]}),
    "vLLM's FlashMLA": ("vllm", {VLLM_FLASH_MLA: flash_mla.modules()["flash_mla"]}),
    "vLLM's FlashAttention": ("vllm", {"vllm.vllm_flash_attn": flash_attn.modules()["flash_attn"]}),
    "sgl-deep-gemm": ("deep_gemm", deep_gemm.modules("sm100", "sgl")),
    "sgl-flash-mla": ("flash_mla", flash_mla.modules(fork=True)),
    "AITER": ("aiter.mla", aiter.modules("gfx950")),
}


@pytest.mark.parametrize("case", DOUBLES)
def test_a_double_has_only_what_its_library_has(case):
    package, modules = DOUBLES[case]
    source.require(package)
    found = [fault for name, double in modules.items() for fault in module_faults(name, double)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("file", "variable", "module"),
    [
        ("backends/vendors/deep_gemm/adapter.py", "library", VLLM_DEEP_GEMM),
        ("backends/vendors/deep_gemm/mega_moe.py", "library", VLLM_DEEP_GEMM),
        ("benchmarks/vendor_chain.py", "deep_gemm.library", VLLM_DEEP_GEMM),
        ("backends/vendors/flash_mla/adapter.py", "library", VLLM_FLASH_MLA),
        ("backends/vendors/flash_attn/adapter.py", "library", "vllm.vllm_flash_attn"),
        ("backends/vendors/flashinfer/experts.py", "library", "flashinfer.fused_moe"),
        ("backends/vendors/flashinfer/collectives.py", "comm", "flashinfer.comm"),
        ("backends/vendors/flashinfer/collectives.py", "moe_ep", "flashinfer.moe_ep"),
    ],
)
def test_even_a_branch_that_no_double_reaches_names_what_exists(file, variable, module):
    source.require(module.partition(".")[0])
    nodes = ast.walk(ast.parse((Path(dsa_compile.__file__).parent / file).read_text()))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == variable}
    assert names and [name for name in names - {"__name__"} if not source.lookup(module, name)] == []


@pytest.mark.parametrize("provider", ["deep_gemm", "mega_moe", "flash_mla", "flash_attn", "flashinfer"])
def test_the_libraries_of_a_vllm_environment_are_recognised(provider):
    source.require("vllm")
    assert "nvcc" in (targets.missing(provider) or "nothing, not even nvcc")


def test_flash_mlas_schedule_has_the_tensors_that_we_move():
    source.require("vllm")
    real = source.lookup(VLLM_FLASH_MLA, "FlashMLASchedMeta")
    assert list(faults(real.name, flash_mla.FlashMLASchedMeta, real)) == []


def test_our_communicator_has_the_methods_that_flashinfer_calls():
    source.require("flashinfer")
    protocol = source.lookup("flashinfer.comm.abstractions", "CommBackend")
    for method in (node.name for node in protocol.node.body if isinstance(node, ast.FunctionDef)):
        assert list(faults(method, getattr(SetupStep, method), source.member(protocol, method))) == []


@pytest.mark.parametrize(
    ("invented", "fault"),
    [
        ({"MoeAlltoAll": lambda: None}, "MoeAlltoAll does not exist"),
        ({"allreduce_fusion": lambda input, workspace, pattern, *, pdl: None}, "has no parameter pdl"),
        ({"allreduce_fusion": lambda input, pattern, workspace: None}, "has no parameter pattern in place 1"),
        ({"allreduce_fusion": lambda input, workspace: None}, "also needs pattern"),
        ({"allreduce_fusion": lambda input, workspace, pattern, *, fp32_acc=True: None}, "does not default to True"),
        ({"AllReduceFusionPattern": SimpleNamespace(kARResidualRMSNorm=2)}, "kARResidualRMSNorm is not 2"),
    ],
)
def test_an_invention_is_caught(invented, fault):
    source.require("flashinfer")
    assert fault in module_faults("flashinfer.comm", SimpleNamespace(**invented))[0]
