"""Write to caches in place, computing each row on the way.

write(cache, slots, cat(norm(a), rope(b)))    ->    cache_write(Row(a, formula, tail=b, rotation, cache, slots))
view_of(tensor)[indices] = values             ->    indexed_write(tensor, view, indices, values)
"""

import contextlib
from typing import Any

import torch
from torch.fx import Node

from ..formats.caches import Pages, parse_layout
from ..graph.aliases import accessors, is_lazy, is_opaque, storages
from ..graph.nodes import Declined, arguments, divides, leaves, name_of, require, same, value
from ..ops import rows
from ..ops.rows import Rotation, Window, indexed_write
from ..ops.storage import write_rows
from ..patterns.engine.concatenations import as_rows, pieces, rotated
from ..patterns.engine.operand import Operand
from ..patterns.rowwise.rows import RowWork, row_work
from .context import Context

aten = torch.ops.aten


def _parts(values: Node) -> tuple[list[Operand], Rotation | None, list[Node]]:
    """The one or two runs of columns that make a row, the rotation that follows, and the nodes that those replace."""
    dtype, parts = value(values).dtype, pieces(values)
    if len(parts) > 2 or any(part.dtype != dtype for part in parts):
        return [Operand.of(values)], None, []
    *head, last = parts
    taken, (source, rotation) = [Operand.of(values).node] * len(head), rotated(last)
    if not (rotation and same(source.shape[1], 1) and source.dtype == dtype):
        return parts, None, taken
    start = rotation.start + sum(part.shape[-1] for part in head)
    return [*head, source], rotation._replace(start=start), [*taken, last.node]


def _work(context: Context, part: Operand, write: Node) -> RowWork:
    like = value(part.node)
    with contextlib.suppress(Declined):
        require(part.is_whole and not part.through and same(like.shape[-1:], part.shape[-1:]), "")
        return row_work(context.rewriter.aliases, part.node, write)
    return RowWork([as_rows(part)])


def _by_head(values: Node) -> tuple[list[Operand], Rotation | None, list[Node]] | None:
    """Like `_parts`, for a row that is [tokens, heads, width] flattened. Each head has the same runs of columns."""
    whole, like = Operand.of(values), value(values)
    heads = value(whole.node)
    if not (whole.is_whole and heads.ndim == 3 and same(heads.shape[0], like.shape[0]) and heads.dtype == like.dtype):
        return None
    parts = pieces(whole.node)
    if len(parts) > 2 or any(part.dtype != like.dtype for part in parts):
        return None
    taken, start = [whole.node] * (len(parts) - 1), 0
    for index, part in enumerate(parts):
        source, rotation = rotated(part)
        if rotation and same(source.shape, part.shape) and source.dtype == like.dtype:
            sources = [*parts[:index], source, *parts[index + 1 :]]
            return sources, rotation._replace(start=rotation.start + start), [*taken, part.node]
        start += part.shape[-1]
    return (parts, None, taken) if taken else None


def _work_by_head(context: Context, part: Operand, write: Node) -> RowWork:
    if part.is_whole and not part.through and same(value(part.node).shape, part.shape):
        with contextlib.suppress(Declined):
            return row_work(context.rewriter.aliases, part.node, write, count=part.shape[1])
    return RowWork([part])


def _paged(context: Context, node: Node) -> None:
    data, slots, values, name = node.args
    assert isinstance(values, Node)
    require(value(values).ndim == 2, "the values are not [tokens, width]")
    rewriter, dtype, layout = context.rewriter, value(values).dtype, parse_layout(name)
    by_head = None if layout.groups else _by_head(values)  # a scale would span the heads
    parts, rotation, taken = by_head or _parts(values)
    if layout.groups and parts[0].shape[-1] < layout.coded:
        parts, rotation, taken = [Operand.of(values)], None, []
    rewriter.aliases.require_movable(taken, node)
    works = [(_work_by_head if by_head else _work)(context, part, node) for part in parts]

    def build(data: torch.Tensor, slots: torch.Tensor, rotation: Rotation | None) -> Any:
        head, tail, *_ = *(work.row(rewriter.tensors, dtype) for work in works), None
        assert head is not None
        return rows.cache_write(head._replace(tail=tail, rotation=rotation, cache=Pages(data, layout), slots=slots))

    rewriter.emit(node, build, data, slots, rotation)
    rewriter.erase(node)
    done = [op for work in works if work.formula for op in work.formula.ops] + ["RoPE"] * bool(rotation)
    context.applied(
        node, " + ".join([*done, *["quantization"] * (layout.kind != "plain"), f"paged write ({layout.kind})"])
    )


def _indexed(context: Context, node: Node) -> None:
    given, rewriter = arguments(node), context.rewriter
    target, view = given["self"], value(given["self"])
    bases = rewriter.aliases.inputs_behind(target)
    require(bases, "")  # a temporary, which Inductor updates in place by itself
    require(len(bases) == 1, "several inputs share this tensor's memory")
    require(not given.get("accumulate"), "the write accumulates")
    require(not is_lazy(view), "the written view is conjugated or negated")
    earlier = next((reader for reader in accessors(target) if reader < node and is_opaque(reader)), None)
    require(not earlier, f"{earlier and name_of(earlier)} reads the tensor before the write")
    base = value(bases[0])
    if node.target is aten.index_copy_.default:
        require(view.ndim and value(given["index"]).ndim == 1, "the index is a scalar")
        indices, values = (None,) * (given["dim"] % view.ndim) + (given["index"],), given["source"]
    else:
        indices, values = tuple(given["indices"]), given["values"]
    require(all(i is None or value(i).itemsize >= 4 for i in indices), "a boolean mask makes the write synchronise")
    window = None
    offset = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
    if view.dtype != base.dtype or not same((view.shape, view.stride(), offset), (base.shape, base.stride(), 0)):
        sizes = offset, base.numel() * base.itemsize, base.storage_offset() * base.itemsize
        aligned = all(divides(view.itemsize, size) for size in sizes)
        require(base.is_contiguous() and aligned, "the written tensor is not contiguous, or is viewed out of step")
        window = Window(view.dtype, tuple(view.shape), tuple(view.stride()), offset // view.itemsize)
    require(
        not any(storages(n) & storages(target) for n in leaves((indices, values), Node)),
        "the write reads the tensor that it changes",
    )
    rewriter.emit(node, lambda base, *args: indexed_write(base, window, *args), bases[0], indices, values)
    node.replace_all_uses_with(target)
    rewriter.erase(node)
    context.applied(node, "indexed write in place")


def cache_write(context: Context) -> None:
    for node in context.rewriter.calls(write_rows, aten.index_put_.default, aten.index_copy_.default):
        with context.attempt(node):
            (_paged if node.target is write_rows else _indexed)(context, node)
