"""Run the passes on one graph. They hold no debugging code: observers see the graph after each."""

import dataclasses
import difflib
import itertools
import json
import logging
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..backends.choose import Chooser
from ..backends.codegen import triton_source
from ..backends.registry import TABLE
from ..backends.targets import default_device, target_of
from ..formats.errors import DsaError
from ..graph.nodes import Declined, Region, source_line
from ..graph.rewriter import Rewriter
from ..ops.formula import formulas_in
from ..passes.context import PassContext
from ..passes.records import RewriteRecord
from . import regions, torch_internals
from .options import Options
from .order import ESSENTIAL
from .report import inventory
from .report.listing import listing
from .report.report import Report
from .retrace import to_aten

logger = logging.getLogger("dsa_compile")
# Called with "input", then with each rewrite's name. "input" comes again if the passes start over.
Observer = Callable[[str, GraphModule, PassContext], None]


class Rewritten(NamedTuple):
    module: GraphModule | None  # None when the passes were skipped
    context: PassContext | None
    report: Report


@dataclasses.dataclass
class _Setbacks:
    """What earlier runs of the passes on this graph have shown."""

    crashed: dict[str, str] = dataclasses.field(default_factory=dict)  # each pass with its error
    unused_forms: set[str] = dataclasses.field(default_factory=set)
    data_dependent: bool = False  # whether such sizes are kept from the passes


class _PassRaised(Exception):
    pass


def must_propagate(error: Exception) -> bool:
    """The user's mistakes and Dynamo's own signals. After any other error the graph still compiles."""
    return isinstance(torch_internals.root_cause(error), DsaError) or torch_internals.is_dynamos(error)


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    return first_line if isinstance(error, Declined) else f"{type(error).__name__}: {first_line}"


