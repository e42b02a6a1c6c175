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
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from .. import formats, ops
from ..backends.launches import Launch
from ..formats.errors import DsaError
from ..graph.aliases import written_by
from ..graph.nodes import leaves, require, value
from ..ops.op import Op

LIBRARY = torch.library.Library("dsa_kernel", "FRAGMENT")


class Slot:
    """Stands for an item of the custom op's `written`, `read` or `sizes` list."""

    def __init__(self, group: int, index: int) -> None:
        self.group, self.index = group, index

    def __repr__(self) -> str:
        return f"{'wrs'[self.group]}{self.index}"


def filler(template: Any) -> Callable[[Sequence[Sequence[Any]]], Any]:
    """A function from the custom op's lists to `template` with its slots filled. Constant parts are not visited."""
    if isinstance(template, Slot):
        return lambda groups: groups[template.group][template.index]
    if not leaves(template, Slot):
        return lambda groups: template
    make = getattr(type(template), "_make", type(template))
    if isinstance(template, dict):
        fillers = {key: filler(part) for key, part in template.items()}
        return lambda groups: {key: fill(groups) for key, fill in fillers.items()}
    if isinstance(template, slice):
        bounds = filler((template.start, template.stop, template.step))
        return lambda groups: slice(*bounds(groups))
    varying = [(index, filler(part)) for index, part in enumerate(template) if leaves(part, Slot)]

    def fill_sequence(groups: Sequence[Sequence[Any]]) -> Any:
        parts = list(template)
        for index, fill in varying:
            parts[index] = fill(groups)
        return make(parts)

    return fill_sequence


class CallSite(NamedTuple):
    """All that a compiled graph needs of one of its calls, in any process."""

    key: str
    launch: Launch
    template: Any  # the op's arguments, with slots
    results: int
    mutates: bool


class Call(NamedTuple):
    site: CallSite
    run: Callable[..., Any]
    arguments: Callable[[Sequence[Sequence[Any]]], Any]


_CALLS: dict[str, Call] = {}
# While set, it is given each call and the custom op's lists in place of the kernel, and returns the results.
STAND_IN: ContextVar[Callable[[Call, Sequence[Sequence[Any]]], list[Tensor]] | None] = ContextVar(
    "stand_in", default=None
)


@functools.cache
def _ops_version() -> str:
    """Compiled code bakes in the shapes of the ops' results, so another version of them must miss the cache."""
    files = sorted(file for package in (formats, ops) for file in Path(package.__path__[0]).glob("*.py"))
    files.append(Path(inspect.getfile(Launch)))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def _results(results: Any, count: int) -> Any:
    """As a custom op with so many results returns them."""
    if count == 0:
        return None
    return results[0] if count == 1 else tuple(results)


def invoke(written: list[Tensor], read: list[Tensor], sizes: list[int], key: str) -> Any:
    call = _CALLS[key]
    if stand_in := STAND_IN.get():
        return _results(stand_in(call, (written, read, sizes)), call.site.results)
    results = call.run(*call.arguments((written, read, sizes)))
    results = [results] if isinstance(results, Tensor) else leaves(results, Tensor)
    kernel = call.site.launch.kernel
    if kernel is None or callable(kernel.run):  # a reference or a user's kernel may return a view of its input
        inputs = [t.untyped_storage() for t in (*written, *read)]
        results = [t.clone() if any(t.untyped_storage() is storage for storage in inputs) else t for t in results]
    return _results([t.contiguous() for t in results], call.site.results)


@functools.cache
def _custom_op(name: str, count: int, mutates: bool) -> Any:
    overload = f"{'writes' if mutates else 'gives'}{count}"
    returns = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    written = "Tensor(a!)[]" if mutates else "Tensor[]"
    LIBRARY.define(f"{name}_{overload}({written} written, Tensor[] read, SymInt[] sizes, str call) -> {returns}")

    def shapes(written: list[Tensor], read: list[Tensor], sizes: list[int], key: str) -> Any:
        results = leaves(_CALLS[key].site.launch.shapes(*_CALLS[key].arguments((written, read, sizes))), Tensor)
        return _results([t.new_empty(t.shape) for t in results], count)

    LIBRARY.impl(f"{name}_{overload}", invoke, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dsa_kernel::{name}_{overload}", shapes, lib=LIBRARY)
    return getattr(torch.ops.dsa_kernel, f"{name}_{overload}").default


def kernel_of(launch: Launch) -> Callable[..., Any]:
    if launch.kernel is None:
        return launch.bind()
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


def _is_free(key: str, launch: Launch) -> bool:
    """Two kernels of users' may have one name."""
    return key not in _CALLS or _CALLS[key].site.launch == launch


def restore(site: CallSite) -> None:
    """Make a call site known to this process."""
    require(_is_free(site.key, site.launch), "another kernel of the same name is in use")
    if site.key not in _CALLS:
        _CALLS[site.key] = Call(site, kernel_of(site.launch), filler(site.template))


def custom_op(site: CallSite) -> Any:
    """Defining the first one takes torch a few tenths of a second, which a graph run without Inductor can spare."""
    restore(site)
    return _custom_op(re.sub(r"\W", "_", site.launch.name), site.results, site.mutates)


def _site(node: Node, args: Any, mutates: bool) -> CallSite:
    launch = node.target if isinstance(node.target, Launch) else Launch(node.target)
    results = [(t.dtype, t.ndim) for t in leaves(value(node), Tensor)]
    key = f"{launch} {launch.name}{args} -> {results} {_ops_version()}".replace("torch.", "").replace("'", "")
    while not _is_free(key, launch):
        key += "*"
    return CallSite(key, launch, args, len(results), mutates)


def _emit_call(graph: Graph, node: Node, new: dict[Node, Any]) -> Any:
    written = list(dict.fromkeys(written_by(node)))
    others = [source for source in node.all_input_nodes if source not in written]
    read = [source for source in others if isinstance(value(source), Tensor)]
    sizes = [source for source in others if source not in read]
    groups = written, read, sizes
    slots = {source: Slot(g, i) for g, group in enumerate(groups) for i, source in enumerate(group)}
    site = _site(node, map_arg(node.args, slots.__getitem__), bool(written))
    lists = [[new[source] for source in group] for group in groups]
    call = graph.call_function(custom_op(site), (*lists, site.key))
    count = site.results
    items = iter([call] if count == 1 else [graph.call_function(operator.getitem, (call, i)) for i in range(count)])
    return map_aggregate(value(node), lambda leaf: next(items) if isinstance(leaf, Tensor) else leaf)


def calls_a_kernel(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == LIBRARY.ns


def call_sites(emitted: GraphModule) -> list[CallSite]:
    return [_CALLS[node.args[-1]].site for node in emitted.graph.nodes if calls_a_kernel(node)]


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
