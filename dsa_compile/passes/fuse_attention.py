"""Fold the small steps around the indexer and attention into their kernels."""

import operator
from typing import Any

from torch.fx import Node

from ..formats.caches import parse_layout
from ..graph.nodes import require, same, value
from ..ops.indexer import indexer
from ..ops.slots import cache_slots
from ..ops.storage import locate
from ..patterns.engine.concatenations import rotated
from ..patterns.engine.operand import Operand
from .context import Context


def indexer_rope(context: Context) -> None:
    """indexer(rope(q)) -> indexer(q, rotation)."""
    rewriter = context.rewriter
    for node in rewriter.calls(indexer):
        queries: Any = node.args[0]
        turned = Operand.of(queries.q)
        q, rotation = rotated(turned)
        with context.attempt(node):
            require(rotation and same(q.shape, turned.shape) and q.dtype == value(queries.q).dtype, "")
            rewriter.aliases.require_movable([turned.node], node)
            source = rewriter.emit(node, lambda q=q: q.build(rewriter.tensors))
            node.update_arg(0, queries._replace(q=source, rotation=rotation))
            rewriter.prune_from(queries.q)
            context.applied(node, "query RoPE inside the indexer")


def _same_input(a: Node, b: Node) -> bool:
    return Operand.of(a).equals(Operand.of(b))


def physical_slots(context: Context) -> None:
    """locate(indexer(...)) -> the slots that the indexer's top-k emits beside the positions.

    Picks that come from an earlier layer get a kernel of their own.
    """
    rewriter = context.rewriter
    for node in rewriter.calls(locate):
        table, requests, positions, layout = node.args
        picks: Any = positions and Operand.of(positions)
        if picks and picks.node.op == "placeholder" and len(picks.shape) == 2:
            with context.attempt(node):
                args = positions, table, requests, parse_layout(layout).page_size
                context.require_kernel(cache_slots, *args)
                context.applied(node, "a kernel locates an earlier layer's picks")
                rewriter.replace(node, rewriter.emit(node, cache_slots, *args))
        if not picks or not picks.result_of(operator.getitem) or picks.node.args[1] != 0:
            continue
        source = picks.node.args[0]
        if source.target is indexer and same(picks.shape, value(picks.node).shape):
            with context.attempt(node):
                _, cache, where, _ = source.args
                alike = _same_input(where.block_table, table) and _same_input(where.requests, requests)
                require(alike, "the indexer reads another block table")
                require(cache.layout.page_size == parse_layout(layout).page_size, "the two caches' page sizes differ")
                rewriter.aliases.require_unchanged(node.all_input_nodes, source, node)
                rewriter.replace(node, rewriter.item(source, 1))
                context.applied(source, "the top-k emits physical slots")
