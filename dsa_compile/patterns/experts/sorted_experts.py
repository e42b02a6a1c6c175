"""Experts run as grouped GEMMs on rows sorted by expert.

The routing weights may scale the rows before the GEMMs, after them, or once they are back in order. The rows go back by
a scatter, by a gather with the inverse order, or by being added to their tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.weights import Weight
from ...graph.nodes import Declined, Size, arguments, call_of, index_of, input_of, name_of, require, same, value
from ...graph.rewriter import Rewriter, restrided
from ...ops.experts import Biases, Mlp, moe
from ..engine.apply import Family, after, before
from ..engine.axes import CASTS, View, walk_back
from ..engine.matcher import Search, first_match
from ..engine.operand import Operand
from ..engine.pattern import Match, Template
from ..engine.terms import read
from .routed import GATED, activation_of

GROUPED = ("_grouped_mm", "transformers::grouped_mm_fallback")  # the second is the first, where torch lacks it
UNGROUPED, UNSORTED = "the rows are not grouped by their experts", "the rows are not put back in order"

_LOOKUP = Template(lambda table, index: table[index], {"table": "n d", "index": "int: p"})
_SCALED = Template(lambda rows, weights: rows * weights[:, None], {"rows": "p d", "weights": "p"})
_BIASED = Template(lambda rows, table, index: rows + table[index], {"rows": "p d", "table": "n d", "index": "int: p"})


class GroupedGemm(NamedTuple):
    """Some columns of a grouped GEMM with `weight` [experts, in, out], and of its `bias` [experts, out]."""

    rows: Node
    weight: Node
    bias: Operand | None
    columns: slice = slice(None)


def _behind(node: Any) -> Node:
    """The op that made a value, before views, and casts that keep or only round it."""
    require(isinstance(node, Node | Operand), UNGROUPED)
    source = node if isinstance(node, Operand) else Operand.of(node, value(node).dtype)
    require(source.is_whole and not source.through, f"only a part of {name_of(source.node)} is used")
    require(source.dtype == torch.bool or source.dtype.itemsize > 1, "the rows are rounded to 8 bits on the way")
    return _behind(source.node) if source is node and name_of(source.node) in CASTS else source.node


class _Walk:
    """Goes back from the sorted results, and collects the nodes that it passes."""

    def __init__(self, nodes: set[Node]) -> None:
        self.nodes = nodes
        self.masks: list[Node] = []
        self.ends: set[Node] = set()
        self.bias_indices: list[Operand] = []
        self.order: Any = None
        self.ids: Any = None

    def call(self, node: Any, *names: str) -> list[Any]:
        """The arguments of the op behind a node, which must be one of `names`."""
        node = _behind(node)
        require(name_of(node) in names, f"found {name_of(node)} where {names[0]} was expected")
        maker = call_of(node)
        self.nodes |= {maker, node}
        return list(arguments(maker).values())

    def match(self, pattern: Template, node: Any) -> Match | None:
        node = _behind(node)
        found = first_match(pattern, node) if node.op == "call_function" else None
        self.nodes |= found.nodes if found else set()
        return found if found and found.in_order else None

    def sort_by(self, order: Any) -> None:
        """Take `order` as the argsort of the picks' experts."""
        self.order = _behind(order)
        self.ids, *how = self.call(order, "sort", "argsort")
        is_order = name_of(self.order) == "argsort" or index_of(self.order) == 1
        require(is_order and value(self.ids).ndim == 1 and not how[-1], UNGROUPED)

    def in_order(self, node: Any) -> Operand | None:
        """The value for each pick, if `node` is those as the rows are sorted."""
        found = self.match(_LOOKUP, node)
        if found is None or _behind(found["index"]) is not self.order:
            return None
        return found["table"].without(1) if same(found["table"].shape, (value(self.ids).numel(), 1)) else None

    def is_ids(self, node: Any, in_order: bool) -> bool:
        """Whether it is the sorted experts, or without `in_order` the experts in either order."""
        node, ids = _behind(node), Operand.of(self.ids)
        if node.op == "call_function":
            self.nodes.add(node)
        if name_of(node) == "sort":
            return call_of(node) is call_of(self.order) and index_of(node) == 0
        found = self.in_order(node)
        return found.equals(ids) if found else not in_order and node is ids.node and ids.is_whole

    def picks_per_token(self, tokens: Any) -> Size:
        """The k of `order // k`."""
        order, k, *mode = self.call(tokens, "floor_divide", "div")
        k = value(k) if isinstance(k, Node) else k
        require(isinstance(k, int | torch.SymInt) and mode in ([], ["floor"], ["trunc"]), UNGROUPED)
        require(not value(_behind(tokens)).is_floating_point(), UNGROUPED)
        if self.order is None:
            self.sort_by(order)
        require(_behind(order) is self.order, UNGROUPED)
        return k

    def unsort(self, rows: Operand) -> Node:
        """The sorted rows that these are, put back in order."""
        node = _behind(rows)
        if name_of(node) == "index_copy":
            _, dim, order, results = self.call(node, "index_copy")
            require(dim == 0, UNSORTED)
        elif name_of(node) == "index_put":
            _, (order, *others), results, accumulate = self.call(node, "index_put")
            require(not others and not accumulate, UNSORTED)
        else:
            found = self.match(_LOOKUP, node)
            require(found, UNSORTED)
            assert found is not None
            results, order = _behind(found["table"]), self.inverted(found["index"])
        self.sort_by(order)
        shape = value(self.ids).numel(), rows.shape[-1]
        require(same(value(node).shape, shape) and same(value(results).shape, shape), UNSORTED)
        return results

    def inverted(self, inverse: Operand) -> Node:
        """The order that `inverse` undoes: it is its argsort, or an `arange` scattered by it."""
        if name_of(_behind(inverse)) == "argsort":
            order, *how = self.call(inverse, "argsort")
            require(not how[-1] and value(order).ndim == 1, UNSORTED)
            return order
        _, (order, *others), counting, accumulate = self.call(inverse, "index_put")
        sizes = same((inverse.shape, value(counting).shape), (value(order).shape,) * 2)
        require(counting.target is torch.ops.aten.arange.default and sizes and not others and not accumulate, UNSORTED)
        self.nodes.add(counting)
        return order

    def unscaled(self, rows: Any) -> tuple[Any, Operand | None]:
        """Sorted rows before they were scaled, and the weights of the picks."""
        if not (found := self.match(_SCALED, rows)):
            return rows, None
        weights = self.in_order(found["weights"])
        require(weights, "the weights are not sorted as the rows are")
        return found["rows"], weights

    def unmasked(self, node: Any) -> Any:
        """Past the zeroing of rows whose expert is on another device."""
        if name_of(_behind(node)) != "masked_fill":
            return node
        rows, mask, fill = self.call(node, "masked_fill")
        by_row = same(value(mask).shape, (value(rows).shape[0], 1))
        require(fill == 0 and by_row, "rows are masked otherwise than to zero")
        self.masks.append(mask)
        return rows

    def projection(self, window: Operand) -> GroupedGemm:
        """`window` is [picks, columns]."""
        shape, runs = value(window.node).shape, window.dims[1]
        fits = len(shape) == 2 and len(runs) == 1 and same(shape[0], window.shape[0]) and window.has_strides(shape[1])
        require(fits and window.offset < shape[1], "gate and up are not columns of grouped GEMMs")
        node, bias, ((step, count),) = self.unmasked(window.node), None, runs
        if biased := self.match(_BIASED, node):
            node, bias = biased["rows"], biased["table"]
            self.bias_indices.append(biased["index"])
        rows, weight, ends, *unused = self.call(node, *GROUPED)
        require(not any(unused) and value(rows).ndim == 2 and value(weight).ndim == 3, UNGROUPED)
        require(not bias or same(bias.shape, value(weight).shape[::2]), "a bias is not one row for each expert")
        self.ends.add(_behind(ends))
        return GroupedGemm(rows, weight, bias, slice(window.offset, window.offset + step * (count - 1) + 1, step))

    def gated(self, hidden: Node) -> tuple[Match, GroupedGemm, GroupedGemm]:
        """The activation takes in as much code as it must to reach the GEMMs."""
        for found in (found for pattern in GATED for found in Search(pattern, _behind(hidden)).matches()):
            trial = _Walk(set(found.nodes))
            try:
                require(found.in_order and same(found["gate"].shape, value(hidden).shape), "the gate has another shape")
                gate, up = trial.projection(found["gate"]), trial.projection(found["up"])
            except Declined:
                continue
            self.nodes |= trial.nodes
            self.masks, self.bias_indices = self.masks + trial.masks, self.bias_indices + trial.bias_indices
            self.ends |= trial.ends
            return found, gate, up
        raise Declined("the experts' activation is not pointwise code of gate and up")

    def require_grouped(self, count: Size, zeroed: bool) -> None:
        """The GEMMs' groups must end at cumsum(histc(experts)), and masks and biases must go by the same experts."""
        require(len(self.ends) == 1, UNGROUPED)
        counts, *_ = self.call(*self.ends, "cumsum")
        counts = _behind(counts)
        counted, bins, low, high = self.call(input_of(counts) if name_of(counts) in CASTS else counts, "histc")
        exact, counted = value(counted).itemsize >= 4, _behind(counted)
        ids = counted.all_input_nodes[0] if name_of(counted) in CASTS else counted
        self.nodes |= {node for node in (counts, counted) if node.op == "call_function"}
        spans = (bins, low) == (count, 0) and high in (count - 1, count - bool(self.masks))
        require(exact and spans and self.is_ids(ids, False), UNGROUPED)
        for mask in self.masks:
            ids, least = self.call(mask, "ge")
            foreign = zeroed and least == count and self.is_ids(ids, True)
            require(foreign, "rows are masked for another reason than a foreign expert")
        for index in map(_behind, self.bias_indices):
            if name_of(index) == "clamp" and self.call(index, "clamp")[1:] in ([None, count - 1], [0, count - 1]):
                index = index.all_input_nodes[0]
            require(self.is_ids(index, True), "a bias is not that of each row's expert")

    def experts(self, tensor_of: Callable[[Any], Any], results: Any, weights: Operand | None, like: Tensor) -> Tensor:
        """The sum for each token. `weights` [tokens, k] are those that scale the rows once they are back in order."""
        results, later = self.unscaled(results)
        require(not (weights and later), "the results are weighted twice")
        down = self.projection(Operand.of(_behind(results)))
        zeroed = bool(self.masks)
        activation, gate, up = self.gated(down.rows)
        require(_behind(gate.rows) is _behind(up.rows), "gate and up read different rows")
        rows, earlier = self.unscaled(self.unmasked(gate.rows))
        picked = self.match(_LOOKUP, rows)
        require(picked, UNGROUPED)
        assert picked is not None
        k, count, length = self.picks_per_token(picked["index"]), value(down.weight).shape[0], picked["table"].shape[0]
        require(same(value(self.ids).numel(), length * k), UNGROUPED)
        require(same(like.numel(), length * value(down.weight).shape[2]), UNGROUPED)
        self.require_grouped(count, zeroed)
        parts = gate, up, down
        require(len({part.bias is None for part in parts}) == 1, "only some of the experts' products have a bias")

        x, ids = picked["table"].build(tensor_of), tensor_of(self.ids).reshape(length, k)
        scales = weights or later
        shares = scales.build(tensor_of).reshape(length, k) if scales else torch.ones_like(ids, dtype=x.dtype)
        if self.masks:
            ids, shares = ids.clamp_max(count - 1), shares.masked_fill(ids >= count, 0)
        if earlier:  # each pick has a row of its own
            x = (x[:, None] * earlier.build(tensor_of).reshape(length, k, 1)).flatten(0, 1)
            ids, shares = ids.reshape(-1, 1), shares.reshape(-1, 1)
        dtype = value(gate.rows).dtype
        routed = Mlp(*(Weight(tensor_of(part.weight).mT[:, part.columns]) for part in parts))
        biases = [part.bias.build(tensor_of)[:, part.columns] for part in parts if part.bias]
        x = x.to(dtype).to(torch.promote_types(dtype, like.dtype))
        out = moe(x, ids, shares, routed, None, activation_of(activation), Biases(*biases) if biases else None)
        return out.unflatten(0, (length, k)).sum(1) if earlier else out


