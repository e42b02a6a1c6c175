"""What a compiled graph consists of: calls of our kernels, and the ops that are left to Inductor."""

import operator
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from ..ops.formula import Formula
from ..ops.indexer import topk
from ..ops.linear import Projection
from ..ops.op import Op
from ..ops.rows import Rotation, Row
from ..patterns.aliases import is_view, written_by
from ..patterns.nodes import Region, leaves, module_path, name_of, source_line, value
from .regions import call_name, example


class Launch(NamedTuple):
    name: str
    ops: tuple[str, ...]
    where: str


class Leftover(NamedTuple):
    op: str
    where: str
    line: str


def _fused_into(args: object) -> list[str]:
    """The steps that ride in an op's arguments."""
    if not isinstance(args, tuple | list):
        return []
    if isinstance(args, Formula):
        return list(args.ops)
    names = [name for kind, name in ((Rotation, "rope"), (Projection, "project_values")) if isinstance(args, kind)]
    names += [name for arg in args for name in _fused_into(arg)]
    if isinstance(args, Row):
        names += ["quantize_activations"] * ("fp8" in args.emits) + ["cache_write"] * bool(args.cache)
    return names


def launches(graph: Graph) -> list[Launch]:
    found = []
    for node in graph.nodes:
        if isinstance(node.target, Op):
            for op, args, kernel in zip((node.target, topk), (node.args, ()), node.meta["kernels"]):
                ops = tuple(dict.fromkeys([op.name, *_fused_into(args)]))
                found.append(Launch(f"{kernel.provider if kernel else 'reference'}:{op.name}", ops, module_path(node)))
    return found


def _computes(node: Node) -> bool:
    if node.op != "call_function" or isinstance(node.target, Op) or node.target is operator.getitem:
        return False
    if isinstance(node.target, Region):
        return bool(node.target.reason)
    return bool(leaves(value(node), Tensor) or written_by(node)) and not is_view(node)


def left_to_inductor(graph: Graph) -> list[Leftover]:
    return [Leftover(name_of(n), module_path(n), source_line(n)) for n in graph.nodes if _computes(n)]


def all_of(dynamo_graph: Graph) -> list[Leftover]:
    """For a graph that no pass has read, and in which we cannot tell views from the rest."""
    calls = (n for n in dynamo_graph.nodes if n.op.startswith("call") and leaves(example(n), Tensor))
    return [Leftover(call_name(n), module_path(n), source_line(n)) for n in calls]
