"""Give a layer's pooled writes one launch, and run that beside the launch ahead of it."""

from torch.fx import Node

from ..backends.choose import is_decode
from ..graph.aliases import accessors, is_view, written_by
from ..graph.nodes import is_item, same, value, values
from ..ops.pooling import pooled_write
from ..passes.context import PassContext
from .overlap import hoist, producers


def _merge(context: PassContext, first: Node, later: Node) -> Node | None:
    tokens = (values(node.args[0]).slots.shape[0] for node in (first, later))
    if not (same(*tokens) and hoist(context, later, first)):
        return None
    rewriter = context.rewriter
    rewriter.emit(first, pooled_write, *first.args, *later.args)
    merged = first.prev
    context.applied([first, later], "pooled writes in one launch")
    rewriter.erase(first)
    rewriter.erase(later)
    return merged


def _computation_ahead(node: Node) -> Node:
    ahead = node.prev
    while ahead.op == "call_function" and (is_view(ahead) or is_item(ahead)):
        ahead = ahead.prev
    return ahead


def _start_early(context: PassContext, node: Node) -> None:
    """All that it waits for must be what the launch ahead has waited for."""
    ahead, aliases = _computation_ahead(node), context.rewriter.aliases
    is_launch = context.declares(ahead, "run") and hasattr(value(ahead), "shape")
    if not (is_launch and context.declares(node, "run") and is_decode(values(node.args[0]).slots.shape[0])):
        return
    writers = {writer for source in node.all_input_nodes for writer in aliases.writers(source)}
    readers = {reader for target in written_by(node) for reader in accessors(target)}
    earlier = {other for other in writers | readers if other < node} | producers(node.all_input_nodes)
    if earlier <= producers(ahead.all_input_nodes):
        context.schedule(node, (*node.args, ahead), after=1, early=True)
        context.applied(node, "pooling runs beside the launch ahead")


def overlap_pooling(context: PassContext) -> None:
    kept: list[Node] = []
    for node in context.rewriter.calls(pooled_write):
        merged = _merge(context, kept[-1], node) if kept else None
        kept = [*kept[:-1], merged] if merged else [*kept, node]
    context.try_each(kept, _start_early)
