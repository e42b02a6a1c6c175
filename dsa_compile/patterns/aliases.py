"""Which nodes write to which memory. The graph is not functional, so every rewrite that moves a read asks here."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ..ops.op import Op
from .nodes import arguments, is_aten, leaves, name_of, require, value


def storages(node: Node) -> set[int]:
    """Fake tensors that alias share one storage."""
    return {id(t.untyped_storage()) for t in leaves(value(node), Tensor) if not t.is_sparse}


def written_by(node: Node) -> list[Node]:
    if node.op != "call_function":
        return []
    if isinstance(node.target, Op):
        return list(node.target.writes(*node.args))
    if is_aten(node):
        schema: Any = node.target._schema
        if not schema.is_mutable:
            return []
        given = arguments(node)
        return leaves([given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write], Node)
    is_higher_order = getattr(node.target, "namespace", None) == "higher_order"
    return node.all_input_nodes if is_higher_order else []  # its body is out of sight


def is_view(node: Node) -> bool:
    """Whether a node only names memory that one of its inputs holds."""
    shares = any(storages(node) & storages(source) for source in node.all_input_nodes)
    return shares and not written_by(node)


def accessors(node: Node) -> list[Node]:
    """Every node that reads or writes the memory behind `node`, through any view of it."""
    memory, names, pending = storages(node), {node}, [node]
    found: set[Node] = set()
    while pending:
        current = pending.pop()
        found.update(user for user in current.users if not is_view(user))
        aliases = {n for n in (*current.users, *current.all_input_nodes) if storages(n) & memory} - names
        names |= aliases
        pending += aliases
    return sorted(found)


class Aliases:
    def __init__(self, graph: Graph) -> None:
        self._writers: dict[int, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        for target in written_by(node):
            for storage in storages(target):
                self._writers[storage].append(node)

    def writers(self, node: Node) -> list[Node]:
        """Nodes that write to the memory behind `node`."""
        listed = (writer for storage in storages(node) for writer in self._writers.get(storage, ()))
        return [writer for writer in listed if not writer._erased and written_by(writer)]

    def require_unchanged(self, nodes: Iterable[Node], first: Node, last: Node) -> None:
        first, last = sorted((first, last))
        for node in nodes:
            for writer in self.writers(node):
                require(not first < writer < last, f"{name_of(writer)} writes to one of its operands in between")

    def require_movable(self, nodes: Iterable[Node], to: Node) -> None:
        """Decline unless computing `nodes` just before `to` gives the values that they have now."""
        for node in nodes:
            if not is_view(node):
                self.require_unchanged([node, *node.all_input_nodes], node, to)