def _as_moe(m: Match) -> Tensor:
    walk, results = _Walk(m.nodes), m["results"]
    return walk.experts(m.tensor_of, walk.unsort(results), m.operands.get("weights"), value(m.root))


def _follows_grouped_gemm(node: Node) -> bool:
    return any(name_of(earlier) in GROUPED for earlier in before(6)(node))


def _roots(node: Node) -> list[Node]:
    """`node` takes rows that may just have been put back in order."""
    factors = (Operand.of(n).node for n in node.all_input_nodes if isinstance(value(n), Tensor))
    rows = (n for n in factors if name_of(n) in ("index_copy", "index_put", "index", "index_select", "gather"))
    return after(1)(node) if any(map(_follows_grouped_gemm, rows)) else []


def _weighted(results: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("tkd,tk->td", results, weights)


SORTED_EXPERTS = Family(
    [
        Template(_weighted, {"results": "t k d", "weights": "t k"}, _as_moe),
        Template(lambda results: results.sum(1), {"results": "t k d"}, _as_moe),
    ],
    anchors={"mul", "sum", "bmm", "matmul", "einsum"},
    roots=_roots,
    near=1,
)


def raise_added_back(rewriter: Rewriter, total: Node) -> bool:
    """base.scatter_add(0, order // k, results * weights[order]) -> base + moe(...), and so for `index_add`."""
    base, dim, tokens, results, *alpha = arguments(total).values()
    like, walk = value(total), _Walk(set())
    if not (_follows_grouped_gemm(total) and like.ndim == 2):
        return False
    rows = Operand.of(tokens)
    by_row = len(rows.dims) == 1 or (same(rows.shape, value(results).shape) and rows.has_strides(1, 0))
    require(dim in (0, -2) and alpha in ([], [1]) and by_row, "the rows are not added to their tokens")
    k = walk.picks_per_token(rows if len(rows.dims) == 1 else rows.without(1))
    shapes = (value(walk.ids).numel(), value(results).shape), (like.shape[0] * k, (like.shape[0] * k, like.shape[1]))
    require(same(*shapes), "the rows are not added to their tokens")
    blank = walk_back(View.of(base), None, walk.nodes.add)

    def build(base: Tensor) -> Tensor:
        out = walk.experts(rewriter.tensors, results, None, like).to(like.dtype)
        rewriter.aliases.require_movable(walk.nodes, total)
        is_zero = read(blank) == 0.0 and not rewriter.aliases.writers(blank.node)
        return restrided(out if is_zero else out + base, like)

    rewriter.rebuild(total, build, base)
    return True
