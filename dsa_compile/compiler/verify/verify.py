"""Find the first pass, and the node, at which a rewritten graph parts from eager."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...backends.checks.check import fault
from ...backends.launches import split_linear
from ...backends.targets import target_of
from ...formats.errors import DsaError
from ...graph.nodes import leaves, module_path, op_at, source_line
from ...ops.block_indexer import block_indexer
from ...ops.indexer import indexer
from ...passes.context import PassContext
from ..emit import emit
from ..options import Options
from ..pipeline import Rewritten, device_of
from ..report.explain import trace
from ..report.listing import line_of, listing
from ..report.report import Report
from ..torch_internals import is_fake
from .differences import FLOAT32, FP4, FP8, HALF, differs, error, input_differs
from .inductor_check import InductorCheck
from .replay import Replay, maker, replay


@dataclass
class Verification:
    """The result of `verify`. `failed_pass` may also be "inductor". `ties` lists choices that only rounding changed."""

    report: Report
    failed_pass: str | None = None
    node: str | None = None
    reason: str | None = None
    ties: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.failed_pass is None

    def __str__(self) -> str:
        verdict = "every pass agrees with eager" if self.ok else f"{self.failed_pass}: {self.reason}"
        where = [f"  at {self.node}"] if self.node else []
        ties = [f"  tie: {tie}" for tie in self.ties]
        return "\n".join([verdict, *where, *ties])


def _ranking(node: Node, before: Replay) -> Node | None:
    """The top-k that made an earlier node's integers, past masks and casts."""
    pending = [node]
    while pending:
        current = pending.pop(0)
        if current.target is torch.ops.aten.topk.default:
            return current
        result = before.results.get(current)
        pending += before.sources.get(current, []) if result is None or not result.is_floating_point() else []
    return None


def _only_ties(got: Tensor, want: Tensor, scores: Tensor, tolerance: float) -> Tensor | None:
    """The rows whose sets differ, or None if some difference is more than a tie at the cut."""
    got, want = (t.long().reshape(-1, t.shape[-1]) for t in (got, want))
    if scores.numel() != len(got) * scores.shape[-1] or got.max() >= scores.shape[-1]:
        return None
    scores = scores.reshape(len(got), -1).double()
    mine, theirs = (torch.zeros_like(scores).scatter_add(1, t.clamp_min(0), (t >= 0).double()) for t in (got, want))
    cut = scores.masked_fill(theirs == 0, torch.inf).amin(1, keepdim=True)
    size = scores.where(scores.abs() < 1e29, 0).abs().amax(1, keepdim=True)
    close = (scores == cut) | ((scores - cut).abs() <= tolerance * size)
    valid = mine.max() <= 1 and mine.sum(1).equal(theirs.sum(1)) and (close | (mine == theirs)).all()
    return (mine != theirs).any(1) if valid else None


def _require_real(examples: Iterable[Any]) -> None:
    if any(x.is_meta or is_fake(x) for x in examples if isinstance(x, Tensor)):
        raise DsaError("verify runs the graph, so it needs real tensors; explain takes meta and fake ones")


