"""Slots and rows that are a token's whole context, up to its own position."""

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import Pages, parse_layout
from ...graph.nodes import Declined, arguments, require, same, value
from ...ops.storage import locate, read_rows
from ..engine.matcher import first_match
from ..engine.operand import Operand
from ..engine.pattern import Match, Template
from .latent import pages_read_by


def _causal(slots: Tensor, last: Tensor) -> Tensor:
    return slots.masked_fill(torch.arange(slots.shape[1]) > last[:, None], -1)


def _causal_by_length(slots: Tensor, last: Tensor) -> Tensor:
    return torch.where(torch.arange(slots.shape[1]) <= last[:, None], slots, -1)


_CAUSAL = [Template(formula, {"slots": "int: t s", "last": "int: t"}) for formula in (_causal, _causal_by_length)]


def locates_whole_context(node: Node) -> bool:
    """Whether a node gives each token the slots of all its request's pages."""
    return node.target is locate and arguments(node)["positions"] is None


def reads_whole_contexts(keys: Operand) -> bool:
    """Whether [tokens, keys, width] are all the rows of each token's request in a paged cache."""
    if not keys.result_of(read_rows):
        return False
    slots = Operand.of(arguments(keys.node)["slots"])
    located = slots.result_of(locate) and locates_whole_context(slots.node)
    return located and same(value(slots.node).shape, keys.shape[:2])


def whole_contexts(m: Match, keys: Operand) -> tuple[Pages, Tensor, Tensor]:
    """The cache whose whole contexts the keys are, with the block table and each token's request."""
    require(keys.result_of(read_rows), "the keys are not read from a paged cache")
    require(reads_whole_contexts(keys), "the keys are not a whole context")
    located = Operand.of(arguments(keys.node)["slots"]).node
    cache, given = pages_read_by(m, keys.node), arguments(located)
    require(parse_layout(given["layout"]).page_size == cache.layout.page_size, "the slots are for another page size")
    m.nodes |= {keys.node, located}
    return cache, m.tensor_of(given["block_table"]), m.tensor_of(given["requests"])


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
