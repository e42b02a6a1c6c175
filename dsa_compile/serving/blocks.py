"""Run a model's own `forward` in Python, with its repeated blocks compiled.

A module names its blocks in two class attributes:

- `compiled_methods`: its own methods. Each is compiled once for all the modules that are alike.
- `compiled_on_gpu`: paths of small submodules that it calls outside any block, where eager launches would add up.

For the length of a step each of those methods is shadowed on its instance by the compiled one. All else runs as it does
in a plain call, hooks and overrides included.
"""

import contextlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

Function = Callable[..., Any]
_LOCKS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def kind_of(module: nn.Module) -> tuple[Any, ...]:
    """Modules of one kind launch the same kernels."""
    return tuple((name, p.dtype, p.shape) for name, p in module.named_parameters())


def standalone(tensor: Tensor) -> Tensor:
    """The same memory in a new tensor. Dynamo would trace again for a view, or for one made in another mode."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def find_blocks(module: nn.Module, with_small_ones: bool) -> Iterator[tuple[nn.Module, str]]:
    """Each block, as a module and the name of its method."""
    for path in getattr(type(module), "compiled_on_gpu", ()) if with_small_ones else ():
        small = module.get_submodule(path)
        if any(True for _ in small.parameters()):
            yield small, "forward"
    if methods := getattr(type(module), "compiled_methods", ()):
        yield from ((module, name) for name in methods)
    else:
        for child in module.children():
            yield from find_blocks(child, with_small_ones)


class _Shadow:
    """Stands in a module's attributes for one of its methods."""

    def __init__(self, module: nn.Module, method: Function, run: Function) -> None:
        self.module, self.run, self.thread = module, run, threading.get_ident()
        self.method: Function = method.method if isinstance(method, _Shadow) else method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Another block may call this one while it is traced, and another thread may call the model meanwhile."""
        if torch.compiler.is_compiling() or threading.get_ident() != self.thread:
            return self.method(*args, **kwargs)
        return self.run(self.module, self.method, args, kwargs)


class CompiledBlocks:
    """`compile` is given each block's plain function once."""

    def __init__(self, compile: Callable[[Function], Function], with_small_ones: bool) -> None:
        self._compile, self._with_small_ones = compile, with_small_ones
        self._compiled: dict[Function, Function] = {}
        self._kinds: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    def _run(self, module: nn.Module, method: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args = tuple(standalone(x) if isinstance(x, Tensor) and x._base is not None else x for x in args)
        if isinstance(method, types.MethodType):
            args = (method.__self__, *args)
            method = method.__func__
        if method not in self._compiled:
            self._compiled[method] = self._compile(method)
        return self._compiled[method](*args, **kwargs)

    def _once_for_each_kind(self) -> Function:
        results: dict[Any, Any] = {}

        def run(module: nn.Module, method: Function, *arguments: Any) -> Any:
            if module not in self._kinds:
                self._kinds[module] = kind_of(module)
            kind = getattr(method, "__func__", method), self._kinds[module]
            if kind not in results:
                results[kind] = self._run(module, method, *arguments)
            return results[kind]

        return run

    @contextlib.contextmanager
    def installed_in(self, model: nn.Module, once_for_each_kind: bool = False) -> Iterator[None]:
        """With `once_for_each_kind`, for warming up, a block gives the result of an earlier one that is like it."""
        run = self._once_for_each_kind() if once_for_each_kind else self._run
        with _LOCKS.setdefault(model, threading.RLock()):
            blocks = dict.fromkeys(find_blocks(model, self._with_small_ones))
            before = [vars(module).get(name) for module, name in blocks]
            shadows = [_Shadow(module, getattr(module, name), run) for module, name in blocks]
            try:
                for (module, name), shadow in zip(blocks, shadows):
                    vars(module)[name] = shadow
                yield
            finally:
                for (module, name), shadow, own in zip(blocks, shadows, before):
                    if vars(module).get(name) is shadow:  # unless a hook has replaced the method meanwhile
                        del vars(module)[name]
                        if own is not None:
                            vars(module)[name] = own
