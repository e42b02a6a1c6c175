"""Experts run as two grouped GEMMs on rows sorted by expert, and then put back in order."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..formats.weights import Weight
from ..ops.experts import Mlp, moe
from .apply import Family, after
from .experts import SWIGLU
from .matcher import Match, Pattern, first_match
from .nodes import arguments, name_of, require, same, value
from .operand import Operand

GROUPED = ("_grouped_mm", "transformers::grouped_mm_fallback")  # the second is the first, where torch lacks it


def _as_moe(m: Match) -> Tensor:
    def call(node: Any, *names: str) -> list[Any]:
        """The arguments of the op behind a node, which must be one of `names`."""
        source = Operand.of(node, value(node).dtype) if isinstance(node, Node) else node
        require(
            source.is_whole and name_of(source.node) in names,
            f"found {name_of(source.node)} where {names[0]} was expected",
        )
        maker = source.node.all_input_nodes[0] if names[0] == "sort" else source.node
        m.nodes |= {maker, source.node}
        return list(arguments(maker).values())

    _, dim, order, sorted_results = call(m["results"], "index_copy")
    hidden, down, ends, *unused = call(sorted_results, *GROUPED)
    gated = first_match(SWIGLU, Operand.of(hidden).node)
    require(gated and gated.in_order and Operand.of(hidden).is_whole, "the experts' activation is not SiLU-mul")
    assert gated is not None
    both = gated["gate"].beside(gated["x"])
    require(both, "gate and up are not the halves of one grouped GEMM")
    rows, gate_up, first_ends, *more = call(both, *GROUPED)
    x, (tokens,), *_ = call(rows, "index")
    sorted_order, k = call(tokens, "floor_divide")
    sizes, *_ = call(ends, "cumsum")
    counted, bins, low, high = call(sizes, "histc")
    sorted_ids = counted.all_input_nodes[0] if name_of(counted) == "to" else counted
    ids, *how = call(order, "sort")
    count, (length, picks) = value(down).shape[0], m["weights"].shape
    one_sort = sorted_order is order and sorted_ids.args == (order.args[0], 0) and order.args[1] == 1 and not how[-1]
    groups = first_ends is ends and (bins, low, high) == (count, 0, count - 1) and value(counted).itemsize >= 4
    shapes = same((k, dim, value(ids).shape, value(x).shape[0]), (picks, 0, (length * picks,), length))
    require(one_sort and groups and shapes and not any((*unused, *more)), "the rows are not grouped by their experts")
    m.nodes |= gated.nodes
    x, ids, gate_up, down = m.tensor_of((x, ids, gate_up, down))
    routed = Mlp(*map(Weight, (*gate_up.mT.chunk(2, 1), down.mT)))
    return moe(x.to(m.dtype), ids.reshape(length, picks), m.tensor("weights"), routed, None)


def _weighted(results: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("tkd,tk->td", results, weights)


def _roots(product: Node) -> list[Node]:
    factors = (Operand.of(n).node for n in product.all_input_nodes if isinstance(value(n), Tensor))
    return after(1)(product) if any(name_of(factor) == "index_copy" for factor in factors) else []


SORTED_EXPERTS = Family([Pattern(_weighted, {"results": "t k d", "weights": "t k"}, _as_moe)], {"mul"}, _roots)
