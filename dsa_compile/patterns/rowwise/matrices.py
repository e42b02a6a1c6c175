"""Read float32 code that reduces a small matrix along its rows and its columns in turn as a `Formula`."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.aliases import Aliases, written_by
from ...graph.nodes import arguments, input_of, is_aten, name_of, require, same, value
from ...ops.formula import Formula, Steps
from ..engine.capture import FLOATS, MOST_INPUTS, POINTWISE

REDUCING = ("sum", "mean", "amax", "softmax", "_softmax")
MOST_SIDE, MOST_NODES = 16, 512
LEAST_TURNS = 3  # changes of axis. Inductor needs a launch for each, which is no loss while they are few


class MatrixWork(NamedTuple):
    nodes: list[Node]
    inputs: list[Node]
    formula: Formula


def _axis(node: Node) -> str | None:
    """Whether a reduction runs along each "row" or each "column"."""
    given = arguments(node)
    dim, rank = given.get("dim"), value(given["self"]).ndim
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    if rank < 2 or len(dims) != 1 or not given.get("keepdim", True):
        return None
    return {1: "row", 2: "column"}.get(rank - dims[0] % rank)


def _is_step(node: Node, like: Tensor) -> bool:
    """Whether a node is computed on matrices of the shape of `like`, or on their rows' or columns' reductions."""
    own, operands = value(node), [value(source) for source in node.all_input_nodes]
    if not (is_aten(node) and isinstance(own, Tensor) and own.dtype == torch.float32 and operands):
        return False
    if written_by(node):  # it has an `out`
        return False
    if not all(isinstance(x, Tensor) and x.dtype in FLOATS and x.device == like.device for x in operands):
        return False
    if name_of(node) in REDUCING:
        return operands[0].dtype == own.dtype and same(operands[0].shape, like.shape) and _axis(node) is not None
    return name_of(node) in POINTWISE and same(own.shape[:-2], like.shape[:-2])


def _behind(aliases: Aliases, root: Node) -> list[Node]:
    """The steps that serve `root` alone, in order."""
    found, pending = {root}, set(root.all_input_nodes)
    while pending and len(found) < MOST_NODES:
        pending.remove(node := max(pending))
        if _is_step(node, value(root)) and found.issuperset(node.users) and not aliases.writers(node):
            found.add(node)
            pending.update(node.all_input_nodes)
    return sorted(found)


def _reduction(s: Steps, node: Node, x: str) -> str:
    name, axis = name_of(node), _axis(node)
    if name.endswith("softmax"):
        powers = s("exp", s("sub", x, s(f"{axis}_amax", x)))
        return s("div", powers, s(f"{axis}_sum", powers))
    if name == "mean":
        return s("mul", s(f"{axis}_sum", x), 1 / value(input_of(node)).shape[-1 if axis == "row" else -2])
    return s(f"{axis}_{name}", x)


def matrix_work(aliases: Aliases, root: Node) -> MatrixWork | None:
    """The code on small matrices that ends in `root`, if it is worth a kernel."""
    like = value(root)
    if not (isinstance(like, Tensor) and like.ndim >= 2):
        return None
    if not (all(isinstance(n, int) and 1 < n <= MOST_SIDE for n in like.shape[-2:]) and _is_step(root, like)):
        return None
    nodes = _behind(aliases, root)
    axes = [_axis(node) for node in nodes if name_of(node) in REDUCING]
    if sum(a != b for a, b in itertools.pairwise(axes)) < LEAST_TURNS:
        return None
    inputs = sorted({source for node in nodes for source in node.all_input_nodes} - {*nodes})
    require(len(inputs) <= MOST_INPUTS, f"the code on these matrices has more than {MOST_INPUTS} inputs")
    aliases.require_movable(nodes, root)
    steps, names = Steps(), {node: f"x{i}" for i, node in enumerate(inputs)}

    def term(arg: Any) -> Any:
        if isinstance(arg, Node):
            return names[arg]
        if arg is None or isinstance(arg, str):
            return arg
        require(isinstance(arg, int | float) and abs(arg) < 1e38, "a constant is no finite float32")
        return float(arg)

    for node in nodes:
        if name_of(node) in REDUCING:
            names[node] = _reduction(steps, node, term(input_of(node)))
        else:
            names[node] = POINTWISE[name_of(node)](steps, *map(term, arguments(node).values()))
    return MatrixWork(nodes, inputs, Formula(tuple(steps), (names[root],), tuple(dict.fromkeys(map(name_of, nodes)))))
