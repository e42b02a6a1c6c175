"""The canonical forms, and reading a node as one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ....graph.nodes import arguments, as_stored, call_of, is_aten, is_run_time_float, name_of, same, value
from ..axes import Index, View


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
CREATORS |= {"ones", "ones_like", "new_ones"}
LENGTHS = ("linalg_vector_norm", "linalg_norm", "norm")
COMMUTATIVE = {"add", "eq", "ne", "maximum", "minimum", "bitwise_and", "bitwise_or"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def read(view: View) -> Term | None:
    """The canonical form of the op behind a view, or None for an input or an op without one."""
    call = call_of(view.node)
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
        (inner,) = term.args
        return inner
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


def written_to(node: Node, arg: Any, dims: Sequence[Index]) -> Any:
    """A fill for some of a node's elements. Integers and booleans hold only part of a number."""
    fill, dtype = spread(arg, dims), value(node).dtype
    if not isinstance(fill, float) or dtype.is_floating_point:
        return fill
    return as_stored(arg if isinstance(arg, int) else fill, dtype)


def put(dims: Sequence[Index], at: int, index: Index) -> tuple[Index, ...]:
    return tuple(index if i == at % len(dims) else old for i, old in enumerate(dims))


def times(*terms: Any, scale: float = 1.0, summed: Sequence[Index] = ()) -> Product:
    scale *= math.prod(t for t in terms if isinstance(t, float))
    return Product(tuple(t for t in terms if not isinstance(t, float)), scale, tuple(summed))


def plus(a: Any, b: Any) -> Any:
    return a if b is None else Apply("add", (a, b))


def is_integer(arg: Any) -> bool:
    return not value(arg).is_floating_point() if isinstance(arg, Node) and isinstance(value(arg), Tensor) else True
