"""Pass torch's tensors to a CUDA C++ kernel."""

import ctypes
import importlib
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...symbols import current_symbol

SOURCES = {path.name: path for path in Path(__file__).parents[1].rglob("*.cu")}
HEADERS = sorted(Path(__file__).parents[1].rglob("*.cuh"))


def runtime() -> Any:
    """Imported late, since the CUDA bindings exist only beside a CUDA build of torch."""
    return sys.modules.get(f"{__package__}.nvrtc") or importlib.import_module(".nvrtc", __package__)


def build(file: str, name: str, device: torch.device, shared_bytes: int = 0, **defines: int | str) -> Any:
    """The kernel `name` of a source file, which a macro renames for the launch that is running."""
    symbol = current_symbol(name)
    return runtime().function(file, symbol, device, shared_bytes, **defines, **{name: symbol})


def aligned(x: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, as the kernels' wide loads need."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def in_words(x: Tensor) -> Tensor:
    """With rows that can be read 16 bytes at a time."""
    offsets = x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:-1])
    readable = x.stride(-1) == 1 and not any(offset % 16 for offset in offsets)
    return x if readable else x.clone(memory_format=torch.contiguous_format)


def struct(*fields: Tensor | int | None) -> Any:
    """A kernel's argument whose fields all take 8 bytes: pointers and integers. It keeps its tensors alive."""
    words = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    packed: Any = (ctypes.c_int64 * len(words))(*words)
    packed.fields = fields
    return packed


def are_as_given(used: Any, given: Any) -> bool:
    """Whether none of the tensors in `used` is a copy, which the launch just ahead may still be writing."""
    own, known = ({x.data_ptr() for x in tree_leaves(tree) if isinstance(x, Tensor)} for tree in (used, given))
    return own <= known


def launch(built: Any, grid: tuple[int, int], threads: int, *args: Any, cluster: int = 1) -> None:
    """`args` are tensors, None, ints (32-bit) and ctypes values. The kernel must call `pdl_wait`."""

    def converted(arg: Any) -> Any:
        if arg is None or isinstance(arg, Tensor):
            return ctypes.c_void_p(None if arg is None else arg.data_ptr())
        return ctypes.c_int(arg) if isinstance(arg, int) else arg

    values = list(map(converted, args))
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    runtime().start(built, grid, threads, cluster, addresses)
