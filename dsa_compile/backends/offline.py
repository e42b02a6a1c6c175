"""Compile kernels for a GPU that this process does not use, which needs no driver and runs nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from .cuda.launch import runtime
from .targets import assuming, missing
from .triton import common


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
def compiling_for(target: str) -> Iterator[list[Any]]:
    """Launches inside only compile, into the disk cache and the list. Tensors may be on the meta device.

    The list gets Triton's compiled kernels, and the binaries of CUDA sources.
    """
    run, compiled = triton.JITFunction.run, []

    def only_compile(kernel: Any, *args: Any, **kwargs: Any) -> None:
        compiled.append(run(kernel, *args, **kwargs | {"warmup": True}))

    def only_build(file: str, name: str, device: Any, shared_bytes: int = 0, **defines: int | str) -> None:
        compiled.append(runtime().cached_build(file, f"sm_{target[2:]}" + "a" * (target == "sm90"), **defines))

    with contextlib.ExitStack() as stack:
        stack.enter_context(assuming(target))
        common.abilities.cache_clear()
        stack.callback(common.abilities.cache_clear)
        stack.enter_context(mock.patch.object(triton.JITFunction, "run", only_compile))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", _Driver(target)))
        if not missing("cuda"):
            stack.enter_context(mock.patch.multiple(runtime(), function=only_build, start=lambda *_: None))
        yield compiled
