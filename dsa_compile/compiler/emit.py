"""Turn semantic ops into torch custom ops, which Inductor calls without looking inside.

A custom op takes flat lists, so each call site gets a string that stands for its kernel and the constant part of its
arguments. The string is part of the graph and so keys torch's compile caches; the kernel is looked up when it runs.
"""

import functools
import hashlib
import inspect
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from .. import formats, ops
from ..backends.launches import Launch
from ..formats.errors import DsaError
from ..ops.op import Op
from ..patterns.aliases import written_by
from ..patterns.nodes import leaves, value

LIBRARY = torch.library.Library("dsa_kernel", "FRAGMENT")


class Slot:
    """Stands for an item of the custom op's `written`, `read` or `sizes` list."""

    def __init__(self, group: int, index: int) -> None:
        self.group, self.index = group, index

    def __repr__(self) -> str:
        return f"{'wrs'[self.group]}{self.index}"


def _filler(template: Any) -> Callable[[Sequence[Sequence[Any]]], Any]:
    """A function from the custom op's lists to `template` with its slots filled. Constant parts are not visited."""
    if isinstance(template, Slot):
        return lambda groups: groups[template.group][template.index]
    if not leaves(template, Slot):
        return lambda groups: template
    make = getattr(type(template), "_make", type(template))
    if isinstance(template, dict):
        fillers = {key: _filler(part) for key, part in template.items()}
        return lambda groups: {key: fill(groups) for key, fill in fillers.items()}
    if isinstance(template, slice):
        bounds = _filler((template.start, template.stop, template.step))
        return lambda groups: slice(*bounds(groups))
    parts = list(map(_filler, template))
    return lambda groups: make([fill(groups) for fill in parts])


class Call(NamedTuple):
    launch: Launch
    run: Callable[..., Any]
    arguments: Callable[[Sequence[Sequence[Any]]], Any]


_CALLS: dict[str, Call] = {}


@functools.cache
def _ops_version() -> str:
    """Compiled code bakes in the shapes of the ops' results, so another version of them must miss the cache."""
    files = sorted(file for package in (formats, ops) for file in Path(package.__path__[0]).glob("*.py"))
    files.append(Path(inspect.getfile(Launch)))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def _results(results: Any, count: int) -> Any:
    return None if count == 0 else results[0] if count == 1 else tuple(results)


@functools.cache
def _custom_op(name: str, count: int, mutates: bool) -> Any:
    overload = f"{'writes' if mutates else 'gives'}{count}"
    returns = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    written = "Tensor(a!)[]" if mutates else "Tensor[]"
    LIBRARY.define(f"{name}_{overload}({written} written, Tensor[] read, SymInt[] sizes, str call) -> {returns}")

    def run(written: list[Tensor], read: list[Tensor], sizes: list[int], key: str) -> Any:
        call = _CALLS[key]
        results = leaves(call.run(*call.arguments((written, read, sizes))), Tensor)
        inputs = {t.untyped_storage().data_ptr() for t in read} if call.launch.kernel is None else ()
        return _results([(t.clone() if t.data_ptr() in inputs else t).contiguous() for t in results], count)

    def shapes(written: list[Tensor], read: list[Tensor], sizes: list[int], key: str) -> Any:
        results = leaves(_CALLS[key].launch.shapes(*_CALLS[key].arguments((written, read, sizes))), Tensor)
        return _results([t.new_empty(t.shape) for t in results], count)

    LIBRARY.impl(f"{name}_{overload}", run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dsa_kernel::{name}_{overload}", shapes, lib=LIBRARY)
    return getattr(torch.ops.dsa_kernel, f"{name}_{overload}").default


def kernel_of(launch: Launch) -> Callable[..., Any]:
    if launch.kernel is None:
        return launch.reference
    try:
        function = launch.bind()
    except (ImportError, OSError) as error:
        hint = f"options={{'kernels': {{'{launch.name}': 'triton'}}}} avoids it"
        raise DsaError(f"{launch.provider} is installed but does not load: {error}. {hint}") from error

    def run(*args: Any) -> Any:
        first = args[0]
        while isinstance(first, tuple) and first:
            first = first[0]
        first = first if isinstance(first, Tensor) else leaves(args, Tensor)[0]
        if first.numel() == 0:  # no tokens
            return launch.shapes(*args)
        if not first.is_cuda or first.get_device() == torch.cuda.current_device():
            return function(*args)
        with torch.cuda.device(first.device):
            return function(*args)

    return run


def _register(node: Node, args: Any) -> str:
    launch = node.target if isinstance(node.target, Launch) else Launch(node.target)
    results = [(t.dtype, t.ndim) for t in leaves(value(node), Tensor)]
    key = f"{launch} {launch.name}{args} -> {results} {_ops_version()}".replace("torch.", "").replace("'", "")
    while key in _CALLS and _CALLS[key].launch != launch:  # two user kernels of one name
        key += "*"
    if key not in _CALLS:
        _CALLS[key] = Call(launch, kernel_of(launch), _filler(args))
    return key


def _emit_call(graph: Graph, node: Node, new: dict[Node, Any]) -> Any:
    written = list(dict.fromkeys(written_by(node)))
    others = [source for source in node.all_input_nodes if source not in written]
    groups = written, *([n for n in others if isinstance(value(n), Tensor) == wanted] for wanted in (True, False))
    slots = {source: Slot(g, i) for g, group in enumerate(groups) for i, source in enumerate(group)}
    count = len(leaves(value(node), Tensor))
    target = _custom_op(re.sub(r"\W", "_", node.target.name), count, bool(written))
    key = _register(node, map_arg(node.args, slots.__getitem__))
    call = graph.call_function(target, (*([new[n] for n in group] for group in groups), key))
    items = iter([call] if count == 1 else [graph.call_function(operator.getitem, (call, i)) for i in range(count)])
    return map_aggregate(value(node), lambda leaf: next(items) if isinstance(leaf, Tensor) else leaf)


def emit(module: GraphModule) -> GraphModule:
    """A copy of a lowered graph that holds nothing but torch ops."""
    graph, new = Graph(), {}  # type: ignore[var-annotated]
    for node in module.graph.nodes:
        if isinstance(node.target, Op):
            new[node] = _emit_call(graph, node, new)
        elif node.target is operator.getitem and isinstance(new[node.args[0]], tuple | list):
            new[node] = new[node.args[0]][node.args[1]]
        else:
            new[node] = graph.node_copy(node, new.__getitem__)
            for key in ("placement", "static", "name"):
                new[node].meta.pop(key, None)
    return GraphModule(module, graph)
