"""Write to caches in place, computing each row on the way.

write(cache, slots, cat(norm(a), rope(b)))    ->    cache_write(Row(a, norm, tail=b, rotation, cache, slots))
view_of(tensor)[indices] = values             ->    indexed_write(tensor, view, indices, values)
"""

from typing import Any

import torch
from torch.fx import Node

from ..formats.caches import Pages, parse_layout
from ..ops import rows
from ..ops.rows import Row, Window, indexed_write
from ..ops.storage import write_rows
from ..patterns.aliases import accessors, is_lazy, is_opaque, storages
from ..patterns.nodes import arguments, divides, leaves, name_of, require, same, value
from ..patterns.operand import Operand
from ..patterns.pieces import as_rows, normed, pieces, rotated
from .context import Context

aten = torch.ops.aten


def _producers(values: Node) -> tuple[Operand, Operand | None, dict[str, Any], list[Node]]:
    """The head and tail that a row is computed from, the steps on the way, and the nodes that these replace."""
    dtype, parts = value(values).dtype, pieces(values)
    if len(parts) > 2 or any(part.dtype != dtype for part in parts):
        return Operand.of(values), None, {}, []
    *head, last = parts
    steps: dict[str, Any] = {}
    taken = [Operand.of(values).node] if head else []
    source, rotation = rotated(last)
    if rotation and same(source.shape[1], 1) and source.dtype == dtype:
        steps["rotation"] = rotation._replace(start=rotation.start + sum(part.shape[-1] for part in head))
        taken, last = [*taken, last.node], source
    first = head[0] if head else last
    source, norm = normed(first)
    if norm:
        steps["norm"], taken, first = norm, [*taken, first.node, *first.node.all_input_nodes[:1]], source
    return first, last if head else None, steps, taken


def _paged(context: Context, node: Node) -> None:
    data, slots, values, layout = node.args
    assert isinstance(values, Node)
    require(value(values).ndim == 2, "the values are not [tokens, width]")
    head, tail, steps, taken = _producers(values)
    if parse_layout(layout).groups and head.shape[-1] < parse_layout(layout).coded:
        head, tail, steps, taken = Operand.of(values), None, {}, []
    rewriter, dtype = context.rewriter, value(values).dtype
    rewriter.aliases.require_movable([n for n in taken if n is not head.node], node)

    def build(data: torch.Tensor, slots: torch.Tensor, steps: dict[str, Any]) -> Any:
        x, rest = (part and as_rows(part).build(rewriter.tensors) for part in (head, tail))
        return rows.cache_write(Row(x, dtype, tail=rest, cache=Pages(data, parse_layout(layout)), slots=slots, **steps))  # type: ignore

    rewriter.emit(node, build, data, slots, steps)
    rewriter.erase(node)
    kind = parse_layout(layout).kind
    done = [name for name, key in (("norm", "norm"), ("RoPE", "rotation")) if key in steps]
    context.applied(node, " + ".join([*done, *["quantization"] * (kind != "plain"), f"paged write ({kind})"]))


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
