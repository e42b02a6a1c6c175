"""Make this CPU pass for another target, with Triton's interpreter and the doubles as its libraries."""

import sys

import pytest
import torch

from dsa_compile.backends import choose, targets
from dsa_compile.backends.checks import self_check
from dsa_compile.compiler import pipeline
from dsa_compile.serving import arrange, caches

from . import aiter, deep_gemm, flash_mla, flashinfer

ADAPTERS = [
    f"dsa_compile.backends.vendors.{name}"
    for name in ("aiter.adapter", "deep_gemm.adapter", "deep_gemm.mega_moe", "flash_mla.adapter", "flashinfer.experts")
]
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="the doubles run beside Triton's interpreter")


def pretend(monkeypatch, target, build="vllm"):
    """Returns the libraries' modules. On sm90 they serve only for FlashInfer's experts and Mega MoE."""
    modules = aiter.modules(target) if target.startswith("gfx") else flashinfer.modules(target)
    modules |= deep_gemm.modules(target, build) if target.startswith("sm") else {}
    modules |= flash_mla.modules() if target in ("sm100", "sm120") else {}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in ADAPTERS:  # each binds its library on import, so it is imported afresh and forgotten afterwards
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    installed = {"triton", *(name.partition(".")[0] for name in modules)}
    installed |= {"mega_moe"} if hasattr(modules.get("deep_gemm"), "fp8_fp4_mega_moe") else set()
    installed -= {"deep_gemm"} if target == "sm90" else set()
    monkeypatch.setattr(choose, "missing", lambda provider: None if provider in installed else "absent")
    monkeypatch.setattr(targets, "find_module", lambda provider: provider)
    monkeypatch.setattr(targets, "version", lambda provider: build)
    monkeypatch.setattr(self_check, "ROWS", 256)
    monkeypatch.setattr("dsa_compile.compiler.emit._CALLS", {})
    for module in (pipeline, arrange, caches):
        monkeypatch.setattr(module, "target_of", lambda device: target)
    return modules
