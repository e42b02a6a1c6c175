"""Run independent row computations (norms and cache writes) side by side in one launch."""

import operator

from torch.fx import Node

from ..ops.rows import cache_write, fused_norm, row_group
from ..patterns.aliases import accessors, is_view, storages, written_by
from ..patterns.nodes import Declined, require, same, values
from .context import Context

MOST_ROWS = 4


def _late_views(node: Node, to: Node) -> list[Node]:
    """The views that `node` reads and that come after `to`. Declines if anything that it needs is computed there."""
    late = []
    for source in node.all_input_nodes:
        if source >= to:
            require(source is not to and (is_view(source) or source.target is operator.getitem), "")
            late += [*_late_views(source, to), source]
    return late


def _hoist(context: Context, node: Node, group: list[Node]) -> bool:
    """Move what `node` reads ahead of the group, if it can run there."""
    first = group[0]
    try:
        require(len(group) < MOST_ROWS and same(values(node.args[0]).tokens, values(first.args[0]).tokens), "")
        views = _late_views(node, first)
        context.rewriter.aliases.require_movable([node], first)
        reads = set().union(*map(storages, node.all_input_nodes))
        require(not any(storages(target) & reads for target in written_by(first)), "")
        require(not any(first <= other < node for target in written_by(node) for other in accessors(target)), "")
    except Declined:
        return False
    for view in views:
        first.prepend(view)
    return True


def overlap(context: Context) -> None:
    groups: list[list[Node]] = []
    for node in context.rewriter.calls(cache_write, fused_norm):
        if groups and _hoist(context, node, groups[-1]):
            groups[-1].append(node)
        else:
            groups.append([node])
    for group in (group for group in groups if len(group) > 1):
        with context.attempt(group):
            require(all(context.choice(node).provider == "triton" for node in group), "")
            context.require_kernel(row_group, *(node.args[0] for node in group))
            results = context.rewriter.emit(group[0], row_group, *(node.args[0] for node in group))
            for node in group:
                count = len(node.args[0].emits)  # type: ignore[union-attr]
                context.rewriter.replace(node, results[:count])
                results = results[count:]
            context.applied(group, f"{len(group)} row computations in one launch")
