"""Run the passes without compiling or changing anything, and return the report."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from ...passes.records import RewriteRecord
from .. import torch_internals
from ..options import Options
from ..pipeline import Observer, Rewritten, check_required, rewrite
from ..verify.replay import copied, written_inputs
from .page import Snapshots
from .report import Report


class _Traced(BaseException):
    """Ends the call once its only graph is known, before anything has run."""


def _copy_what_can_be(item: Any, shared: dict[int, Any], seen: set[int]) -> Any:
    """A deep copy. What cannot be copied, such as a lock or an open file, is added to `shared` and stays itself."""
    seen.add(id(item))
    with contextlib.suppress(Exception):
        return copy.deepcopy(item, dict(shared))
    if isinstance(item, torch.Tensor):  # it has a history
        return shared.setdefault(id(item), item.detach().clone())
    if isinstance(item, tuple | list | dict):
        parts = list(item.values() if isinstance(item, dict) else item)
    else:
        parts = [item.__self__] if inspect.ismethod(item) else list(getattr(item, "__dict__", {}).values())
    for part in parts:
        if id(part) not in seen:
            _copy_what_can_be(part, shared, seen)
    with contextlib.suppress(Exception):
        return copy.deepcopy(item, dict(shared))
    return shared.setdefault(id(item), item)


def _scratch_copy(function: Callable[..., Any], *rest: Any) -> Any:
    """Copies of a model and its arguments that may be written to. They share the parameters."""
    owner = getattr(function, "__self__", function)
    shared = {id(p): p for p in owner.parameters()} if isinstance(owner, nn.Module) else {}
    return _copy_what_can_be((function, *rest), shared, set())


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    observers: Sequence[Observer] = (),
    finish: Callable[[GraphModule, Sequence[Any], Rewritten], None] | None = None,
) -> Report:
    """The report for a call. `finish` sees each graph after its passes, and may consume it.

    The call is first traced as one `whole` graph, which runs nothing. If Dynamo cannot do that, it runs on copies.
    """
    reports: list[Report] = []
    function, whole, reached = getattr(function, "_orig_mod", function), True, False

    def backend(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        nonlocal reached
        reached, snapshots = True, Snapshots()
        result = rewrite(graph, examples, options, [snapshots, *observers])
        written = written_inputs(result.context, len(examples))
        if finish:
            finish(graph, examples, result)
        if snapshots.steps:
            result.report._graphs = [{"title": f"graph {len(reports)}", "steps": snapshots.steps}]
        reports.append(result.report)

        def run(*inputs: Any) -> Any:
            if whole:
                raise _Traced
            return graph(*copied(inputs, written))

        return run

    with torch.no_grad():
        try:
            torch_internals.run_once(function, backend, True, *args, **kwargs)
        except _Traced:
            pass
        except Exception:
            if reached:
                raise
            whole = False
        if not whole:  # the code after a graph break is seen only by running what comes before it
            function, args, kwargs = _scratch_copy(function, args, kwargs)
            torch_internals.run_once(function, backend, False, *args, **kwargs)
    total = Report(reports[0].target if reports else options.target or "cpu")
    for report in reports:
        total._merge(report)
    total._rewrites = total._rewrites or [RewriteRecord(name) for name in options.rewrites]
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
