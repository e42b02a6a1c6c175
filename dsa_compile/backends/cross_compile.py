"""Compile kernels and run none: for a GPU that this process does not use, or ahead of their first launch."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from .kernels import common
from .kernels.cuda.launch import runtime
from .targets import assuming, missing


class _Driver:
    def __init__(self, target: str) -> None:
        amd = target.startswith("gfx")
        self.target = GPUTarget("hip", target, 64) if amd else GPUTarget("cuda", int(target[2:]), 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> GPUTarget:
        return self.target  # it keys each kernel's compiled variants

    def get_current_stream(self, device: Any) -> int:
        return 0


@contextlib.contextmanager
def _only_building(on_kernel: Callable[[Any], Any], on_source: Callable[..., Any]) -> Iterator[None]:
    """No launch inside reaches a GPU. A CUDA source is handed over as its file and, by keyword, its defines."""
    run = triton.JITFunction.run

    def only_compile(kernel: Any, *args: Any, **kwargs: Any) -> None:
        on_kernel(run(kernel, *args, **kwargs | {"warmup": True}))

    def only_build(file: str, name: str, device: Any, shared_bytes: int = 0, **defines: int | str) -> None:
        on_source(file, **defines)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.JITFunction, "run", only_compile))
        if not missing("cuda"):
            stack.enter_context(mock.patch.multiple(runtime(), function=only_build, start=lambda *_: None))
        yield


@contextlib.contextmanager
def compiling_for(target: str) -> Iterator[list[Any]]:
    """Launches inside only compile, into the disk cache and the list. Tensors may be on the meta device.

    The list gets Triton's compiled kernels, and the binaries of CUDA sources.
    """
    compiled: list[Any] = []

    def build(file: str, **defines: int | str) -> None:
        compiled.append(runtime().cached_build(file, f"sm_{target[2:]}" + "a" * (target == "sm90"), **defines))

    with contextlib.ExitStack() as stack:
        stack.enter_context(assuming(target))
        common.abilities.cache_clear()
        stack.callback(common.abilities.cache_clear)
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", _Driver(target)))
        stack.enter_context(_only_building(compiled.append, build))
        yield compiled


class _WithLaunchers:
    """Triton would have the C compiler build each kernel's launcher at its first launch, one after the other."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self.pool = pool

    def submit(self, compile_kernel: Callable[[], Any]) -> Future[Any]:
        def build() -> Any:
            kernel = compile_kernel()
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return self.pool.submit(build)


@contextlib.contextmanager
def building_in_threads(device: torch.device) -> Iterator[Callable[[Callable[[], Any]], None]]:
    """Gives a function that calls its argument, and has threads build what that would launch. Leaving waits for them.

    A build that fails is passed over: the kernel's first real launch builds it again, and raises.
    """
    sources: dict[Any, Future[bytes]] = {}
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(_WithLaunchers(pool), ignore_errors=True):
        hashed = pool.submit(triton_key)  # it reads all of Triton's library

        def build(file: str, **defines: int | str) -> None:
            if (key := (file, *defines.items())) not in sources:
                sources[key] = pool.submit(runtime().cached_build, file, runtime().architecture_of(device), **defines)

        def start_builds(launches: Callable[[], Any]) -> None:
            hashed.result()
            with _only_building(lambda kernel: None, build):
                launches()

        yield start_builds
