"""Find the parts of Dynamo's graph that the passes cannot read, and put them back for Inductor afterwards.

A value is foreign when it is no plain tensor or number. It lives and dies inside one `Region`, a run of consecutive
nodes, so the passes never meet it. Foreign inputs and outputs of the graph get stand-ins.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..graph.aliases import changes_metadata, is_lazy
from ..graph.nodes import Region, index_of, leaves, require
from . import torch_internals

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
RETRACED_SWITCHES = {"_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"}
RETRACED_SWITCHES |= {"_enter_autocast", "_exit_autocast"}
OBJECT = "an input that is no tensor or number"  # such as a DTensor's mesh


class Span(NamedTuple):
    """A region, with its nodes in Dynamo's graph. `cause` is the one to show the user."""

    region: Region
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    cause: Node


class Partition(NamedTuple):
    """The regions of a graph, and the values that must stay inside them."""

    spans: list[Span]
    foreign: set[Node]


def example(node: Node) -> Any:
    if node.op == "get_attr" and "example_value" not in node.meta:
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("example_value")


def call_name(node: Node) -> str:
    if node.op != "call_function":
        return node.target if node.op == "call_method" else ""
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")


def _memory(node: Node) -> set[int]:
    return set().union(*map(torch_internals.storages_behind, leaves(example(node), Tensor)))


def has_data_dependent_sizes(graph: Graph) -> bool:
    return any(torch_internals.depends_on_data(x) for n in graph.nodes for x in leaves(example(n), (Tensor, *SYMBOLS)))


def _strange_value(node: Node, data_dependent: bool) -> str | None:
    for item in leaves(example(node), (Tensor, *SYMBOLS)):
        if kind := torch_internals.unusual_kind(item):
            return kind
        if data_dependent and torch_internals.depends_on_data(item):
            return "a size that depends on data"
        if node.op == "placeholder" and isinstance(item, Tensor) and is_lazy(item):
            return "a conjugated or negated input"
    if node.op == "placeholder" and not isinstance(example(node), (Tensor, *SYMBOLS)):
        return OBJECT
    return None


def _foreign_values(nodes: list[Node], data_dependent: bool) -> dict[Node, str]:
    foreign = {node: reason for node in nodes if (reason := _strange_value(node, data_dependent))}
    reshaped: dict[int, str] = {}
    for node in nodes:
        if changes_metadata(name := call_name(node)):
            require(name != "set_", "a tensor's storage is replaced, by set_ or by assigning to .data")
            reshaped |= dict.fromkeys(_memory(node.all_input_nodes[0]), f"a change of shape in place ({name})")
    for node in nodes if reshaped else ():
        if shared := _memory(node) & reshaped.keys():
            require(node.op != "placeholder", f"an input undergoes {reshaped[min(shared)]}")
            foreign[node] = reshaped[min(shared)]
    return foreign


def _is_setting(node: Node) -> bool:
    """A call that touches no tensor or size, such as `sdpa_kernel`'s. Tracing again would lose it."""
    touches = leaves([example(n) for n in (node, *node.all_input_nodes)], (Tensor, *SYMBOLS))
    return node.op.startswith("call") and call_name(node) not in RETRACED_SWITCHES and not touches


def _chooses_a_stream(node: Node) -> bool:
    is_stream_op = node.op == "call_function" and str(node.target).startswith("streams.")
    return is_stream_op or "stream" in (node.meta.get("custom") or {})


def _foreign_calls(nodes: list[Node]) -> Iterator[tuple[Node, Node, str]]:
    """The first and last node of each run that is foreign whatever its values, and why."""
    opened = []
    for node in nodes:
        name, space = call_name(node), getattr(node.target, "namespace", None)
        if space == "higher_order":
            yield node, node, f"the higher-order op {name}"
        elif name.endswith(("_increment_nesting", "_enter_dual_level")):
            opened.append(node)
        elif name.endswith(("_decrement_nesting", "_exit_dual_level")) and opened:
            yield opened.pop(), node, "a functorch transform"
        elif not space and _is_setting(node):
            yield node, node, ""
    yield from ((node, nodes[-2], "a functorch transform") for node in opened)


class Run(NamedTuple):
    """Consecutive nodes, by the places of the first and the last, that the passes cannot read."""

    first: int
    last: int
    reason: str
    cause: Node


