"""Forward hooks inside a compiled block.

Dynamo compiles a hook with its block. That will not do for one that it cannot trace, nor for one that changes a Python
object: a list that grows fails its guard at every call. Such hooks run in Python, between the pieces of the block.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from . import torch_internals

Hook = Callable[..., Any]
# The module whose block is being called as one graph.
BLOCK_OWNER: ContextVar[nn.Module | None] = ContextVar("block_owner", default=None)


class HookChangesState(Exception):
    """Ends a trace before any of it has run."""


def _global_hooks() -> list[dict[int, Hook]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def _own_hooks(module: nn.Module) -> list[dict[int, Hook]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def _all_hooks(model: nn.Module) -> list[dict[int, Hook]]:
    """Every table of hooks that a call of the model could run."""
    return _global_hooks() + [table for module in model.modules() for table in _own_hooks(module)]


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of this very module runs a hook."""
    return any(_own_hooks(module)) or any(_global_hooks())


def has_hooks(model: nn.Module) -> bool:
    return any(map(is_hooked, model.modules()))


def stop_if_hooks_change_state() -> None:
    """In a backend."""
    owner = BLOCK_OWNER.get()
    if owner is not None and has_hooks(owner) and torch_internals.trace_changes_python_objects():
        raise HookChangesState


def hooks_need_python(error: Exception, owner: nn.Module) -> bool:
    """Whether this error, from compiling a block as one graph, may be the fault of its hooks."""
    kinds = HookChangesState, torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError
    return isinstance(torch_internals.root_cause(error), kinds) and has_hooks(owner)


@torch.compiler.disable
def _call_in_python(hook: Hook, *args: Any) -> Any:
    return hook(*args)


@contextlib.contextmanager
def hooks_in_python(owner: nn.Module) -> Iterator[None]:
    """Inside, each hook in this module breaks the graph."""
    tables = _all_hooks(owner)
    hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
    try:
        for table, key, hook in hooks:
            table[key] = functools.partial(_call_in_python, hook)
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:  # a hook may remove itself
                table[key] = hook


@contextlib.contextmanager
def without_hooks(model: nn.Module) -> Iterator[None]:
    """For a call that is no real step, which hooks must not see."""
    tables = _all_hooks(model)
    before = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, before):
            table.update(hooks)
