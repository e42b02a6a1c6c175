"""A top-k of an indexer's scores, under any mask, whose picks may come in any order."""

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.nodes import along_rows, call_of, divides, input_of, is_aten, is_item, known, name_of, same, value
from ...graph.rewriter import has_effect
from ..engine.apply import after
from ..engine.axes import CASTS, COPIES, RESHAPES

aten = torch.ops.aten
ELEMENTWISE = {"where", "masked_fill", "__and__", "__or__"} | CASTS | COPIES  # those that may lack torch's tag


def is_elementwise(node: Node) -> bool:
    """Whether each of a call's values depends only on its operands' values at the same place."""
    if not is_aten(node) or has_effect(node) or not isinstance(value(node), Tensor):
        return False
    return name_of(node) in ELEMENTWISE or torch.Tag.pointwise in node.target.tags


def _ignores_order(node: Node, picks: set[Node]) -> bool:
    """A scatter of one number along rows, or a use of the picks' size or device alone."""
    if node.target in (aten.scatter.value, aten.scatter_.value):
        return along_rows(node) and input_of(node) not in picks
    return name_of(node) in ("sym_size", "new_zeros", "new_ones", "new_full")


def _moves_with(node: Node, picks: set[Node], like: Tensor) -> bool:
    """Whether to reorder each row of the picks is only to reorder this node's values likewise, within its rows."""
    result = value(node)
    if not is_aten(node) or has_effect(node) or not isinstance(result, Tensor):
        return False
    if not (result.ndim and same(result.numel(), like.numel()) and divides(like.shape[-1], result.shape[-1])):
        return False
    if name_of(node) == "searchsorted" or (name_of(node) == "gather" and along_rows(node)):
        return input_of(node) not in picks and node.kwargs.get("sorter") not in picks
    others = [value(n) for n in node.all_input_nodes if n not in picks and isinstance(value(n), Tensor)]
    elementwise = name_of(node) in RESHAPES or is_elementwise(node)
    return elementwise and all(x.ndim == 0 or same(x.shape[-1], 1) for x in others)


def order_is_unread(topk: Node) -> bool:
    """Whether its results reach nothing but the places that a mask marks."""
    picks, like = set(topk.users), value(topk)[1]
    if not (like.ndim and known(like.shape[-1] > 0)) or not all(map(is_item, picks)):
        return False
    pending = {user for item in picks for user in item.users}
    while pending:
        pending.remove(node := min(pending))  # in the graph's order, so that its inputs are judged first
        if not _ignores_order(node, picks):
            if not _moves_with(node, picks, like):
                return False
            picks.add(node)
            pending.update(node.users)
    return True


def rankings_of(scores: Node) -> list[Node]:
    """The top-k calls a few steps after the scores."""
    items = (node for node in after(6)(scores) if name_of(node) == "topk")
    return sorted({call_of(item) for item in items})
