"""The row-wise work that makes a value, as the inputs and formula of a `Row`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.fp8 import GROUP
from ...graph.aliases import Aliases, accessors
from ...graph.nodes import Declined, require, same, value
from ...ops.formula import Formula
from ...ops.rows import Row
from ..engine.axes import Axis, View, atoms
from ..engine.capture import Capture
from ..engine.operand import Operand


class RowWork(NamedTuple):
    """`kept` are values on the way that something else reads too. They become further results."""

    inputs: list[Operand]
    formula: Formula | None = None
    kept: tuple[Node, ...] = ()

    def row(self, tensors: Callable[[Node], Tensor], dtype: torch.dtype, **rest: Any) -> Row:
        x, *others = (operand.build(tensors) for operand in self.inputs)
        return Row(x, dtype, tuple(others), self.formula, tuple(value(node).dtype for node in self.kept), **rest)


def _read_elsewhere(node: Node, found: Capture, root: Node) -> list[Node]:
    """The nodes that would still read `node` if the captured ones went."""
    inside = set(found.nodes)
    readers = (reader for reader in accessors(node) if reader not in inside and reader is not root)
    return [reader for reader in readers if reader not in found.passed or _read_elsewhere(reader, found, root)]


def _can_keep(aliases: Aliases, view: View, found: Capture, to: Node) -> bool:
    node, like = view.node, value(view.node)
    whole = Operand.bind(view, [atoms(found.root.dims)]).is_whole and same(like.numel(), value(found.root.node).numel())
    later = all(reader > to for reader in _read_elsewhere(node, found, found.root.node))
    return whole and later and like.is_floating_point() and like.is_contiguous() and not aliases.writers(node)


def _grown(aliases: Aliases, root: Node, to: Node, keep: bool) -> tuple[Capture, list[Node]]:
    """The most that can be computed just before `to`, with nothing computed twice."""
    stop: set[Node] = set()
    kept: list[Node] = []
    while True:
        found = Capture(View.of(root), value(root).dtype, True, stop, kept)
        inputs, misfits, wanted = {view.node for view in found.inputs}, set(), []
        for view, _ in found.computed:
            shared = view.node is not root and _read_elsewhere(view.node, found, root)
            if view.node in inputs or (shared and not (keep and _can_keep(aliases, view, found, to))):
                misfits.add(view.node)
            elif shared:
                wanted.append(view.node)
        for node in found.nodes:
            try:
                aliases.require_movable([node], to)
            except Declined:
                misfits.add(node)
        if not misfits and wanted == kept:
            aliases.require_movable((node for node in found.passed if node.users), to)
            return found, kept
        stop, kept = stop | set(sorted(misfits)[-1:]), list(dict.fromkeys(wanted))


def _bound(view: View, groups: list[tuple[Axis, ...]]) -> Operand:
    """With a size of 1 where it is broadcast. A vector stays one, so that a kernel can tell a parameter."""
    operand = Operand.bind(view, groups)
    dims = tuple(() if all(same(stride, 0) for stride, _ in runs) else runs for runs in operand.dims)
    return replace(operand, dims=dims[-1:] if value(view.node).ndim == 1 and not any(dims[:-1]) else dims)


def row_work(
    aliases: Aliases, root: Node, to: Node, keep: bool = False, heads: bool = False, count: int = 0
) -> RowWork:
    """Declines if there is none. With `heads`, rows may be [tokens, heads, width], where that saves a copy. With
    a `count` of heads, they are.
    """
    like = value(root)
    require(like.ndim and isinstance(like.shape[-1], int) and like.shape[-1] > 1, "")
    found, kept = _grown(aliases, root, to, keep)
    require(found.steps, "")
    lead, columns = atoms(found.root.dims[:-1]), found.root.dims[-1].axes
    groups = [lead, columns]
    require(not count or (lead and same(lead[-1].size, count)), "")
    copied = any(len(runs) > 1 for view in found.inputs for runs in _bound(view, groups).dims[:-1])
    if count or (heads and copied and isinstance(lead[-1].size, int)):
        groups = [lead[:-1], lead[-1:], columns]
    full = [i for i, view in enumerate(found.inputs) if set(atoms(view.dims)) >= {*lead, *columns}]
    require(full, "")
    order = [full[0], *(i for i in range(len(found.inputs)) if i != full[0])]
    names = {view.node: name for view, name in found.computed}
    formula = found.formula(*(names[node] for node in kept)).on_inputs([order.index(i) for i in range(len(order))])
    first, *others = (found.inputs[i] for i in order)
    return RowWork([Operand.bind(first, groups), *(_bound(view, groups) for view in others)], formula, tuple(kept))


def heads_in(rows: Operand) -> int | None:
    """For [tokens, columns] that are to be quantized: 0 if those are the rows of their node, else how many of its rows
    lie side by side in one. None if they are neither, or if FP8 groups would straddle them.
    """
    width = value(rows.node).shape[-1] if value(rows.node).ndim else 0
    if not rows.is_whole or not isinstance(width, int) or not isinstance(rows.shape[-1], int) or not width:
        return None
    if width == rows.shape[-1]:
        return 0
    return rows.shape[-1] // width if width % GROUP == rows.shape[-1] % width == 0 else None
