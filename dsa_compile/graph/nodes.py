"""Reading graph nodes: values, arguments, sizes and where they came from."""

import functools
import operator
import re
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ..ops.op import Op

Size = Any  # int or torch.SymInt
known = statically_known_true  # never adds a guard


class Declined(Exception):
    """A rewrite does not apply. The message is the reason that the report shows."""


class NoKernel(Declined):
    """The target has no kernel at all for a fused op. That is no fault of the model's, so the report leaves it out."""


class Region:
    """A run of Dynamo's graph that goes to Inductor as it is. To the passes it is one call, which may write to any
    of its arguments and whose results are new memory.
    """

    def __init__(self, module: GraphModule, reason: str) -> None:
        self.module, self.reason, self.__name__ = module, reason, "region"

    def __call__(self, *args: Any) -> Any:
        return self.module(*args)

    def calls(self, name: str) -> bool:
        graphs = (module.graph for module in self.module.modules() if isinstance(module, GraphModule))
        return any(name in str(node.target) for graph in graphs for node in graph.nodes if "call" in node.op)

    def __repr__(self) -> str:
        return self.reason or "a change of settings"


def require(condition: object, reason: str) -> None:
    """Decline with `reason` unless the condition holds. Code that meets a site of another kind just returns."""
    if not condition:
        raise Declined(reason)


def same(a: Any, b: Any) -> bool:
    """Whether sizes, or nested sequences of them, are equal for every input."""
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(same(x, y) for x, y in zip(a, b))
    return a == b if type(a) is int and type(b) is int else known(a == b)


def size_hint(size: Size) -> int:
    """A size's value in the first call. Reading it adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 2


def divides(a: Size, b: Size) -> bool:
    return same(a, 1) or same(b % a, 0)


def value(node: Node) -> Any:
    """The fake tensor, or other value, that a node yields."""
    return node.meta.get("val")


def values(args: Any) -> Any:
    return map_arg(args, value)


def is_run_time_float(node: Node) -> bool:
    """A Python float that Dynamo made dynamic. Its present value is known, and relying on it costs a guard."""
    return isinstance(value(node), torch.SymFloat) and value(node).node.has_hint()


def as_stored(number: float, dtype: torch.dtype) -> float:
    """What a tensor of this dtype holds for a Python number. Kernels round to float32 by themselves."""
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize >= 4):
        return float(number)
    with _disable_current_modes():
        return float(torch.tensor(number, device="cpu").to(dtype))


def leaves(tree: Any, kind: Any) -> list[Any]:
    """The items of this type in nested tuples, lists and dicts."""
    found: list[Any] = []
    map_aggregate(tree, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


def is_item(node: Node) -> bool:
    """Whether a node takes one result out of a call that has several."""
    return node.target is operator.getitem


def call_of(node: Node) -> Node:
    """The call whose result an item is. Any other node is its own call."""
    return input_of(node) if is_item(node) else node


def index_of(node: Node) -> int | None:
    """Which of a call's results an item is, or None for any other node."""
    if not is_item(node):
        return None
    _, index = node.args
    return index


def input_of(node: Node) -> Any:
    """What a view, a cast or another op of one tensor acts on. Schemas call it `self` or `input`."""
    return next(iter(node.args), None)


def op_at(node: Node) -> Any:
    """A node's target, or the op of a node in the launch plan."""
    return getattr(node.target, "op", node.target) if hasattr(node.target, "kernel") else node.target


def is_aten(node: Node) -> bool:
    return hasattr(node.target, "overloadpacket")


def name_of(node: Node) -> str:
    """Such as "mul" for any overload of `aten.mul`. An item is named after the op that made it."""
    if node.op != "call_function":
        return "an input"
    if is_item(node):
        return name_of(call_of(node))
    if not is_aten(node):
        return repr(op_at(node))
    namespace, name = node.target.namespace, node.target.overloadpacket.__name__
    return name if namespace == "aten" else f"{namespace}::{name}"


def has_data_bounds(node: Node) -> bool:
    """Whether a view is cut where a tensor says."""
    cuts = is_aten(node) and name_of(node) in ("narrow", "tensor_split")
    return cuts and any(isinstance(value(n), torch.Tensor) for n in node.all_input_nodes[1:])


@functools.cache
def _schema_defaults(target: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in target._schema.arguments}


def arguments(node: Node) -> dict[str, Any]:
    """A call's arguments by name: a semantic op's as its formula names them, and any other's as its schema does."""
    if isinstance(op := op_at(node), Op):
        return dict(zip(op.parameters, node.args))
    defaults = _schema_defaults(node.target)
    return {**defaults, **dict(zip(defaults, node.args)), **node.kwargs}


def along_rows(node: Node) -> bool:
    """Whether a call's `dim` is its input's last."""
    return arguments(node)["dim"] in (-1, value(node.all_input_nodes[0]).ndim - 1)


def attribute_path(source: str) -> str:
    """Dynamo's expression for a module or tensor, as a dotted path from the compiled object."""
    path = re.sub(r"(?:\._(?:modules|parameters|buffers))?\['?([^]']*)'?\]", r".\1", source)
    return re.sub(r"^([LG]\.)?(?!args\b)\w+(\.__self__|\._orig_mod)*\.?", "", path)


def module_path(node: Node) -> str:
    """The module whose `forward` made a node, such as "layers.3.mlp"."""
    stack = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return attribute_path(stack[-1]) if stack else ""


def source_line(node: Node) -> str:
    """The innermost line of the model's own code that made a node, such as "attention.py:141"."""
    package = Path(__file__).parents[1]
    libraries = str(Path(torch.__file__).parent), str(package / "ops"), str(package / "compiler")
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    for file, line in reversed(frames):
        if not file.startswith(libraries):
            return f"{Path(file).name}:{line}"
    return ""


def is_all_reduce(node: Node) -> bool:
    """torch's functional all-reduce, or an engine's op of the same name and arguments."""
    named = is_aten(node) and name_of(node).endswith("::all_reduce")
    return named and list(arguments(node))[1:] == ["reduce_op", "group_name"] and len(node.args) == 3
