"""What the code compiled for a call depends on."""

import dataclasses
import functools
import importlib.util
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import targets
from ..backends.contracts import TABLE
from ..backends.table import PROVEN
from ..formats.packs import pack_of
from ..formats.sharing import other_viewer
from . import torch_internals
from .outline import ATOMS, Outline, digest, layout

# By the id of the object, which the outline keeps alive. The cached functions that use an outline own it.
_OUTLINES: weakref.WeakValueDictionary[int, Outline] = weakref.WeakValueDictionary()


class Arguments:
    """A call's arguments, taken apart. `key` has all but the values of tensors and the sizes of the `loose` ones.

    The `held` tensors are those of modules. `starts` has, for each argument, where its loose tensors begin.
    """

    def __init__(self, args: Sequence[Any], outlines: dict[int, Outline]) -> None:
        self.loose: list[Tensor] = []
        self.held: list[Tensor] = []
        self.starts: list[int] = []
        self._words: list[Any] = [torch_internals.global_state()]
        self._outlines = outlines
        for arg in args:
            self.starts.append(len(self.loose))
            self._add(arg)
        self.tensors = self.loose + self.held
        if len(set(map(id, self.tensors))) < len(self.tensors):  # a graph takes a repeated tensor once
            ids = list(map(id, self.tensors))
            self._words.append(tuple(map(ids.index, ids)))
        self.key = tuple(self._words)

    def _add(self, item: Any) -> None:
        kind, words = type(item), self._words
        if isinstance(item, Tensor):
            self.loose.append(item)
            words.append((kind, item.dtype, item.device, item.ndim, item.is_conj(), item.is_neg()))
        elif kind in ATOMS:
            words.append(repr(item))
        elif isinstance(item, tuple | list):
            words += kind, len(item)
            for part in item:
                self._add(part)
        elif kind is dict or (dataclasses.is_dataclass(kind) and hasattr(item, "__dict__")):
            fields = item if kind is dict else vars(item)
            words += kind, len(fields)
            for name, part in fields.items():
                self._add(name)
                self._add(part)
        else:
            self._add_outlined(item)

    def _add_outlined(self, item: Any) -> None:
        outline = self._outlines.get(id(item)) or _OUTLINES.get(id(item))
        if not (outline and outline.holds() and set(map(type, held := outline.tensors())) <= {Tensor, nn.Parameter}):
            outline = _OUTLINES[id(item)] = Outline(item)
            held = outline.tensors()
        if isinstance(item, nn.Module):  # other objects may be new in each call
            self._outlines[id(item)] = outline
        self.held += held
        self._words += outline.digest, tuple(map(layout, held)), _Code(outline.code)

    @property
    def code(self) -> list[Any]:
        """The functions and classes among the arguments."""
        found = (word if isinstance(word, _Code) else [word] for word in self.key if isinstance(word, _Code | type))
        return [item for group in found for item in group]

    def obstacles(self) -> list[tuple[bool, str | None]]:
        """What keeps each held tensor from being packed: it is a view, or something else sees it."""
        return [
            (weight.untyped_storage().nbytes() != weight.nbytes, other_viewer(weight, pack_of(weight) is not None))
            for weight in self.held
        ]

    def digest(self) -> str:
        """`key` for other processes, with what changes a graph but never makes one wrong within a process."""
        words = [repr(word) for word in self.key if not isinstance(word, _Code)]
        words += [repr(torch_internals.keeps_address(tensor)) for tensor in self.loose]
        return digest([*words, repr(self.obstacles()), repr([weight.storage_offset() for weight in self.held])])


class _Code(tuple[Any, ...]):
    pass


def _library(module: str) -> Iterator[str]:
    """Folders' names give the version, since reading every package's metadata takes a second."""
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top)
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        yield from sorted(path.name for path in folder.parent.glob(f"*{top}*-info"))
        yield from (path.read_text(errors="replace") for path in folder.glob("__init__.py"))


@functools.cache
def _libraries(providers: tuple[str, ...]) -> list[str]:
    modules = ["vllm", *filter(None, map(targets.find_module, providers))]
    return [torch.__version__, torch.version.git_version, *(word for module in modules for word in _library(module))]


@functools.cache
def _our_source() -> str:
    folder = Path(__file__).parents[1]
    files = sorted(file for file in folder.rglob("*.*") if file.suffix in (".py", ".cu", ".cuh", ".json"))
    return digest(file.read_text("utf-8") for file in files)


def environment(devices: Sequence[torch.device]) -> str:
    """A kernel's self-check depends on nothing else, and a graph is kept only if all of its kernels passed."""
    words = [_our_source(), sys.implementation.cache_tag, Outline(torch_internals.inductor_config()).digest]
    for device in sorted(set(devices), key=str):
        target = targets.target_of(device)
        providers = tuple(targets.MODULES) if device.type == "cuda" else ()
        words += [target, repr((TABLE.get(target), PROVEN.get(target))), *_libraries(providers)]
        words += [str(targets.missing(provider)) for provider in providers]
        if device.type == "cuda":
            words.append(torch.cuda.get_device_name(device))
        else:  # Inductor's C++ is written for both
            words += [torch.backends.cpu.get_cpu_capability(), str(torch.get_num_threads())]
    return digest(words)
