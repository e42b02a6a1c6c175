"""What a pass works with, and what it leaves on record."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..backends.choose import Chooser
from ..backends.launches import Launch
from ..graph.nodes import Declined, module_path, op_at, require, source_line, values
from ..graph.rewriter import Rewriter
from ..ops.op import Op
from ..patterns.diagnosis.near_misses import Sketch, near_misses
from ..patterns.engine.apply import Family, rewrite_all
from ..patterns.engine.pattern import Match


def is_kernel(node: Node) -> bool:
    return isinstance(node.target, Op) and not node.target.inline


class Site(NamedTuple):
    where: str
    line: str
    text: str  # what was done, or why not
    lossy: bool = False

    @staticmethod
    def at(nodes: Node | Sequence[Node], text: str, lossy: bool = False) -> "Site":
        nodes = [nodes] if isinstance(nodes, Node) else nodes
        levels = zip(*(module_path(node).split(".") for node in nodes))
        where = ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
        return Site(where, source_line(nodes[0]), text, lossy)


@dataclass
class PassRecord:
    name: str
    sites: list[Site] = field(default_factory=list)
    declined: list[Site] = field(default_factory=list)
    seconds: float = 0.0
    skipped: str | None = None


class KernelRecord(NamedTuple):
    op: str
    where: str
    line: str
    provider: str
    rejected: tuple[tuple[str, str], ...]
    lossy: bool


class WeightRecord(NamedTuple):
    where: str
    stored: str
    runs_in: str
    why: str


class Derived(NamedTuple):
    """New graph inputs that `resolve` finds or makes from other inputs on every call."""

    resolve: Callable[..., Sequence[Tensor]]
    sources: tuple[Node, ...]
    inputs: tuple[Node, ...]


@dataclass
class Context:
    rewriter: Rewriter
    chooser: Chooser
    examples: dict[Node, Any]  # the tensors that the first call passes
    quantize: str | None = None
    quantize_exclude: Sequence[str] = ()
    stochastic_rounding: bool = False
    record: PassRecord = field(default_factory=lambda: PassRecord(""))
    derived: list[Derived] = field(default_factory=list)
    kernels: list[KernelRecord] = field(default_factory=list)
    calls: list[tuple[Launch, Any]] = field(default_factory=list)  # each with its fake arguments
    weights: list[WeightRecord] = field(default_factory=list)
    settled: set[Node] = field(default_factory=set)  # the nodes that the running pass has matched or given a reason for
    reasons: dict[tuple[str, Node], tuple[PassRecord, Site]] = field(default_factory=dict)  # by pass and node
    hints: dict[Node, str] = field(default_factory=dict)  # where its patterns stopped, in case a site resembles them
    changed: bool = False  # whether anything but canonical forms was rewritten
    forms: dict[str, Node] = field(default_factory=dict)  # by respelled node, the one that a rewrite must take in
    unused_forms: Collection[str] = ()  # those that an earlier run of the passes had no use for
    unordered: Collection[Node] = ()  # the top-k calls whose order nothing read, before any rewrite

    def applied(self, nodes: Node | Sequence[Node], text: str, lossy: bool = False) -> None:
        self.record.sites.append(Site.at(nodes, text, lossy))
        self.changed |= self.record.name != "canonicalise"

    def declined(self, nodes: Node | Sequence[Node], reason: str) -> None:
        if not reason:
            return
        if (site := Site.at(nodes, reason)) not in self.record.declined:
            self.record.declined.append(site)
        if isinstance(nodes, Node):
            self.reasons[self.record.name, nodes] = self.record, site
        self.settled.update([nodes] if isinstance(nodes, Node) else nodes)

    def made_up_for(self, earlier_pass: str, node: Node) -> None:
        """What that pass declined to do for a node has now been done, so it is no near miss."""
        if (found := self.reasons.pop((earlier_pass, node), None)) and found not in self.reasons.values():
            found[0].declined.remove(found[1])

    @contextmanager
    def attempt(self, nodes: Node | Sequence[Node]) -> Iterator[None]:
        """A `Declined` inside goes on record and ends the block. An empty reason means nothing was there to do."""
        try:
            yield
        except Declined as reason:
            self.declined(nodes, str(reason))

    def apply(self, family: Family, text: str) -> None:
        for anchor, outcome in rewrite_all(self.rewriter, family):
            if isinstance(outcome, Match):
                self.applied(anchor, text)
                self.settled |= outcome.nodes
            elif outcome.is_whole or not family.sketched:
                self.declined(anchor, outcome.reason)
            else:
                self.hints[anchor] = outcome.reason

    def note_near_misses(self, sketch: Sketch, what: str) -> None:
        """After a pass's patterns: a reason for each site that resembles them and has none yet."""
        for culprit, reason, nodes in near_misses(self.rewriter.graph, sketch):
            if not nodes & self.settled:
                hint = next((hint for node, hint in self.hints.items() if node in nodes), None)
                fallback = f"this looks like {what}, in a form that no pattern has" + f": {hint}" * bool(hint)
                self.declined(culprit, reason or fallback)
                self.settled |= nodes

    def launch(self, node: Node) -> Launch:
        """A node's entry in the launch plan. Until the scheduler edits it, that is its op on the table's choice."""
        assert isinstance(node.target, Op)
        return node.target if isinstance(node.target, Launch) else self.chooser.choose(node.target, values(node.args))

    def calls_of(self, *ops: Op) -> list[Node]:
        return [node for node in self.rewriter.graph.nodes if op_at(node) in ops]

    def declares(self, node: Node, ability: str) -> bool:
        """Whether the kernel that serves a node has this field of its contract set."""
        return isinstance(node.target, Op) and bool(getattr(self.launch(node).kernel, ability, False))

    def schedule(self, node: Node, args: Sequence[Any], **changes: Any) -> None:
        """Edit a node's entry in the plan."""
        self.rewriter.retarget(node, replace(self.launch(node), **changes))
        node.args = tuple(args)

    def require_kernel(self, op: Op, *args: Any) -> None:
        """Fusing is worth it only when a kernel takes the result. A target with none at all is no news."""
        require(self.chooser.chain(op.name), "")
        objection = self.chooser.objection(op, values(args))
        require(objection is None, f"no kernel takes the fused op ({objection})")

    def derive(
        self, resolve: Callable[..., Sequence[Tensor]], sources: Sequence[Node], *like: Tensor, device: torch.device
    ) -> list[Node]:
        graph, inputs = self.rewriter.graph, []
        for tensor in like:
            with graph.inserting_after(self.rewriter.inputs[-1]):
                inputs.append(graph.placeholder(f"derived_{len(self.rewriter.inputs)}"))
            with self.rewriter.fake_mode:
                inputs[-1].meta |= {"val": torch.empty(tensor.shape, dtype=tensor.dtype, device=device), "static": True}
        self.derived.append(Derived(resolve, tuple(sources), tuple(inputs)))
        return inputs

    def drop_if_unused(self, derived: Derived) -> bool:
        if any(node.users for node in derived.inputs):
            return False
        self.derived.remove(derived)
        for node in derived.inputs:
            self.rewriter.graph.erase_node(node)
        return True
