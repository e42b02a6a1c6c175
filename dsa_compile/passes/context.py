"""What a rewrite works with: the graph, the target's kernels, the options, and the record so far."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..backends.choose import Chooser
from ..backends.launches import Launch
from ..graph.nodes import Declined, NoKernel, op_at, require, values
from ..graph.rewriter import Rewriter
from ..ops.op import Op
from ..patterns.diagnosis.near_misses import LookAlike, near_misses
from ..patterns.engine.apply import Family, rewrite_all
from ..patterns.engine.pattern import Match
from .records import KernelRecord, RewriteRecord, Site, WeightRecord


def is_kernel(node: Node) -> bool:
    """Whether a node is a semantic op that stays one call, whoever serves it."""
    return isinstance(node.target, Op) and not node.target.inline


class Derived(NamedTuple):
    """New graph inputs that `resolve` finds or makes from other inputs on every call."""

    resolve: Callable[..., Sequence[Tensor]]
    sources: tuple[Node, ...]
    inputs: tuple[Node, ...]


@dataclass
class PassContext:
    rewriter: Rewriter
    chooser: Chooser
    examples: dict[Node, Any]  # the tensors that the first call passes
    quantize: str | None = None
    quantize_exclude: Sequence[str] = ()
    stochastic_rounding: bool = False

    # What the rewrites produce beside the graph.
    changed: bool = False  # whether anything but canonical forms was rewritten
    derived: list[Derived] = field(default_factory=list)
    kernels: list[KernelRecord] = field(default_factory=list)
    calls: list[tuple[Launch, Any]] = field(default_factory=list)  # each with its fake arguments
    weights: list[WeightRecord] = field(default_factory=list)
    reasons: dict[tuple[str, Node], tuple[RewriteRecord, Site]] = field(default_factory=dict)  # by rewrite and node

    # The running rewrite's own.
    record: RewriteRecord = field(default_factory=lambda: RewriteRecord(""))
    settled: set[Node] = field(default_factory=set)  # the nodes that it has matched or given a reason for
    hints: dict[Node, str] = field(default_factory=dict)  # where its patterns stopped, in case a site resembles them

    # What `canonicalise` has learned.
    forms: dict[str, Node] = field(default_factory=dict)  # by respelled node, the one that a rewrite must take in
    unused_forms: Collection[str] = ()  # those that an earlier run of the passes had no use for
    unordered: Collection[Node] = ()  # the top-k calls whose order nothing read, before any rewrite

    def start(self, record: RewriteRecord) -> None:
        self.record, self.settled, self.hints = record, set(), {}

    def applied(self, nodes: Node | Sequence[Node], text: str, lossy: bool = False) -> None:
        self.record.sites.append(Site.at(nodes, text, lossy))
        self.changed |= self.record.name != "canonicalise"

    def declined(self, nodes: Node | Sequence[Node], reason: str) -> None:
        if (site := Site.at(nodes, reason)) not in self.record.declined:
            self.record.declined.append(site)
        if isinstance(nodes, Node):
            self.reasons[self.record.name, nodes] = self.record, site
        self.settled.update([nodes] if isinstance(nodes, Node) else nodes)

    def made_up_for(self, earlier_rewrite: str, node: Node) -> None:
        """What that rewrite declined to do for a node has now been done, so it is no near miss."""
        found = self.reasons.pop((earlier_rewrite, node), None)
        if found and found not in self.reasons.values():
            record, site = found
            record.declined.remove(site)

    def made_up_for_matches(self, earlier_rewrite: str) -> None:
        """The same for every node that the running rewrite's patterns have replaced."""
        for node in self.settled:
            if node._erased:
                self.made_up_for(earlier_rewrite, node)

    @contextmanager
    def attempt(self, nodes: Node | Sequence[Node]) -> Iterator[None]:
        """A `Declined` inside ends the block, and its reason goes on record for these nodes."""
        try:
            yield
        except NoKernel:
            pass
        except Declined as reason:
            self.declined(nodes, str(reason))

    def try_each(self, nodes: Iterable[Node], rewrite: Callable[["PassContext", Node], None]) -> None:
        """Attempt a rewrite at each node that is still in the graph by then."""
        for node in list(nodes):
            if not node._erased:
                with self.attempt(node):
                    rewrite(self, node)

    def apply(self, family: Family, text: str) -> None:
        """Replace every match of a family's templates. `text` describes one in the report."""
        for anchor, outcome in rewrite_all(self.rewriter, family):
            if isinstance(outcome, Match):
                self.applied(anchor, text)
                self.settled |= outcome.nodes
            elif outcome.is_whole or not family.diagnosed:
                self.declined(anchor, str(outcome.reason))
            else:
                self.hints[anchor] = str(outcome.reason)

    def note_near_misses(self, look_alike: LookAlike, what: str) -> None:
        """After a rewrite's patterns: a reason for each site that resembles them and has none yet."""
        for culprit, reason, nodes in near_misses(self.rewriter.graph, look_alike):
            if nodes & self.settled:
                continue
            if reason is None:
                reason = f"this looks like {what}, in a form that no pattern has"
                if hint := next((hint for node, hint in self.hints.items() if node in nodes), None):
                    reason += f": {hint}"
            self.declined(culprit, reason)
            self.settled |= nodes

    def launch(self, node: Node) -> Launch:
        """A node's entry in the launch plan. Until the scheduler edits it, that is its op on the table's choice."""
        assert isinstance(node.target, Op)
        return node.target if isinstance(node.target, Launch) else self.chooser.choose(node.target, values(node.args))

    def calls_of(self, *ops: Op) -> list[Node]:
        """The calls of these ops, also those that are already in the launch plan."""
        return [node for node in self.rewriter.graph.nodes if op_at(node) in ops]

    def declares(self, node: Node, ability: str) -> bool:
        """Whether the kernel that serves a node has this field of its contract set."""
        return isinstance(node.target, Op) and bool(getattr(self.launch(node).kernel, ability, False))

    def schedule(self, node: Node, args: Sequence[Any], **changes: Any) -> None:
        """Edit a node's entry in the plan."""
        self.rewriter.retarget(node, replace(self.launch(node), **changes))
        node.args = tuple(args)

    def has_kernel(self, op: Op) -> bool:
        """Whether the target has any kernel for an op, whatever the arguments."""
        return bool(self.chooser.chain(op.name))

    def require_kernel(self, op: Op, *args: Any) -> None:
        """Fusing is worth it only when a kernel takes the result."""
        if not self.has_kernel(op):
            raise NoKernel(f"{self.chooser.target} has no kernel for {op.name}")
        objection = self.chooser.objection(op, values(args))
        require(objection is None, f"no kernel takes the fused op ({objection})")

    def derive(
        self, resolve: Callable[..., Sequence[Tensor]], sources: Sequence[Node], *like: Tensor, device: torch.device
    ) -> list[Node]:
        """Add graph inputs shaped `like` these, which `resolve` gives from the `sources` on every call."""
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
