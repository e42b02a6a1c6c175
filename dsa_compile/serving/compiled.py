"""Compile one block of a model for steps of any size."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ..backends.fixed_order.mode import outside_fixed_order
from ..compiler import guards, hooks, torch_internals
from ..compiler.cache.cached_backend import caching_backend as dsa_backend
from ..compiler.options import Options
from ..formats.errors import DsaError
from ..ops.batch import Batch
from ..ops.storage import PagedCache

BACKENDS = ("dsa", "inductor", "eager")
_HOOKED_IN_PYTHON: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # modules whose hooks cannot be compiled


def mark_arguments(*args: Any) -> None:
    """Tell Dynamo which sizes vary: every tensor of a step has a row for each token, request or page."""
    for arg in args:
        if isinstance(arg, Tensor) and arg.ndim:
            guards.mark_dynamic(arg, 0)
        elif isinstance(arg, PagedCache):
            guards.mark_dynamic(arg.data, 0)
        elif isinstance(arg, Batch):
            mark_arguments(arg.positions, arg.requests)
            for slots, table in arg.all_tables().values():
                guards.mark_dynamic(slots, 0)
                guards.mark_dynamic(table, 0, 1)
        elif isinstance(arg, tuple | list | dict):
            mark_arguments(*(arg.values() if isinstance(arg, dict) else arg))


def check_backend(backend: str, options: Mapping[str, Any] | None) -> None:
    if backend not in BACKENDS:
        raise DsaError(f"unknown backend {backend!r}; known: {', '.join(BACKENDS)}")
    if options and backend != "dsa":
        raise DsaError(f"{', '.join(options)} needs the dsa backend, not {backend}")
    settings = Options.parse(options)
    if any("layers." in glob for glob in settings.quantize_exclude):
        raise DsaError("a runner's layers share one compiled graph, so quantize_exclude takes names within a layer")
    if settings.cuda_graphs:
        raise DsaError("a runner's whole step is captured in one CUDA graph, so it takes no cuda_graphs option")


def _inductor_backend(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    guards.add_missing_guards()
    with torch_internals.autograd_cache_where_sound(graph):
        return torch_internals.stock_inductor(graph, examples, {})


def compiled(
    function: Callable[..., Any],
    backend: str,
    options: Mapping[str, Any] | None = None,
    mark: Callable[..., None] = lambda *_: None,
) -> Callable[..., Any]:
    """`mark` is given the arguments before Dynamo is, to say which sizes vary."""
    check_backend(backend, options)
    if backend == "eager":
        return function
    # Dynamo reuses a graph when the options are equal, so it gets copies that the caller cannot change.
    own = {name: copy.copy(value) for name, value in (options or {}).items()}
    chosen = dsa_backend if backend == "dsa" else _inductor_backend
    # Only marked sizes vary in the whole block, so its graph does not depend on earlier ones. Nobody marks what is
    # passed between pieces. The two settings also keep Dynamo from serving the pieces where the whole would do.
    whole = torch.compile(function, backend=chosen, options=own or None, fullgraph=True, dynamic=False)
    pieces = torch.compile(function, backend=chosen, options=own or None, fullgraph=False, dynamic=None)

    def attempt(owner: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if owner is not None and owner in _HOOKED_IN_PYTHON:
            if hooks.has_hooks(owner):
                with hooks.hooks_in_python(owner):
                    return pieces(*args, **kwargs)
            _HOOKED_IN_PYTHON.discard(owner)
        token = hooks.BLOCK_OWNER.set(owner)
        try:
            return whole(*args, **kwargs)
        except Exception as error:  # nothing has run, if it is one of these two
            if guards.is_out_of_variants(error):  # those of earlier edits and models have piled up
                guards.forget_variants(function)
            elif owner is not None and hooks.hooks_need_python(error, owner):
                _HOOKED_IN_PYTHON.add(owner)
            else:
                raise
        finally:
            hooks.BLOCK_OWNER.reset(token)
        return attempt(owner, args, kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        mark(*args, *kwargs.values())
        try:
            with guards.strictly(), outside_fixed_order():
                return attempt(args[0] if args and isinstance(args[0], nn.Module) else None, args, kwargs)
        except Exception as error:
            if isinstance(cause := torch_internals.root_cause(error), DsaError):
                raise cause from None
            raise

    return run
