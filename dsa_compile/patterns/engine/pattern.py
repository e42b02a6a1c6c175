"""A template, which is a pattern's plain PyTorch function in canonical form, and what a match of one holds."""

import functools
import inspect
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from ...formats.errors import DsaError
from ...graph.nodes import is_run_time_float, name_of, value
from ...ops.formula import Formula
from .axes import CASTS, COPIES, VIEWS, Axis, Index, View, atoms, walk_back
from .operand import Operand
from .terms import Apply, Product, negated, read, rule, spread

KINDS = {"": torch.float32, "int": torch.int64, "bool": torch.bool}
LOOKUPS = {"index", "index_select", "gather", "take_along_dim", "embedding"}

_LIBRARY = torch.library.Library("dsa_pattern", "DEF")
_LIBRARY.define("hole(Tensor[] inputs) -> Tensor")
_LIBRARY.impl("hole", lambda inputs: torch.empty_like(inputs[0]), "CompositeExplicitAutograd")
HOLE = "pointwise code"


def hole(*inputs: Tensor) -> Tensor:
    """In a pattern's formula: any pointwise code of these values, or of some of them."""
    return torch.ops.dsa_pattern.hole(inputs)


@rule("dsa_pattern::hole")
def _hole(view: View, given: dict[str, Any]) -> Apply:
    return Apply(HOLE, tuple(spread(x, view.dims) for x in given["inputs"]))


@dataclass
class Match:
    """Where a template matched. `operands` and `scalars` are its arguments, and `nodes` the code that it covers."""

    root: Node
    operands: dict[str, Operand]
    scalars: dict[str, float]
    nodes: set[Node]
    results: list[tuple[View, list[Axis]]]  # each node to replace, and the axes of the pattern's value for it
    holes: list[Formula] = field(default_factory=list)  # what fills each `hole`
    dims: list[list[Axis]] = field(default_factory=list)  # the root's axes, for each dimension of the pattern's value
    tensor_of: Callable[[Any], Any] = field(default=value)

    @property
    def dtype(self) -> torch.dtype:
        return value(self.root).dtype

    def __getitem__(self, name: str) -> Operand:
        return self.operands[name]

    def tensor(self, operand: str | Operand, dtype: torch.dtype | None = None) -> Tensor:
        x = (self[operand] if isinstance(operand, str) else operand).build(self.tensor_of)
        return x.to(dtype or x.dtype)

    def read_as(self, name: str) -> torch.dtype:
        """The dtype in which the source computes with an operand, after its casts."""
        found, pending = [], [self[name].node]
        while pending:
            node = pending.pop()
            for user in filter(self.nodes.__contains__, node.users):
                if not isinstance(value(user), Tensor) or name_of(user) in VIEWS | COPIES | CASTS | LOOKUPS:
                    pending.append(user)
                elif isinstance(value(node), Tensor):
                    given, result = value(node).dtype, value(user).dtype
                    autocast = given.is_floating_point and result.is_floating_point and result.itemsize < given.itemsize
                    found.append(result if autocast else given)
        return functools.reduce(torch.promote_types, set(found) or {self[name].dtype})

    def working_dtype(self, *names: str) -> torch.dtype:
        """The dtype for an op that stands for the match: a cast of the result does not narrow what came before it."""
        return functools.reduce(torch.promote_types, map(self.read_as, names), self.dtype)

    def guard_floats(self) -> None:
        """From here on the graph holds only for the present values of the dynamic floats that the match read."""
        for node in filter(lambda node: isinstance(value(node), Tensor), self.nodes):
            for source in filter(is_run_time_float, node.all_input_nodes):
                float(value(source))

    @property
    def in_order(self) -> bool:
        """Whether the root's axes come in the order of the pattern's."""
        view, axes = self.results[0]
        return axes == list(atoms(view.dims))

    @property
    def flat(self) -> Operand:
        """The root's values along one dimension, in the order of the pattern's axes."""
        view, axes = self.results[0]
        return Operand.bind(view, [axes])

    @property
    def window(self) -> Operand:
        """The root's values, in the shape of the pattern's."""
        view, _ = self.results[0]
        return Operand.bind(view, self.dims)

    def encloses(self, nodes: Iterable[Node]) -> bool:
        """Whether nothing outside the match reads these nodes, or what is made of them on the way to the root."""
        pending = list(nodes)
        while pending:
            users = [user for user in pending.pop().users if user is not self.root]
            if not self.nodes.issuperset(users):
                return False
            pending += users
        return True

    def nodes_named(self, name: str) -> list[Node]:
        """The matched nodes of an ATen op."""
        return sorted(node for node in self.nodes if name_of(node) == name)


