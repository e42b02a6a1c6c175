"""Rules for pointwise maths, reductions and products."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ....graph.aliases import writers_of
from ....graph.nodes import Size, arguments, as_stored, call_of, index_of, input_of, leaves, name_of, same, value
from ..axes import Index, View, unravel, walk_back
from ..operand import Operand
from .forms import CREATORS, LENGTHS, Apply, Product, Term, plus, put, read, rule, spread, times, written_to


@rule("mul")
def _mul(v: View, a: dict[str, Any]) -> Term | None:
    for x, y in ((a["self"], a["other"]), (a["other"], a["self"])):
        if isinstance(y, Node) and name_of(y) == "sigmoid" and input_of(y) is x:  # x * sigmoid(x) -> silu(x)
            return Apply("silu", (spread(x, v.dims),))
        if _tests_sign(y, x, "gt", "ge"):
            return Apply("relu", (spread(x, v.dims),))
    if a["self"] is a["other"]:
        return _squared(spread(a["self"], v.dims))
    return times(spread(a["self"], v.dims), spread(a["other"], v.dims))


@rule("div", "true_divide")
def _div(v: View, a: dict[str, Any]) -> Term | None:
    below = spread(a["other"], v.dims)
    if a.get("rounding_mode") or below == 0.0:
        return None
    if name_of(a["self"]) == "exp" and (dim := _reduces(a["other"], a["self"], "sum")) is not None:
        return _softmax(v, {"self": input_of(a["self"]), "dim": dim})
    return times(spread(a["self"], v.dims), 1 / below if isinstance(below, float) else _inverse(below))


def _inverse(term: Any) -> Term:
    inner = read(walk_back(term)) if isinstance(term, View) else None
    if isinstance(inner, Apply) and inner.op == "sqrt":
        return inner._replace(op="rsqrt")
    if isinstance(inner, Product) and len(inner.factors) == 1 and inner.scale and not inner.summed:
        (root,) = inner.factors
        if isinstance(root, View) and name_of(walk_back(root).node) in ("sqrt", *LENGTHS):
            return times(_inverse(root), 1 / inner.scale)
    return Apply("reciprocal", (term,))


def _squared(term: Any) -> Term:
    """x.norm() ** 2 is the sum of squares."""
    inner = read(view) if isinstance(term, View) and name_of((view := walk_back(term)).node) in LENGTHS else None
    if isinstance(inner, Apply) and inner.op == "sqrt":
        (squares,) = inner.args
        return squares
    return times(term, term)


def _reduces(result: Any, source: Any, *names: str) -> int | None:
    """The dimension along which `result` is such a reduction of `source`, if it broadcasts back against it."""
    if not all(isinstance(node, Node) and isinstance(value(node), Tensor) for node in (result, source)):
        return None
    whole, shape = Operand.of(result), value(source).shape
    call = call_of(whole.node)
    if not whole.is_whole or name_of(call) not in names or input_of(call) is not source or index_of(whole.node):
        return None
    dims = leaves(arguments(call).get("dim"), int)
    if len(dims) != 1 or not shape or whole.dtype != value(source).dtype:
        return None
    kept = [1 if d == dims[0] % len(shape) else size for d, size in enumerate(shape)]
    return dims[0] % len(shape) if same(value(result).shape, kept) else None


def _tests_sign(condition: Any, x: Any, *names: str) -> bool:
    """Whether `condition` is one of these comparisons of `x` with 0."""
    return isinstance(condition, Node) and name_of(condition) in names and condition.args == (x, 0)


def _choice(v: View, condition: Node, chosen: Any, other: Any) -> Term:
    for x, rest, names in ((chosen, other, ("gt", "ge")), (other, chosen, ("lt", "le"))):
        if _tests_sign(condition, x, *names) and _as_number(spread(rest, v.dims)) == 0.0:
            return Apply("relu", (spread(x, v.dims),))
    return Apply("where", (spread(condition, v.dims), *(written_to(v.node, arg, v.dims) for arg in (chosen, other))))


def _as_number(term: Any) -> Any:
    """The value of a tensor that is filled with one; any other term as it is."""
    constant = read(walk_back(term)) if isinstance(term, View) else term
    return constant if isinstance(constant, float) else term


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
        return _squared(x)
    if exponent in (-0.5, 0.5):
        return Apply("sqrt" if exponent > 0 else "rsqrt", (x,))
    return Apply("pow", (x, exponent))


@rule("sum", "mean")
def _sum(v: View, a: dict[str, Any]) -> Term | None:
    shape, outer = value(a["self"]).shape, iter(v.dims)
    reduced = {d % len(shape) for d in a.get("dim") or range(len(shape))} if shape else set()
    if value(v.node).is_floating_point() != value(a["self"]).is_floating_point():
        return None
    dims = []
    for d, size in enumerate(shape):
        own = next(outer) if d not in reduced or a.get("keepdim") else Index()
        dims.append(Index.over(size) if d in reduced else own)
    summed = tuple(dims[d] for d in sorted(reduced))
    return Product((View(a["self"], tuple(dims)),), 1.0, summed, summed if name_of(v.node) == "mean" else ())


@rule("cumsum")
def _running_sum(v: View, a: dict[str, Any]) -> Term | None:
    """Its last entry is a sum."""
    if not v.dims or not value(v.node).is_floating_point() or value(v.node).dtype != value(a["self"]).dtype:
        return None
    index, size = v.dims[a["dim"]], value(v.node).shape[a["dim"]]
    over = Index.over(size)
    terms = View(a["self"], put(v.dims, a["dim"], over))
    if index.covers(size):
        return Apply("cumsum", (terms,), (("runs over", over), ("yields", index)))
    return times(terms, summed=[over]) if not index.axes and same(index.offset, size - 1) else None


@rule("linalg_solve_triangular")
def _solve(v: View, a: dict[str, Any]) -> Term | None:
    """With a unit lower triangle, it is a product with the inverse. The other entries are not read."""
    *lead, row, column = v.dims
    size = value(a["self"]).shape[-1]
    if a["upper"] or not (a["left"] and a["unitriangular"] and row.covers(size)):
        return None
    i, j, inner = (Index.over(size) for _ in range(3))

    def inverse(second: Index) -> Apply:
        along = ("has as rows", i), ("has as columns", j), ("yields as rows", row), ("yields as columns", second)
        return Apply("a triangle's inverse", (spread(a["self"], [*lead, i, j]),), along)

    right = Operand.of(a["B"])
    is_identity = name_of(right.node) == "eye" and right.is_whole and same(value(right.node).shape, (size, size))
    if is_identity and column.covers(size) and not writers_of(right.node):
        return inverse(column)
    return times(inverse(inner), spread(a["B"], [*lead, inner, column]), summed=[inner])


@rule(*LENGTHS)
def _length(v: View, a: dict[str, Any]) -> Term | None:
    dims = leaves(a.get("dim"), int)
    if a.get("ord", a.get("p")) not in (2, None) or len(dims) != 1 or value(a["self"]).is_complex():
        return None
    total = _sum(v, {"self": a["self"], "dim": dims, "keepdim": a["keepdim"]})
    return Apply("sqrt", (total._replace(factors=total.factors * 2),)) if isinstance(total, Product) else None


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
        return default if given is None else _as_number(spread(given, v.dims))

    x, low, high = spread(a["self"], v.dims), bound("min", -math.inf), bound("max", math.inf)
    if (low, high) == (0.0, math.inf):
        return Apply("relu", (x,))
    if "other" in a and not (isinstance(low, float) and isinstance(high, float)):
        return Apply(name_of(v.node), (x, spread(a["other"], v.dims)))
    return Apply("clamp", (x, low, high))


@rule(*CREATORS)
def _constant(v: View, a: dict[str, Any]) -> Term | None:
    fill = a.get("fill_value", a.get("s", "ones" in name_of(v.node)))
    return as_stored(fill, value(v.node).dtype) if isinstance(fill, int | float) else None


@rule("dropout")
def _dropout(v: View, a: dict[str, Any]) -> Term | None:
    return times(View(a["input"], v.dims)) if not a["train"] or a["p"] == 0 else None


@rule("where")
def _where(v: View, a: dict[str, Any]) -> Term | None:
    return _choice(v, a["condition"], a["self"], a["other"])


@rule("masked_fill")
def _masked_fill(v: View, a: dict[str, Any]) -> Term | None:
    return _choice(v, a["mask"], a["value"], a["self"])


def _softmax_of(scores: Callable[[Index], Any], index: Index, size: Size) -> Apply:
    over = Index.over(size)
    return Apply("softmax", (scores(over),), (("runs over", over), ("yields", index)))


@rule("softmax", "_softmax")
def _softmax(v: View, a: dict[str, Any]) -> Term | None:
    x, dim = a["self"], a["dim"]
    if not v.dims:
        return None
    if name_of(x) == "sub" and (shift := arguments(x))["alpha"] == 1:
        less_its_maximum = _reduces(shift["other"], shift["self"], "amax", "max") == dim % len(v.dims)
        x = shift["self"] if less_its_maximum else x  # which changes nothing
    if not v.dims[dim].covers(size := value(v.node).shape[dim]):
        return _softmax_with_sink(v, x, dim, size - 1)
    return _softmax_of(lambda over: View(x, put(v.dims, dim, over)), v.dims[dim], size)


def _softmax_with_sink(v: View, joined: Node, dim: int, size: Size) -> Term | None:
    """cat([scores, sink]).softmax()[:-1], or with the sink first."""
    offset, cat = v.dims[dim].offset, Operand.of(joined)
    yields, over = v.dims[dim]._replace(offset=0), Index.over(size)
    if name_of(cat.node) not in ("cat", "concat") or not cat.is_whole or not yields.covers(size):
        return None
    given, shape = arguments(cat.node), value(cat.node).shape
    if len(given["tensors"]) != 2 or not same(shape, cat.shape) or (given["dim"] - dim) % len(shape):
        return None
    scores, sink = given["tensors"][:: 1 if same(offset, 0) else -1]
    if value(sink).ndim != len(shape) or not same(value(sink).shape[dim], 1):
        return None
    args = View(scores, put(v.dims, dim, over)), View(sink, put(v.dims, dim, Index()))
    return Apply("softmax with a sink", args, (("runs over", over), ("yields", yields)))


def _by_group(table: Node, lead: list[Index], attention: Node) -> list[Index] | None:
    """The leading positions in keys or values that each serve a group of the result's heads."""
    groups, heads = value(table).shape[-3], value(attention).shape[-3]
    if same(groups, 1) or same(groups, heads):
        return lead
    halves = unravel(lead[-1], (groups, heads // groups))
    return None if halves is None else [*lead[:-1], halves[0]]


@rule("scaled_dot_product_attention")
def _attention(v: View, a: dict[str, Any]) -> Term | None:
    (*lead, row, column), keys, mask = v.dims, value(a["key"]), a["attn_mask"]
    if a["is_causal"] or a["dropout_p"] or not isinstance(keys.shape[-1], int):
        return None
    key_lead, value_lead = (_by_group(a[name], lead, v.node) if a["enable_gqa"] else lead for name in ("key", "value"))
    if key_lead is None or value_lead is None:
        return None
    scale = keys.shape[-1] ** -0.5 if a["scale"] is None else spread(a["scale"], ())
    key = Index.over(keys.shape[-2])

    def scores(over: Index) -> Any:
        inner = Index.over(keys.shape[-1])
        dots = times(
            spread(a["query"], [*lead, row, inner]), spread(a["key"], [*key_lead, over, inner]), scale, summed=[inner]
        )
        if mask is None or value(mask).dtype != torch.bool:
            return plus(dots, mask and spread(mask, [*lead, row, over]))
        return Apply("where", (spread(mask, [*lead, row, over]), dots, -math.inf))

    values = spread(a["value"], [*value_lead, key, column])
    return times(_softmax_of(scores, key, keys.shape[-2]), values, summed=[key])


@rule("rms_norm")
def _rms_norm(v: View, a: dict[str, Any]) -> Term | None:
    x, count = value(a["input"]), len(a["normalized_shape"])
    over = tuple(Index.over(n) for n in x.shape[-count:])
    inner = View(a["input"], (*v.dims[:-count], *over))
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if a["eps"] is None else spread(a["eps"], ())
    inverse = Apply("rsqrt", (plus(Product((inner, inner), 1.0, over, over), eps),))
    return times(View(a["input"], v.dims), inverse, spread(a["weight"], v.dims) if a["weight"] else 1.0)