def _merged(runs: list[Run]) -> list[Run]:
    """Runs that overlap or touch become one, which keeps the first telling reason."""
    merged: list[Run] = []
    for run in sorted(runs, key=lambda run: (run.first, -run.last)):
        if merged and run.first <= merged[-1].last + 1:
            earlier = merged.pop()
            tells_more = run.reason and earlier.reason in ("", OBJECT)
            kept = run if tells_more else earlier
            run = kept._replace(first=earlier.first, last=max(run.last, earlier.last))
        merged.append(run)
    return merged


def _lives(node: Node) -> list[list[Node]]:
    """The nodes that must share a region because of a foreign value. Any number of regions can read an input."""
    users = [user for user in node.users if user.op != "output"]
    return [[user] for user in users] if node.op == "placeholder" else [[node, *users]]


def _span(module: GraphModule, nodes: list[Node], reason: str, cause: Node, foreign: set[Node]) -> Span:
    inside = set(nodes)
    inputs = list(dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside))
    hidden = set().union(*(_memory(node) for node in inputs if node in foreign))
    # A write through a foreign input reaches the plain inputs that share its memory.
    inputs += [n for n in module.graph.find_nodes(op="placeholder") if n not in inputs and _memory(n) & hidden]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph = Graph()
    new = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        new[node] = graph.node_copy(node, new.__getitem__)
    graph.output(tuple(new[node] for node in outputs))
    return Span(Region(GraphModule(module, graph), reason), nodes, inputs, outputs, cause)


def partition(module: GraphModule, data_dependent: bool) -> Partition:
    """With `data_dependent`, such sizes are foreign too. Raises `Declined` if no part can be rewritten safely."""
    nodes = list(module.graph.nodes)
    require(not any(map(_chooses_a_stream, nodes)), "the graph works on several streams")
    place = {node: i for i, node in enumerate(nodes)}
    foreign = _foreign_values(nodes, data_dependent)
    calls = [Run(place[first], place[last], reason, first) for first, last, reason in _foreign_calls(nodes)]
    holders: dict[int, list[Node]] = defaultdict(list)
    for node in nodes if calls or foreign else ():
        for storage in _memory(node):
            holders[storage].append(node)

    def can_cross(node: Node, first: int, last: int) -> bool:
        """Numbers can, and so can tensors, but a region's results must be memory that nothing outside it holds."""
        if not isinstance(example(node), Tensor) or place[node] < first:
            return isinstance(example(node), (Tensor, *SYMBOLS)) or type(example(node)) in (int, float, bool)
        others = (other for storage in _memory(node) for other in holders[storage] if other is not node)
        return not any(
            place[o] < first or (place[o] <= last < max((place[u] for u in o.users), default=0)) for o in others
        )

    while True:
        lives = [(life, reason) for node, reason in foreign.items() for life in _lives(node) if life]
        runs = _merged(calls + [Run(place[min(life)], place[max(life)], why, min(life)) for life, why in lives])
        stuck = {
            node: reason
            for first, last, reason, _ in runs
            for inner in nodes[first : last + 1]
            for node in (inner, *inner.all_input_nodes)
            if node not in foreign
            and (place[node] < first or any(place[user] > last for user in node.users))
            and not can_cross(node, first, last)
        }
        if not stuck:
            spans = [_span(module, nodes[a : b + 1], why, cause, set(foreign)) for a, b, why, cause in runs]
            return Partition(spans, set(foreign))
        foreign |= stuck


def inline(module: GraphModule) -> GraphModule:
    """Put the nodes of each region in place of its call."""
    graph = module.graph
    for node in [node for node in graph.nodes if isinstance(node.target, Region)]:
        body = node.target.module
        for name in {n.target.partition(".")[0] for n in body.graph.nodes if n.op in ("get_attr", "call_module")}:
            setattr(module, name, getattr(body, name))
        with graph.inserting_before(node):
            results = graph.graph_copy(body.graph, dict(zip(body.graph.find_nodes(op="placeholder"), node.args)))
        for item in list(node.users):
            item.replace_all_uses_with(results[index_of(item)])
            graph.erase_node(item)
        graph.erase_node(node)
    module.recompile()
    return module
