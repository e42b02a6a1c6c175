"""Run independent work side by side: row computations in one launch, and the query GEMM beside the top-k."""

import operator

from torch.fx import Node

from ..backends.choose import is_decode
from ..ops.indexer import indexer
from ..ops.linear import absorb_query
from ..ops.rows import cache_write, fused_norm, row_group
from ..patterns.aliases import accessors, is_view, storages, written_by
from ..patterns.nodes import Declined, require, same, value, values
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


def _producers(node: Node) -> set[Node]:
    """The computations whose results a node reads, through any views."""
    found = set()
    for source in node.all_input_nodes:
        passes_on = is_view(source) or source.target is operator.getitem
        found |= _producers(source) if passes_on else {source} if source.op == "call_function" else set()
    return found


def _beside_indexer(context: Context, node: Node) -> None:
    """The top-k keeps a few processors busy, so the query GEMM can do all but its stores meanwhile."""
    ahead = next((other for other in reversed(context.rewriter.calls(indexer)) if other < node), None)
    require(ahead and is_decode(values(node.args[0]).shape[0]), "")
    assert ahead is not None
    require(context.choice(node).kernel and context.choice(ahead).kernel, "")
    older = all(source in _producers(ahead) for source in _producers(node))
    require(
        older and not any(map(context.rewriter.aliases.writers, node.all_input_nodes)),
        "its inputs are not the indexer's",
    )
    node.update_arg(4, context.rewriter.item(ahead, 1))
    context.applied(node, "the query GEMM runs beside the top-k")


def overlap(context: Context) -> None:
    for node in context.rewriter.calls(absorb_query):
        with context.attempt(node):
            _beside_indexer(context, node)
    groups: list[list[Node]] = []
    for node in context.rewriter.calls(cache_write, fused_norm):
        if group := next((group for group in groups[:-3:-1] if _hoist(context, node, group)), None):
            group.append(node)
        else:
            groups.append([node])
    for group in (group for group in groups if len(group) > 1):
        with context.attempt(group):
            rows = [node.args[0] for node in group]
            provider = context.chooser.choose(row_group, values(rows), strict=False).provider
            require(all(context.choice(node).provider == provider for node in group), "")
            context.require_kernel(row_group, *rows)
            results = context.rewriter.emit(group[0], row_group, *rows)
            for node in group:
                count = len(value(node))
                context.rewriter.replace(node, results[:count])
                results = results[count:]
            context.applied(group, f"{len(group)} row computations in one launch")
