"""`torch.compile(backend="dsa")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..backends.checks import self_check
from ..backends.checks.proven import is_proven
from ..backends.registry import KERNELS
from ..backends.targets import target_of
from ..formats import copies
from ..formats.errors import DsaError
from ..passes.context import PassContext
from . import regions, torch_internals
from .emit import CallSite, call_sites, emit
from .guards import add_missing_guards
from .options import Options
from .pipeline import Rewritten, check_required, describe, device_of, logger, must_propagate, rewrite
from .without_inductor import KernelSequence, needs_no_compiler


class Compiled(NamedTuple):
    graph: Callable[..., Any]  # takes the original's inputs, and then the derived ones
    derived: Sequence[tuple[Callable[..., Any], list[int]]] = ()  # how to find those, and from which inputs
    sites: Sequence[CallSite] = ()
    setbacks: Sequence[str] = ()  # what the compile has warned of

    def function(self) -> Callable[..., Any]:
        """It takes the original's arguments, and finds packed weights from them."""
        graph, steps = self.graph, self.derived
        quantized = [sources[0] for resolve, sources in steps if copies.makes_copy(resolve)]

        def call(*args: Any) -> Any:
            inputs = list(args)
            for resolve, sources in steps:
                inputs += resolve(*[inputs[i] for i in sources])
            results = graph(*inputs)
            copies.keep_watching(inputs[i] for i in quantized)
            return results

        return call if steps else graph


def _derivations(context: PassContext) -> list[tuple[Callable[..., Any], list[int]]]:
    position = {node: i for i, node in enumerate(context.rewriter.inputs)}
    return [(derived.resolve, [position[source] for source in derived.sources]) for derived in context.derived]


def with_derived_inputs(function: Callable[..., Any], context: PassContext) -> Callable[..., Any]:
    return Compiled(function, _derivations(context)).function()


def _failures(context: PassContext, device: torch.device) -> dict[tuple[str, str], str]:
    """A user's own kernel is the user's to check, with `verify`."""
    found = {}
    with torch_internals.outside_tracing():
        for launch, fakes in context.calls:
            if launch.kernel not in KERNELS or launch.kernel.collective:
                continue
            if is_proven(launch, fakes, context.chooser.base):
                reason = context.chooser.here and self_check.import_failure(launch.kernel)
            else:
                reason = self_check.failure(launch, fakes, device)
            if reason:
                found[launch.name, launch.provider] = reason
    return found


def rewrite_on_sound_kernels(
    graph: GraphModule, examples: Sequence[Any], options: Options, dropped: dict[tuple[str, str], str] | None = None
) -> Rewritten:
    """Fusions depend on the kernels, so when one is dropped the passes run again. `dropped` collects those."""
    dropped = {} if dropped is None else dropped
    sent = None
    while True:
        result = rewrite(graph, examples, options, dropped=dropped)
        if sent not in (None, sent := result.report._collectives):
            raise DsaError(
                "a kernel failed its self-check, and without it this rank would send other bytes than its peers: "
                "on all ranks, name another in the kernels option, or disable the gather_fp8 pass"
            )
        failures = _failures(result.context, device_of(examples)) if result.context else {}
        if not failures:
            return result
        calls = result.context.calls if result.context else []
        stand_ins = {(launch.name, launch.provider) for launch, _ in calls if launch.stands_in_for}
        for (op, provider), reason in failures.items():
            if options.batch_invariant and (op, provider) not in stand_ins:  # another graph may have kept it
                raise DsaError(
                    f"batch_invariant cannot be kept, since the {provider} kernel for {op} failed its self-check: "
                    f"{reason}. Name another in the kernels option"
                )
            self_check.warn_dropped(op, provider, reason)
        dropped |= failures


def inductor_settings(graph: GraphModule, options: Options, mode: str | None = None) -> dict[str, Any]:
    patches = torch_internals.mode_patches(mode or "default")
    patches |= torch_internals.mode_patches("reduce-overhead") if options.cuda_graphs else {}
    patches |= {"deterministic": True} if options.deterministic else {}
    # What Inductor fuses depends on the sizes, so it must round after every op.
    patches |= {"emulate_precision_casts": True, "pattern_matcher": False} if options.batch_invariant else {}
    return patches | ({"pattern_matcher": False} if any(map(_passes_for_attention, graph.graph.nodes)) else {})


