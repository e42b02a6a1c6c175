"""Change a graph by running ordinary PyTorch code on its fake tensors."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from ..ops.op import RECORDER, Op
from .aliases import Aliases, is_lazy, is_opaque, written_by
from .nodes import arguments, has_data_bounds, index_of, leaves, require, same, value

ORIGIN = ("nn_module_stack", "stack_trace")
# How to compute each kind of symbolic size from its parts.
ARITHMETIC = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class _Recorder(TorchDispatchMode):
    """Turns each ATen or semantic op that runs into a node."""

    def __init__(self, rewriter: "Rewriter", origin: Node) -> None:
        super().__init__()
        self.rewriter, self.paused = rewriter, False
        self.meta = {key: origin.meta[key] for key in ORIGIN if key in origin.meta}
        self.nodes: dict[int, tuple[Tensor, Node]] = {}
        self.made: list[Node] = []

    def tensor(self, node: Node) -> Any:
        fake = value(node)
        if isinstance(fake, Tensor):
            if self.nodes.get(id(fake), (None, node))[1] is not node:  # an in-place op and its target share a value
                fake = self.quietly(fake.detach)
            self.nodes[id(fake)] = fake, node
        return fake

    def node(self, item: Any) -> Any:
        if isinstance(item, torch.SymInt):
            return self.size(item.node.expr)
        return self.nodes[id(item)][1] if isinstance(item, Tensor) else item

    def size(self, expression: Any) -> Any:
        if expression.is_number:
            return int(expression)
        if expression in self.rewriter.sizes:
            return self.rewriter.sizes[expression]
        require(type(expression).__name__ in ARITHMETIC, f"the size {expression} cannot be computed here")
        combine: Any = ARITHMETIC[type(expression).__name__]

        def step(a: Any, b: Any) -> Node:
            return self.add(combine, (a, b), {}, combine(*map_arg((a, b), value)))

        return functools.reduce(step, map(self.size, expression.args))

    def add(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = self.rewriter.graph.call_function(target, args, kwargs)
        node.meta |= self.meta | {"val": result}
        self.made.append(node)
        self.rewriter.aliases.add(node)
        if isinstance(result, Tensor):
            self.nodes[id(result)] = result, node
        elif isinstance(result, tuple | list):
            for i, item in enumerate(result):
                if leaves(item, Tensor):
                    self.add(operator.getitem, (node, i), {}, item)
        return node

    def quietly(self, function: Callable[..., Any], *args: Any) -> Any:
        self.paused, token = True, RECORDER.set(None)
        try:
            return function(*args)
        finally:
            self.paused = False
            RECORDER.reset(token)

    def record(self, op: Op, args: tuple[Any, ...]) -> Any:
        require(not any(map(is_lazy, leaves(args, Tensor))), "an operand is a conjugated or negated view")
        result = self.quietly(op.shapes, *args)
        self.add(op, map_aggregate(args, self.node), {}, result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.paused and (leaves(result, Tensor) or func._schema.is_mutable):
            # Some ops' real results have other strides than their fake ones, and `view` would raise on those.
            func = torch.ops.aten.reshape.default if func is torch.ops.aten.view.default else func
            self.add(func, map_aggregate(tuple(args), self.node), map_aggregate(kwargs or {}, self.node), result)
        return result


def has_effect(node: Node) -> bool:
    """Whether a node must stay even if nothing uses its value."""
    if node.op != "call_function":
        return node.op != "get_attr"
    if isinstance(node.target, Op):
        return bool(written_by(node))
    # Nodes that yield no tensor or size switch modes (autocast, grad) or assert.
    yields = leaves(value(node), (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
    return not yields or is_opaque(node) or bool(written_by(node)) or node.is_impure()


def restrided(x: Tensor, like: Tensor) -> Tensor:
    """`x` laid out in memory as `like` is, since later views and the caller can tell."""
    if all(same(a, b) or same(n, 1) for a, b, n in zip(x.stride(), like.stride(), like.shape)):
        return x
    order = like.dim_order()
    return x.permute(order).contiguous().permute([order.index(i) for i in range(x.ndim)])


def _same_window(base: Tensor, like: Tensor) -> Tensor:
    return base.as_strided(like.shape, like.stride(), like.storage_offset())


class Rewriter:
    """Edits one graph, and keeps its fake values and its index of aliases up to date."""

    def __init__(self, graph: Graph, fake_mode: Any) -> None:
        self.graph, self.fake_mode = graph, fake_mode
        self.aliases = Aliases(graph)
        self.sizes = {value(n).node.expr: n for n in self.inputs if isinstance(value(n), torch.SymInt)}
        for node in graph.nodes:  # sizes that come from data, such as `.item()`
            if isinstance(size := value(node), torch.SymInt) and size.node.expr.is_symbol:
                self.sizes.setdefault(size.node.expr, node)
        self._recorder: _Recorder | None = None

    @property
    def inputs(self) -> list[Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    def calls(self, *targets: Any) -> list[Node]:
        """The calls of these ops, in the graph's order."""
        return sorted(n for target in targets for n in self.graph.find_nodes(op="call_function", target=target))

    def tensors(self, tree: Any) -> Any:
        """Inside `emit`: the tensors that stand for a tree of nodes."""
        assert self._recorder is not None
        return map_arg(tree, self._recorder.tensor)

    def emit(self, before: Node, build: Callable[..., Any], *args: Any, origin: Node | None = None) -> Any:
        """Add the nodes that `build(*args)` runs, with nodes as its tensors. Nothing stays if it raises."""
        self._recorder = recorder = _Recorder(self, origin or before)
        token = RECORDER.set(recorder.record)
        try:
            with self.graph.inserting_before(before), self.fake_mode, torch._C._DisableAutocast(), recorder:
                return map_aggregate(build(*self.tensors(args)), recorder.node)
        except BaseException:
            for node in reversed(recorder.made):
                self.graph.erase_node(node)
            raise
        finally:
            RECORDER.reset(token)
            self._recorder = None

    def replace(self, old: Node, new: Any) -> None:
        """Send `old`'s users to `new` and erase it. For an op with several results, `new` is a like tree of nodes."""
        if isinstance(new, Node):
            written = self.aliases.writers(old)
            old.replace_all_uses_with(new)
            self._sink_users(new)
            if isinstance(value(old), Tensor):
                self.follow(new, value(old).untyped_storage(), written)
        else:
            for item in list(old.users):
                self.replace(item, new[index_of(item)])
        self.erase(old)

    def update(self, node: Node, **changes: Any) -> None:
        """Give a call other arguments, by name, and erase what only the old ones needed."""
        old = arguments(node)
        for name, new in changes.items():
            node.update_arg(list(old).index(name), new)
        self.prune_from(*leaves([old[name] for name in changes], Node))

    def _sink_users(self, node: Node) -> None:
        """A value may now be made later than it was, after views of it that nothing had read yet."""
        for user in sorted(user for user in node.users if user < node):
            node.append(user)
            self._sink_users(user)

    def follow(self, node: Node, memory: Any, writers: list[Node]) -> None:
        """`node` took the place of a value in `memory`: recompute its views, so that aliasing stays visible."""
        for user in list(node.users):
            if user.op == "call_function" and any(t.untyped_storage() is memory for t in leaves(value(user), Tensor)):
                if user.target is torch.ops.aten.view.default and not value(node).is_contiguous():
                    self.retarget(user, torch.ops.aten.reshape.default)
                with self.fake_mode:
                    args, kwargs = map_arg((user.args, user.kwargs), value)
                    if has_data_bounds(user):  # which fake tensors cannot be cut by again
                        user.meta["val"] = map_aggregate(value(user), functools.partial(_same_window, value(node)))
                    else:
                        user.meta["val"] = user.target(*args, **kwargs)
                self.follow(user, memory, [])
        for writer in writers:
            self.aliases.add(writer)

    def resume(self) -> None:
        """After someone else has edited the graph: give new nodes values, and forget what was derived from the old."""
        self.graph.lint()
        self.graph._find_nodes_lookup_table = type(self.graph._find_nodes_lookup_table)()
        for node in self.graph.nodes:
            self.graph._find_nodes_lookup_table.insert(node)
            node.meta.pop("placement", None)
            if node.op == "call_function" and "val" not in node.meta and node.users:
                args, kwargs = map_arg((node.args, node.kwargs), value)
                with self.fake_mode:
                    node.meta["val"] = getattr(node.target, "shapes", node.target)(*args, **kwargs)
        self.aliases = Aliases(self.graph)

    def retarget(self, node: Node, target: Any) -> None:
        index = self.graph._find_nodes_lookup_table
        index.remove(node)
        node.target = target
        index.insert(node)

    def erase(self, node: Node) -> None:
        """Erase a node, and whatever only it was using."""
        pending = [node]
        while pending:
            current = pending.pop()
            if not current._erased and not current.users and (current is node or not has_effect(current)):
                pending += current.all_input_nodes
                self.graph.erase_node(current)

    def prune_from(self, *nodes: Node) -> None:
        """Erase these nodes if nothing uses them any more."""
        for node in nodes:
            if not has_effect(node):
                self.erase(node)

    def rebuild(self, node: Node, build: Callable[..., Any], *args: Any) -> Any:
        """Replace `node` by what `build(*args)` computes."""
        new = self.emit(node, build, *args)
        self.replace(node, new)
        return new

    def call(self, before: Node, target: Any, *args: Any) -> Node:
        """Add one op as it is. `emit` would record what a composite op is made of."""
        with self.graph.inserting_before(before), self.fake_mode:
            node = self.graph.call_function(target, args)
            node.meta = {key: before.meta[key] for key in ORIGIN if key in before.meta}
            node.meta["val"] = target(*map_arg(args, value))
        return node

    def item(self, node: Node, index: int) -> Node:
        """One of a node's several results."""
        return self.call(node.next, operator.getitem, node, index)

    def prune(self) -> None:
        for node in reversed(self.graph.nodes):
            if not node.users and not has_effect(node):
                self.graph.erase_node(node)
