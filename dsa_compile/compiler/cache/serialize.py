"""A compiled graph as bytes. Ops and kernels go by reference."""

import functools
import importlib
import io
import pickle
import sys
from typing import Any

import torch

from ...backends.registry import KERNELS, Contract
from ...ops.op import Op
from .. import torch_internals
from ..backend import Compiled
from ..emit import custom_op, restore
from ..without_inductor import KernelSequence


def _referents() -> list[Any]:
    """Kernels hold lambdas, which have no name to go by."""
    return [*KERNELS, *filter(callable, Contract._field_defaults.values())]


def _home(op: Op) -> tuple[str, str]:
    """A module that has the op, and its name there."""
    package = __name__.partition(".")[0]
    for module in (op.__module__, *sorted(name for name in list(sys.modules) if name.startswith(f"{package}."))):
        for name, value in vars(sys.modules[module]).items():
            if value is op:
                return module, name
    raise pickle.PicklingError(f"{op.__module__} has no name for {op}")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.numbers = {id(item): number for number, item in enumerate(_referents())}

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
    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return _referents()[reference]
        return functools.reduce(getattr, reference[1].split("."), importlib.import_module(reference[0]))


def dumps(compiled: Compiled) -> bytes:
    graph = compiled.graph if isinstance(compiled.graph, KernelSequence) else torch_internals.serialized(compiled.graph)
    _Pickler(file := io.BytesIO()).dump((graph, compiled.derived, compiled.sites))
    return file.getvalue()


def loads(data: bytes) -> Compiled:
    graph, derived, sites = _Unpickler(io.BytesIO(data)).load()
    skips_inductor = isinstance(graph, KernelSequence)
    for site in sites:
        restore(site) if skips_inductor else custom_op(site)
    return Compiled(graph if skips_inductor else torch_internals.deserialized(graph), derived, sites)
