"""Run the passes without compiling or changing anything, and return the report."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from . import torch_internals
from .options import Options
from .page import Snapshots
from .pipeline import Observer, check_required, rewrite
from .report import Report


class _Traced(BaseException):
    """Ends the call once its only graph is known, before anything has run."""


def _scratch_copy(function: Callable[..., Any], *rest: Any) -> Any:
    """Copies of a model and its arguments that may be written to. They share the parameters."""
    owner = getattr(function, "__self__", function)
    shared = {id(p): p for p in owner.parameters()} if isinstance(owner, nn.Module) else {}
    return copy.deepcopy((function, *rest), shared)


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    observers: Sequence[Observer] = (),
) -> Report:
    reports: list[Report] = []
    snapshots = Snapshots()
    function = getattr(function, "_orig_mod", function)

    def backend(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        _, context, report = rewrite(graph, examples, options, [snapshots, *observers])
        reports.append(report)
        inputs = enumerate(context.rewriter.inputs) if context else ()
        written = {i for i, node in inputs if context and context.rewriter.aliases.writers(node)}

        def run(*inputs: Any) -> Any:
            if whole:
                raise _Traced
            return graph(*(x.clone() if i in written and isinstance(x, Tensor) else x for i, x in enumerate(inputs)))

        return run

    with torch.no_grad():
        try:
            whole = True
            torch_internals.run_once(function, backend, True, *args, **kwargs)
        except _Traced:
            pass
        except Exception as error:
            if not torch_internals.is_graph_break(error) and "no compiled frames" not in str(error):
                raise
            # The code after a graph break is seen only by running what comes before it.
            whole = False
            function, args, kwargs = _scratch_copy(function, args, kwargs)
            torch_internals.run_once(function, backend, False, *args, **kwargs)
    total = Report(reports[0].target if reports else options.target or "cpu")
    for report in reports:
        total._merge(report)
    total._graphs = snapshots.graphs
    if len(reports) != 1:
        total._notes.append(f"Dynamo found {len(reports)} graphs; no rewrite reaches across a graph break")
    return total


def explain(
    model: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """What `torch.compile(model, backend="dsa", options=options)` would do for these arguments, and why.

    The tensors may be real, fake or on the meta device. No weight or cache changes, and Inductor is not run.
    """
    settings = Options.parse(options)
    report = trace(model, args, kwargs, settings)
    check_required(report, settings)
    return report
