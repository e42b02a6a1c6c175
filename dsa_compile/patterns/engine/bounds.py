"""What can be said of a value's range from the pointwise code that makes it, whatever that code is given."""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from ...graph.aliases import writers_of
from .axes import View, walk_back
from .terms import Apply, Product, read

DEPTH = 8


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


_RANGES = {"sigmoid": Bounds(0, 1), "tanh": Bounds(-1, 1), "exp": Bounds(0), "relu": Bounds(0)}


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Bounds(min(corners), max(corners))


def _of_choice(term: Apply, depth: int) -> Bounds:
    """In `where(x > c, x, y)`, which spells a softplus, the chosen x is more than c."""
    condition, chosen, other = term.args
    first, second = _of_term(chosen, depth), _of_term(other, depth)
    test = read(walk_back(condition)) if isinstance(condition, View) and not writers_of(condition.node) else None
    if isinstance(test, Apply) and test.op == "gt" and isinstance(chosen, View) and not writers_of(chosen.node):
        tested, threshold = test.args
        is_tested = isinstance(tested, View) and tested.node is chosen.node and tested.dims == chosen.dims
        first = first._replace(low=threshold) if is_tested and isinstance(threshold, float) else first
    return Bounds(min(first.low, second.low), max(first.high, second.high))


def _of_function(term: Apply, depth: int) -> Bounds:
    if term.op == "where":
        return _of_choice(term, depth)
    if term.op == "add":
        first, second = (_of_term(arg, depth) for arg in term.args)
        return Bounds(first.low + second.low, first.high + second.high)
    if term.op == "softplus":
        _, beta, threshold = term.args
        return Bounds(0) if all(isinstance(n, float) and n > 0 for n in (beta, threshold)) else Bounds()
    if term.op in ("log", "log1p"):
        return Bounds(0) if _of_term(term.args[0], depth).low >= (term.op == "log") else Bounds()
    return _RANGES.get(term.op, Bounds())


def _of_term(term: Any, depth: int) -> Bounds:
    if isinstance(term, float):
        return Bounds(term, term)
    if isinstance(term, View) and depth:
        view = walk_back(term)
        return Bounds() if writers_of(view.node) else _of_term(read(view), depth - 1)
    if isinstance(term, Product) and not term.summed:
        found = Bounds(term.scale, term.scale)
        for factor in term.factors:
            found = _times(found, _of_term(factor, depth))
        return found
    return _of_function(term, depth) if isinstance(term, Apply) else Bounds()


def bounds_of(node: Node) -> Bounds:
    """They hold for all of a node's values but NaN."""
    return _of_term(View.of(node), DEPTH)
