"""What a compiled graph consists of: calls of our kernels, and the ops that are left to Inductor."""

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from ...backends.choose import tokens_of
from ...backends.launches import Launch
from ...backends.symbols import Label, symbol_of
from ...backends.targets import assuming
from ...backends.tuning import invariantly
from ...formats.fp8 import Activations
from ...graph.aliases import is_view, written_by
from ...graph.nodes import (
    Region,
    arguments,
    input_of,
    is_all_reduce,
    is_item,
    leaves,
    module_path,
    name_of,
    op_at,
    size_hint,
    source_line,
    value,
    values,
)
from ...ops import exchange
from ...ops.collectives import all_reduce_norm, dispatch, expert_parallel_moe
from ...ops.formula import Formula, is_plain_swiglu
from ...ops.indexer import scores_for
from ...ops.linear import Projection
from ...ops.op import Op
from ...ops.rows import Rotation, Row
from ...patterns.diagnosis.unfused import unfused_work
from ...schedule.invariance import exchanged_by, fixed_order
from ..regions import call_name, example


class StartedKernel(NamedTuple):
    """One entry of the report's launches. `name` is "provider:kernel", and `ops` are those that it computes."""

    name: str
    ops: tuple[str, ...]
    where: str
    symbol: str | None = None  # its name in a profile, if the kernel is ours


class Leftover(NamedTuple):
    op: str
    where: str
    line: str


class Unfused(NamedTuple):
    """Attention, top-k or expert work that stays with Inductor, and the rewrites that fuse its kind."""

    what: str
    passes: tuple[str, ...]
    where: str
    line: str
    bytes: int

    def __str__(self) -> str:
        return f"{self.what} stays with Inductor and moves about {self.bytes:,} bytes"


class Collective(NamedTuple):
    """The bytes that one rank hands in and gets back. An all-to-all moves only the rows that an expert wants."""

    op: str
    where: str
    bytes_in: int
    bytes_out: int


def _fused_into(arg: object) -> list[str]:
    """The steps that ride in an op's argument."""
    if isinstance(arg, Formula):
        return list(arg.ops)
    if isinstance(arg, Rotation):
        return ["rope"]
    if not isinstance(arg, tuple | list):
        return []
    steps = [step for item in arg for step in _fused_into(item)]
    if isinstance(arg, Projection) and arg.quantize:
        steps.insert(0, "quantize_activations")
    if isinstance(arg, Row) and any("fp8" in form for form in arg.emits):
        steps.append("quantize_activations")
    if isinstance(arg, Row) and arg.cache:
        steps.append("cache_write")
    return steps


def _entries(launch: Launch, args: Any, where: str) -> list[StartedKernel]:
    """A kernel that works through its tokens in chunks is listed once."""
    found = []
    if launch.source:  # its splits are combined by this launch
        source_args, *_ = args
        found = [entry for entry in _entries(launch.source, source_args, where) if not entry.name.endswith(":combine")]
    own, kernel = launch.own(args), launch.kernel
    with invariantly(launch.invariant):
        names = kernel.launches(size_hint(tokens_of(own)), *own) if kernel and kernel.launches else [launch.name]
    ops = tuple(dict.fromkeys([launch.name, *_fused_into([arg for arg in own if not is_plain_swiglu(arg)])]))
    is_ours = kernel is not None and kernel.provider in ("triton", "cuda") and isinstance(kernel.run, str)
    for name in names:
        symbol = symbol_of(Label.of(launch.name, own), name) if is_ours else None
        found.append(StartedKernel(f"{launch.provider}:{name}", ops, where, symbol))
    return found + (_entries(launch.select, scores_for(*own), where) if launch.select else [])


def launches(graph: Graph, target: str) -> list[StartedKernel]:
    """The GPU kernels that the plan starts, in order."""
    with assuming(target):
        planned = (node for node in graph.nodes if isinstance(node.target, Launch))
        return [entry for n in planned for entry in _entries(n.target, values(n.args), module_path(n))]


def _bytes(tensors: Any) -> int:
    if isinstance(tensors, Activations):  # its scales travel without their padding
        return _bytes(tensors.codes) + 4 * size_hint(tensors.codes.shape[0]) * size_hint(tensors.scales.shape[0])
    if isinstance(tensors, Tensor):
        return tensors.itemsize * math.prod(map(size_hint, tensors.shape))
    return sum(map(_bytes, tensors)) if isinstance(tensors, tuple | list) else 0


def _tokens_sent(node: Node) -> list[Any]:
    given = arguments(node)
    return values([given["x"], given["weights"], given["experts"]])


def collectives(graph: Graph) -> list[Collective]:
    """At the sizes of the first call."""
    found = []
    for node in graph.nodes:
        (space, _, name), op = name_of(node).rpartition("::"), op_at(node)
        if op is all_reduce_norm:
            name, moved = op.name, [values(arguments(node)["row"]).x] * 2
        elif op is expert_parallel_moe:
            name, moved = op.name, [_tokens_sent(node), value(node)]
        elif op is dispatch or node.target is exchange.dispatch:
            name, moved = dispatch.name, [_tokens_sent(node), value(node)]
        elif op is fixed_order and (inner := exchanged_by(node)):
            name, moved = inner, [values(arguments(node)["args"])[0], value(node)]
        elif is_item(node) or name == "wait_tensor":
            continue
        elif space == "_c10d_functional" or is_all_reduce(node) or node.target is exchange.combine:
            moved = [values(input_of(node)), value(node)]
        else:
            continue
        found.append(Collective(name, module_path(node), *map(_bytes, moved)))
    return found


def _computes(node: Node) -> bool:
    """Whether Inductor has work to do for a node."""
    if node.op != "call_function" or isinstance(node.target, Op) or is_item(node):
        return False
    if isinstance(node.target, Region):
        return bool(node.target.reason)
    return bool(leaves(value(node), Tensor) or written_by(node)) and not is_view(node)


def left_to_inductor(graph: Graph) -> list[Leftover]:
    return [Leftover(name_of(n), module_path(n), source_line(n)) for n in graph.nodes if _computes(n)]


def unfused(graph: Graph) -> list[Unfused]:
    return [
        Unfused(*work.kind, module_path(work.anchor), source_line(work.anchor), work.bytes_moved)
        for work in unfused_work(graph)
    ]


def all_of(dynamo_graph: Graph) -> list[Leftover]:
    """For a graph that no pass has read, and in which we cannot tell views from the rest."""
    calls = (n for n in dynamo_graph.nodes if n.op.startswith("call") and leaves(example(n), Tensor))
    return [Leftover(call_name(n), module_path(n), source_line(n)) for n in calls]