def device_of(examples: Sequence[Any]) -> torch.device:
    devices = [x.device for x in examples if isinstance(x, Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class Dump:
    """Writes each rewrite's graph and diff to a new folder under `dump_dir`."""

    def __init__(self, root: Path) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
            self.folder = next(f for f in (root / f"graph_{i}" for i in itertools.count()) if not f.exists())
            self.folder.mkdir(exist_ok=True)
        except OSError as error:
            raise DsaError(f"cannot write to dump_dir {root}: {error.strerror}") from None
        self.steps, self.previous = itertools.count(), ""

    def __call__(self, name: str, module: GraphModule, context: PassContext) -> None:
        if name == "input":
            self.steps, self.previous = itertools.count(), ""
            for file in self.folder.glob("[0-9][0-9]_*"):
                file.unlink()
        text, stem = listing(module.graph), f"{next(self.steps):02}_{name}"
        (self.folder / f"{stem}.txt").write_text(text)
        if self.previous and text != self.previous:
            changes = difflib.unified_diff(self.previous.splitlines(True), text.splitlines(True), "before", name, n=1)
            (self.folder / f"{stem}.diff").write_text("".join(changes))
        self.previous = text

    def finish(self, module: GraphModule | None, report: Report) -> None:
        if formulas := dict.fromkeys(formulas_in([node.args for node in module.graph.nodes]) if module else ()):
            sources = (f"# {' + '.join(formula.ops)}\n{triton_source(formula)}" for formula in formulas)
            (self.folder / "generated.py").write_text("\n\n".join(sources))
        (self.folder / "report.txt").write_text(f"{report}\n")
        (self.folder / "report.json").write_text(json.dumps(report.to_dict(), indent=1))


def _trace(name: str, module: GraphModule, context: PassContext) -> None:
    if name == "input" or context.record.sites or name == "lower":
        torch_internals.log_graph(f"dsa_{name}", lambda: listing(module.graph))


def _crash_note(name: str, error: str, module: GraphModule) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="dsa_graph_", suffix=".txt", delete=False) as file:
        file.write(listing(module.graph))
    outcome = "the whole graph goes to Inductor" if name in ESSENTIAL else "the other passes run without it"
    return f"the pass {name} crashed with {error}. The graph that it was given is in {file.name}; {outcome}"


def _run(
    module: GraphModule,
    context: PassContext,
    options: Options,
    report: Report,
    observers: Sequence[Observer],
    crashed: Mapping[str, str],
) -> bool:
    """Whether the passes ran to the end. Copying the graph before each would slow every compile down, so a crash is
    written up in the next run, when that reaches the pass.
    """
    for observe in observers:
        observe("input", module, context)
    for name, step in options.rewrites.items():
        context.start(RewriteRecord(name, skipped="disabled" if name in options.disabled else None))
        report._rewrites.append(context.record)
        if name in crashed:
            context.record.skipped = f"it crashed with {crashed[name]}"
            report._crashes[name] = _crash_note(name, crashed[name], module)
            report._fall_back(report._crashes[name])
            if name in ESSENTIAL:
                return False
        if context.record.skipped:
            continue
        start = time.perf_counter()
        try:
            step(context)
            context.rewriter.prune()
        except Exception as error:
            if must_propagate(error):
                raise
            logger.debug("the pass %s crashed", name, exc_info=True)
            raise _PassRaised(name, describe(error)) from error
        context.record.seconds = time.perf_counter() - start
        for observe in observers:
            observe(name, module, context)
    return True


def _new_report(chooser: Chooser) -> Report:
    report = Report(chooser.target)
    if not chooser.here:
        report._notes.append(f"{chooser.target} is not this machine: every vendor library counts as installed")
    elif chooser.base not in TABLE:
        report._notes.append(f"the kernel table has no row for {chooser.base}: every op runs on its reference")
    return report


def _skipped(report: Report, graph: GraphModule, options: Options, why: str) -> Rewritten:
    if not report._crashes:
        report._fall_back(f"no pass runs, because {why}")
    report._rewrites = [RewriteRecord(name, skipped=why) for name in options.rewrites]
    report._left = inventory.all_of(graph.graph)
    return Rewritten(None, None, report)


def _note_regions(module: GraphModule, report: Report) -> None:
    for node in module.graph.nodes:
        if isinstance(node.target, Region) and node.target.reason:
            place = f" ({line})" if (line := source_line(node)) else ""
            report._fall_back(f"Inductor gets the code around {node.target.reason} as it is{place}")


def _attempt(
    graph: GraphModule,
    examples: Sequence[Any],
    options: Options,
    chooser: Chooser,
    observers: Sequence[Observer],
    setbacks: _Setbacks,
) -> Rewritten | None:
    """One run of the passes. None asks for another, after adding to `setbacks`."""
    report = _new_report(chooser)

    def blame_data_dependent_sizes() -> bool:
        """Most passes can live with them, so they are set apart only once something has failed."""
        first = not setbacks.data_dependent and regions.has_data_dependent_sizes(graph.graph)
        setbacks.data_dependent = True
        return first

    try:
        module, fake_mode = to_aten(graph, examples, regions.partition(graph, setbacks.data_dependent))
        rewriter = Rewriter(module.graph, fake_mode)
    except Exception as error:
        if must_propagate(error):
            raise
        logger.debug("the graph cannot be traced", exc_info=True)
        why = describe(error) if isinstance(error, Declined) else f"tracing the graph raised {describe(error)}"
        return None if blame_data_dependent_sizes() else _skipped(report, graph, options, why)
    _note_regions(module, report)
    settings = options.quantize, options.quantize_exclude, options.stochastic_rounding
    context = PassContext(rewriter, chooser, dict(zip(rewriter.inputs, examples)), *settings)
    context.unused_forms = set(setbacks.unused_forms)
    try:
        with torch.no_grad():
            if not _run(module, context, options, report, observers, setbacks.crashed):
                return _skipped(report, graph, options, report._rewrites[-1].name + " crashed")
    except _PassRaised as crash:
        if not blame_data_dependent_sizes():
            setbacks.crashed.update([crash.args])
        return None
    if unused := {name for name, node in context.forms.items() if not node._erased}:
        setbacks.unused_forms |= unused
        return None
    report._kernels, report._weights = context.kernels, context.weights
    report._collectives = inventory.collectives(module.graph)
    report._unfused = inventory.unfused(module.graph)
    report._launches = inventory.launches(module.graph, chooser.base)
    report._left = inventory.left_to_inductor(module.graph)
    if not context.changed:  # Inductor gets Dynamo's graph, and none of the canonical forms
        for record in report._rewrites:
            record.sites.clear()
    return Rewritten(module, context, report)


def _checked(result: Rewritten, options: Options) -> Rewritten:
    if options.batch_invariant and result.report._fallbacks:
        raise DsaError(f"batch_invariant cannot be kept, since {result.report._fallbacks[0]}")
    return result


def rewrite(
    graph: GraphModule,
    examples: Sequence[Any],
    options: Options,
    observers: Sequence[Observer] = (),
    dropped: Mapping[tuple[str, str], str] | None = None,
) -> Rewritten:
    chooser = options.chooser(target_of(device_of(examples)), target_of(default_device()))
    chooser = dataclasses.replace(chooser, dropped=dict(dropped or {}))
    if torch_internals.needs_gradients(graph):
        why = "gradients are needed, and the rewrites are for inference: call the model under torch.no_grad()"
        return _checked(_skipped(_new_report(chooser), graph, options, why), options)
    dump = Dump(Path(options.dump_dir)) if options.dump_dir else None
    observers, setbacks, result = [_trace, *observers, *filter(None, [dump])], _Setbacks(), None
    while result is None:
        result = _attempt(graph, examples, options, chooser, observers, setbacks)
    if dump:
        dump.finish(result.module, result.report)
    logger.info("%s", result.report)
    return _checked(result, options)


def _place(work: inventory.Unfused) -> str:
    return ", ".join(filter(None, (work.where, work.line))) or "top"


def check_required(report: Report, options: Options) -> None:
    """Each required rewrite must take a site, and leave no work of its kind."""
    if options.require and report._crashes:
        raise DsaError(f"require is set, and {next(iter(report._crashes.values())).rpartition(';')[0]}")
    records = {record.name: record for record in report._rewrites}
    for name in options.require:
        record = records.get(name, RewriteRecord(name))
        left = [work for work in report._unfused if name in work.passes]
        if not record.sites:
            reasons = [f"{site.where or 'top'}: {site.text}" for site in record.declined] + report._fallbacks
            reasons += [f"{_place(work)}: {work}" for work in left]
            why = record.skipped or "; ".join(reasons[:5]) or "nothing in the graph resembles its pattern"
            raise DsaError(f"the required pass {name} rewrote nothing: {why}")
        if left:
            reason = next((f"; {site.text}" for site in record.declined if site.where == left[0].where), "")
            raise DsaError(f"the required pass {name} left a site ({_place(left[0])}): {left[0]}{reason}")
