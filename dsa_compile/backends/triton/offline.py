"""Compile kernels for a GPU that this process does not use, which needs no driver and runs nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from . import common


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
    """Launches inside only compile, into Triton's disk cache and the list. Tensors may be on the meta device."""
    run, compiled = triton.JITFunction.run, []

    def only_compile(kernel: Any, *args: Any, **kwargs: Any) -> None:
        compiled.append(run(kernel, *args, **kwargs | {"warmup": True}))

    common.abilities.cache_clear()
    try:
        with (
            mock.patch.object(triton.JITFunction, "run", only_compile),
            mock.patch.object(triton.runtime.driver, "_active", _Driver(target)),
        ):
            yield compiled
    finally:
        common.abilities.cache_clear()
