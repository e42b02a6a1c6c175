"""Rules for comparisons, triangles, top-k, lookups and pairs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ....graph.aliases import writers_of
from ....graph.nodes import index_of, leaves, name_of, same, value
from ..axes import Index, View, unravel, walk_back
from ..operand import shape_behind
from .forms import Apply, Term, is_integer, negated, plus, put, read, rule, spread, times, written_to


@rule("gt", "lt", "ge", "le")
def _compare(v: View, a: dict[str, Any]) -> Term | None:
    name, pair = name_of(v.node), (spread(a["self"], v.dims), spread(a["other"], v.dims))
    if name in ("ge", "le") and not (is_integer(a["self"]) and is_integer(a["other"])):
        return Apply(name, pair)  # with NaN, `a >= b` is not `not a < b`
    greater = Apply("gt", pair if name in ("gt", "le") else pair[::-1])
    return greater if name in ("gt", "lt") else negated(greater)


@rule("__and__", "__or__")
def _bitwise(v: View, a: dict[str, Any]) -> Term | None:
    return Apply(f"bitwise_{name_of(v.node).strip('_')}", (spread(a["self"], v.dims), spread(a["other"], v.dims)))


@rule("arange")
def _arange(v: View, a: dict[str, Any]) -> Term | None:
    counts = a.get("start", 0) == 0 and a.get("step", 1) == 1 and v.dims[0].covers(value(v.node).shape[0])
    return Apply("arange", (), (("counts", v.dims[0]),)) if counts and is_integer(v.node) else None


@rule("triu", "tril")
def _triangle(v: View, a: dict[str, Any]) -> Term | None:
    """A triangle that ends at the main diagonal, as a comparison of each entry's row with its column."""
    is_upper, diagonal = name_of(v.node) == "triu", a["diagonal"]
    is_strict = diagonal == (1 if is_upper else -1)
    if not (is_strict or diagonal == 0) or not all(map(Index.covers, v.dims[-2:], value(v.node).shape[-2:])):
        return None
    row, column = (Apply("arange", (), (("counts", index),)) for index in v.dims[-2:])
    beyond = Apply("gt", (column, row) if is_upper == is_strict else (row, column))
    inside, entries = beyond if is_strict else negated(beyond), View(a["self"], v.dims)
    if value(v.node).dtype != torch.bool:
        return Apply("where", (inside, entries, 0.0))
    return inside if not writers_of(a["self"]) and read(entries) == 1.0 else None


@rule("topk")
def _topk(v: View, a: dict[str, Any]) -> Term | None:
    dim, k = a["dim"], a["k"]
    if not v.dims or not isinstance(k, int) or not v.dims[dim].covers(k):
        return None
    over = Index.over(value(a["self"]).shape[dim])
    op = f"{'top' if a['largest'] else 'bottom'}-k {'indices' if index_of(v.node) else 'values'}"
    return Apply(op, (View(a["self"], put(v.dims, dim, over)), float(k)), (("ranks", over), ("yields", v.dims[dim])))


@rule("amax", "max")
def _largest(v: View, a: dict[str, Any]) -> Term | None:
    """Along a dimension, it is a top-k of one."""
    if "other" in a:
        return Apply("max", (spread(a["self"], v.dims), spread(a["other"], v.dims)))
    shape, dims = value(a["self"]).shape, leaves(a.get("dim"), int)
    if not shape or len(dims) != 1 or index_of(v.node):
        return None
    dim = dims[0] % len(shape)
    over = Index.over(shape[dim])
    source = View(a["self"], (*v.dims[:dim], over, *v.dims[dim + bool(a["keepdim"]) :]))
    return Apply("top-k values", (source, 1.0), (("ranks", over), ("yields", Index())))


@rule("scatter")
def _scatter(v: View, a: dict[str, Any]) -> Term | None:
    """A mask that has one number at some indices and another elsewhere. Its last columns may be cut off."""
    dim, picks, like = a["dim"], value(a["index"]).shape, value(v.node)
    blank, mark = read(walk_back(View(a["self"], v.dims))), written_to(v.node, a.get("value"), ())
    if not v.dims or len(picks) != len(v.dims) or a.get("reduce"):
        return None
    if not isinstance(blank, float) or not isinstance(mark, float) or not v.dims[dim].is_prefix:
        return None
    if not all(same(n, m) or d == dim % len(picks) for d, (n, m) in enumerate(zip(picks, like.shape))):
        return None
    over = Index.over(picks[dim])
    marks = Apply("marks", (View(a["index"], put(v.dims, dim, over)),), (("sets", v.dims[dim]), ("reads", over)))
    if (blank, mark) == (1, 0) and like.dtype == torch.bool:
        return negated(marks)
    return marks if (blank, mark) == (0, 1) else Apply("where", (marks, mark, blank))


