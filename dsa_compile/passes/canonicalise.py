"""Remove what says nothing, so that later passes see one node for one value."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ..formats.errors import DsaError
from ..ops.storage import dequantize, read_rows, write_rows
from ..patterns.aliases import accessors, is_view, storages, written_by
from ..patterns.nodes import Declined, arguments, is_aten, name_of, same, value, values
from ..patterns.operand import Operand
from ..patterns.rewriter import restrided
from .context import Context

aten = torch.ops.aten


def _alike(a: Any, b: Any) -> bool:
    tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return tensors and a.dtype == b.dtype and same(a.shape, b.shape) and same(a.stride(), b.stride())


def _is_identity(node: Node) -> bool:
    """x.to(x.dtype), x[:], x.contiguous() on a contiguous x, and their like."""
    source = node.args[0] if node.args else None
    if not is_aten(node) or not isinstance(source, Node) or name_of(node) == "detach" or not is_view(node):
        return False
    return _alike(value(node), value(source)) and same(value(node).storage_offset(), value(source).storage_offset())


def _as_constant(node: Node) -> None:
    """`dynamic=True` makes attributes such as eps run-time numbers. Reading one guards on its value instead."""
    number = float(value(node))
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda arg: number if arg is node else arg)


def _out_of_place(context: Context, node: Node) -> bool:
    """x.op_(...) -> x.op(...), when `x` is a temporary that nothing else looks at afterwards."""
    name, target = name_of(node), node.args[0]
    if not name.endswith("_") or written_by(node) != [target] or torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    pure = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
    assert isinstance(target, Node)
    if pure is None or target.op != "call_function" or is_view(target) or written_by(target):
        return False
    if target.target is operator.getitem or any(user > node or is_view(user) for user in target.users):
        return False
    with context.rewriter.fake_mode:
        result = pure(*values(node.args), **values(node.kwargs))
    if not _alike(result, value(node)):
        return False
    memory, later = value(node).untyped_storage(), context.rewriter.aliases.writers(node)
    context.rewriter.retarget(node, pure)
    node.meta["val"] = result
    context.rewriter.follow(node, memory, later)
    return True


def _is_unread_write(context: Context, node: Node) -> bool:
    """x.clamp_(...) on a temporary that nothing looks at afterwards."""
    if name_of(node) not in ("clamp_", "masked_fill_", "fill_", "zero_") or node.users:
        return False
    target = node.all_input_nodes[0]
    held = (storages(n) for op in ("placeholder", "get_attr") for n in context.rewriter.graph.find_nodes(op=op))
    return not any(storages(target) & other for other in held) and max(accessors(target)) is node


def _dequantize_first(context: Context, node: Node) -> bool:
    """dequantize(w[i], scales[i]) -> dequantize(w, scales)[i]."""
    parts = [part for part in node.args[:3] if isinstance(part, Node)]
    if not all(part.target is aten.index.Tensor and part.args[1] == parts[0].args[1] for part in parts):
        return False
    index: Any = parts[0].args[1]
    if len(index) != 1 or value(parts[0].all_input_nodes[0]).ndim < 3:
        return False
    try:
        context.rewriter.aliases.require_movable(parts, node)
    except Declined:
        return False
    whole = [part.args[0] if isinstance(part, Node) else None for part in node.args[:3]]
    first = context.rewriter.call(node, dequantize, *whole, *node.args[3:])
    context.rewriter.replace(node, context.rewriter.emit(node, lambda w, i: w[i], first, index[0]))
    return True


def _by_flat_row(context: Context, node: Node) -> bool:
    """pages[page, position % size] -> pages.flatten(0, 1)[page * size + position % size]."""
    table, indices = node.args
    if len(indices) != 2 or None in indices or not value(table).is_contiguous() or value(indices[0]).itemsize < 4:
        return False
    size, offset = value(table).shape[1], Operand.of(indices[1]).node
    if name_of(offset) != "remainder" or isinstance(offset.args[1], Node) or not same(offset.args[1], size):
        return False
    if context.rewriter.aliases.writers(offset):
        return False

    def build(table: Tensor, page: Tensor, offset: Tensor) -> Tensor:
        return restrided(table.flatten(0, 1)[page.long() * size + offset], value(node))

    context.rewriter.rebuild(node, build, table, *indices)
    return True


def _filled_by_copies(context: Context, node: Node) -> bool:
    """out = empty(...); out[..., :n].copy_(a); out[..., n:].copy_(b) -> cat([a, b], -1)."""
    rewriter, like, readers = context.rewriter, value(node), accessors(node)
    copies = sorted(rewriter.aliases.writers(node))
    if len(copies) < 2 or readers[: len(copies)] != copies or not like.is_contiguous():
        return False
    if any(copy.target is not aten.copy_.default or copy.users or len(copy.args[0].users) > 1 for copy in copies):
        return False
    windows = [Operand.of(copy.args[0]) for copy in copies]
    whole = functools.reduce(lambda left, right: left and left.beside(right), windows)  # type: ignore
    if (
        not whole
        or not whole.equals(Operand.of(node))
        or any(user < copies[-1] and user not in (c.args[0] for c in copies) for user in node.users)
    ):
        return False
    parts = [copy.args[1] for copy in copies]
    if any(copies[0] <= writer <= copies[-1] for part in parts for writer in rewriter.aliases.writers(part)):
        return False

    def build(*parts: Tensor) -> Tensor:
        return torch.cat(
            [p.to(like.device, like.dtype).expand(w.shape) for p, w in zip(parts, windows)], -1
        ).contiguous()

    new = rewriter.emit(copies[-1], build, *parts)
    for copy in copies:
        target = copy.args[0]
        rewriter.graph.erase_node(copy)
        rewriter.graph.erase_node(target)
    rewriter.replace(node, new)
    return True


def _check_layouts(context: Context) -> None:
    """A reader that disagrees with the writer raises nothing when it runs, and its results look plausible."""
    seen: dict[object, str] = {}
    for node in context.rewriter.calls(read_rows, write_rows):
        given = arguments(node)
        for storage in storages(given["data"]):
            place = storage, str(value(given["data"]).storage_offset())
            if seen.setdefault(place, given["layout"]) != given["layout"]:
                raise DsaError(f"one cache tensor is used both as {seen[place]} and as {given['layout']}")


def canonicalise(context: Context) -> None:
    rewriter = context.rewriter
    _check_layouts(context)
    autocasts = rewriter.calls(torch.amp._enter_autocast)  # there, an op and its in-place form may differ in dtype
    for node in list(rewriter.graph.nodes):
        if node.op != "call_function" or node._erased:
            continue
        if name_of(node) == "_assert_tensor_metadata":
            rewriter.graph.erase_node(node)
        elif isinstance(value(node), torch.SymFloat) and value(node).node.has_hint():
            _as_constant(node)
        elif _is_identity(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            rewriter.graph.erase_node(node)
        elif is_aten(node) and written_by(node) and storages(node) and not autocasts and _out_of_place(context, node):
            context.applied(node, f"{name_of(node)}_ out of place")
        elif _is_unread_write(context, node):
            rewriter.graph.erase_node(node)
        elif node.target is aten.index.Tensor and _by_flat_row(context, node):
            context.applied(node, "a lookup by page and offset as one by row")
        elif node.target is dequantize and _dequantize_first(context, node):
            context.applied(node, "dequantize before the expert lookup")
    for node in rewriter.calls(aten.new_empty.default, aten.empty.memory_format):
        if _filled_by_copies(context, node):
            context.applied(node, "a tensor filled by copies as a concatenation")