class Leaf(NamedTuple):
    name: str
    dims: tuple[Index, ...]


class Marker(NamedTuple):
    """A constant that captures one of the graph's: the argument `name`, its negation or its reciprocal."""

    name: str
    form: Callable[[float], float]  # its own inverse
    is_integer: bool


FORMS: tuple[Callable[[float], float], ...] = (float, operator.neg, lambda x: 1 / x if x else math.inf)


class Traced(NamedTuple):
    term: Any
    root: View
    extras: list[Node]
    markers: dict[float, Marker]
    size: int


@dataclass(frozen=True, eq=False)
class Template:
    """`function` is the formula. `shapes` names each tensor argument's axes ("t h d", "int: t k", "bool: t k", or a
    number for a fixed size); its other arguments, annotated `float` or `int`, capture the graph's constants. Further
    results after the first must be values that it passes on the way. Arguments in `broadcast` may lack axes.
    """

    function: Callable[..., Any]
    shapes: dict[str, str]
    rewrite: Callable[[Match], Any] | None = None
    broadcast: tuple[str, ...] = ()
    original: "Template | None" = None  # the one whose trace it shares

    @functools.cached_property
    def traced(self) -> Traced:
        return self.original.traced if self.original else self.trace(0)

    def with_rewrite(self, rewrite: Callable[[Match], Any]) -> "Template":
        """The same formula, which is not traced again, with another replacement."""
        return replace(self, rewrite=rewrite, original=self)

    def trace(self, variant: int) -> Traced:
        """Each variant has other sizes and constants."""
        parameters = inspect.signature(self.function).parameters
        sizes = defaultdict[str, int](itertools.count(16 + 16 * variant).__next__)
        constants = [parameter for name, parameter in parameters.items() if name not in self.shapes]
        # Unlikely numbers, by which the constants are found again in the traced graph.
        scalars = {
            constant.name: 3 + i + variant if constant.annotation in (int, "int") else 0.7310586 + i / 97 + variant / 7
            for i, constant in enumerate(constants)
        }

        def example(text: str) -> Tensor:
            kind, _, axes = text.rpartition(":")
            shape = [int(axis) if axis.isdigit() else sizes[axis] for axis in axes.split()]
            return torch.empty(shape, dtype=KINDS[kind], device="cpu")

        def call(*tensors: Tensor) -> Any:
            return self.function(**dict(zip(self.shapes, tensors)), **scalars)

        with _disable_current_modes(), torch._guards.tracing(None), torch._C._DisableAutocast(), torch.no_grad():
            examples = [example(text) for text in self.shapes.values()]
            graph = make_fx(call, pre_dispatch=True, tracing_mode="fake")(*examples).graph
        names = dict(zip(graph.find_nodes(op="placeholder"), self.shapes))
        results = graph.output_node().all_input_nodes
        count = itertools.count()

        def expand(term: Any) -> Any:
            if isinstance(term, View):
                view = walk_back(term)
                if view.node in names and view.through is None:
                    if not all(index.covers(size) for index, size in zip(view.dims, value(view.node).shape)):
                        raise DsaError(f"the pattern slices {names[view.node]}: make each slice an argument")
                    next(count)
                    return Leaf(names[view.node], view.dims)
                if view.node in names:
                    return Apply("not", (expand(negated(view)),))
                if (term := read(view)) is None:
                    raise DsaError(f"a pattern cannot use {name_of(view.node)}: it has no canonical form")
            if isinstance(term, Product):
                return functools.reduce(multiplied, map(expand, term.factors), term._replace(factors=()))
            if isinstance(term, Apply):
                next(count)
                args = tuple(map(expand, term.args))
                if term.op == "where":
                    condition, chosen, other = args
                    if isinstance(condition, Apply) and condition.op == "not":
                        args = negated(condition), other, chosen
                return term._replace(args=args)
            return term

        root = View.of(results[0])
        markers = {
            form(number): Marker(name, form, isinstance(number, int))
            for name, number in scalars.items()
            for form in (FORMS[:1] if isinstance(number, int) else FORMS)
        }
        return Traced(expand(root), root, results[1:], markers, next(count))


def multiplied(product: Product, factor: Any) -> Product:
    """With one more factor, which is opened up if it is a product itself."""
    if not isinstance(factor, Product):
        return product._replace(factors=(*product.factors, factor))
    factors, summed = product.factors + factor.factors, product.summed + factor.summed
    return Product(factors, product.scale * factor.scale, summed, product.averaged + factor.averaged)
