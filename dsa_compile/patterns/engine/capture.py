"""Read the pointwise and row-wise code behind a value as a `Formula`, through any views."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.nodes import Declined, arguments, as_stored, input_of, is_aten, name_of, require, same, value
from ...ops.formula import Formula, Steps
from ...ops.rows import Norm, norm
from .axes import CASTS, COPIES, VIEWS, Index, View, atoms, walk_back
from .short_sums import ShortSum, short_sum
from .terms import spread

FLOATS = torch.bfloat16, torch.float16, torch.float32
MOST_NODES, MOST_INPUTS = 40, 16
INTEGERS = torch.int32, torch.int64
EXACT_INTEGERS = 1 << 22  # against a constant below this, any integer compares in float32 as it does itself
COMPARISONS = "gt", "ge", "lt", "le"
EQUALITIES = "eq", "ne"  # of integers alone
# These ops convert a number, or a tensor with no dimensions, to their other operands' dtype before they use it.
CONVERTING = *COMPARISONS, "where", "maximum", "minimum", "clamp", "clip", "clamp_min", "clamp_max", "hardtanh"
REDUCTIONS = "softmax", "_softmax", "sum", "mean", "amax", "var"
NOT_ALONG_ROWS = "a reduction does not run along the result's rows"
Term = str | float


def _scaled(s: Steps, x: Term, factor: Term) -> Term:
    if factor == 1:
        return x
    return x * factor if isinstance(x, float) and isinstance(factor, float) else s("mul", x, factor)


def _clamp(s: Steps, x: str, low: Term | None = None, high: Term | None = None) -> str:
    x = x if low is None else s("maximum", x, low)
    return x if high is None else s("minimum", x, high)


def _gelu(s: Steps, x: str, approximate: str) -> str:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 = sigmoid(2 y)
        cubic = s("add", x, s("mul", s("mul", s("mul", x, x), x), 0.044715))
        return s("mul", x, s("sigmoid", s("mul", cubic, math.sqrt(8 / math.pi))))
    return s("mul", s("mul", x, 0.5), s("add", s("erf", s("mul", x, math.sqrt(0.5))), 1))


def _softplus(s: Steps, x: str, beta: Term, threshold: Term) -> str:
    y = _scaled(s, x, beta)
    smooth = s("log1p", s("exp", y))
    return s("where", s("gt", y, threshold), x, smooth if beta == 1 else s("div", smooth, beta))


def _power(s: Steps, x: Term, exponent: Term) -> str:
    require(isinstance(x, str) and exponent in (-1, -0.5, 0.5, 2, 3), "a formula has no such power")
    if exponent in (2, 3):
        return s("mul", x, x if exponent == 2 else s("mul", x, x))
    return s("div", 1, x) if exponent == -1 else s("sqrt" if exponent == 0.5 else "rsqrt", x)


def _divide(s: Steps, x: Term, y: Term, rounding_mode: str | None = None) -> str:
    require(rounding_mode is None, "the division rounds to integers")
    return s("mul", x, 1 / y) if isinstance(y, float) and y else s("div", x, y)


def _as_is(function: str) -> Callable[..., str]:
    return lambda s, *args: s(function, *args)


# Each takes an ATen op's arguments in the order of its schema, with names for tensors.
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: _as_is(name) for name in ("mul", "maximum", "minimum", "gt", "ge", "where", "abs", "exp", "log", "log1p")},
    **{name: _as_is(name) for name in ("sqrt", "rsqrt", "sigmoid", "tanh", "erf")},
    "add": lambda s, x, y, alpha: s("add", x, _scaled(s, y, alpha)),
    "sub": lambda s, x, y, alpha: s("sub", x, _scaled(s, y, alpha)),
    "rsub": lambda s, x, y, alpha: s("sub", y, _scaled(s, x, alpha)),
    "div": _divide,
    "neg": lambda s, x: s("mul", x, -1),
    "reciprocal": lambda s, x: s("div", 1, x),
    "square": lambda s, x: s("mul", x, x),
    "pow": _power,
    "lt": lambda s, x, y: s("gt", y, x),
    "le": lambda s, x, y: s("ge", y, x),
    "relu": lambda s, x: s("maximum", x, 0),
    "leaky_relu": lambda s, x, slope: s("where", s("gt", x, 0), x, s("mul", x, slope)),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "hardtanh"), _clamp),
    "clamp_max": lambda s, x, high: _clamp(s, x, None, high),
    "silu": lambda s, x: s("mul", x, s("sigmoid", x)),
    "gelu": _gelu,
    "softplus": _softplus,
}


def _same_place(a: View, b: View) -> bool:
    return a.node is b.node and all(map(Index.is_like, a.dims, b.dims))


def _common_dtype(operands: list[Node]) -> torch.dtype:
    """Torch's promotion, in which a float tensor with no dimensions gives way to those that have some."""
    tensors = [value(operand) for operand in operands]
    deciding = [tensor for tensor in tensors if tensor.ndim] or tensors
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in deciding))


