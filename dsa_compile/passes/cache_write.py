"""Write to caches in place.

write(cache, slots, cat(a, rope(b)))    ->    cache_write(Row(a, tail=b, rotation, cache, slots))
view_of(tensor)[indices] = values       ->    indexed_write(tensor, view, indices, values)

The pass `fuse_rows` later moves the code that makes `a` and `b`, such as a norm, into the write.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..formats.caches import CacheLayout, Pages, parse_layout
from ..graph.aliases import accessors, is_lazy, is_opaque, storages
from ..graph.nodes import arguments, divides, leaves, name_of, require, same, value
from ..ops import rows
from ..ops.rows import Rotation, Row, Window, indexed_write
from ..ops.storage import write_rows
from ..patterns.engine.concatenations import as_rows, concatenated_parts, rotated
from ..patterns.engine.operand import Operand
from .context import PassContext

aten = torch.ops.aten


class RowParts(NamedTuple):
    """The one or two runs of columns that make a row, the rotation that follows, and the nodes that those replace.

    A run is [tokens, width], or [tokens, heads, width] where each head's share of the row has the same runs.
    """

    runs: list[Operand]
    rotation: Rotation | None = None
    replaced: Sequence[Node] = ()


def _row_parts(values: Node, layout: CacheLayout) -> RowParts:
    dtype, whole, runs = value(values).dtype, Operand.of(values), concatenated_parts(values)
    cuts_fp8_part = layout.groups and runs[0].shape[-1] < layout.coded
    if len(runs) > 2 or cuts_fp8_part or any(run.dtype != dtype for run in runs):
        return RowParts([as_rows(whole)])
    *head, last = runs
    replaced = [whole.node] if head else []
    source, rotation = rotated(last)
    if not (rotation and same(source.shape[1], 1) and source.dtype == dtype):
        return RowParts([as_rows(run) for run in runs], None, replaced)
    start = rotation.start + sum(run.shape[-1] for run in head)
    return RowParts([as_rows(run) for run in (*head, source)], rotation._replace(start=start), [*replaced, last.node])


def _parts_by_head(values: Node, layout: CacheLayout) -> RowParts | None:
    """For a row that is [tokens, heads, width] flattened, as grouped attention's keys and values are."""
    whole, like = Operand.of(values), value(values)
    heads = value(whole.node)
    if layout.groups:  # a scale would span the heads
        return None
    if not (whole.is_whole and heads.ndim == 3 and same(heads.shape[0], like.shape[0]) and heads.dtype == like.dtype):
        return None
    if same(heads.shape[1], 1):  # an ordinary row
        return None
    runs = concatenated_parts(whole.node)
    if len(runs) > 2 or any(run.dtype != like.dtype for run in runs):
        return None
    replaced, start = [whole.node] if len(runs) > 1 else [], 0
    for index, run in enumerate(runs):
        source, rotation = rotated(run)
        if rotation and same(source.shape, run.shape) and source.dtype == like.dtype:
            sources = [*runs[:index], source, *runs[index + 1 :]]
            return RowParts(sources, rotation._replace(start=rotation.start + start), [*replaced, run.node])
        start += run.shape[-1]
    return RowParts(runs, None, replaced) if replaced else None


def _paged(context: PassContext, node: Node) -> None:
    rewriter, given = context.rewriter, arguments(node)
    like, layout = value(given["values"]), parse_layout(given["layout"])
    require(like.ndim == 2, "the values are not [tokens, width]")
    parts = _parts_by_head(given["values"], layout) or _row_parts(given["values"], layout)
    rewriter.aliases.require_movable(parts.replaced, node)

    def build(data: Tensor, slots: Tensor, rotation: Rotation | None) -> Any:
        head, *rest = (Row(run.build(rewriter.tensors), like.dtype) for run in parts.runs)
        tail = rest[0] if rest else None
        return rows.cache_write(head._replace(tail=tail, rotation=rotation, cache=Pages(data, layout), slots=slots))

    rewriter.emit(node, build, given["data"], given["slots"], parts.rotation)
    rewriter.erase(node)
    steps = {"RoPE": parts.rotation, "quantization": layout.kind != "plain", f"paged write ({layout.kind})": True}
    context.applied(node, " + ".join(step for step, is_done in steps.items() if is_done))


def _window(view: Tensor, base: Tensor) -> Window | None:
    """Where a view lies in the input that owns its memory. None if it is that input."""
    offset = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
    if view.dtype == base.dtype and same((view.shape, view.stride(), offset), (base.shape, base.stride(), 0)):
        return None
    sizes = offset, base.numel() * base.itemsize, base.storage_offset() * base.itemsize
    aligned = all(divides(view.itemsize, size) for size in sizes)
    require(base.is_contiguous() and aligned, "the written tensor is not contiguous, or is viewed out of step")
    return Window(view.dtype, tuple(view.shape), tuple(view.stride()), offset // view.itemsize)


def _indexed(context: PassContext, node: Node) -> None:
    rewriter, given = context.rewriter, arguments(node)
    target, view = given["self"], value(given["self"])
    bases = rewriter.aliases.inputs_behind(target)
    if not bases:  # a temporary, which Inductor updates in place by itself
        return
    require(len(bases) == 1, "several inputs share this tensor's memory")
    require(not given.get("accumulate"), "the write accumulates")
    require(not is_lazy(view), "the written view is conjugated or negated")
    for reader in accessors(target):
        require(not (reader < node and is_opaque(reader)), f"{name_of(reader)} reads the tensor before the write")
    if node.target is aten.index_copy_.default:
        require(view.ndim and value(given["index"]).ndim == 1, "the index is a scalar")
        indices, values = (None,) * (given["dim"] % view.ndim) + (given["index"],), given["source"]
    else:
        indices, values = tuple(given["indices"]), given["values"]
    require(all(i is None or value(i).itemsize >= 4 for i in indices), "a boolean mask makes the write synchronise")
    (base,) = bases
    window = _window(view, value(base))
    reads_itself = any(storages(source) & storages(target) for source in leaves((indices, values), Node))
    require(not reads_itself, "the write reads the tensor that it changes")
    rewriter.emit(node, lambda base, *rest: indexed_write(base, window, *rest), base, indices, values)
    node.replace_all_uses_with(target)
    rewriter.erase(node)
    context.applied(node, "indexed write in place")


def cache_write(context: PassContext) -> None:
    calls = context.rewriter.calls
    context.try_each(calls(write_rows), _paged)
    context.try_each(calls(aten.index_put_.default, aten.index_copy_.default), _indexed)
