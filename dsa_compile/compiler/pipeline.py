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

from ..backends.table import TABLE
from ..backends.targets import default_device, target_of
from ..formats.errors import DsaError
from ..passes.context import Context, PassRecord
from ..patterns.rewriter import Rewriter
from . import torch_internals
from .listing import listing
from .options import Options
from .report import Report

logger = logging.getLogger("dsa_compile")
Observer = Callable[[str, GraphModule, Context], None]  # called with "input", then with each pass's name


class Rewritten(NamedTuple):
    module: GraphModule | None  # None when the passes were skipped
    context: Context | None
    report: Report


class PassCrashed(RuntimeError):
    def __init__(self, name: str, error: str, graph: str) -> None:
        with tempfile.NamedTemporaryFile("w", prefix="dsa_graph_", suffix=".txt", delete=False) as file:
            file.write(graph)
        hint = f"options={{'disable': ['{name}']}} skips it"
        super().__init__(f"the pass {name} crashed with {error}. The graph that it was given is in {file.name}; {hint}")
        self.name = name


def device_of(examples: Sequence[Any]) -> torch.device:
    devices = [x.device for x in examples if isinstance(x, Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class Dump:
    """Writes each pass's graph and diff to a new folder under `dump_dir`."""

    def __init__(self, root: Path) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
            self.folder = next(f for f in (root / f"graph_{i}" for i in itertools.count()) if not f.exists())
            self.folder.mkdir(exist_ok=True)
        except OSError as error:
            raise DsaError(f"cannot write to dump_dir {root}: {error.strerror}") from None
        self.steps, self.previous = itertools.count(), ""

    def __call__(self, name: str, module: GraphModule, context: Context) -> None:
        text, stem = listing(module.graph), f"{next(self.steps):02}_{name}"
        (self.folder / f"{stem}.txt").write_text(text)
        if self.previous and text != self.previous:
            changes = difflib.unified_diff(self.previous.splitlines(True), text.splitlines(True), "before", name, n=1)
            (self.folder / f"{stem}.diff").write_text("".join(changes))
        self.previous = text

    def finish(self, report: Report) -> None:
        (self.folder / "report.txt").write_text(f"{report}\n")
        (self.folder / "report.json").write_text(json.dumps(report.to_dict(), indent=1))


def _trace(name: str, module: GraphModule, context: Context) -> None:
    if name == "input" or context.record.sites or name == "lower":
        torch_internals.log_graph(f"dsa_{name}", lambda: listing(module.graph))


def _run(
    context: Context,
    module: GraphModule,
    options: Options,
    report: Report,
    observers: Sequence[Observer],
    given: Callable[[str], str],
) -> None:
    for observe in observers:
        observe("input", module, context)
    for name, step in options.passes.items():
        context.record = PassRecord(name, skipped="disabled" if name in options.disable else None)
        report._passes.append(context.record)
        if context.record.skipped:
            continue
        start = time.perf_counter()
        try:
            step(context)
            context.rewriter.prune()
        except Exception as error:
            if isinstance(error, DsaError) or torch_internals.is_dynamos(error):
                raise
            raise PassCrashed(name, repr(error), given(name)) from error
        context.record.seconds = time.perf_counter() - start
        for observe in observers:
            observe(name, module, context)


def rewrite(
    graph: GraphModule,
    examples: Sequence[Any],
    options: Options,
    observers: Sequence[Observer] = (),
    dropped: Mapping[tuple[str, str], str] | None = None,
) -> Rewritten:
    chooser = options.chooser(target_of(device_of(examples)), target_of(default_device()))
    chooser = dataclasses.replace(chooser, dropped=dict(dropped or {}))
    report = Report(chooser.target)
    if not chooser.here:
        report._notes.append(f"{chooser.target} is not this machine: every vendor library counts as installed")
    elif chooser.base not in TABLE:
        report._notes.append(f"the kernel table has no row for {chooser.base}: every op runs on its reference")
    if torch_internals.needs_gradients(graph):
        why = "gradients are needed, and the rewrites are for inference: call the model under torch.no_grad()"
        logger.warning("dsa: no pass runs, because %s", why)
        report._passes += [PassRecord(name, skipped=why) for name in options.passes]
        return Rewritten(None, None, report)

    def start() -> tuple[Context, GraphModule]:
        module, fake_mode = torch_internals.to_aten(graph, examples)
        rewriter = Rewriter(module.graph, fake_mode)
        settings = options.quantize, options.quantize_exclude
        return Context(rewriter, chooser, dict(zip(rewriter.inputs, examples)), *settings), module

    def given(failed: str) -> str:
        """Copying the graph before every pass would slow every compile down, so after a crash we run up to it again."""
        again, module = start()
        for name in itertools.takewhile(lambda name: name != failed, options.passes):
            if name not in options.disable:
                options.passes[name](again)
                again.rewriter.prune()
        return listing(module.graph)

    (context, module), dump = start(), Dump(Path(options.dump_dir)) if options.dump_dir else None
    with torch.no_grad():
        _run(context, module, options, report, [_trace, *observers, *filter(None, [dump])], given)
    report._kernels, report._weights = context.kernels, context.weights
    if dump:
        dump.finish(report)
    logger.info("%s", report)
    return Rewritten(module, context, report)


def check_required(report: Report, options: Options) -> None:
    records = {record.name: record for record in report._passes}
    for name in options.require:
        record = records.get(name, PassRecord(name))
        if not record.sites:
            reasons = [f"{site.where or 'top'}: {site.text}" for site in record.declined]
            why = record.skipped or "; ".join(reasons[:5]) or "nothing in the graph resembles its pattern"
            raise DsaError(f"the required pass {name} rewrote nothing: {why}")
