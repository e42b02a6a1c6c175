"""Look for patterns around the nodes that hint at them, and put their replacements in the graph."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ...graph.aliases import storages
from ...graph.nodes import Declined, NoKernel, input_of, is_item, name_of, require, same, value
from ...graph.rewriter import Rewriter, restrided
from ...ops.op import Op
from .axes import CASTS, COPIES, VIEWS, Axis, View, atoms
from .matcher import NO_MISS, Miss, Search
from .pattern import Match, Template


class Family(NamedTuple):
    """Templates for one formula, best first. Roots are tried around each node whose op is in `anchors`."""

    patterns: Sequence[Template]
    anchors: Collection[str] | None  # None for every node
    roots: Callable[[Node], list[Node]]
    near: float = 0.3  # a miss is worth reporting once this much of a pattern has matched
    diagnosed: bool = False  # whether only whole misses are reported, and the rest are left to patterns/diagnosis


def only_moves(node: Node) -> bool:
    """Whether a node is a view, a copy or a cast."""
    return name_of(node) in VIEWS | COPIES | CASTS


def _spread(start: Node, steps: int, neighbours: Callable[[Node], Collection[Node]]) -> list[Node]:
    found, frontier = {start: 0}, [start]
    while frontier:
        node = frontier.pop()
        for other in neighbours(node):
            distance = found[node] + (not only_moves(other))
            usable = other.op == "call_function" and not isinstance(other.target, Op)
            if usable and distance <= steps and distance < found.get(other, math.inf):
                found[other] = distance
                frontier.append(other)
    return sorted((n for n in found if isinstance(value(n), Tensor) and not only_moves(n)), reverse=True)


def after(steps: int) -> Callable[[Node], list[Node]]:
    """Nodes at most `steps` computations after the anchor, last first, so that the largest match wins."""
    return lambda anchor: _spread(anchor, steps, lambda node: node.users)


def before(steps: int) -> Callable[[Node], list[Node]]:
    """Nodes at most `steps` computations before the anchor, last first."""
    return lambda anchor: _spread(anchor, steps, lambda node: node.all_input_nodes)


def with_final_cast(root: Node) -> Node:
    """The cast that is all that happens to `root`, if there is one: the replacement yields that dtype directly."""
    node = root
    while len(node.users) == 1 and only_moves(user := next(iter(node.users))) and input_of(user) is node:
        if not isinstance(value(user), Tensor) or not same(value(user).numel(), value(root).numel()):
            break
        if name_of(user) in CASTS:
            before, now = value(root), value(user)
            alike = now.is_floating_point() == before.is_floating_point() and now.device == before.device
            return user if alike and 1 < now.itemsize < before.itemsize else root
        node = user
    return root


def _fit(result: Tensor, view: View, axes: list[Axis]) -> Tensor:
    """Lay a replacement's result out as the node that it replaces."""
    like, order = value(view.node), [axes.index(axis) for axis in atoms(view.dims)]
    require(same(result.numel(), like.numel()), "the replacement's result has another size")
    if order != sorted(order):
        result = result.reshape([axis.size for axis in axes]).permute(order)
    result = result if same(result.shape, like.shape) else result.reshape(like.shape)
    return restrided(result.to(like.dtype), like)


class _OtherCode(Exception):
    """Ends the recording of a replacement that has turned out not to apply."""


def substitute(rewriter: Rewriter, match: Match, rewrite: Callable[[Match], Any], origin: Node) -> bool:
    """Replace a match by what `rewrite` computes from it. Raises `Declined` and changes nothing if that is unsafe.

    `rewrite` returns None if the match is other code that only has the same formula. Then the result is False.
    """
    first = min(view.node for view, _ in match.results)
    require(all(o.node < first or o.through == "rows" for o in match.operands.values()), "an operand comes too late")
    match.tensor_of = rewriter.tensors

    def build() -> list[Tensor]:
        results = rewrite(match)
        if results is None:
            raise _OtherCode
        rewriter.aliases.require_movable(match.nodes, first)  # last, since a rewrite may take in more nodes
        results = results if isinstance(results, tuple) else (results,)
        fitted = [_fit(result, *where) for result, where in zip(results, match.results, strict=True)]
        match.guard_floats()
        # A later write to a result must not reach an operand.
        held = set().union(*(storages(operand.node) for operand in match.operands.values()))
        return [x.clone() if id(x.untyped_storage()) in held else x for x in fitted]

    try:
        replacements = rewriter.emit(first, build, origin=origin)
    except _OtherCode:
        return False
    for (view, _), new in zip(match.results, replacements):
        rewriter.replace(view.node, new)
    return True


def rewrite_at(rewriter: Rewriter, family: Family, anchor: Node) -> Match | Miss:
    """Apply the first template that fits around `anchor`, or return the closest miss."""
    closest = NO_MISS
    for template, root in itertools.product(family.patterns, family.roots(anchor)):
        assert template.rewrite is not None
        search = Search(template, with_final_cast(root), anchor if anchor <= root else None)
        for match in search.unguarded():
            try:
                if substitute(rewriter, match, template.rewrite, anchor):
                    return match
                search.refuse(None)
            except NoKernel:
                search.refuse(None)
            except Declined as declined:
                search.refuse(str(declined))
        closest = max(closest, search.miss, key=lambda miss: miss.progress)
    return closest


def rewrite_all(rewriter: Rewriter, family: Family) -> Iterator[tuple[Node, Match | Miss]]:
    """Each anchor with its match, and then each anchor that nearly matched and is still there."""
    calls = [node for node in rewriter.graph.nodes if node.op == "call_function" and not is_item(node)]
    anchors = calls[::-1] if family.anchors is None else [node for node in calls if name_of(node) in family.anchors]
    misses = []
    for anchor in anchors:
        if anchor._erased:
            continue
        outcome = rewrite_at(rewriter, family, anchor)
        if isinstance(outcome, Match):
            yield anchor, outcome
        elif outcome.reason and outcome.progress >= family.near:
            misses.append((anchor, outcome))
    yield from ((anchor, miss) for anchor, miss in misses if not anchor._erased)