@rule("to", "_to_copy")
def _as_mask(v: View, a: dict[str, Any]) -> Term | None:
    inner = read(walk_back(View(a["self"], v.dims))) if value(v.node).dtype == torch.bool else None
    return inner if isinstance(inner, Apply) and inner.op == "marks" else None


def _gather(table: Node, dims: Sequence[Index], dim: int, index: Any, through: str | None = None) -> Apply | None:
    if not dims or not shape_behind(table, through):
        return None
    row = Index.over(shape_behind(table, through)[dim])
    rows = View(table, put(dims, dim, row), through) if through else spread(table, put(dims, dim, row))
    return Apply("gather", (rows, index), (("picks from", row),))


@rule("gather", "take_along_dim")
def _gather_along(v: View, a: dict[str, Any]) -> Term | None:
    index = spread(a.get("index") or a["indices"], v.dims)
    return None if a["dim"] is None else _gather(a["self"], v.dims, a["dim"], index)


@rule("index_select")
def _index_select(v: View, a: dict[str, Any]) -> Term | None:
    return _gather(a["self"], v.dims, a["dim"], spread(a["index"], [v.dims[a["dim"]]])) if v.dims else None


@rule("embedding")
def _embedding(v: View, a: dict[str, Any]) -> Term | None:
    return _gather(a["weight"], (Index(), v.dims[-1]), 0, spread(a["indices"], v.dims[:-1]))


@rule("dsa::read_rows")
def _read_rows(v: View, a: dict[str, Any]) -> Term | None:
    return _gather(v.node, (Index(), v.dims[-1]), 0, spread(a["slots"], v.dims[:-1]), "rows")


@rule("index")
def _index(v: View, a: dict[str, Any]) -> Term | None:
    """`table[..., indices, ...]`, where every other index tensor is an `arange` over a batch dimension."""
    given = {d: node for d, node in enumerate(a["indices"]) if node is not None}
    if any(value(node).dtype not in (torch.int32, torch.int64) for node in given.values()):
        return None
    rank = max(value(node).ndim for node in given.values())
    start = min(given) if max(given) - min(given) == len(given) - 1 else 0
    picked, rest = v.dims[start : start + rank], iter((*v.dims[:start], *v.dims[start + rank :]))
    dims, lookups = [], []
    for d in range(value(a["self"]).ndim):
        index = spread(given[d], picked) if d in given else None
        counter = index and read(walk_back(index))
        if isinstance(counter, Apply) and counter.op == "arange":
            dims.append(counter.along[0][1])
        else:
            dims.append(Index() if index else next(rest))
            lookups += [(d, index)] if index else []
    return _gather(a["self"], dims, *lookups[0]) if len(lookups) == 1 else None


def _pair(first: Any, second: Any, which: Index) -> Term | None:
    return Apply("pair", (first, second), (("joins", which),)) if which.covers(2) else None


@rule("stack")
def _stack(v: View, a: dict[str, Any]) -> Term | None:
    rest = list(v.dims)
    which = rest.pop(a["dim"])
    return _pair(*(View(t, tuple(rest)) for t in a["tensors"]), which) if len(a["tensors"]) == 2 else None  # type: ignore


@rule("cat", "concat", "concatenate")
def _cat(v: View, a: dict[str, Any]) -> Term | None:
    shapes, dim = [value(t).shape for t in a["tensors"]], a["dim"]
    if len(shapes) != 2 or not same(*shapes) or not v.dims or not (halves := unravel(v.dims[dim], (2, shapes[0][dim]))):
        return None
    first, second = (View(t, put(v.dims, dim, halves[1])) for t in a["tensors"])
    return _pair(first, second, halves[0])


@rule("view_as_real")
def _complex_product(v: View, a: dict[str, Any]) -> Term | None:
    """(x + iy)(c + is) = (xc - ys) + i(yc + xs)."""
    product = walk_back(View(a["self"], v.dims[:-1]))
    if name_of(product.node) != "mul" or not all(isinstance(arg, Node) for arg in product.node.args):
        return None

    def parts(arg: Any) -> list[View]:
        z = walk_back(spread(arg, product.dims))
        if name_of(z.node) == "view_as_complex":
            return [View(z.node.all_input_nodes[0], (*z.dims, Index((), i))) for i in (0, 1)]
        return [z._replace(through=part) for part in ("real", "imag")]

    if not all(value(arg).is_complex() for arg in product.node.all_input_nodes):
        return None
    (x, y), (c, s) = map(parts, product.node.args)
    return _pair(plus(times(x, c), times(y, s, -1.0)), plus(times(y, c), times(x, s)), v.dims[-1])
