"""Read a mask that was scattered from picks, to learn which few columns of each row it can leave visible."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.nodes import Size, along_rows, arguments, call_of, index_of, is_aten, known, name_of, same, value
from ..engine.axes import CASTS, Index, View, walk_back
from ..engine.concatenations import parts_along
from ..engine.operand import Operand
from ..engine.terms import Apply, Product, read

DEPTH = 6  # how many ops may lie between a scatter and the mask
# With this number on either side, the result is that number.
ABSORBING = {"add": -math.inf, "bitwise_and": 0.0, "logical_and": 0.0, "bitwise_or": 1.0, "logical_or": 1.0}


class MaskPart(NamedTuple):
    """Some columns of a mask [batch, tokens, keys]. Where it has `picks`, it is `outside` at every other column, and
    `inside` at those. None is a value that depends on more than the picks.
    """

    mask: Operand
    picks: Operand | None = None
    inside: float | None = None
    outside: float | None = None
    padded: bool = False  # whether a pick may lie past the last column
    distinct: bool = False  # whether no column is picked twice

    def columns(self, tensor_of: Any) -> Tensor:
        """[batch, tokens, k] without repeats, which a mask counts once. -1 is no column."""
        width = self.mask.shape[2]
        if self.picks is None:
            return torch.arange(width, device=value(self.mask.node).device).expand(self.mask.shape)
        picks = self.picks.build(tensor_of).long()
        if not self.distinct:
            picks = picks.sort(-1).values
            later = picks[..., 1:]  # `pad` would make every size static
            picks = torch.cat([picks[..., :1], later.masked_fill(later == picks[..., :-1], -1)], -1)
        return picks.masked_fill(picks >= width, -1) if self.padded else picks


def _differ(picks: Operand, width: Size, nodes: set[Node]) -> bool:
    """Whether each row of picks is a top-k's indices, some of which may have given way to a number out of range."""
    node, shape = picks.node, value(picks.node).shape
    if not picks.is_whole or not same(shape[-1:], picks.shape[-1:]) or picks.dtype not in (torch.int32, torch.int64):
        return False
    if name_of(node) == "topk":
        nodes.add(topk := call_of(node))
        return along_rows(topk) and index_of(node) == 1
    if name_of(node) not in ("where", "masked_fill") or not is_aten(node):
        return False

    def out_of_range(arg: Any) -> bool:
        number = value(arg) if isinstance(arg, Node) else arg
        return isinstance(number, int | torch.SymInt) and (known(number < 0) or known(number >= width))

    kept = [arg for key, arg in arguments(node).items() if key not in ("condition", "mask") and not out_of_range(arg)]
    if len(kept) != 1 or not isinstance(kept[0], Node) or not same(getattr(value(kept[0]), "shape", ()), shape):
        return False
    nodes.add(node)
    return _differ(Operand.of(kept[0], torch.int64), width, nodes)


class _Reading:
    """Evaluates a mask's code with a scatter's marks all set, or all clear."""

    def __init__(self, keys: Index, nodes: set[Node]) -> None:
        self.keys, self.nodes = keys, nodes
        self.marks: Apply | None = None

    def __call__(self, term: Any, marked: bool, depth: int = DEPTH) -> float | None:
        if isinstance(term, float) or not depth:
            return term if isinstance(term, float) else None
        if isinstance(term, View):
            view = walk_back(term, None, self.nodes.add)
            self.nodes.add(view.node)
            if name_of(view.node) in CASTS and not view.through and value(view.node).is_floating_point():
                number = self(View(view.node.all_input_nodes[0], view.dims), marked, depth - 1)
                return number if number in (0, 1, -math.inf) else None
            return self(read(view), marked, depth)
        if isinstance(term, Product) and not term.summed:
            factors: Any = [self(factor, marked, depth - 1) for factor in term.factors]
            return None if None in factors else math.prod(factors) * term.scale
        if not isinstance(term, Apply):
            return None
        if term.op == "marks":
            return float(marked) if self._are_the_marks(term) else None
        if term.op not in ("not", "where", *ABSORBING):
            return None
        return self._combine(term, [self(arg, marked, depth - 1) for arg in term.args])

    def _combine(self, term: Apply, known: list[Any]) -> float | None:
        """A function's value, where its arguments have these. None is a value that depends on more than the marks."""
        if term.op == "not":
            (inner,) = known
            return None if inner is None else float(not inner)
        if term.op == "where":
            condition, chosen, other = known
            if condition is None and chosen != other:
                return None
            return chosen if condition else other
        on_masks = all(isinstance(arg, View) and value(arg.node).dtype == torch.bool for arg in term.args)
        if term.op != "add" and not on_masks:
            return None
        if ABSORBING[term.op] in known:
            return ABSORBING[term.op]
        if None in known:
            return None
        return sum(known) if term.op == "add" else known[0]

    def _are_the_marks(self, term: Apply) -> bool:
        if term.along[0][1].axes != self.keys.axes or not self.keys.axes:
            return False
        self.marks = self.marks or term
        (mine, *_), (theirs, *_), over = self.marks.args, term.args, self.marks.along[1][1]
        return mine.node is theirs.node and all(a is over or a.is_like(b) for a, b in zip(mine.dims, theirs.dims))


def _read_part(mask: Operand, nodes: set[Node]) -> MaskPart:
    if not (found := mask.as_view()):
        return MaskPart(mask)
    view, (batch, tokens, keys) = found
    reading = _Reading(keys, passed := set[Node]())
    inside, outside = (reading(view, marked) for marked in (True, False))
    if reading.marks is None or outside is None:
        return MaskPart(mask)
    nodes |= {node for node in passed if node.op == "call_function"}
    (picks,), (_, (_, over)) = reading.marks.args, reading.marks.along
    scatter = next(node for node in picks.node.users if node in passed and name_of(node) == "scatter")
    padded = not same(value(scatter).shape[arguments(scatter)["dim"]], mask.shape[2])
    picks = Operand.bind(walk_back(picks, None, nodes.add), [index.axes for index in (batch, tokens, over)])
    return MaskPart(mask, picks, inside, outside, padded, _differ(picks, mask.shape[2], nodes))


def mask_parts(mask: Operand, nodes: set[Node]) -> list[MaskPart]:
    """A mask's columns, as they were concatenated. The nodes that this relies on are added to `nodes`."""
    parts = parts_along(mask, 2)
    nodes.update([mask.node] if parts[0] is not mask else [])
    return [_read_part(part, nodes) for part in parts]
