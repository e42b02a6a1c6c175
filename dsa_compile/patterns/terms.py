"""Canonical forms. Each rule reads one ATen op as a product or a named function, and leaves the graph as it is.

Every contraction (linear, matmul, einsum, multiply and sum, attention) becomes a `Product`, every masking a "where",
and every lookup a "gather". A new spelling costs one rule here.
"""

import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .axes import Index, View, unravel, walk_back
from .nodes import Size, arguments, is_aten, is_run_time_float, name_of, same, value
from .operand import shape_behind


class Product(NamedTuple):
    """scale * the sum over `summed` of the factors' product, divided by the size of `averaged`."""

    factors: tuple[Any, ...]
    scale: float = 1.0
    summed: tuple[Index, ...] = ()
    averaged: tuple[Index, ...] = ()


class Apply(NamedTuple):
    """A function of its `args`. `along` holds the axes that it acts on, each with a word for its role."""

    op: str
    args: tuple[Any, ...] = ()
    along: tuple[tuple[str, Index], ...] = ()
    source: View | None = None


Term = View | Product | Apply | float
Rule = Callable[[View, dict[str, Any]], Term | None]
RULES: dict[str, Rule] = {}
CREATORS = {"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "scalar_tensor"}
COMMUTATIVE = {"add", "eq", "ne", "maximum", "minimum", "bitwise_and", "bitwise_or"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def read(view: View) -> Term | None:
    """The canonical form of the op behind a view, or None for an input or an op without one."""
    call = view.node.all_input_nodes[0] if view.node.target is operator.getitem else view.node
    if not is_aten(call) or call.target._schema.is_mutable or view.through not in (None, "not"):
        return None
    if not isinstance(value(view.node), Tensor):
        return None
    name = name_of(call)
    if name in RULES:
        term = RULES[name](view._replace(through=None), arguments(call))
    elif torch.Tag.pointwise in call.target.tags:
        given = [a for a in arguments(call).values() if a is not None]
        words = "".join(f" {a}" for a in given if isinstance(a, str) and a != "none")
        term = Apply(name + words, tuple(spread(a, view.dims) for a in given if not isinstance(a, str)))
    else:
        return None
    if view.through and term is not None:
        term = negated(term)
    return term._replace(source=view) if isinstance(term, Apply) else term


def negated(term: Term) -> Term:
    if isinstance(term, View):
        return term._replace(through=None if term.through else "not")
    if isinstance(term, Apply) and term.op == "not":
        return term.args[0]
    return float(not term) if isinstance(term, float) else Apply("not", (term,))


def spread(arg: Any, dims: Sequence[Index]) -> Any:
    """An operand that broadcasts against `dims`."""
    if not isinstance(arg, Node):
        return float(arg) if isinstance(arg, int | float) else Apply(repr(arg))
    if is_run_time_float(arg):  # a match that relies on it adds the guard
        return float(value(arg).node.hint)
    if not isinstance(value(arg), Tensor):
        return Apply("a run-time number")
    shape = value(arg).shape
    return View(arg, tuple(Index() if same(n, 1) else i for n, i in zip(shape, dims[len(dims) - len(shape) :])))


def put(dims: Sequence[Index], at: int, index: Index) -> tuple[Index, ...]:
    return tuple(index if i == at % len(dims) else old for i, old in enumerate(dims))


def times(*terms: Any, scale: float = 1.0, summed: Sequence[Index] = ()) -> Product:
    scale *= math.prod(t for t in terms if isinstance(t, float))
    return Product(tuple(t for t in terms if not isinstance(t, float)), scale, tuple(summed))


def plus(a: Any, b: Any) -> Any:
    return a if b is None else Apply("add", (a, b))


def is_integer(arg: Any) -> bool:
    return not value(arg).is_floating_point() if isinstance(arg, Node) and isinstance(value(arg), Tensor) else True


@rule("mul")
def _mul(v: View, a: dict[str, Any]) -> Term | None:
    for x, y in ((a["self"], a["other"]), (a["other"], a["self"])):
        if isinstance(y, Node) and name_of(y) == "sigmoid" and y.args[0] is x:  # x * sigmoid(x) -> silu(x)
            return Apply("silu", (spread(x, v.dims),))
    return times(spread(a["self"], v.dims), spread(a["other"], v.dims))


@rule("div", "true_divide")
def _div(v: View, a: dict[str, Any]) -> Term | None:
    below = spread(a["other"], v.dims)
    if a.get("rounding_mode") or below == 0.0:
        return None
    return times(spread(a["self"], v.dims), 1 / below if isinstance(below, float) else _inverse(below))


def _inverse(term: Any) -> Term:
    if isinstance(term, View) and isinstance(inner := read(walk_back(term)), Apply) and inner.op == "sqrt":
        return inner._replace(op="rsqrt")
    return Apply("reciprocal", (term,))


@rule("reciprocal")
def _reciprocal(v: View, a: dict[str, Any]) -> Term | None:
    return _inverse(spread(a["self"], v.dims))


@rule("neg")
def _neg(v: View, a: dict[str, Any]) -> Term | None:
    return times(spread(a["self"], v.dims), -1.0)


@rule("add", "sub")
def _add(v: View, a: dict[str, Any]) -> Term | None:
    if not isinstance(alpha := spread(a["alpha"], ()), float):
        return None
    other, sign = spread(a["other"], v.dims), alpha * (-1 if name_of(v.node) == "sub" else 1)
    if sign != 1:
        other = other * sign if isinstance(other, float) else times(other, float(sign))
    return plus(spread(a["self"], v.dims), other)


@rule("pow", "square")
def _pow(v: View, a: dict[str, Any]) -> Term | None:
    x, exponent = spread(a["self"], v.dims), spread(a.get("exponent", 2), v.dims)
    if exponent == 2.0:
        return times(x, x)
    return (
        Apply({-0.5: "rsqrt", 0.5: "sqrt"}[exponent], (x,)) if exponent in (-0.5, 0.5) else Apply("pow", (x, exponent))
    )


@rule("sum", "mean")
def _sum(v: View, a: dict[str, Any]) -> Term | None:
    shape, outer = value(a["self"]).shape, iter(v.dims)
    reduced = {d % len(shape) for d in a.get("dim") or range(len(shape))} if shape else set()
    if value(v.node).is_floating_point() != value(a["self"]).is_floating_point():
        return None
    dims = [
        Index.over(n) if d in reduced and (not a.get("keepdim") or next(outer) is not None) else next(outer)
        for d, n in enumerate(shape)
    ]
    summed = tuple(dims[d] for d in sorted(reduced))
    return Product((View(a["self"], tuple(dims)),), 1.0, summed, summed if name_of(v.node) == "mean" else ())


def _contract(left: Node, right: Node, dims: Sequence[Index], transposed: bool = False) -> Product:
    inner, rest = Index.over(value(left).shape[-1]), list(dims)
    column = [rest.pop()] if value(right).ndim > 1 else []
    row = [rest.pop()] if value(left).ndim > 1 else []
    second = [*column, inner] if transposed else [inner, *column]
    return times(spread(left, [*rest, *row, inner]), spread(right, [*rest, *second]), summed=[inner])


@rule("matmul", "mm", "bmm", "mv")
def _matmul(v: View, a: dict[str, Any]) -> Term | None:
    left, right, *_ = a.values()
    return _contract(left, right, v.dims)


@rule("linear")
def _linear(v: View, a: dict[str, Any]) -> Term | None:
    return plus(_contract(a["input"], a["weight"], v.dims, transposed=True), a["bias"] and spread(a["bias"], v.dims))


@rule("addmm")
def _addmm(v: View, a: dict[str, Any]) -> Term | None:
    plain = a["alpha"] == a["beta"] == 1
    return plus(_contract(a["mat1"], a["mat2"], v.dims), spread(a["self"], v.dims)) if plain else None


@rule("tensordot")
def _tensordot(v: View, a: dict[str, Any]) -> Term | None:
    outer, summed = iter(v.dims), [Index.over(value(a["self"]).shape[d]) for d in a["dims_self"]]

    def factor(node: Node, reduced: Sequence[int]) -> View:
        inner = {d % value(node).ndim: index for d, index in zip(reduced, summed)}
        return spread(node, [inner[d] if d in inner else next(outer) for d in range(value(node).ndim)])

    sizes = ([value(a[name]).shape[d] for d in a[f"dims_{name}"]] for name in ("self", "other"))
    if not same(*sizes):
        return None
    return times(factor(a["self"], a["dims_self"]), factor(a["other"], a["dims_other"]), summed=summed)


@rule("einsum")
def _einsum(v: View, a: dict[str, Any]) -> Term | None:
    inputs, arrow, output = a["equation"].replace(" ", "").partition("->")

    def spelled(text: str, rank: int) -> str:
        return text.replace("...", string.digits[10 - (rank - len(text) + 3) :] if "..." in text else "")

    names = [spelled(text, value(node).ndim) for text, node in zip(inputs.split(","), a["tensors"])]
    if not arrow:
        output = "..." * ("..." in inputs) + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    if any(len(set(text)) < len(text) for text in names):
        return None
    indices, summed = dict(zip(spelled(output, len(v.dims)), v.dims)), []
    for text, node in zip(names, a["tensors"]):
        for letter, size in zip(text, value(node).shape):
            if letter not in indices and not same(size, 1):
                indices[letter] = Index.over(size)
                summed.append(indices[letter])
    factors = (spread(node, [indices.get(c, Index()) for c in text]) for text, node in zip(names, a["tensors"]))
    return times(*factors, summed=summed)


@rule("clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum")
def _clamp(v: View, a: dict[str, Any]) -> Term | None:
    def bound(name: str, default: float) -> Any:
        given = a.get("other") if name_of(v.node) == {"min": "maximum", "max": "minimum"}[name] else a.get(name)
        term = default if given is None else spread(given, v.dims)
        constant = read(walk_back(term)) if isinstance(term, View) else term
        return constant if isinstance(constant, float) else term

    x, low, high = spread(a["self"], v.dims), bound("min", -math.inf), bound("max", math.inf)
    if (low, high) == (0.0, math.inf):
        return Apply("relu", (x,))
    if "other" in a and not (isinstance(low, float) and isinstance(high, float)):
        return Apply(name_of(v.node), (x, spread(a["other"], v.dims)))
    return Apply("clamp", (x, low, high))


@rule(*CREATORS)
def _constant(v: View, a: dict[str, Any]) -> Term | None:
    fill = a.get("fill_value", a.get("s", 0))
    return float(fill) if isinstance(fill, int | float) else None


@rule("dropout")
def _dropout(v: View, a: dict[str, Any]) -> Term | None:
    return times(View(a["input"], v.dims)) if not a["train"] or a["p"] == 0 else None


@rule("where")
def _where(v: View, a: dict[str, Any]) -> Term | None:
    return Apply("where", tuple(spread(a[name], v.dims) for name in ("condition", "self", "other")))


@rule("masked_fill")
def _masked_fill(v: View, a: dict[str, Any]) -> Term | None:
    return Apply("where", tuple(spread(a[name], v.dims) for name in ("mask", "value", "self")))


@rule("gt", "lt", "ge", "le")
def _compare(v: View, a: dict[str, Any]) -> Term | None:
    name, pair = name_of(v.node), (spread(a["self"], v.dims), spread(a["other"], v.dims))
    if name in ("ge", "le") and not (is_integer(a["self"]) and is_integer(a["other"])):
        return Apply(name, pair)  # with NaN, `a >= b` is not `not a < b`
    greater = Apply("gt", pair if name in ("gt", "le") else pair[::-1])
    return greater if name in ("gt", "lt") else negated(greater)


@rule("arange")
def _arange(v: View, a: dict[str, Any]) -> Term | None:
    counts = a.get("start", 0) == 0 and a.get("step", 1) == 1 and v.dims[0].covers(value(v.node).shape[0])
    return Apply("arange", (), (("counts", v.dims[0]),)) if counts and is_integer(v.node) else None


def _softmax_of(scores: Callable[[Index], Any], index: Index, size: Size) -> Apply:
    over = Index.over(size)
    return Apply("softmax", (scores(over),), (("runs over", over), ("yields", index)))


@rule("softmax", "_softmax")
def _softmax(v: View, a: dict[str, Any]) -> Term | None:
    dim = a["dim"]
    if not v.dims or not v.dims[dim].covers(size := value(v.node).shape[dim]):
        return None
    return _softmax_of(lambda over: View(a["self"], put(v.dims, dim, over)), v.dims[dim], size)


@rule("scaled_dot_product_attention")
def _attention(v: View, a: dict[str, Any]) -> Term | None:
    (*lead, row, column), keys, mask = v.dims, value(a["key"]), a["attn_mask"]
    grouped = a["enable_gqa"] and not (same(keys.shape[-3], 1) or same(keys.shape[-3], value(v.node).shape[-3]))
    if a["is_causal"] or a["dropout_p"] or grouped or not isinstance(keys.shape[-1], int):
        return None
    scale = keys.shape[-1] ** -0.5 if a["scale"] is None else spread(a["scale"], ())
    key = Index.over(keys.shape[-2])

    def scores(over: Index) -> Any:
        inner = Index.over(keys.shape[-1])
        dots = times(
            spread(a["query"], [*lead, row, inner]), spread(a["key"], [*lead, over, inner]), scale, summed=[inner]
        )
        if mask is None or value(mask).dtype != torch.bool:
            return plus(dots, mask and spread(mask, [*lead, row, over]))
        return Apply("where", (spread(mask, [*lead, row, over]), dots, -math.inf))

    return times(_softmax_of(scores, key, keys.shape[-2]), spread(a["value"], [*lead, key, column]), summed=[key])


@rule("rms_norm")
def _rms_norm(v: View, a: dict[str, Any]) -> Term | None:
    x, count = value(a["input"]), len(a["normalized_shape"])
    over = tuple(Index.over(n) for n in x.shape[-count:])
    inner = View(a["input"], (*v.dims[:-count], *over))
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if a["eps"] is None else spread(a["eps"], ())
    inverse = Apply("rsqrt", (plus(Product((inner, inner), 1.0, over, over), eps),))
    return times(View(a["input"], v.dims), inverse, spread(a["weight"], v.dims) if a["weight"] else 1.0)


@rule("topk")
def _topk(v: View, a: dict[str, Any]) -> Term | None:
    dim, k = a["dim"], a["k"]
    if not v.dims or not isinstance(k, int) or not v.dims[dim].covers(k):
        return None
    over = Index.over(value(a["self"]).shape[dim])
    op = f"{'top' if a['largest'] else 'bottom'}-k {'indices' if v.node.args[1] else 'values'}"
    return Apply(op, (View(a["self"], put(v.dims, dim, over)), float(k)), (("ranks", over), ("yields", v.dims[dim])))


@rule("scatter")
def _scatter(v: View, a: dict[str, Any]) -> Term | None:
    """A mask that is set at some indices."""
    dim, picks = a["dim"], value(a["index"]).shape
    blank = read(walk_back(View(a["self"], v.dims)))
    if not v.dims or len(picks) != len(v.dims) or a.get("reduce"):
        return None
    if blank != 0.0 or a.get("value") != 1 or not v.dims[dim].covers(value(v.node).shape[dim]):
        return None
    if not all(same(n, m) or d == dim % len(picks) for d, (n, m) in enumerate(zip(picks, value(v.node).shape))):
        return None
    over = Index.over(picks[dim])
    return Apply("marks", (View(a["index"], put(v.dims, dim, over)),), (("sets", v.dims[dim]), ("reads", over)))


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
