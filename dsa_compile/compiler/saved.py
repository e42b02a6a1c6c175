"""A compiled graph as bytes. Ops, kernels and the functions of extensions go by reference."""

import functools
import hashlib
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..backends.contracts import KERNELS, Kernel
from ..ops.op import Op
from . import torch_internals
from .backend import Compiled
from .direct import Direct
from .emit import custom_op, restore

# By the digest of the bytes and the ids of the objects that they refer to, which each item keeps alive.
_LOADED: dict[tuple[Any, ...], tuple[Callable[..., Any], Sequence[Any]]] = {}


def _referents(extensions: Sequence[Any]) -> list[Any]:
    """Kernels hold lambdas, which have no name to go by."""
    return [*KERNELS, *filter(callable, Kernel._field_defaults.values()), *extensions]


def _home(op: Op) -> tuple[str, str]:
    """A module that has the op, and its name there."""
    package = __name__.partition(".")[0]
    for module in (op.__module__, *sorted(name for name in list(sys.modules) if name.startswith(f"{package}."))):
        for name, value in vars(sys.modules[module]).items():
            if value is op:
                return module, name
    raise pickle.PicklingError(f"{op.__module__} has no name for {op}")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, extensions: Sequence[Any]) -> None:
        super().__init__(file)
        self.numbers = {id(item): number for number, item in enumerate(_referents(extensions))}

    def persistent_id(self, item: Any) -> Any:
        if id(item) in self.numbers:
            return self.numbers[id(item)]
        if type(item) is Op:
            return _home(item)
        if hasattr(item, "overloadpacket"):
            return "torch", f"ops.{item}"
        if isinstance(item, torch.Tensor):
            raise pickle.PicklingError("a kernel's arguments hold a constant tensor")
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, extensions: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.referents = _referents(extensions)

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self.referents[reference]
        return functools.reduce(getattr, reference[1].split("."), importlib.import_module(reference[0]))


def _key(data: bytes, extensions: Sequence[Any]) -> tuple[Any, ...]:
    return hashlib.sha256(data).digest(), *map(id, extensions)


def dumps(compiled: Compiled, extensions: Sequence[Any]) -> bytes:
    """`extensions` are the callables in the options, in an order that holds across processes."""
    graph = compiled.graph if isinstance(compiled.graph, Direct) else torch_internals.serialized(compiled.graph)
    _Pickler(file := io.BytesIO(), extensions).dump((graph, compiled.derived, compiled.sites))
    _LOADED[_key(file.getvalue(), extensions)] = compiled.function(), extensions
    return file.getvalue()


def loads(data: bytes, extensions: Sequence[Any]) -> Callable[..., Any]:
    if (key := _key(data, extensions)) not in _LOADED:
        graph, derived, sites = _Unpickler(data, extensions).load()
        for site in sites:
            restore(site) if isinstance(graph, Direct) else custom_op(site)
        graph = graph if isinstance(graph, Direct) else torch_internals.deserialized(graph)
        _LOADED[key] = Compiled(graph, derived).function(), extensions
    return _LOADED[key][0]
