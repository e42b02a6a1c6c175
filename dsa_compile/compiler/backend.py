"""`torch.compile(backend="dsa")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..backends import self_check
from ..backends.contracts import KERNELS
from ..backends.table import PROVEN
from ..backends.targets import target_of
from ..formats.errors import DsaError
from ..passes.context import Context
from . import torch_internals
from .emit import emit
from .options import Options
from .pipeline import Rewritten, check_required, device_of, rewrite


def with_derived_inputs(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    """Wrap a rewritten graph so that it takes the original's arguments, and finds packed weights from them."""
    position = {node: i for i, node in enumerate(context.rewriter.inputs)}
    steps = [(derived.resolve, [position[source] for source in derived.sources]) for derived in context.derived]

    def call(*args: Any) -> Any:
        inputs = list(args)
        for resolve, sources in steps:
            inputs += resolve(*[inputs[i] for i in sources])
        return function(*inputs)

    return call if steps else function


def _failures(context: Context, device: torch.device) -> dict[tuple[str, str], str]:
    """A user's own kernel is the user's to check, with `verify`."""
    found, trusted = {}, PROVEN.get(context.chooser.base, ())
    with torch_internals.outside_tracing():
        for op, kernel, fakes in context.calls:
            if kernel is None or kernel not in KERNELS or kernel.provider in trusted:
                continue
            if reason := self_check.failure(op, kernel, fakes, device):
                found[op.name, kernel.provider] = reason
    return found


def rewrite_on_sound_kernels(graph: GraphModule, examples: Sequence[Any], options: Options) -> Rewritten:
    """Fusions depend on the kernels, so when one is dropped the passes run again."""
    dropped: dict[tuple[str, str], str] = {}
    while True:
        result = rewrite(graph, examples, options, dropped=dropped)
        failures = _failures(result.context, device_of(examples)) if result.context else {}
        if not failures:
            return result
        for (op, provider), reason in failures.items():
            self_check.warn_dropped(op, provider, reason)
        dropped |= failures


def backend(
    graph: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    settings, here = Options.parse(options), target_of(device_of(examples))
    patches = torch_internals.mode_patches(mode or "default")
    patches |= torch_internals.mode_patches("reduce-overhead") if settings.cuda_graphs else {}
    patches |= {"deterministic": True} if settings.deterministic else {}
    if settings.chooser(here, here).base != here:
        raise DsaError(f"cannot run target {settings.target} on inputs that are on {here}; only explain takes another")
    module, context, report = rewrite_on_sound_kernels(graph, examples, settings)
    check_required(report, settings)
    if module is None or context is None:
        return torch_internals.stock_inductor(graph, examples, patches)
    # Reordering can sink a read of a cache below a later write, and Inductor then clones the cache.
    compiled = torch_internals.inductor(emit(module), graph, patches | {"reorder_for_locality": False})
    return with_derived_inputs(compiled, context)


backend.reset = torch_internals.reset_cuda_graphs  # type: ignore[attr-defined]
