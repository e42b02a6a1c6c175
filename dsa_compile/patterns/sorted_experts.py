"""Experts run as two grouped GEMMs on rows sorted by expert, and then put back in order.

The results may be scattered back and then weighted, or weighted and then gathered by the inverse order.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..formats.weights import Weight
from ..ops.experts import Mlp, moe
from ..ops.formula import Formula
from .apply import Family, after, with_final_cast
from .experts import GATED
from .matcher import first_match
from .nodes import arguments, name_of, require, same, value
from .operand import Operand
from .pattern import Match, Pattern
from .rewriter import Rewriter

GROUPED = ("_grouped_mm", "transformers::grouped_mm_fallback")  # the second is the first, where torch lacks it


def _operand(node: Node | Operand) -> Operand:
    return node if isinstance(node, Operand) else Operand.of(node, value(node).dtype)


class _Walk:
    """Goes back from the sorted results, and collects the nodes that it passes."""

    def __init__(self, nodes: set[Node]) -> None:
        self.nodes = nodes
        self.masks: list[Node] = []
        self.holes: list[Formula] = []

    def call(self, node: Any, *names: str) -> list[Any]:
        """The arguments of the op behind a node, which must be one of `names`."""
        source = _operand(node)
        found = name_of(source.node)
        require(source.is_whole and found in names, f"found {found} where {names[0]} was expected")
        maker = source.node.all_input_nodes[0] if names[0] == "sort" else source.node
        self.nodes |= {maker, source.node}
        return list(arguments(maker).values())

    def unmasked(self, node: Any) -> Any:
        """Past the zeroing of rows whose expert is on another device."""
        source = _operand(node)
        if name_of(source.node) != "masked_fill":
            return node
        rows, mask, fill = self.call(source, "masked_fill")
        require(
            fill == 0 and same(value(mask).shape, (value(rows).shape[0], 1)), "rows are masked otherwise than to zero"
        )
        self.masks.append(mask)
        return rows

    def experts(self, results: Node, order: Node, length: Any, picks: Any) -> tuple[Node, Node, Node, Node]:
        """The input, the flat experts, and the two stacks of weights."""
        hidden, down, ends, *unused = self.call(self.unmasked(results), *GROUPED)
        zeroed = bool(self.masks)
        gated = next(filter(None, (first_match(pattern, Operand.of(hidden).node) for pattern in GATED)), None)
        require(gated and gated.in_order and Operand.of(hidden).is_whole, "the experts' activation is not pointwise")
        assert gated is not None
        both = gated["gate"].beside(gated["up"])
        require(both, "gate and up are not the halves of one grouped GEMM")
        rows, gate_up, first_ends, *more = self.call(self.unmasked(both), *GROUPED)
        x, (tokens, *others), *_ = self.call(self.unmasked(rows), "index")
        sorted_order, k = self.call(tokens, "floor_divide")
        counted, bins, low, high = self.call(self.call(ends, "cumsum")[0], "histc")
        sorted_ids: Any = counted.all_input_nodes[0] if name_of(counted) == "to" else counted
        ids, *how = self.call(order, "sort")
        count = value(down).shape[0]
        one_sort = sorted_order is order and sorted_ids.args == (order.args[0], 0) and order.args[1] == 1
        groups = first_ends is ends and (bins, low, high) == (count, 0, count - 1) and value(counted).itemsize >= 4
        shapes = same((k, value(ids).shape, value(x).shape[0]), (picks, (length * picks,), length))
        plain = not any((how[-1], *unused, *more, *others))
        require(one_sort and groups and shapes and plain, "the rows are not grouped by their experts")
        foreign = all(self.call(mask, "ge") == [sorted_ids, count] for mask in self.masks)
        require(foreign and zeroed == bool(self.masks), "rows are masked for another reason than a foreign expert")
        self.nodes |= gated.nodes
        self.holes = gated.holes
        return x, ids, gate_up, down

    def moe(self, x: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
        ids, routed = ids.reshape(weights.shape), Mlp(*map(Weight, (*gate_up.mT.chunk(2, 1), down.mT)))
        if self.masks:
            ids, weights = ids.clamp_max(len(down) - 1), weights.masked_fill(ids >= len(down), 0)
        return moe(x, ids, weights, routed, None, *self.holes)


def _as_moe(m: Match) -> Tensor:
    walk = _Walk(m.nodes)
    _, dim, order, results = walk.call(m["results"], "index_copy")
    require(dim == 0, "the rows are not put back in order")
    x, *rest = m.tensor_of(walk.experts(results, order, *m["weights"].shape))
    return walk.moe(x.to(torch.promote_types(m.dtype, value(results).dtype)), *rest, m.tensor("weights"))  # type: ignore[call-arg]


def _weighted(results: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("tkd,tk->td", results, weights)


def _roots(product: Node) -> list[Node]:
    factors = (Operand.of(n).node for n in product.all_input_nodes if isinstance(value(n), Tensor))
    return after(1)(product) if any(name_of(factor) == "index_copy" for factor in factors) else []


SORTED_EXPERTS = Family([Pattern(_weighted, {"results": "t k d", "weights": "t k"}, _as_moe)], {"mul"}, _roots)


def raise_gathered_back(rewriter: Rewriter, total: Node) -> None:
    """(results * weights[order])[inverse of order].view(tokens, k, -1).sum(1) -> moe(...)."""
    given, walk = arguments(total), _Walk(set())
    shape, source = value(given["self"]).shape, Operand.of(given["self"])
    require(len(shape) == 3 and list(given["dim"] or ()) in ([1], [-2]) and name_of(source.node) == "index", "")
    weighted, (inverse, *others), *_ = walk.call(source, "index")
    require(not others and name_of(inverse) == "index_put" and name_of(weighted) == "mul", "")
    require(not given["keepdim"] and same(value(weighted).shape, (shape[0] * shape[1], shape[2])), "")
    _, (order, *others), counting, accumulate = walk.call(inverse, "index_put")
    sizes = (value(node).shape for node in (inverse, counting))
    inverts = counting.target is torch.ops.aten.arange.default and all(same(size, value(order).shape) for size in sizes)
    require(inverts and not others and not accumulate, "the rows are not put back in order")
    factors = walk.call(weighted, "mul")
    require(all(isinstance(factor, Node) for factor in factors), "")
    results, column = sorted(factors, key=lambda factor: same(value(factor).shape[-1:], (1,)))
    weights, by, *_ = walk.call(column, "index")
    in_order = list(by) == [order] and same((value(weights).shape, value(column).shape[1:]), (value(order).shape, (1,)))
    require(in_order, "the weights are not sorted as the rows are")
    parts = walk.experts(results, order, *shape[:2])
    rewriter.aliases.require_movable(walk.nodes, total)
    last = with_final_cast(total)
    require(value(last).dtype == value(results).dtype, "the sum is kept in another precision than the experts'")

    def build(x: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
        return walk.moe(x.to(value(last).dtype), ids, gate_up, down, weights.reshape(shape[:2])).view(value(last).shape)

    rewriter.replace(last, rewriter.emit(total, build, *parts, weights))
