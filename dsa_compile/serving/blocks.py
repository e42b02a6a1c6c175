"""Run a model's own `forward` in Python, with its repeated blocks compiled.

A model's layers are the elements of its outermost `nn.ModuleList`s. Each layer is one block, compiled once for all the
layers that are alike. A module may say otherwise in two class attributes:

- `compiled_methods`: its own methods, each of which is a block.
- `compiled_on_gpu`: small submodules, by path, or methods that it calls outside any block, where eager launches would
  add up.

For the length of a step each of those methods is shadowed on its instance by the compiled one. All else runs as it does
in a plain call, hooks and overrides included.
"""

import contextlib
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..model.caches import declares
from ..model.protocol import has_drafter, has_forward

Function = Callable[..., Any]
Block = tuple[nn.Module, str]  # a module, and the name of its method
_LOCKS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def _settings(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Attributes that may steer its code. A layer's own number does not make it another kind."""
    for name, value in vars(module).items():
        is_setting = isinstance(value, bool | int | float | str) and not name.startswith(("_", "layer_i"))
        if is_setting or (name == "cache" and declares(value)):
            yield name, repr(value)


def kind_of(module: nn.Module) -> tuple[Any, ...]:
    """Modules of one kind launch the same kernels."""
    parameters = tuple((name, p.dtype, p.shape) for name, p in module.named_parameters())
    return parameters, tuple((type(part), *_settings(part)) for part in module.modules())


def standalone(tensor: Tensor) -> Tensor:
    """The same memory in a new tensor. Dynamo would trace again for a view, or for one made in another mode."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    if hasattr(type(module), "compiled_methods"):
        yield module
        return
    for child in module.children():
        inner = list(_layers_in(child))
        names_its_blocks = any(hasattr(type(layer), "compiled_methods") for layer in inner)
        is_layer = isinstance(module, nn.ModuleList) and not names_its_blocks and has_forward(child)
        yield from [child] if is_layer else inner


def _drafter_modules(model: nn.Module) -> set[nn.Module]:
    return set(model.get_submodule("mtp").modules()) if has_drafter(model) else set()


def find_layers(model: nn.Module) -> list[Block]:
    """What the model's step calls again and again. With no layers, that is the step itself."""
    drafter = _drafter_modules(model)
    layers = [(layer, "forward") for layer in _layers_in(model) if layer not in drafter and has_forward(layer)]
    return layers or [(model, "hidden_states")]


def find_blocks(model: nn.Module, with_small_ones: bool) -> Iterator[Block]:
    layers = list(_layers_in(model))
    for layer in layers:
        yield from ((layer, name) for name in getattr(type(layer), "compiled_methods", ("forward",)))
    if not any(layer not in _drafter_modules(model) for layer in layers):
        yield model, "hidden_states"
    if has_drafter(model) and not list(_layers_in(model.get_submodule("mtp"))):
        yield model, "draft"
    if with_small_ones:
        yield from _small_blocks(model, set(layers))


def _small_blocks(module: nn.Module, layers: set[nn.Module]) -> Iterator[Block]:
    for path in getattr(type(module), "compiled_on_gpu", ()):
        if inspect.isfunction(getattr(type(module), path, None)):
            yield module, path
        elif any(True for _ in module.get_submodule(path).parameters()):
            yield module.get_submodule(path), "forward"
    for child in () if module in layers else module.children():
        yield from _small_blocks(child, layers)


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


def lock_of(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Held through each step, and by whoever else changes the model for the length of one."""
    return _LOCKS.setdefault(model, threading.RLock())


@contextlib.contextmanager
def shadowed(model: nn.Module, blocks: Iterable[Block], run: Function) -> Iterator[None]:
    """Inside, a call of one of these blocks is `run(module, method, args, kwargs)`."""
    with lock_of(model):
        blocks = list(dict.fromkeys(blocks))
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

    def installed_for_head(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Only the model's own small methods, which `logits` may call. Finding those takes no walk of the model."""
        names = getattr(type(model), "compiled_on_gpu", ()) if self._with_small_ones else ()
        methods = [(model, name) for name in names if inspect.isfunction(getattr(type(model), name, None))]
        return shadowed(model, methods, self._run)

    @contextlib.contextmanager
    def installed_in(self, model: nn.Module, once_for_each_kind: bool = False) -> Iterator[None]:
        """With `once_for_each_kind`, for warming up, a block gives the result of an earlier one that is like it."""
        run = self._once_for_each_kind() if once_for_each_kind else self._run
        with shadowed(model, find_blocks(model, self._with_small_ones), run):
            yield
