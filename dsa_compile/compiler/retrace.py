"""Dynamo's graph as pre-dispatch ATen, where `linear`, `einsum` and attention are whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ..graph.nodes import leaves, require, value, values
from . import torch_internals
from .regions import Partition, Span, example


def _stand_in() -> Tensor:
    return torch.empty(0, device="cpu")


class _Retracing(Interpreter):
    def __init__(self, module: GraphModule, partition: Partition) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.foreign, self.spans = partition.foreign, {node: span for span in partition.spans for node in span.nodes}
        self.outer: list[tuple[str, bool, torch.dtype]] = []

    def _like(self, node: Node) -> Any:
        like = example(node)
        if node in self.foreign:
            return _stand_in()
        if not isinstance(like, Tensor):
            return like
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

    def _call_region(self, span: Span) -> None:
        args = [self.env[node] for node in span.inputs]
        with self._set_current_node(span.cause):
            results = torch_internals.record_call(span.region, args, lambda: tuple(map(self._like, span.outputs)))
        self.env.update(zip(span.outputs, results))
        for node in span.nodes:
            if node.target is torch._C._set_grad_enabled:
                node.target(*node.args)

    def run_node(self, node: Node) -> Any:
        if (span := self.spans.get(node)) is None:
            return super().run_node(node)
        if node is span.nodes[0]:
            self._call_region(span)
        return self.env.get(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """`make_fx` records entering an autocast block without entering it, so its values would get wrong dtypes."""
        state: Any = None
        if target is torch.amp._enter_autocast:
            given: Any = (*args, *(None, None, True)[len(args) :])
            device, dtype, enabled = given[:3]
            self.outer.append((device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)))
            state = device, enabled, dtype or torch.get_autocast_dtype(device)
        elif target is torch.amp._exit_autocast and self.outer:
            state = self.outer.pop()
        elif getattr(target, "__name__", "") == "_get_data_attr":  # `.data`, whose result `make_fx` would lose sight of
            target = torch.detach
        result = super().call_function(target, args, kwargs)
        if state:
            _set_autocast(*state)
        return result


def _set_autocast(device: str, enabled: bool, dtype: torch.dtype) -> None:
    with torch._C.DisableTorchFunction():
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _check(module: GraphModule, dynamo_graph: GraphModule, partition: Partition) -> None:
    """An op that `make_fx` cannot see leaves its result behind as a constant."""
    constants = (getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr"))
    require(not any(map(torch_internals.is_fake, constants)), "an op in it cannot be traced a second time")
    unknown = [n for n in module.graph.nodes if n.op == "call_function" and n.users and "val" not in n.meta]
    require(not unknown, f"{unknown and unknown[0].name} has no value when traced a second time")
    mine, theirs = (leaves(graph.graph.output_node().args, object) for graph in (module, dynamo_graph))
    for new, old in zip(values(mine), theirs):
        if isinstance(old, Node) and old not in partition.foreign and isinstance(like := example(old), Tensor):
            require((new.dtype, new.ndim) == (like.dtype, like.ndim), "a result changes when traced a second time")


def to_aten(dynamo_graph: GraphModule, examples: Sequence[Any], partition: Partition) -> tuple[GraphModule, Any]:
    """The graph, and the fake mode of its values."""
    originals, fake_mode = dynamo_graph.graph.find_nodes(op="placeholder"), torch_internals.fake_mode()
    with fake_mode:
        stand_ins = {node: _stand_in() for node in originals if node in partition.foreign}
    fakes = [stand_ins[n] if n in stand_ins else torch_internals.fake(x) for n, x in zip(originals, examples)]
    interpreter = _Retracing(dynamo_graph, partition)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            module = torch_internals.trace(interpreter.run, fakes)
    finally:
        for state in reversed(interpreter.outer):
            _set_autocast(*state)
    for node, original, given, fake in zip(module.graph.find_nodes(op="placeholder"), originals, examples, fakes):
        node.meta |= torch_internals.input_marks(original, given)
        node.meta["example"] = given if original in stand_ins else fake
        node.meta["static"] &= original not in stand_ins
        if value(node) is None:
            node.meta["val"] = fake
    _check(module, dynamo_graph, partition)
    return module, fake_mode