class _Checker:
    traced: Callable[..., Any]  # the graph as the first pass got it

    def __init__(self, result: Verification, options: Options) -> None:
        self.result, self.options, self.text = result, options, ""
        self.before: Replay | None = None

    def fail(self, name: str, node: Node | None, reason: str) -> None:
        if self.result.ok:
            where = node and ", ".join(filter(None, (module_path(node), source_line(node))))
            self.result.failed_pass, self.result.reason = name, reason
            self.result.node = node and (f"{line_of(node)} ({where})" if where else line_of(node))

    def compare(self, name: str, now: Replay, before: Replay, context: PassContext, tolerance: float) -> None:
        swapped: dict[Node, Tensor] = {}  # for an op that selects, the rows in which it chose otherwise
        faults: dict[Node, str] = {}
        for node, got, twin in sorted(now.pairs, key=lambda pair: pair[1].is_floating_point()):
            want = before.results[twin]
            if op_at(maker(node)) is split_linear and got.ndim > want.ndim:
                got, want = got.sum(0).to(want.dtype), before.own_views.get(twin, want)
            if (got.shape, got.dtype) != (want.shape, want.dtype):
                faults[node] = f"the result is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
            elif got.is_floating_point() or got.is_complex():
                if (rows := swapped.get(maker(node))) is not None:
                    got, want = (t.reshape(len(rows), -1)[~rows].sort().values for t in (got, want))
                if differs(got, want, tolerance):
                    faults[node] = f"a row differs from eager's by {error(got, want):.2g} of its length"
            elif op_at(maker(node)) in (indexer, block_indexer) and maker(node) in before.sources:
                # Its slots follow its own picks, which a tie may have set apart from the ones passed on.
                picks = next(n for n, sources in before.sources.items() if sources == [maker(node)])
                own, passed = (r[picks].sort().values for r in (before.results, before.passed_on))
                if (got.view_as(own).sort().values != want.view_as(own).sort().values)[(own == passed).all(1)].any():
                    faults[node] = "the top-k sets differ"
            elif error(got, want):
                ranking = _ranking(twin, before)
                scores = ranking and before.passed_on.get(before.sources[ranking][0])
                if scores is None or (rows := _only_ties(got, want, scores, tolerance / 3)) is None:
                    faults[node] = "the top-k sets differ by more than a tie" if ranking else "the integers differ"
                    continue
                swapped[maker(node)] = rows
                if rows.any():
                    self.result.ties.append(f"{name}: {int(rows.sum())} rows of {node.name}")
        if faults:
            self.fail(name, maker(min(faults)), faults[min(faults)])
        for cache, want in before.written.items():
            got = now.written.get(cache, context.examples[cache])
            if input_differs(context, cache, got, want, tolerance):
                writer = min(context.rewriter.aliases.writers(cache), default=None)
                self.fail(name, writer, f"{cache.meta['name']} holds other values than after eager")
        for cache in now.written.keys() - before.written.keys():
            if error(now.written[cache], context.examples[cache]):
                self.fail(name, context.rewriter.aliases.writers(cache)[0], f"eager leaves {cache.meta['name']} alone")

    def __call__(self, name: str, module: GraphModule, context: PassContext) -> None:
        examples, text = leaves(list(context.examples.values()), Tensor), listing(module.graph)
        _require_real(examples)
        if name == "input":
            self.traced = emit(module)
        if not self.result.ok or (text == self.text and name not in ("input", "lower")):
            return
        here = context.chooser.base == target_of(device_of(examples))

        def check_kernel(node: Node, args: Any) -> None:
            launch: Any = node.target
            if name == "lower" and here and launch.kernel and (found := fault(launch, args)):
                self.fail(name, node, f"the {launch.provider} kernel differs from its reference: {found}")

        before = None if name == "input" else self.before
        try:
            now = replay(module, context, before, check_kernel)
        except Exception as failure:
            if before is None:
                raise
            self.fail(name, None, f"its graph does not run: {failure!r}")
            return
        if before:
            halves = any(x.is_floating_point() and x.itemsize == 2 for x in (*examples, *now.results.values()))
            lossy = any(site.lossy for site in context.record.sites)
            coarse = FP4 if context.quantize == "mxfp4" and name in ("quantize_weights", "quantize_heads") else FP8
            self.compare(name, now, before, context, coarse if lossy else HALF if halves else FLOAT32)
        self.before, self.text = now, text

    def finish(self, graph: GraphModule, examples: Sequence[Any], rewritten: Rewritten) -> None:
        """The passes have been held to our own trace of the graph. That and Inductor's code are left to check."""
        _require_real(examples)
        self.before, here = None, target_of(device_of(examples))
        for name, note in rewritten.report._crashes.items():
            self.fail(name, None, note)
        if not self.result.ok:
            return
        check = InductorCheck(graph, examples, rewritten)
        changed = rewritten.context and rewritten.context.changed
        if changed and (reason := check.difference(check.run(self.traced), check.run(graph))):
            self.fail("trace", None, f"as ATen ops, before any pass, {reason}")
        elif self.options.chooser(here, here).base != here:
            rewritten.report._notes.append("the inputs are not on the target, so Inductor's code is not checked")
        elif (finding := check.inductor(self.options)) and finding.is_tie:
            self.result.ties.append(f"inductor: {finding.reason}")
        elif finding:
            self.fail("inductor", finding.node, f"in Inductor's code, {finding.reason}")


def verify(
    model: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Verification:
    """Run the graph after each pass, each chosen kernel, and Inductor's code, against eager.

    The model and its caches do not change.
    """
    settings = Options.parse(options)
    checker = _Checker(Verification(Report(settings.target or "cpu")), settings)
    checker.result.report = trace(model, args, kwargs, settings, [checker], checker.finish)
    return checker.result
