"""Straight-line code as a graph like Dynamo's, at a tenth of the cost: its torch calls are noted as they run."""

import operator
from unittest import mock

import torch
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode


class _Recording(TorchFunctionMode):
    def __init__(self, inputs):
        super().__init__()
        self.graph, self.nodes = Graph(), {}
        for i, tensor in enumerate(inputs):
            self.note(self.graph.placeholder(f"input_{i}"), tensor)

    def note(self, node, result):
        node.meta["example_value"] = result
        if isinstance(result, torch.Tensor):
            self.nodes[id(result)] = node
        for i, item in enumerate(result if isinstance(result, tuple | list) else ()):
            self.note(self.graph.call_function(operator.getitem, (node, i)), item)

    def as_nodes(self, tree):
        return map_aggregate(tree, lambda x: self.nodes[id(x)] if isinstance(x, torch.Tensor) else x)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        args, kwargs = self.as_nodes((args, kwargs or {}))
        if name == "__get__":
            name = function.__self__.__name__
            call = (torch._C._autograd._get_data_attr, args) if name == "data" else (getattr, (*args, name))
            self.note(self.graph.call_function(*call), result)
        elif getattr(torch.Tensor, name, None) is function or getattr(function, "__module__", "") == "torch._tensor":
            self.note(self.graph.call_method(name, args, kwargs), result)
        else:
            self.note(self.graph.call_function(function, args, kwargs), result)
        return result


def compile_recorded(function, backend, inputs, twins):
    """The backend's code for `function()`, which works on `twins`, as a function of tensors like `inputs`."""
    with _Recording(twins) as recording:
        results = function()
    graph, placeholders = recording.graph, recording.graph.find_nodes(op="placeholder")
    graph.output(recording.as_nodes(tuple(results)))
    used = [i for i, node in enumerate(placeholders) if node.users]
    for node in [node for node in placeholders if not node.users]:
        graph.erase_node(node)
    no_dynamo_to_guard = mock.patch("dsa_compile.compiler.guards.add_missing_guards")
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True))), no_dynamo_to_guard:
        compiled = backend(GraphModule({}, graph), [inputs[i] for i in used])
    return lambda tensors: compiled(*(tensors[i] for i in used))
