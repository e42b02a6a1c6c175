"""Run independent work side by side: kernels that `group` in one launch, and an `early` one beside the top-k."""

import operator
from collections.abc import Iterable

from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode, tokens_of
from ..backends.launches import row_group
from ..graph.aliases import accessors, is_view, storages, written_by
from ..graph.nodes import Declined, arguments, op_at, require, same, value, values
from ..passes.context import PassContext

MOST_ROWS = 5


def _late_views(node: Node, to: Node) -> list[Node]:
    """The views that `node` reads and that come after `to`. Declines if anything that it needs is computed there."""
    late = []
    for source in node.all_input_nodes:
        if source >= to:
            require(
                source is not to and (is_view(source) or source.target is operator.getitem), "an input is made later"
            )
            late += [*_late_views(source, to), source]
    return late


def hoist(context: PassContext, node: Node, first: Node) -> bool:
    """Move the views that `node` reads ahead of `first`, if it can run there."""
    try:
        views = _late_views(node, first)
        context.rewriter.aliases.require_movable([node], first)
        reads = set().union(*map(storages, node.all_input_nodes))
        require(not any(storages(target) & reads for target in written_by(first)), "an input is written to")
        seen = any(first <= other < node for target in written_by(node) for other in accessors(target))
        require(not seen, "what it writes is used in between")
    except Declined:
        return False
    for view in views:
        first.prepend(view)
    return True


def producers(results: Iterable[Node]) -> set[Node]:
    """The computations whose results these are, through any views."""
    found = set()
    for source in results:
        if is_view(source) or source.target is operator.getitem:
            found |= producers(source.all_input_nodes)
        elif source.op == "call_function":
            found.add(source)
    return found


def _beside_top_k(context: PassContext, node: Node, ahead: Node) -> None:
    """The top-k keeps only a few SMs busy. What `node` reads must be complete before the scores start."""
    if not is_decode(tokens_of(values(node.args))):
        return
    require(not any(map(context.rewriter.aliases.writers, node.all_input_nodes)), "its inputs are written to")
    others = sorted(producers(node.all_input_nodes) - producers(ahead.all_input_nodes))
    can_come_first = (context.declares(other, "groups" if other > ahead else "run") for other in others)
    require(all(can_come_first), "its inputs are not the indexer's")
    for other in (other for other in others if other > ahead):
        require(hoist(context, other, ahead), "its inputs are made after the indexer")
        for moved in (other, *sorted(other.users)):
            ahead.prepend(moved)
    if waited := [other if isinstance(value(other), Tensor) else next(iter(other.users)) for other in others]:
        context.schedule(ahead, (*ahead.args, *waited), after=context.launch(ahead).after + len(waited))
    context.schedule(node, (*node.args, context.rewriter.item(ahead, 1)), after=1, early=True)
    context.applied(node, "the query GEMM runs beside the top-k")


def _group(context: PassContext, group: list[Node]) -> None:
    rows = [arguments(node)["row"] for node in group]
    context.require_kernel(row_group, *rows)
    launch = context.chooser.choose(row_group, values(rows))
    summing = any(op_at(node) is not node.target for node in group)
    require(launch.kernel and (launch.kernel.sums or not summing), f"{launch.provider} cannot add partial sums")
    results = context.rewriter.emit(group[0], launch, *rows)
    for node in group:
        count = len(value(node))
        context.rewriter.replace(node, results[:count])
        results = results[count:]
    context.applied(group, f"{len(group)} row computations in one launch")


def _joins(context: PassContext, node: Node, group: list[Node]) -> bool:
    alike = same(*(values(arguments(member)["row"]).x.shape[0] for member in (node, group[0])))
    return len(group) < MOST_ROWS and alike and hoist(context, node, group[0])


def overlap(context: PassContext) -> None:
    ahead = None
    for node in list(context.rewriter.graph.nodes):
        if context.declares(node, "selects"):
            ahead = node
        elif ahead and context.declares(node, "early"):
            with context.attempt(node):
                _beside_top_k(context, node, ahead)
    groups: list[list[Node]] = []
    for node in [node for node in context.rewriter.graph.nodes if context.declares(node, "groups")]:
        if group := next((group for group in groups[:-3:-1] if _joins(context, node, group)), None):
            group.append(node)
        else:
            groups.append([node])
    for group in (group for group in groups if len(group) > 1):
        with context.attempt(group):
            _group(context, group)
