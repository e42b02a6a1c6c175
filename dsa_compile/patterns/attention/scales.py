"""Move a scale that is held in a tensor from attention's scores to its queries, where the patterns expect none."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.aliases import laid_out_alike
from ...graph.nodes import arguments, is_item, name_of, require, same, value
from ...graph.rewriter import Rewriter
from ..engine.apply import after, only_moves
from ..engine.axes import CASTS, View, atoms, hint, step_back
from ..engine.operand import Operand
from ..engine.pattern import LOOKUPS
from ..engine.terms import Product, read, spread

SOFTMAXES, RECTIFIERS = ("softmax", "exp"), ("relu", "clamp", "where")


class Dots(NamedTuple):
    """Products of two activations, and the nodes from them to the scores."""

    products: list[View]
    nodes: list[Node]


def _dots_behind(view: View) -> Dots:
    """Declines unless a value is a sum of such products, each times a constant, that nothing else reads."""
    node, name = view.node, name_of(view.node)
    require(len(node.users) == 1 and not is_item(node) and isinstance(value(node), Tensor), "the scores are shared")
    require(value(node).is_floating_point() and value(node).itemsize > 1, "the scores are not floats")
    sources = node.all_input_nodes
    if name in ("einsum", "matmul", "bmm"):
        require(len(sources) == 2, "the product is not of two tensors")
        return Dots([view], [node])
    if name == "add" and len(sources) == 2 and arguments(node)["alpha"] == 1:
        parts = [spread(source, view.dims) for source in sources]
    elif name in ("mul", "div") and isinstance(arguments(node)["other"], int | float) and not node.kwargs:
        parts = [View(sources[0], view.dims)]
    else:
        require(only_moves(node), f"the scores come from {name}")
        parts = [View(sources[0], view.dims) if name in CASTS else step_back(view)]
    require(all(isinstance(part, View) and part.through is None for part in parts), "a view cannot be followed")
    found = list(map(_dots_behind, parts))
    return Dots([p for dots in found for p in dots.products], [node, *(n for dots in found for n in dots.nodes)])


def _queries(product: Node) -> Node:
    """The operand that is not looked up, or else the smaller."""
    lookups = (*LOOKUPS, "dsa::read_rows")
    return min(product.all_input_nodes, key=lambda n: (name_of(Operand.of(n).node) in lookups, hint(value(n).numel())))


def _along_queries(scale: View, product: View) -> Operand:
    """The scale for each element of a product's queries. Declines if it varies with the keys."""
    q, term = _queries(product.node), read(product)
    factors = [f for f in term.factors if isinstance(f, View) and f.node is q] if isinstance(term, Product) else []
    require(len(factors) == 1, "the queries are not one factor of the product")
    dims = factors[0].dims
    require(set(atoms(scale.dims)) <= set(atoms(dims)), "the scale varies with the keys")
    whole = all(index.is_prefix and index.covers(size) for index, size in zip(dims, value(q).shape))
    require(whole, "the scores come from only some of the queries")
    return Operand.bind(scale, [index.axes if set(index.axes) & set(atoms(scale.dims)) else () for index in dims])


def scale_first(rewriter: Rewriter, node: Node) -> Node | None:
    """(q @ k) * s -> (q * s) @ k, for one scale, or one for each token or head."""
    if len(node.all_input_nodes) != 2 or not all(isinstance(value(n), Tensor) for n in node.all_input_nodes):
        return None
    scores, scale = arguments(node)["self"], arguments(node)["other"]
    if node.target is torch.ops.aten.mul.Tensor and hint(value(scores).numel()) < hint(value(scale).numel()):
        scores, scale = scale, scores
    if not laid_out_alike(value(scores), value(node)):
        return None
    dims, single = View.of(node).dims, same(value(scale).numel(), 1)
    dots = _dots_behind(View(scores, dims))
    readers = (*SOFTMAXES, *RECTIFIERS) if single else SOFTMAXES
    if not any(name_of(later) in readers for later in after(3)(node)):
        return None
    require(not any(rewriter.aliases.writers(n) for n in (scale, node, *dots.nodes)), "the scores are written to")
    windows = [None if single else _along_queries(spread(scale, dims), product) for product in dots.products]
    if scale > min(dots.nodes):
        rewriter.aliases.require_movable(dots.nodes, node)
        for earlier in sorted(dots.nodes):
            node.prepend(earlier)

    def scaled(q: Tensor, window: Operand | None) -> Tensor:
        factor = window.build(rewriter.tensors) if window else rewriter.tensors(scale).reshape(())
        return node.target(q, factor).to(q.dtype)

    for product, window in zip(dots.products, windows):
        q = _queries(product.node)
        product.node.replace_input_with(q, rewriter.emit(product.node, lambda q, w=window: scaled(q, w), q))
    rewriter.replace(node, scores)
    return dots.products[0].node
