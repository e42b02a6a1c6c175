"""Run a graph of nothing but our kernels and views. Inductor would add seconds of compiling, and a dispatch a call."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..graph.nodes import is_aten
from ..ops.op import Op
from .emit import Slot, calls_a_kernel, filler, invoke
from .report.inventory import left_to_inductor

ON_SIZES = operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg


def needs_no_compiler(lowered: GraphModule) -> bool:
    def is_plain(node: Node) -> bool:
        known = isinstance(node.target, Op) or is_aten(node) or node.target in (*ON_SIZES, torch.sym_max, torch.sym_min)
        return known or node.op in ("placeholder", "output")

    return all(map(is_plain, lowered.graph.nodes)) and not left_to_inductor(lowered.graph)


class KernelCall(NamedTuple):
    target: Any
    args: Any  # with a slot for each earlier value
    kwargs: Any
    last_uses: Sequence[int]


class KernelSequence:
    """Calls a graph's nodes in order, and frees each value after its last use."""

    def __init__(self, steps: Sequence[KernelCall], results: Any) -> None:
        self._parts = steps, results
        self._results = filler(results)
        self._steps = [(step.target, filler(step.args), filler(step.kwargs), step.last_uses) for step in steps]

    @staticmethod
    def of(emitted: GraphModule) -> "KernelSequence":
        graph = emitted.graph
        calls = [node for node in graph.nodes if node.op == "call_function"]
        slots = {node: Slot(0, i) for i, node in enumerate([*graph.find_nodes(op="placeholder"), *calls])}
        last_reader = {source: node for node in graph.nodes for source in node.all_input_nodes}
        steps = [
            KernelCall(
                invoke if calls_a_kernel(node) else node.target,
                map_arg(node.args, slots.__getitem__),
                map_arg(node.kwargs, slots.__getitem__),
                [slots[source].index for source in node.all_input_nodes if last_reader[source] is node],
            )
            for node in calls
        ]
        return KernelSequence(steps, map_arg(graph.output_node().args[0], slots.__getitem__))

    def __call__(self, *inputs: Any) -> Any:
        values = list(inputs)
        groups = (values,)
        for target, args, kwargs, last_uses in self._steps:
            values.append(target(*args(groups), **kwargs(groups)))
            for index in last_uses:
                values[index] = None
        return self._results(groups)

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelSequence, self._parts
