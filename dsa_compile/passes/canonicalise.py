"""Remove what says nothing, and respell what patterns know in another form.

Inductor removes the same no-ops and in-place ops by itself. A respelling is different: it stays only if a rewrite takes
it in, and otherwise the passes run again without it.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..formats.errors import DsaError
from ..ops.storage import dequantize, read_rows, write_rows
from ..patterns.aliases import accessors, is_view, laid_out_alike, storages, written_by
from ..patterns.axes import VIEWS
from ..patterns.nodes import Declined, arguments, is_aten, name_of, same, value, values
from ..patterns.operand import Operand
from ..patterns.rewriter import has_effect, restrided
from .context import Context

aten = torch.ops.aten


def _drop_identity(context: Context, node: Node) -> bool:
    """x.to(x.dtype), x[:], x.contiguous() on a contiguous x, and their like."""
    source = node.args[0] if node.args else None
    if not is_aten(node) or not isinstance(source, Node) or name_of(node) == "detach" or not is_view(node):
        return False
    if not laid_out_alike(value(node), value(source)) or has_effect(node):
        return False
    # The caller can tell a view from its base, and may change either's shape.
    node.replace_all_uses_with(source, lambda user: user.op != "output" or name_of(node) not in VIEWS | {"alias"})
    if not node.users:
        context.rewriter.graph.erase_node(node)
    return True


def _out_of_place(context: Context, node: Node) -> bool:
    """x.op_(...) -> x.op(...), when `x` is a temporary that nothing else looks at afterwards."""
    name, target = name_of(node), node.args[0]
    if not name.endswith("_") or written_by(node) != [target] or torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    pure = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
    assert isinstance(target, Node)
    if pure is None or target.op != "call_function" or is_view(target) or written_by(target):
        return False
    if len(pure._schema.arguments) != len(node.target._schema.arguments):
        return False
    if target.target is operator.getitem or any(user > node or is_view(user) for user in target.users):
        return False
    with context.rewriter.fake_mode:
        result = pure(*values(node.args), **values(node.kwargs))
    if not laid_out_alike(result, value(node)):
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


def _dequantize_first(context: Context, node: Node) -> Node | None:
    """dequantize(w[i], scales[i]) -> dequantize(w, scales)[i]."""
    parts = [part for part in node.args[:3] if isinstance(part, Node)]
    if not all(part.target is aten.index.Tensor and part.args[1] == parts[0].args[1] for part in parts):
        return None
    index: Any = parts[0].args[1]
    if len(index) != 1 or value(parts[0].all_input_nodes[0]).ndim < 3:
        return None
    context.rewriter.aliases.require_movable(parts, node)
    whole = [part.args[0] if isinstance(part, Node) else None for part in node.args[:3]]
    first = context.rewriter.call(node, dequantize, *whole, *node.args[3:])
    context.rewriter.replace(node, context.rewriter.emit(node, lambda w, i: w[i], first, index[0]))
    return first


def _by_flat_row(context: Context, node: Node) -> Node | None:
    """pages[page, position % size] -> pages.flatten(0, 1)[page * size + position % size]."""
    table, indices = node.args
    if len(indices) != 2 or None in indices or not value(table).is_contiguous() or value(indices[0]).itemsize < 4:
        return None
    size, offset = value(table).shape[1], Operand.of(indices[1]).node
    if name_of(offset) != "remainder" or isinstance(offset.args[1], Node) or not same(offset.args[1], size):
        return None
    if context.rewriter.aliases.writers(offset) or context.rewriter.aliases.writers(indices[1]):
        return None

    def build(table: Tensor, page: Tensor, offset: Tensor) -> Tensor:
        return restrided(table.flatten(0, 1)[page.long() * size + offset], value(node))

    return context.rewriter.rebuild(node, build, table, *indices)


def _filled_by_copies(context: Context, node: Node) -> Node | None:
    """out = empty(...); out[..., :n].copy_(a); out[..., n:].copy_(b) -> cat([a, b], -1)."""
    rewriter, like, readers = context.rewriter, value(node), accessors(node)
    copies = sorted(rewriter.aliases.writers(node))
    if len(copies) < 2 or readers[: len(copies)] != copies or not like.is_contiguous() or not like.ndim:
        return None
    if any(copy.target is not aten.copy_.default or copy.users or len(copy.args[0].users) > 1 for copy in copies):
        return None
    windows = [Operand.of(copy.args[0]) for copy in copies]
    if any(len(window.dims) != like.ndim or copy.args[0] is node for window, copy in zip(windows, copies)):
        return None
    whole = functools.reduce(lambda left, right: left and left.beside(right), windows)  # type: ignore
    if (
        not whole
        or not whole.equals(Operand.of(node))
        or any(user < copies[-1] and user not in (c.args[0] for c in copies) for user in node.users)
    ):
        return None
    parts = [copy.args[1] for copy in copies]
    if any(copies[0] <= writer <= copies[-1] for part in parts for writer in rewriter.aliases.writers(part)):
        return None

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
    return new


# Each gives the new node that a rewrite must take in, or None.
RESPELLINGS: tuple[tuple[tuple[Any, ...], Callable[[Context, Node], Node | None], str], ...] = (
    ((aten.index.Tensor,), _by_flat_row, "a lookup by page and offset as one by row"),
    ((dequantize,), _dequantize_first, "dequantize before the expert lookup"),
    (
        (aten.new_empty.default, aten.empty.memory_format),
        _filled_by_copies,
        "a tensor filled by copies as a concatenation",
    ),
)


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
        elif _drop_identity(context, node):
            continue
        elif is_aten(node) and written_by(node) and storages(node) and not autocasts and _out_of_place(context, node):
            context.applied(node, f"{name_of(node)}_ out of place")
        elif _is_unread_write(context, node):
            rewriter.graph.erase_node(node)
    for targets, respell, text in RESPELLINGS:
        for node in rewriter.calls(*targets):
            with contextlib.suppress(Declined):
                if not node._erased and node.name not in context.unused_forms and (new := respell(context, node)):
                    context.forms[node.name] = new
                    context.applied(node, text)
