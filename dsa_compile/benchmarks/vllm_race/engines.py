"""The engines that can be raced. Each is a server, a model inside it, and a format of the cache."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch

from . import on_cpu

if TYPE_CHECKING:
    from .driver import Driver

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # as the servers have it while serving; here also while the engines load side by side
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


class Server(NamedTuple):
    """The race's own process reads this without importing the server."""

    title: str
    package: str
    plugin_group: str  # the entry points in which it looks for our plugin
    driver_module: str  # in this package; it has a subclass of `Driver` under the name `driver_name`
    driver_name: str
    environment: Callable[[bool], dict[str, str]]  # of an engine's process, given whether it runs the plugin

    def driver_class(self) -> "type[Driver]":
        return getattr(importlib.import_module(f"{__package__}.{self.driver_module}"), self.driver_name)


def _vllm_environment(ours: bool) -> dict[str, str]:
    settings = {
        "VLLM_PLUGINS": "dsa" if ours else "",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine runs in the process that times it
        "VLLM_DEEP_GEMM_WARMUP": "skip",  # the rehearsal builds the kernels that the cases need
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # all sampling is greedy
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    return settings if torch.cuda.is_available() else settings | on_cpu.ENVIRONMENT


def _sglang_environment(ours: bool) -> dict[str, str]:
    return {
        "DSA_SGLANG": "1" if ours else "0",
        "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # each case builds the kernels that it needs
        "SGLANG_HOST_IP": "127.0.0.1",
    }


SGLANG = Server("SGLang", "sglang", "sglang.srt.plugins", "sglang_driver", "SglangDriver", _sglang_environment)
VLLM = Server("vLLM", "vllm", "vllm.general_plugins", "vllm_driver", "VllmDriver", _vllm_environment)


class Engine(NamedTuple):
    server: Server
    model: Literal["stock", "family", "class"]  # the server's own, the plugin's own, or the user's --model-class
    cache: Literal["auto", "fp8"]
    weights: str | None = None  # a stored format that the plugin is told to keep

    @property
    def ours(self) -> bool:
        return self.model != "stock"

    @property
    def environment(self) -> dict[str, str]:
        return ENVIRONMENT | self.server.environment(self.ours)


ENGINES = {
    "dsa-fp8": Engine(VLLM, "family", "fp8"),
    "dsa-auto": Engine(VLLM, "family", "auto"),
    "vllm-auto": Engine(VLLM, "stock", "auto"),
    "vllm-fp8": Engine(VLLM, "stock", "fp8"),
    "dsa-fp8-mxfp8": Engine(VLLM, "family", "fp8", weights="mxfp8"),
    "class-fp8": Engine(VLLM, "class", "fp8"),
    "class-auto": Engine(VLLM, "class", "auto"),
    "sglang-dsa-fp8": Engine(SGLANG, "family", "fp8"),
    "sglang-dsa-auto": Engine(SGLANG, "family", "auto"),
    "sglang-auto": Engine(SGLANG, "stock", "auto"),
    "sglang-fp8": Engine(SGLANG, "stock", "fp8"),
}