def _is_only_scaled(node: Node, root: Node) -> bool:
    """Whether a value reaches `root` through products alone, so that a small relative error in it stays small."""
    reached = {node}
    while node is not root and node.op != "output":
        node = node.next
        if not reached.isdisjoint(node.all_input_nodes):
            if name_of(node) not in VIEWS | COPIES | CASTS | {"mul", "div"}:
                return False
            reached.add(node)
    return True


class Capture:
    """As much as can be read behind `root`, but for the nodes in `stop`. Whatever else it meets is an input.

    With `rows`, reductions over the root's last axis are read too, and masks that compare a number of each row, such
    as its position, with a constant. Rounding to `skips` is left out, as a kernel may, except at the nodes in `exact`,
    before a comparison, and where the source asks for it and it can show.
    """

    def __init__(
        self,
        root: View,
        skips: torch.dtype | None,
        rows: bool,
        stop: Collection[Node] = (),
        exact: Collection[Node] = (),
    ) -> None:
        self.root, self.skips, self.stop, self.exact = root, skips, set(stop), exact
        self.width = value(root.node).shape[-1] if rows and root.dims else None
        self.steps = Steps()
        self.inputs: list[View] = []
        self.computed: list[tuple[View, str]] = []
        self.passed: set[Node] = set()  # views, copies and widening casts
        self.depth = 0
        self.result = self.read(root)

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(view.node for view, _ in self.computed))

    def formula(self, *further: str) -> Formula:
        names = (
            "norm" if node.target is norm or name_of(node) == "layer_norm" else name_of(node)
            for node in self.nodes
            if name_of(node) not in CASTS
        )
        return Formula(tuple(self.steps), (self.result, *further), tuple(dict.fromkeys(names)))

    def read(self, view: View) -> str:
        """The name of a value in the formula: a step's if it can be computed there, and otherwise an input's."""
        view = walk_back(view, None, self.passed.add)
        require(view.through is None, "a value is negated or complex")
        if known := next((name for other, name in self.computed if _same_place(other, view)), None):
            return known
        has_room = len(self.computed) + self.depth < MOST_NODES
        if view.node.op == "call_function" and view.node not in self.stop and has_room:
            try:
                return self._as_steps(view)
            except Declined:
                self.stop.add(view.node)
        return self._as_input(view)

    def _as_steps(self, view: View) -> str:
        """Add the steps that compute a value. If that is declined, none of them stays."""
        steps, inputs, computed = len(self.steps), len(self.inputs), len(self.computed)
        self.depth += 1
        try:
            name = self._compute(view)
        except Declined:
            del self.steps[steps:], self.inputs[inputs:], self.computed[computed:]
            raise
        finally:
            self.depth -= 1
        if self._keeps_rounding(view.node):
            name = self.steps.rounded(name, value(view.node).dtype)
        self.computed.append((view, name))
        return name

    def _as_input(self, view: View, dtypes: Collection[torch.dtype] = FLOATS) -> str:
        like = value(view.node)
        require(like.dtype in dtypes, f"an input is {like.dtype}")
        for i, known in enumerate(self.inputs):
            if _same_place(known, view):
                return f"x{i}"
        require(like.device == value(self.root.node).device, "an input is on another device")
        require(len(self.inputs) < MOST_INPUTS, f"the code has more than {MOST_INPUTS} inputs")
        self.inputs.append(view)
        return f"x{len(self.inputs) - 1}"

    def _keeps_rounding(self, node: Node) -> bool:
        dtype = value(node).dtype
        if dtype != self.skips or node in self.exact:
            return True
        is_cast = name_of(node) in CASTS or (node.target is norm and value(node.all_input_nodes[0]).dtype != dtype)
        return is_cast and not _is_only_scaled(node, self.root.node)

    def _converted(self, arg: Any, dims: tuple[Index, ...], dtype: torch.dtype, is_compared: bool) -> Any:
        """An operand of a CONVERTING op that works in `dtype`."""
        term = self._argument(arg, dims)
        if isinstance(term, float):
            rounded = as_stored(term, dtype)
            require(math.isfinite(rounded), f"the constant {term:g} overflows {dtype}")
            return rounded
        if not isinstance(arg, Node) or value(arg).dtype == torch.bool:
            return term
        may_be_unrounded = is_compared and term.startswith("v")
        return self.steps.rounded(term, dtype) if may_be_unrounded or value(arg).dtype != dtype else term

    def _argument(self, arg: Any, dims: tuple[Index, ...]) -> Any:
        if isinstance(arg, Node):
            require(isinstance(value(arg), Tensor), "an operand is a run-time number")
            return self.read(spread(arg, dims))
        if arg is None or isinstance(arg, str):
            return arg
        require(isinstance(arg, int | float) and abs(arg) < 1e38, "a constant is no finite float32")
        return float(arg)

    def _compute(self, view: View) -> str:
        node, like = view.node, value(view.node)
        require(isinstance(like, Tensor) and like.dtype in (*FLOATS, torch.bool), "a value is no float or mask")
        if node.target is norm:
            given = arguments(node)
            return self._norm(view, given["x"], given["how"])
        name = name_of(node)
        require(is_aten(node) and not node.target._schema.is_mutable, f"{name} is no pure ATen op")
        given, compares = arguments(node), name in (*COMPARISONS, *EQUALITIES)
        require((like.dtype == torch.bool) == compares, "a mask is not made by a comparison")
        if self.width and compares and value(given["self"]).dtype in INTEGERS:
            return self._integer_comparison(view, name, given["self"], given["other"])
        if self.width and name == "masked_fill":
            fill, x = (self._converted(given[key], view.dims, like.dtype, False) for key in ("value", "self"))
            return self.steps("where", self._argument(given["mask"], view.dims), fill, x)
        if name in CASTS:
            source = value(input_of(node))
            require(source.dtype in FLOATS and source.device == like.device, "a cast changes more than precision")
            return self._argument(input_of(node), view.dims)
        if name in POINTWISE:
            return self._pointwise(view, name, given)
        if name == "layer_norm":
            require(len(given["normalized_shape"]) == 1, "the norm runs over several dimensions")
            return self._norm(view, given["input"], Norm(given["weight"], given["bias"], given["eps"], centered=True))
        if self.width and (few := short_sum(view)):
            return self._written_out(few)
        require(name in REDUCTIONS, f"a formula has no {name}")
        return self._reduction(view, name, given)

    def _integer_comparison(self, view: View, name: str, x: Node, constant: Any) -> str:
        require(isinstance(constant, int) and abs(constant) < EXACT_INTEGERS, "integers meet no small constant")
        source, s = walk_back(spread(x, view.dims), None, self.passed.add), self.steps
        require(set(atoms(source.dims)).isdisjoint(self.root.dims[-1].axes), "the integers differ along a row")
        number = self._as_input(source, INTEGERS)
        if name in COMPARISONS:
            return POINTWISE[name](s, number, constant)
        distance = s("abs", s("sub", number, constant))
        return s("gt", 0.5, distance) if name == "eq" else s("gt", distance, 0.5)

    def _written_out(self, few: ShortSum) -> str:
        multiply, add = (functools.partial(self.steps, function) for function in ("mul", "add"))
        all_floats = all(value(factor.node).dtype in FLOATS for factor in few.terms[0])
        require(all_floats, "a sum takes other values than floats")
        products = [functools.reduce(multiply, map(self.read, factors)) for factors in few.terms]
        total = functools.reduce(add, products)
        return total if few.scale == 1 else multiply(total, few.scale)

    def _pointwise(self, view: View, name: str, given: dict[str, Any]) -> str:
        numbers = [arg for key, arg in given.items() if isinstance(arg, Node) and key != "condition"]
        all_floats = all(getattr(value(arg), "dtype", None) in FLOATS for arg in numbers)
        require(numbers and all_floats, f"{name} takes other values than floats")
        require(name != "where" or len(given) == 3, "`where` gives indices")
        if name in CONVERTING:
            dtype = _common_dtype(numbers)
            terms = [self._converted(arg, view.dims, dtype, name in COMPARISONS) for arg in given.values()]
        else:
            terms = [self._argument(arg, view.dims) for arg in given.values()]
        return POINTWISE[name](self.steps, *terms)

    def _row(self, x: Any, lead: tuple[Index, ...]) -> str:
        """The whole row of `x` at `lead`, which must not depend on the column."""
        as_wide = isinstance(self.width, int) and same(value(x).shape[-1:], (self.width,))
        require(as_wide, "a reduction runs over rows of another width")
        require(set(atoms(lead)).isdisjoint(self.root.dims[-1].axes), "each column takes another row's reduction")
        return self.read(View(x, (*lead, self.root.dims[-1])))

    def _norm(self, view: View, x: Node, how: Norm) -> str:
        require(self.width and view.dims and view.dims[-1].is_like(self.root.dims[-1]), NOT_ALONG_ROWS)
        row = self._row(x, view.dims[:-1])
        weight, bias, eps = (self._argument(arg, view.dims) for arg in (how.weight, how.bias, how.eps))
        return self.steps.norm(row, value(x).shape[-1], eps, how.centered, weight, bias)

    def _reduction(self, view: View, name: str, given: dict[str, Any]) -> str:
        x, dim, s = given["self"], given.get("dim"), self.steps
        dims, rank = [dim] if isinstance(dim, int) else list(dim or ()), value(x).ndim
        require(self.width and rank and [d % rank for d in dims] == [rank - 1], NOT_ALONG_ROWS)
        keeps_precision = value(x).dtype in FLOATS and value(view.node).dtype in (value(x).dtype, torch.float32)
        require(keeps_precision, f"{name} rounds its operand")
        row, width = self._row(x, view.dims[: rank - 1]), value(x).shape[-1]
        if name.endswith("softmax"):
            require(view.dims[-1].is_like(self.root.dims[-1]), NOT_ALONG_ROWS)
            powers = s("exp", s("sub", row, s("amax", row)))
            return s("div", powers, s("sum", powers))
        if name != "var":
            return s.mean(row, width) if name == "mean" else s(name, row)
        correction = given.get("unbiased", given.get("correction"))
        count, centered = width - (1 if correction is None else correction), s("sub", row, s.mean(row, width))
        require(count > 0, "the variance has no degrees of freedom")
        return s("mul", s("sum", s("mul", centered, centered)), 1 / count)


def captures(root: View, skips: torch.dtype | None, most_inputs: int) -> Iterator[Capture]:
    """Pointwise code of few inputs behind `root`: all that there is, and then less and less of it."""
    stop: list[Node] = []
    while True:
        try:
            found = Capture(root, skips, False, stop)
        except Declined:
            return
        if len(found.inputs) <= most_inputs:
            yield found
        if not found.computed:
            return
        stop.append(min(found.nodes))
