"""Dynamo's guards, which decide at every call whether a compiled graph still holds. These APIs are private too."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GetItemSource, TypeSource
from torch._dynamo.variables import PythonModuleVariable, UserDefinedObjectVariable
from torch._guards import Source, TracingContext
from torch.fx import GraphModule

from ..graph.nodes import leaves, require
from . import hooks, torch_internals

VARIANTS = 256  # of one function: kinds of layer, times three ranges of tokens, times the models in a process
_STRICT = {
    "skip_tensor_guards_with_matching_dict_tags": False,  # it would miss a cast of a submodule's weights
    "record_runtime_overhead": False,  # two marks for a profiler, at every call
    "specialize_float": True,  # models that differ in an eps each get a graph with theirs as a constant
    "fake_tensor_cache_enabled": False,  # with dynamic sizes it seldom hits, and takes a third of the tracing time
}
_IS_STRICT: ContextVar[bool] = ContextVar("is_strict", default=False)


@contextlib.contextmanager
def strictly() -> Iterator[None]:
    """Dynamo's settings for a runner's blocks. Entering again costs little, so a step enters once around them all."""
    if _IS_STRICT.get():
        yield
        return
    token = _IS_STRICT.set(True)
    try:
        with torch_internals.allow_variants(VARIANTS), torch._dynamo.config.patch(_STRICT):
            yield
    finally:
        _IS_STRICT.reset(token)


def _traced_methods(kind: type, source: Source, traced: Collection[CodeType]) -> Iterator[Source]:
    """Where the trace found each method of a class that it ran: on the class, and for `super()` on a base."""
    for depth, base in enumerate(kind.__mro__):
        for name, attribute in vars(base).items() if base is not torch.nn.Module else ():
            function = attribute.__func__ if isinstance(attribute, classmethod) else attribute
            if isinstance(function, FunctionType) and function.__code__ in traced:
                overridden = inspect.getattr_static(kind, name) is not attribute
                owner = GetItemSource(AttrSource(source, "__mro__"), depth) if overridden else source
                method = AttrSource(owner, name)
                yield method if function is attribute else AttrSource(method, "__func__")
    if issubclass(kind, torch.nn.Module):
        yield AttrSource(source, "__call__")


def _guard_hooks(tracer: Any) -> None:
    guards = list(TracingContext.get().guards_context.dynamo_guards)
    tables = [guard.originating_source for guard in guards if guard.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT"]
    if tables:
        module = tracer.import_source("torch.nn.modules.module")
        tables += [AttrSource(module, "_global_forward_hooks"), AttrSource(module, "_global_forward_pre_hooks")]
    for source in tables:
        install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _guard_methods(variables: Sequence[Any], traced: Collection[CodeType]) -> None:
    instances = {type(v.value): v.source for v in variables if isinstance(v, UserDefinedObjectVariable)}
    for kind, instance in instances.items():
        for source in _traced_methods(kind, TypeSource(instance), traced):
            install_guard(source.make_guard(GuardBuilder.CLOSURE_MATCH))


def _guard_absent_names(tracer: Any, variables: Sequence[Any], traced: Collection[CodeType]) -> None:
    if os.environ.encodekey.__code__ in traced:  # every lookup runs it
        environment = AttrSource(AttrSource(tracer.import_source("os"), "environ"), "_data")
        install_guard(environment.make_guard(GuardBuilder.DICT_KEYS_MATCH))
    asking = [code for code in traced if "getattr" in code.co_names or "hasattr" in code.co_names]
    names = {text for code in asking for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    for module in variables:
        if isinstance(module, PythonModuleVariable) and not module.is_torch:
            for name in sorted(names - vars(module.value).keys()):
                is_absent = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
                install_guard(module.source.make_guard(is_absent))


def add_missing_guards() -> None:
    """In a backend: guard against the edits that Dynamo overlooks (torch 2.11 to 2.14).

    Those are the first hook, of a module or of all modules; a method that is replaced in its class; and a new name in
    the environment or in a Python module.
    """
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if tracer is None:  # the backend is called on a graph that was traced earlier, so there are no guards to add to
        return
    hooks.stop_if_hooks_change_state()
    traced = set(TracingContext.get().traced_code)
    # Only an object that Dynamo guards can be found again from the call's arguments. Others were made by the trace.
    guarded = {guard.originating_source for guard in TracingContext.get().guards_context.dynamo_guards}
    variables = [v for v in tracer.output.side_effects.id_to_variable.values() if v.source in guarded]
    _guard_hooks(tracer)
    _guard_methods(variables, traced)
    _guard_absent_names(tracer, variables, traced)


def is_out_of_variants(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def forget_variants(function: Callable[..., Any]) -> None:
    torch._dynamo.reset_code(function.__code__)


def mark_dynamic(tensor: Tensor, *dims: int) -> None:
    """Compile for any size of these dimensions. A size of 1 stays static, as Dynamo requires."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


class ShapeGuards:
    """The conditions on a graph's dynamic sizes. Make it when Dynamo calls the backend, before anything adds to them.

    The passes and Inductor add conditions as they go, such as "at most 256 tokens". A graph from the cache needs the
    same ones.
    """

    def __init__(self, graph: GraphModule) -> None:
        self._env = torch_internals.fake_mode().shape_env
        self._known = len(self._env.guards)
        inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        sizes: list[Any] = list(inputs)
        for tensor in leaves(inputs, Tensor):
            sizes += [*tensor.shape, *tensor.stride(), tensor.storage_offset()]
        dynamic = [size for size in leaves(sizes, torch.SymInt) if not size.node.expr.is_number]
        symbols = {size.node.expr: size for size in dynamic if size.node.expr.is_symbol}
        readable = all(size.node.has_hint() and size.node.expr.free_symbols <= symbols.keys() for size in dynamic)
        require(readable, "a dynamic size of it cannot be read from its inputs")
        self._symbols: Sequence[torch.SymInt] = list(symbols.values())
        # What the passes may take for granted without adding a guard.
        self.assumptions = [str(guard.expr) for guard in self._env.guards]
        self.assumptions += [f"{symbol} in {self._env.var_to_range[symbol]}" for symbol in symbols]

    def added(self) -> str:
        """The conditions that have been added since, as a Python expression."""
        return self._env.produce_guards_expression(self._symbols, guards=self._env.guards[self._known :]) or "True"

    def hold(self, expression: str) -> bool:
        """For the sizes of this call. It adds no guard."""
        return bool(self._env.evaluate_guards_expression(expression, [size.node.hint for size in self._symbols]))

    def install(self, expression: str) -> None:
        """Asking a question of symbolic sizes makes a guard of the answer."""
        bool(self._env.evaluate_guards_expression(expression, self._symbols))
