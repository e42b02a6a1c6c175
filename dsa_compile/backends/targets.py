"""The machines that we compile for, and the optional libraries on this one."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..formats.caches import CacheLayout
from .table import GPUS, Hardware

# The modules that can supply each provider, in order of preference.
MODULES = {
    "triton": ("triton",),
    "cuda": ("cuda.bindings",),
    "deep_gemm": ("deep_gemm", "vllm.third_party.deep_gemm"),
    "mega_moe": ("deep_gemm", "vllm.third_party.deep_gemm"),
    "flash_mla": ("flash_mla", "vllm.third_party.flashmla"),
    "flash_attn": ("vllm.vllm_flash_attn",),
    "flashinfer": ("flashinfer",),
    "aiter": ("aiter",),
}
# A name in each library's source. The PyPI packages deep-gemm and flash-mla predate it, and aiter is another library.
NEEDED = {
    "deep_gemm": ("*.py", "fp8_fp4_mqa_logits"),
    "mega_moe": ("mega_moe/ext.py", "sm90_fp8_fp4_mega_moe"),
    "flash_mla": ("*.py", "flash_mla_sparse_fwd"),
    "flash_attn": ("*.py", "_vllm_fa3_C"),
    "flashinfer": ("moe_ep/__init__.py", "NVLinkOneSidedAlltoAll"),
    "aiter": ("*.py", "mla_decode_fwd"),
}


def target_of(device: torch.device) -> str:
    if device.type != "cuda":
        return "cpu"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    return f"sm{properties.major}0"


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@functools.cache
def _own_record() -> Hardware:
    """With the card's own count of SMs, which differs among a target's cards. A CPU emulates Hopper's kernels."""
    device = default_device()
    record = GPUS.get(target_of(device), GPUS["sm90" if device.type == "cpu" else "sm80"])
    count = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else None
    return record._replace(processors=count or record.processors)


_ASSUMED: ContextVar[Hardware | None] = ContextVar("assumed", default=None)


def current() -> Hardware:
    """The record by which tiles and splits are chosen."""
    return _ASSUMED.get() or _own_record()


@contextlib.contextmanager
def assuming(target: str) -> Iterator[None]:
    """For building or describing the launches of a target that may not be this machine's."""
    token = _ASSUMED.set(None if target == target_of(default_device()) else GPUS.get(target))
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def _folder_of(module: str) -> Path | None:
    """Where a package lives, found without importing it or its parents."""
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)
    folders = (Path(root, *rest) for root in (spec and spec.submodule_search_locations) or ())
    return next((folder for folder in folders if folder.is_dir()), None)


@functools.cache
def find_module(provider: str) -> str | None:
    return next((module for module in MODULES[provider] if _folder_of(module)), None)


def _mentions(provider: str, files: str, name: str) -> bool:
    folder = _folder_of(module) if (module := find_module(provider)) else None
    return bool(folder and any(name in file.read_text(errors="replace") for file in folder.glob(files)))


@functools.cache
def missing(provider: str) -> str | None:
    """Why a provider cannot run on this machine, or None when it can."""
    if provider not in MODULES:
        return None
    module = find_module(provider)
    if module is None:
        return f"{MODULES[provider][0]} is not installed"
    if provider in NEEDED and not _mentions(provider, *NEEDED[provider]):
        return f"the installed {module} is too old, or another library: it has no {NEEDED[provider][1]}"
    if provider == "flashinfer":
        return _flashinfer_objection()
    return _deep_gemm_objection() if provider in ("deep_gemm", "mega_moe") else None


def _nvcc(variable: str) -> str | None:
    """The compiler that a library would use, unless this environment variable of its own names another."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    usual = Path(home, "bin/nvcc") if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    return shutil.which(os.environ.get(variable) or usual)


def _deep_gemm_objection() -> str | None:
    """DeepGEMM builds its kernels with nvcc, and aborts on the first call if that is too old."""
    if _mentions("deep_gemm", "__init__.py", " fp8_mqa_logits"):
        return "the installed DeepGEMM has the older indexer API: install 2.8 or newer"
    nvcc = _nvcc("DG_JIT_NVCC_COMPILER")
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout if nvcc else ""
    if not (release := re.search(r"release (\d+)\.(\d+)", output)):
        return "DeepGEMM builds its kernels with nvcc, which was not found"
    if tuple(map(int, release.groups())) < (12, 9):
        return f"DeepGEMM needs nvcc 12.9 or newer, and {nvcc} is {release[1]}.{release[2]}"
    return None


def _flashinfer_objection() -> str | None:
    if _folder_of("flashinfer_jit_cache") or (_nvcc("FLASHINFER_NVCC") and shutil.which("ninja")):
        return None
    return "FlashInfer builds its kernels with nvcc and ninja, and one of them was not found"


class Fp8Layouts(NamedTuple):
    latent: str
    keys: str
    fnuz: bool = False

    def at(self, sizes: Any, page_size: int) -> tuple[CacheLayout, CacheLayout]:
        """The latent cache and the indexer's keys, at the sizes of a model's config."""
        rope = sizes.qk_rope_head_dim
        tail = rope if self.latent == "fp8_latent" else 0
        latent = CacheLayout(self.latent, sizes.kv_lora_rank + rope, page_size, tail, self.fnuz)
        return latent, CacheLayout(self.keys, sizes.index_head_dim, page_size, 0, self.fnuz)


def fp8_layouts(target: str, page_size: int) -> Fp8Layouts:
    """The kinds of FP8 cache that a target's vendor kernels read. Ours read them all."""
    record = GPUS.get(target, GPUS["sm90"])
    plain = record.keys == "fp8_keys_shuffled" and page_size % 16
    return Fp8Layouts(record.latent, "fp8_keys" if plain else record.keys, record.fnuz)


@functools.cache
def _distribution_of(package: str) -> str | None:
    """Most have their package's name. To find another, every installed one's files are listed, which takes seconds."""
    if any(importlib.metadata.distributions(name=package)):
        return package
    return next(iter(importlib.metadata.packages_distributions().get(package, ())), None)


def version(provider: str) -> str | None:
    module = find_module(provider)
    if module is None:
        return None
    name = "cuda-bindings" if provider == "cuda" else _distribution_of(module.split(".")[0])
    return f"{name} {importlib.metadata.version(name)}" if name else f"{module}, version unknown"
