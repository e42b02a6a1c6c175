"""What a pattern's argument is bound to: a strided window on a node."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import parse_layout
from ...graph.aliases import writers_of
from ...graph.nodes import Size, arguments, known, require, same, value
from .axes import Axis, Index, View, ravel, row_major, unravel, walk_back

Runs = tuple[tuple[Size, Size], ...]  # (stride, size), outermost first


def shape_behind(node: Node, through: str | None) -> Sequence[Size]:
    """A node's shape, or that of all the rows of the cache that it reads."""
    if through != "rows":
        return value(node).shape
    layout = parse_layout(arguments(node)["layout"])
    return value(arguments(node)["data"]).shape[0] * layout.page_size, layout.width


def _joined(runs: list[tuple[Size, Size]]) -> Runs:
    """With each run that continues the one before merged into it."""
    out: list[tuple[Size, Size]] = []
    for stride, size in runs:
        if out and same(out[-1][0], stride * size):
            size = size * out.pop()[1]
        out.append((stride, size))
    return tuple(out)


def _carve(x: Tensor, dim: int, terms: Sequence[tuple[Axis, Size]], offset: Size) -> Tensor:
    """Replace `dim` by one dimension for each term."""
    if not terms:
        return x.select(dim, offset)
    (axis, stride), length = terms[0], x.shape[dim]
    span = axis.size * stride
    if not known(span <= length):  # a step that does not divide the dimension
        require(len(terms) == 1, f"cannot tell that {span} values fit in a dimension of {length}")
        return x[(slice(None),) * dim + (slice(offset, offset + span - stride + 1, stride),)]
    start = offset if known(offset + span <= length) else length - span
    x = x if same(span, length) else x.narrow(dim, start, span)
    if same(stride, 1):
        return x
    return _carve(x.unflatten(dim, (axis.size, stride)), dim + 1, terms[1:], offset - start)


