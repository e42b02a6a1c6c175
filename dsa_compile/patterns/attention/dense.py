"""Slots that name a token's whole context, up to its own position."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import parse_layout
from ...graph.nodes import require, same, value
from ...ops.storage import locate
from ..engine.matcher import first_match
from ..engine.operand import Operand
from ..engine.pattern import Match, Pattern


def _causal(slots: Tensor, last: Tensor) -> Tensor:
    return slots.masked_fill(torch.arange(slots.shape[1]) > last[:, None], -1)


def _causal_by_length(slots: Tensor, last: Tensor) -> Tensor:
    return torch.where(torch.arange(slots.shape[1]) <= last[:, None], slots, -1)


_CAUSAL = [Pattern(formula, {"slots": "int: t s", "last": "int: t"}) for formula in (_causal, _causal_by_length)]


def _comes_from_context(node: Node, steps: int = 4) -> bool:
    if node.target is locate:
        return node.args[2] is None
    return steps > 0 and any(_comes_from_context(source, steps - 1) for source in node.all_input_nodes)


def causal_slots(slots: Node, page_size: int) -> Match:
    """The match, whose `slots` is a `locate` of whole contexts. Declines if there is none."""
    source = Operand.of(slots)
    require(_comes_from_context(source.node) and source.is_whole, "")
    match = next(filter(None, (first_match(pattern, source.node) for pattern in _CAUSAL)), None)
    require(match, "the rows are a whole context, but the mask is not `position > last`")
    assert match is not None
    located: Any = match["slots"]
    whole = located.result_of(locate) and located.node.args[2] is None and match.in_order
    require(whole and same(value(located.node).shape, value(slots).shape), "the rows are not a whole context")
    require(parse_layout(located.node.args[3]).page_size == page_size, "the slots are for another page size")
    match.nodes.add(located.node)
    return match
