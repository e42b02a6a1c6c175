"""All that tracing could read from some Python objects: as a digest that holds across processes, and as a quick test
of whether any of it has changed since.

An outline errs on the side of too much. It covers every attribute of a module and every method of its class, where
Dynamo guards only what a trace came across.
"""

import collections
import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import operator
import re
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn

ATOMS = frozenset(
    (NoneType, bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout, torch.Size)
)
# Their versions stand for their code.
LIBRARIES = frozenset((*sys.stdlib_module_names, "torch", "triton", "numpy", "vllm"))
# What a call of a module never reads, and what Python itself keeps in a class.
UNREAD = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
UNREAD -= {"_forward_hooks", "_forward_pre_hooks"}
UNREAD |= {"__dict__", "__weakref__", "__doc__", "__annotations__", "__orig_bases__", "__slotnames__", "_abc_impl"}
UNREAD |= {"__dataclass_fields__", "__firstlineno__", "__annotate_func__", "__annotations_cache__"}


def digest(words: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="backslashreplace")).hexdigest()


def _name(item: Any) -> str:
    return f"{getattr(item, '__module__', '')}.{item.__qualname__}"


def _is_a_librarys(item: type | FunctionType) -> bool:
    """A function goes by its globals, since `functools.wraps` gives a patch the name of what it replaces."""
    home = item.__globals__.get("__name__") if isinstance(item, FunctionType) else item.__module__
    return str(home).partition(".")[0] in LIBRARIES


@functools.cache
def _may_call(kind: type, name: str) -> bool:
    """Whether a library knows this method of its class. If not, it was added, and only code that names it calls it."""
    if name.startswith("__") or any(hasattr(base, name) for base in kind.__bases__):
        return True
    try:
        return name in re.findall(r"\w+", inspect.getsource(sys.modules[kind.__module__]))
    except (KeyError, OSError, TypeError):
        return True


def _spelling(code: CodeType) -> tuple[list[str], list[str]]:
    """What the code does, less its file and lines; and the names that it may look up."""
    words = [code.co_code.hex(), code.co_exceptiontable.hex(), repr((code.co_names, code.co_varnames, code.co_flags))]
    words.append(repr((code.co_argcount, code.co_kwonlyargcount, code.co_freevars)))
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _spelling(constant)
            words, names = words + inner[0], names + inner[1]
        else:
            words.append(repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant))
            names += [constant] * isinstance(constant, str)
    return words, list(dict.fromkeys(names))


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


class Outline:
    """Of data, such as a module. It only lists the functions and classes that it meets, in `code`.

    Tensors are listed by place, since a compiled graph takes them as arguments and they may be replaced.
    """

    def __init__(self, *roots: Any) -> None:
        self.code: list[Any] = []
        self._words: list[str] = []
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._described: set[int] = set()
        # As columns, so that `holds` and `tensors` loop in C.
        self._items: tuple[list[Any], ...] = [], [], []  # containers, keys, values
        self._attributes: tuple[list[Any], ...] = [], [], []  # objects, names, values
        self._sizes: tuple[list[Any], ...] = [], []  # containers, lengths
        self._places: tuple[list[Any], ...] = [], []  # containers, keys
        self._visit(roots)
        self._finish()
        self.digest = digest(self._words)
        del self._words

    def _finish(self) -> None:
        pass

    def holds(self) -> bool:
        try:
            return (
                list(map(len, self._sizes[0])) == self._sizes[1]
                and all(map(operator.is_, map(operator.getitem, *self._items[:2]), self._items[2]))
                and all(map(operator.is_, map(getattr, *self._attributes[:2]), self._attributes[2]))
            )
        except (LookupError, AttributeError, ValueError):
            return False

    def tensors(self) -> list[Any]:
        return list(map(operator.getitem, *self._places))

    @staticmethod
    def _note(columns: tuple[list[Any], ...], *row: Any) -> None:
        for column, cell in zip(columns, row):
            column.append(cell)

    def _is_new(self, item: Any) -> bool:
        new = id(item) not in self._numbers
        self._words.append(f"@{self._numbers.setdefault(id(item), (len(self._numbers), item))[0]}")
        return new

    def _is_undescribed(self, item: Any) -> bool:
        self._is_new(item)
        new = id(item) not in self._described
        self._described.add(id(item))
        return new

    def _item(self, container: Any, key: Any) -> None:
        value = container[key]
        if isinstance(value, Tensor) and type(self) is Outline:
            self._words.append("tensor")
            return self._note(self._places, container, key)
        if not isinstance(container, tuple):
            self._note(self._items, container, key, value)
        self._visit(value)

    def _attribute(self, owner: Any, name: str) -> None:
        value = getattr(owner, name)
        self._note(self._attributes, owner, name, value)
        self._visit(value)

    def _entries(self, mapping: Any, skipped: frozenset[str] = frozenset()) -> None:
        self._note(self._sizes, mapping, len(mapping))
        for key in list(mapping):
            if key not in skipped:
                self._visit(key)
                self._item(mapping, key)
        self._words.append("end")

    def _visit(self, item: Any) -> None:
        kind, words = type(item), self._words
        if kind in ATOMS:
            words.append(repr(item))
        elif kind is dict:
            if self._is_undescribed(item):
                self._entries(item)
        elif isinstance(item, type | FunctionType):
            words.append(_name(item))
            if self._is_new(item):
                self.code.append(item)
        elif isinstance(item, Tensor):
            words.append(repr(layout(item)))
        elif isinstance(item, ModuleType):
            words.append(item.__name__)
        else:
            self._visit(kind)
            if isinstance(item, tuple) or self._is_undescribed(item):
                self._contents(item)

    def _contents(self, item: Any) -> None:
        words = self._words
        if isinstance(item, tuple | list | collections.deque):
            if not isinstance(item, tuple):
                self._note(self._sizes, item, len(item))
            words.append(str(len(item)))
            for index in range(len(item)):
                self._item(item, index)
        elif isinstance(item, dict | MappingProxyType):
            self._entries(item)
        elif isinstance(item, set | frozenset):
            self._note(self._sizes, item, len(item))
            self._visit(tuple(sorted(item, key=repr)))
        elif isinstance(item, nn.Module):
            self._note(self._attributes, item, "__class__", type(item))
            self._entries(vars(item), UNREAD)
        elif isinstance(item, functools.partial):
            self._visit((item.func, item.args, item.keywords))
        elif isinstance(item, MethodType):
            self._visit((item.__func__, item.__self__))
        elif isinstance(item, property):
            self._visit((item.fget, item.fset))
        elif isinstance(item, functools.cached_property):
            self._visit(item.func)
        elif isinstance(item, numpy.ndarray):
            words += [repr((item.dtype, item.shape)), hashlib.sha256(item.tobytes()).hexdigest()]
        elif isinstance(item, enum.Enum):
            self._visit((item.name, item.value))
        elif isinstance(item, SimpleNamespace) or not _is_a_librarys(type(item)):
            self._fields(item)
        else:
            words.append(re.sub(r" at 0x[0-9a-f]+", "", repr(item)))
            for name in ("__wrapped__", "group_name"):  # of a static or cached function; of a process group
                if name in dir(item):
                    self._visit(getattr(item, name))

    def _fields(self, item: Any) -> None:
        if isinstance(item, int | float | str):
            self._words.append(repr(item))
        if hasattr(item, "__dict__"):
            self._entries(vars(item))
        for base in type(item).__mro__:
            slots = vars(base).get("__slots__", ())
            for name in [slots] if isinstance(slots, str) else slots:
                if name not in UNREAD and hasattr(item, name):
                    self._attribute(item, name)


