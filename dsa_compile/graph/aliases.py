"""What shares memory, and who writes to it. The graph is not functional, so every rewrite that moves a read asks here.

It rests on one invariant: no tensor's shape or strides change in place. Code that does that is kept in a `Region`.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..ops.op import Op
from .nodes import Declined, Region, arguments, is_aten, leaves, name_of, require, same, value

# Norms and observers update these arguments, though their schemas do not say so.
STATISTICS = ("running_mean", "running_var", "running_min", "running_max")


def storages(node: Node) -> set[int]:
    """Fake tensors that alias share one storage."""
    return {id(t.untyped_storage()) for t in leaves(value(node), Tensor) if t.layout == torch.strided}


def is_lazy(tensor: Tensor) -> bool:
    """Whether a view conjugates or negates what its memory holds."""
    return tensor.is_conj() or tensor.is_neg()


def laid_out_alike(a: Any, b: Any) -> bool:
    """Whether two tensors would give the same values from the same bytes."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.layout == b.layout == torch.strided):
        return False
    kinds = [(t.dtype, t.device, t.is_conj(), t.is_neg()) for t in (a, b)]
    windows = [(t.shape, t.stride(), t.storage_offset()) for t in (a, b)]
    return kinds[0] == kinds[1] and same(*windows)


@functools.cache
def changes_metadata(name: str) -> bool:
    """Whether the ATen op of this name changes a tensor's shape, strides or storage in place."""
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and name != "detach_" else None
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    return any(torch.Tag.inplace_view in getattr(packet, overload).tags for overload in overloads)


@functools.cache
def _written_arguments(op: Any) -> tuple[str, ...]:
    names = tuple(argument.name for argument in op._schema.arguments)
    if op._schema.is_mutable:
        return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    if op.namespace not in ("aten", "dsa"):  # nothing holds a composite op to its schema
        return names if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd) else ()
    if not any(name in STATISTICS for name in names):
        return ()
    return tuple(name for name in names if name in (*STATISTICS, "scale", "zero_point"))


def written_by(node: Node) -> list[Node]:
    """The arguments that a call may write to."""
    if node.op != "call_function":
        return []
    if isinstance(node.target, Op):
        return list(node.target.writes(*node.args))
    if not is_aten(node):
        return node.all_input_nodes if is_opaque(node) else []
    if not (names := _written_arguments(node.target)):
        return []
    given = arguments(node)
    frozen = names[0] in STATISTICS and not given.get("training", given.get("use_input_stats", True))
    return [] if frozen else leaves([given[name] for name in names], Node)


def is_opaque(node: Node) -> bool:
    """Whether a call's body is out of sight."""
    return isinstance(node.target, Region) or getattr(node.target, "namespace", None) == "higher_order"


def is_view(node: Node) -> bool:
    """Whether a node only names memory that one of its inputs holds."""
    shares = any(storages(node) & storages(source) for source in node.all_input_nodes)
    return shares and not written_by(node)


def is_copy(node: Node) -> bool:
    """Whether a node only lays its input's values out in new memory."""
    return name_of(node) in ("clone", "contiguous", "flatten", "reshape") and not is_view(node)


def accessors(node: Node) -> list[Node]:
    """Every node that reads or writes the memory behind `node`, through any view of it."""
    memory, names, pending = storages(node), {node}, [node]
    found: set[Node] = set()
    while pending:
        current = pending.pop()
        found.update(user for user in current.users if not is_view(user))
        others = current.meta.get("overlaps", ())
        aliases = {n for n in (*current.users, *current.all_input_nodes, *others) if storages(n) & memory} - names
        names |= aliases
        pending += aliases
    return sorted(found)


def writers_of(node: Node) -> list[Node]:
    """`Aliases.writers`, for code that has only a node. A pattern's own graph has no index, and no writes."""
    aliases = vars(node.graph).get("aliases")
    return aliases.writers(node) if aliases else []


class Aliases:
    """An index of one graph: for each storage, the calls that write to it and the inputs that lie in it."""

    def __init__(self, graph: Graph) -> None:
        vars(graph)["aliases"] = self
        self._writers: dict[int, list[Node]] = defaultdict(list)
        self._inputs: dict[int, list[Node]] = defaultdict(list)
        for node in graph.find_nodes(op="placeholder"):
            for storage in storages(node):
                self._inputs[storage].append(node)
        for inputs in self._inputs.values():  # no edge of the graph joins inputs that share memory
            for node in inputs if len(inputs) > 1 else ():
                node.meta["overlaps"] = inputs
        for node in graph.nodes:
            if is_aten(node) and changes_metadata(name_of(node)):
                raise Declined(f"{name_of(node)} reshapes a tensor in place")
            self.add(node)

    def add(self, node: Node) -> None:
        for target in written_by(node):
            for storage in storages(target):
                self._writers[storage].append(node)

    def writers(self, node: Node) -> list[Node]:
        """Nodes that write to the memory behind `node`."""
        listed = (writer for storage in storages(node) for writer in self._writers.get(storage, ()))
        return [writer for writer in listed if not writer._erased and written_by(writer)]

    def inputs_behind(self, node: Node) -> list[Node]:
        """The caller's tensors that share memory with `node`."""
        return [source for storage in storages(node) for source in self._inputs.get(storage, ())]

    def require_unchanged(self, nodes: Iterable[Node], first: Node, last: Node) -> None:
        """Decline if anything writes to one of `nodes` between two places in the graph."""
        first, last = sorted((first, last))
        for node in nodes:
            for writer in self.writers(node):
                require(not first < writer < last, f"{name_of(writer)} writes to one of its operands in between")

    def require_movable(self, nodes: Iterable[Node], to: Node) -> None:
        """Decline unless computing `nodes` just before `to` gives the values that they have now."""
        for node in nodes:
            if not is_view(node):
                self.require_unchanged([node, *node.all_input_nodes], node, to)

    def is_movable(self, nodes: Iterable[Node], to: Node) -> bool:
        try:
            self.require_movable(nodes, to)
        except Declined:
            return False
        return True
