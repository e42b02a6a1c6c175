"""Fold the small steps on both sides of the indexer into its kernels."""

from torch.fx import Node

from ..formats.caches import parse_layout
from ..graph.nodes import arguments, call_of, index_of, require, same, value
from ..ops.block_indexer import block_indexer
from ..ops.indexer import indexer
from ..ops.paged_scores import paged_index_scores
from ..ops.slots import cache_slots, group_slots
from ..ops.storage import locate, locate_groups
from ..patterns.engine.concatenations import rotated
from ..patterns.engine.operand import Operand
from .context import PassContext

PICKS, SLOTS = range(2)  # the results of `indexer`


def _take_in_rope(context: PassContext, node: Node) -> None:
    rewriter, queries = context.rewriter, arguments(node)["queries"]
    turned = Operand.of(queries.q)
    q, rotation = rotated(turned)
    if not (rotation and same(q.shape, turned.shape) and q.dtype == value(queries.q).dtype):
        return
    rewriter.aliases.require_movable([turned.node], node)
    unturned = rewriter.emit(node, lambda: q.build(rewriter.tensors))
    rewriter.update(node, queries=queries._replace(q=unturned, rotation=rotation))
    context.applied(node, "query RoPE inside the indexer")


def indexer_rope(context: PassContext) -> None:
    """indexer(rope(q)) -> indexer(q, rotation)."""
    context.try_each(context.rewriter.calls(indexer, block_indexer, paged_index_scores), _take_in_rope)


def _same_values(a: Node, b: Node) -> bool:
    return Operand.of(a).equals(Operand.of(b))


def _locate_picks(context: PassContext, node: Node) -> None:
    rewriter, given = context.rewriter, arguments(node)
    if given["positions"] is None:
        return
    picks, page_size = Operand.of(given["positions"]), parse_layout(given["layout"]).page_size
    if picks.node.op == "placeholder" and len(picks.shape) == 2:
        args = given["positions"], given["block_table"], given["requests"], page_size
        context.require_kernel(cache_slots, *args)
        context.applied(node, "a kernel locates an earlier layer's picks")
        rewriter.rebuild(node, cache_slots, *args)
        return
    source = call_of(picks.node)
    if source.target not in (indexer, block_indexer) or index_of(picks.node) != PICKS:
        return
    if not (picks.is_whole and same(picks.shape, value(picks.node).shape)):
        return
    cache, seen = arguments(source)["cache"], arguments(source)["context"]
    alike = _same_values(seen.block_table, given["block_table"]) and _same_values(seen.requests, given["requests"])
    require(alike, "the indexer reads another block table")
    require(cache.layout.page_size == page_size, "the two caches' page sizes differ")
    rewriter.aliases.require_unchanged(node.all_input_nodes, source, node)
    rewriter.replace(node, rewriter.item(source, SLOTS))
    context.applied(source, "the top-k emits physical slots")


def _locate_groups(context: PassContext, node: Node) -> None:
    given = arguments(node)
    names = "picks", "newest", "size", "block_table", "requests"
    args = *(given[name] for name in names), parse_layout(given["layout"]).page_size
    context.require_kernel(group_slots, *args)
    context.applied(node, "a kernel locates the rows of the picked groups")
    context.rewriter.rebuild(node, group_slots, *args)


def physical_slots(context: PassContext) -> None:
    """locate(indexer(...)) -> the slots that the indexer's top-k emits beside the positions.

    Picks that come from an earlier layer, or that stand for groups of rows, get a kernel of their own.
    """
    context.try_each(context.rewriter.calls(locate), _locate_picks)
    context.try_each(context.rewriter.calls(locate_groups), _locate_groups)