class CodeOutline(Outline):
    """Of functions and classes, with all the code and data that they reach through globals, closures and bases.

    `parts` has a digest for each by its name, to compare outlines of different roots.
    """

    def _finish(self) -> None:
        self.parts: dict[str, set[str]] = collections.defaultdict(set)
        self._named: set[str] = set()
        self._added: list[tuple[type, str]] = []  # methods put into a library's class, until some code names them
        for item in self.code:  # it grows
            start, self._described = len(self._words), set()  # a part must not depend on those before it
            self._class(item) if isinstance(item, type) else self._function(item)
            if not _is_a_librarys(item) or len(self._words) > start:
                self.parts[_name(item)].add(digest(word for word in self._words[start:] if word[:1] != "@"))
            for kind, name in [added for added in self._added if added[1] in self._named]:
                self._added.remove((kind, name))
                self._patch(kind, name)

    def _patch(self, kind: type, name: str) -> None:
        self._words.append(name)
        self._item(vars(kind), name)

    def _class(self, kind: type) -> None:
        self._visit(kind.__bases__)
        if not _is_a_librarys(kind):
            # Python adds these two on first use, which would look like a change.
            copyreg._slotnames(kind), getattr(kind, "__annotations__", None)  # type: ignore[attr-defined]
            return self._entries(vars(kind), UNREAD)
        for name, value in list(vars(kind).items()):  # of a library's class, only what was patched in
            if isinstance(value, FunctionType) and not _is_a_librarys(value):
                self._patch(kind, name) if _may_call(kind, name) else self._added.append((kind, name))
            elif name == "forward":
                self._note(self._items, vars(kind), name, value)

    def _function(self, function: FunctionType) -> None:
        if _is_a_librarys(function):
            if hasattr(function, "__wrapped__"):  # a decorator such as `torch.no_grad()`
                self._visit(function.__wrapped__)
            return
        words, names = _spelling(function.__code__)
        self._words += words
        self._named.update(names)
        self._note(self._attributes, function, "__code__", function.__code__)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._attribute(function, name)
        if vars(function):
            self._entries(vars(function))
        scopes = [function.__globals__]
        for cell in function.__closure__ or ():
            if repr(cell).endswith("empty>"):
                continue
            self._attribute(cell, "cell_contents")
            scopes += [vars(cell.cell_contents)] if isinstance(cell.cell_contents, ModuleType) else []
        for scope in scopes:  # with the modules found on the way, as in `torch.nn.functional.silu`
            for name in names:
                if name not in scope:
                    continue
                value = scope[name]
                if type(value) is ModuleType and not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
                if scope is scopes[0] or not isinstance(value, ModuleType):  # submodules appear as they are imported
                    self._words.append(name)
                    self._item(scope, name)


class SettingsOutline(CodeOutline):
    """Of options. Our own classes count by their fields alone: they hold caches, and our source is keyed anyway."""

    def _class(self, kind: type) -> None:
        if not _is_ours(kind):
            super()._class(kind)

    def _fields(self, item: Any) -> None:
        if dataclasses.is_dataclass(item) and _is_ours(type(item)):
            self._visit(tuple(getattr(item, field.name) for field in dataclasses.fields(item)))
        else:
            super()._fields(item)

    @property
    def objects(self) -> list[Any]:
        """What it has met, in an order that holds across processes."""
        return [item for _, item in self._numbers.values()]


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == __name__.partition(".")[0]
