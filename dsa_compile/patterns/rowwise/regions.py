"""Grow the region of row-wise code behind a value, as the inputs and formula of a `Row`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.fp8 import GROUP
from ...graph.aliases import Aliases, accessors
from ...graph.nodes import Declined, same, value
from ...ops.formula import Formula
from ...ops.rows import Row
from ..engine.axes import Axis, View, atoms
from ..engine.capture import Capture
from ..engine.operand import Operand


class RowRegion(NamedTuple):
    """With no `formula` it is just its one input. `kept` are values on the way that something else reads too. They
    become further results.
    """

    inputs: list[Operand]
    formula: Formula | None = None
    kept: tuple[Node, ...] = ()

    @property
    def ops(self) -> tuple[str, ...]:
        return self.formula.ops if self.formula else ()

    @property
    def reduces(self) -> bool:
        return bool(self.formula and self.formula.reduces)

    def row(self, tensors: Callable[[Node], Tensor], dtype: torch.dtype, **rest: Any) -> Row:
        x, *others = (operand.build(tensors) for operand in self.inputs)
        return Row(x, dtype, tuple(others), self.formula, tuple(value(node).dtype for node in self.kept), **rest)


def _read_elsewhere(node: Node, found: Capture, root: Node) -> list[Node]:
    """The nodes that would still read `node` if the captured ones went."""
    inside = set(found.nodes)
    readers = (reader for reader in accessors(node) if reader not in inside and reader is not root)
    return [reader for reader in readers if reader not in found.passed or _read_elsewhere(reader, found, root)]


def _can_keep(aliases: Aliases, view: View, found: Capture, to: Node) -> bool:
    """Whether a value on the way can be a further result of a kernel that runs just before `to`."""
    node, like = view.node, value(view.node)
    whole = Operand.bind(view, [atoms(found.root.dims)]).is_whole and same(like.numel(), value(found.root.node).numel())
    later = all(reader > to for reader in _read_elsewhere(node, found, found.root.node))
    return whole and later and like.is_floating_point() and like.is_contiguous() and not aliases.writers(node)


def _largest_capture(aliases: Aliases, root: Node, to: Node, keep: bool) -> tuple[Capture, list[Node]] | None:
    """The most that can be computed just before `to`, with nothing computed twice, and the values to keep.

    It starts from all that a formula can hold, and drops the last node that does not fit until all do.
    """
    stop: set[Node] = set()
    kept: list[Node] = []
    while True:
        try:
            found = Capture(View.of(root), value(root).dtype, True, stop, kept)
        except Declined:  # the root is no value that a formula can give
            return None
        inputs = {view.node for view in found.inputs}
        misfits = {node for node in found.nodes if node in inputs or not aliases.is_movable([node], to)}
        wanted = []
        for view, _ in found.computed:
            if view.node is root or view.node in inputs or not _read_elsewhere(view.node, found, root):
                continue
            if keep and _can_keep(aliases, view, found, to):
                wanted.append(view.node)
            else:
                misfits.add(view.node)
        if not misfits and wanted == kept:
            aliases.require_movable((node for node in found.passed if node.users), to)
            return found, kept
        if misfits:
            stop.add(max(misfits))
        kept = list(dict.fromkeys(wanted))


def _bound(view: View, groups: list[tuple[Axis, ...]]) -> Operand:
    """With a size of 1 where it is broadcast. A vector stays one, so that a kernel can tell a parameter."""
    operand = Operand.bind(view, groups)
    dims = tuple(() if all(same(stride, 0) for stride, _ in runs) else runs for runs in operand.dims)
    return replace(operand, dims=dims[-1:] if value(view.node).ndim == 1 and not any(dims[:-1]) else dims)


def grow_region(
    aliases: Aliases,
    root: Node,
    to: Node,
    keep: bool = False,
    by_head: bool = False,
    heads: int = 0,
    spread: bool = False,
) -> RowRegion | None:
    """The row-wise code that ends in `root`, for a kernel that runs just before `to`. None if there is none.

    With `keep`, it may hold values that something else reads too. With `by_head`, rows may be [tokens, heads, width],
    where that saves a copy. With a number of `heads`, they are. With `spread`, every input may be broadcast.
    """
    like = value(root)
    if not (like.ndim and isinstance(like.shape[-1], int) and like.shape[-1] > 1):
        return None
    largest = _largest_capture(aliases, root, to, keep)
    if largest is None:
        return None
    found, kept = largest
    lead, columns = atoms(found.root.dims[:-1]), found.root.dims[-1].axes
    if not found.steps or (heads and not (lead and same(lead[-1].size, heads))):
        return None

    groups = [lead, columns]
    copied = any(len(runs) > 1 for view in found.inputs for runs in _bound(view, groups).dims[:-1])
    if heads or (by_head and copied and isinstance(lead[-1].size, int)):
        groups = [lead[:-1], lead[-1:], columns]

    # A kernel takes its shape from the first input, so that should be one which is not broadcast.
    full = next((i for i, view in enumerate(found.inputs) if set(atoms(view.dims)) >= {*lead, *columns}), None)
    if full is None and spread:
        full = next((i for i, view in enumerate(found.inputs) if set(atoms(view.dims)) >= {*columns}), None)
    if full is None:
        return None
    order = [full, *(i for i in range(len(found.inputs)) if i != full)]
    names = {view.node: name for view, name in found.computed}
    formula = found.formula(*(names[node] for node in kept)).on_inputs([order.index(i) for i in range(len(order))])
    first, *others = (found.inputs[i] for i in order)
    return RowRegion([Operand.bind(first, groups), *(_bound(view, groups) for view in others)], formula, tuple(kept))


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