@dataclass(frozen=True, eq=False)
class Operand:
    """Element [i, j, ...] sits at `offset` plus each index times its strides, counted row-major in `node`'s value."""

    node: Node
    offset: Size
    dims: tuple[Runs, ...]
    through: str | None = None

    @staticmethod
    def bind(view: View, groups: Sequence[Sequence[Axis]]) -> "Operand":
        """One dimension for each group of axes. An axis that the view lacks is broadcast."""
        flat = ravel(view.dims, row_major(shape_behind(view.node, view.through)))
        strides = dict(flat.terms)
        dims = tuple(_joined([(strides.get(axis, 0), axis.size) for axis in group]) for group in groups)
        return Operand(view.node, flat.offset, dims, view.through)

    @staticmethod
    def of(node: Node, rounds_to: torch.dtype | None = None) -> "Operand":
        """Where a node's values come from, before any views."""
        start = View.of(node)
        return Operand.bind(walk_back(start, rounds_to), [index.axes for index in start.dims])

    @staticmethod
    def whole(node: Node) -> "Operand":
        """A node's own value."""
        start = View.of(node)
        return Operand.bind(start, [index.axes for index in start.dims])

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(math.prod(size for _, size in runs) for runs in self.dims)

    @property
    def dtype(self) -> torch.dtype:
        return value(self.node).dtype

    @property
    def is_whole(self) -> bool:
        """Whether it is all of the node's value, in order, whatever the shape."""
        runs = _joined([run for runs in self.dims for run in runs])
        count = math.prod(shape_behind(self.node, self.through))
        return same(self.offset, 0) and (same(runs, ((1, count),)) if runs else same(count, 1))

    def as_view(self) -> tuple[View, list[Index]] | None:
        """The inverse of `bind`: positions in the node, and an index for each of the window's own dimensions."""
        groups = [[(Axis(size), stride) for stride, size in runs] for runs in self.dims]
        flat = Index(tuple(run for group in groups for run in group if not same(run[1], 0)), self.offset)
        dims = unravel(flat, shape_behind(self.node, self.through))
        own = [[axis for axis, _ in group] for group in groups]
        indices = [Index(tuple(zip(axes, row_major([axis.size for axis in axes])))) for axes in own]
        return None if dims is None else (View(self.node, dims, self.through), indices)

    def without(self, dim: int) -> "Operand":
        """Its first entry along `dim`."""
        return replace(self, dims=(*self.dims[:dim], *self.dims[dim + 1 :]))

    def narrowed(self, dim: int, start: Size, size: Size) -> "Operand":
        """Other entries along a dimension that steps evenly. They may lie beyond those that it has."""
        ((stride, _),) = self.dims[dim]
        runs = () if same(size, 1) else ((stride, size),)
        return replace(self, offset=self.offset + start * stride, dims=(*self.dims[:dim], runs, *self.dims[dim + 1 :]))

    def repeated(self, dim: int, size: Size) -> "Operand":
        """Its first entry along `dim`, broadcast to `size`."""
        return replace(self, dims=(*self.dims[:dim], ((0, size),), *self.dims[dim + 1 :]))

    def result_of(self, target: Any) -> bool:
        """Whether it is the whole result of a call of `target`, which nothing has changed in place."""
        return self.node.target is target and self.through is None and self.is_whole and not writers_of(self.node)

    def has_strides(self, *strides: Size) -> bool:
        """Whether its leading dimensions step evenly by these. One of size 1 has any stride."""
        return all(not runs or (len(runs) == 1 and same(runs[0][0], s)) for runs, s in zip(self.dims, strides))

    def equals(self, other: "Operand") -> bool:
        alike = self.node is other.node and self.through == other.through
        return alike and same(self.offset, other.offset) and same(self.dims, other.dims)

    def beside(self, other: "Operand") -> "Operand | None":
        """Both windows as one, if `other`'s columns follow this one's."""
        if len(self.dims[-1]) != 1 or len(other.dims[-1]) != 1:
            return None
        (stride, size), extra = self.dims[-1][0], other.shape[-1]
        follows = replace(self, offset=self.offset + stride * size, dims=(*self.dims[:-1], ((stride, extra),)))
        return replace(self, dims=(*self.dims[:-1], ((stride, size + extra),))) if follows.equals(other) else None

    @staticmethod
    def side_by_side(windows: Sequence["Operand"]) -> "Operand | None":
        """All the windows as one, if each one's columns follow those of the one before."""
        whole: Operand | None = windows[0]
        for window in windows[1:]:
            whole = whole and whole.beside(window)
        return whole

    def paired_with(self, other: "Operand") -> "tuple[Operand, bool] | None":
        """The window whose columns these two are, and whether they alternate in it."""
        if halves := self.beside(other):
            return halves, False
        every_other = len(self.dims[-1]) == 1 and same(self.dims[-1][0][0], 2)
        if every_other and replace(self, offset=self.offset + 1).equals(other):
            return replace(self, dims=(*self.dims[:-1], ((1, 2 * self.shape[-1]),))), True
        return None

    def merged(self, first: int, last: int) -> "Operand":
        """Flatten dimensions `first` to `last`."""
        runs = _joined([run for runs in self.dims[first : last + 1] for run in runs])
        return replace(self, dims=(*self.dims[:first], runs, *self.dims[last + 1 :]))

    def build(self, tensor_of: Callable[[Node], Tensor]) -> Tensor:
        """The window as a tensor, made of plain view ops."""
        x = tensor_of(self.node)
        if self.through:
            x = {"not": torch.logical_not, "real": torch.real, "imag": torch.imag}[self.through](x)
        if self.is_whole:
            return x if same(x.shape, self.shape) else x.reshape(self.shape)
        runs = [(Axis(size), stride) for runs in self.dims for stride, size in runs]
        flat = Index(tuple(run for run in runs if not same(run[1], 0)), self.offset)
        dims = unravel(flat, x.shape)
        if dims is None:
            x, dims = x.reshape(-1), (flat,)
        for dim in reversed(range(len(dims))):
            x = _carve(x, dim, dims[dim].terms, dims[dim].offset)
        present = [axis for index in dims for axis in index.axes]
        wanted = [atom for axis, _ in runs for atom in Index(((axis, 1),)).axes]
        order = [present.index(axis) for axis in wanted if axis in present]
        x = x if order == sorted(order) else x.permute(order)
        if len(wanted) > len(present):
            x = x.reshape([axis.size if axis in present else 1 for axis in wanted]).expand([a.size for a in wanted])
        return x if same(x.shape, self.shape) else x.reshape(self.shape)