def _passes_for_attention(node: Node) -> bool:
    """Inductor's attention patterns (torch 2.11 to 2.13) take a softmax over any axis for one over the last."""
    if regions.call_name(node) not in ("softmax", "_softmax") or not isinstance(
        scores := regions.example(node), Tensor
    ):
        return False
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis"))
    if scores.ndim < 3 or dim in (-1, scores.ndim - 1):
        return False
    readers = list(node.users)
    for reader in readers:
        if regions.call_name(reader) in ("to", "type", "type_as", "dropout", "view", "reshape", "clone", "contiguous"):
            readers += reader.users
    return any(regions.call_name(reader) in ("matmul", "bmm") for reader in readers)


def compile_module(module: GraphModule, graph: GraphModule, patches: dict[str, Any]) -> Callable[..., Any]:
    """Inductor's code for a lowered graph. It takes `graph`'s inputs, and then the derived ones."""
    # Reordering can sink a read of a cache below a later write, and Inductor then clones the cache.
    return torch_internals.inductor(regions.inline(emit(module)), graph, patches | {"reorder_for_locality": False})


def compile_rewritten(
    result: Rewritten, graph: GraphModule, patches: dict[str, Any], options: Options
) -> Callable[..., Any] | None:
    """None where Inductor is to get Dynamo's own graph: nothing was rewritten, or it fails on what was."""
    if result.module is None or result.context is None or not result.context.changed:
        return None
    try:
        return compile_module(result.module, graph, patches)
    except Exception as error:
        if must_propagate(error):
            raise
        why = f"Inductor fails on the rewritten graph with {describe(error)}"
        if options.require or options.batch_invariant:
            raise DsaError(f"{'require' if options.require else 'batch_invariant'} is set, and {why}") from error
        logger.debug("%s", why, exc_info=True)
        result.report._fall_back(f"{why}, so it gets the graph as it was")
        return None


def compile_graph(
    graph: GraphModule,
    examples: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
    may_skip_inductor: bool,
) -> Compiled:
    """With `may_skip_inductor`, a graph that leaves nothing to Inductor does not go there."""
    settings, here = Options.parse(options), target_of(device_of(examples))
    patches = inductor_settings(graph, settings, mode)
    if settings.chooser(here, here).base != here:
        raise DsaError(f"cannot run target {settings.target} on inputs that are on {here}; only explain takes another")
    dropped: dict[tuple[str, str], str] = {}
    module, context, report = result = rewrite_on_sound_kernels(graph, examples, settings, dropped)
    check_required(report, settings)
    function: Callable[..., Any] | None
    if may_skip_inductor and module and context and context.changed and needs_no_compiler(module):
        function = KernelSequence.of(emit(module))
    elif module and settings.batch_invariant and here == "cpu":  # Inductor's C++ skips roundings where it fuses
        function = emit(module).forward
    else:
        with torch_internals.autograd_cache_where_sound(graph):
            function = compile_rewritten(result, graph, patches, settings)
    if function and module and context:
        compiled = Compiled(function, _derivations(context), call_sites(emit(module)))
    else:
        with torch_internals.autograd_cache_where_sound(graph):
            compiled = Compiled(torch_internals.stock_inductor(graph, examples, patches))
    if report._fallbacks:  # last, since Inductor may have Dynamo start over
        logger.warning("dsa: %s", "; ".join(report._fallbacks))
    failed = [f"the {provider} kernel for {op} failed its self-check" for op, provider in dropped]
    return compiled._replace(setbacks=[*report._fallbacks, *failed])


def backend(
    graph: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    add_missing_guards()
    return compile_graph(graph, examples, mode, options, may_skip_inductor=False).function()


backend.reset = torch_internals.reset_cuda_graphs  # type: ignore[attr-defined]
