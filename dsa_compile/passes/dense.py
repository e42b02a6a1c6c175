"""Attention over whole contexts, whose work must follow each one's length and not the block table's width."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..graph.nodes import require, value
from ..ops import dense
from ..ops.attention import sparse_mla
from ..ops.indexer import Context as Where
from ..ops.linear import absorb_query, project_values
from ..patterns.attention.dense import causal_slots
from .context import Context


def _raise(context: Context, node: Node) -> None:
    rewriter = context.rewriter
    q, selected, scale = list[Any](node.args)
    match = causal_slots(selected.slots, selected.cache.layout.page_size)
    require(selected.tail is None and selected.bias is None, "dense attention takes one cache and no bias")
    rewriter.aliases.require_movable(match.nodes, node)

    def build(q: Tensor, selected: Any, scale: float) -> Tensor:
        table, requests = rewriter.tensors(match["slots"].node.args[:2])
        where = Where(table, requests, match["last"].build(rewriter.tensors))
        return dense.dense_mla(q, dense.Visible(selected.cache, where, selected.value_width, selected.softmax), scale)

    context.applied(node, "attention over each token's whole context")
    rewriter.replace(node, rewriter.emit(node, build, q, selected._replace(slots=None), scale))


def dense_mla(context: Context) -> None:
    """sparse_mla(q, every slot up to the token's position) -> dense_mla(q, block table, positions)."""
    for node in context.rewriter.calls(sparse_mla):
        with context.attempt(node):
            _raise(context, node)


def expand_prefill(context: Context) -> None:
    """project_values(dense_mla(absorb_query(q))) -> expanded_mla(q), on more tokens than a decode step has."""
    rewriter = context.rewriter
    for node in rewriter.calls(project_values):
        attention, projection = list[Any](node.args)
        if attention.target is not dense.dense_mla or (query := attention.args[0]).target is not absorb_query:
            continue
        with context.attempt(node):
            require(context.chooser.chain(dense.expanded_mla.name) and not is_decode(value(node).shape[0]), "")
            require(len(attention.users) == len(query.users) == 1, "the absorbed queries or results are used elsewhere")
            args = *query.args, *attention.args[1:], projection.rows
            context.require_kernel(dense.expanded_mla, *args)
            rewriter.aliases.require_movable([query, attention], node)
            context.applied(attention, "long runs of tokens attend in the non-absorbed form")
            rewriter.replace(node, rewriter.emit(node, dense.expanded_mla, *args, origin=attention))
