"""Slots that name a token's whole context, up to its own position."""

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import parse_layout
from ...graph.nodes import Declined, arguments, require, same, value
from ...ops.storage import locate
from ..engine.matcher import first_match
from ..engine.operand import Operand
from ..engine.pattern import Match, Template


def _causal(slots: Tensor, last: Tensor) -> Tensor:
    return slots.masked_fill(torch.arange(slots.shape[1]) > last[:, None], -1)


def _causal_by_length(slots: Tensor, last: Tensor) -> Tensor:
    return torch.where(torch.arange(slots.shape[1]) <= last[:, None], slots, -1)


_CAUSAL = [Template(formula, {"slots": "int: t s", "last": "int: t"}) for formula in (_causal, _causal_by_length)]


def locates_whole_context(node: Node) -> bool:
    """Whether a node gives each token the slots of all its request's pages."""
    return node.target is locate and arguments(node)["positions"] is None


def _comes_from_context(node: Node, steps: int = 4) -> bool:
    if node.target is locate:
        return locates_whole_context(node)
    return steps > 0 and any(_comes_from_context(source, steps - 1) for source in node.all_input_nodes)


def causal_slots(slots: Node, page_size: int) -> Match | None:
    """The match, whose `slots` is a `locate` of whole contexts. None if the slots are picks."""
    source = Operand.of(slots)
    if not (_comes_from_context(source.node) and source.is_whole):
        return None
    match = next(filter(None, (first_match(pattern, source.node) for pattern in _CAUSAL)), None)
    if match is None:
        raise Declined("the rows are a whole context, but the mask is not `position > last`")
    located = match["slots"]
    whole = located.result_of(locate) and locates_whole_context(located.node) and match.in_order
    require(whole and same(value(located.node).shape, value(slots).shape), "the rows are not a whole context")
    layout = parse_layout(arguments(located.node)["layout"])
    require(layout.page_size == page_size, "the slots are for another page size")
    match.nodes.add(located.node)
    return match
