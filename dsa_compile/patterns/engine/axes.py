"""Named axes, which let a pattern see through any chain of views.

A `View` says, for each dimension of a node, which position is meant as a sum of axes times strides. Stepping back
through a view op changes the positions and nothing else, so transposes, reshapes, slices, splits and added or
dropped batch dimensions all vanish before matching.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ...graph.aliases import is_view, writers_of
from ...graph.nodes import (
    Size,
    call_of,
    divides,
    has_data_bounds,
    index_of,
    input_of,
    is_aten,
    known,
    name_of,
    same,
    value,
)

RESHAPES = {"view", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
VIEWS = RESHAPES | {"expand", "expand_as", "broadcast_to"}
VIEWS |= {"permute", "transpose", "t", "mT", "numpy_T", "movedim", "swapaxes"}
VIEWS |= {"slice", "narrow", "select", "split", "split_with_sizes", "chunk", "tensor_split", "unbind"}
COPIES = {"alias", "detach", "clone", "contiguous"}
CASTS = {"to", "_to_copy", "type_as"}


class Axis:
    """A loop index. It splits in two when a view cuts through it."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.halves: tuple[Axis, Axis] | None = None

    def split(self, inner: Size) -> tuple["Axis", "Axis"]:
        self.halves = Axis(self.size // inner), Axis(inner)
        return self.halves


Terms = tuple[tuple[Axis, Size], ...]


class Index(NamedTuple):
    """offset + the sum of axis * stride."""

    parts: Terms = ()
    offset: Size = 0

    @staticmethod
    def over(size: Size) -> "Index":
        return Index() if same(size, 1) else Index(((Axis(size), 1),))

    @property
    def terms(self) -> Terms:
        """The parts, outermost first, with split axes replaced by their halves."""
        out: list[tuple[Axis, Size]] = []
        for axis, stride in self.parts:
            if axis.halves:
                out += Index(((axis.halves[0], stride * axis.halves[1].size), (axis.halves[1], stride))).terms
            else:
                out.append((axis, stride))
        return tuple(sorted(out, key=lambda term: -hint(term[1])))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis, _ in self.terms)

    @property
    def is_prefix(self) -> bool:
        """Whether it counts up from 0 in steps of 1."""
        return same([self.offset, *(stride for _, stride in self.terms)], [0, *row_major([a.size for a in self.axes])])

    def is_like(self, other: "Index") -> bool:
        strides = ([stride for _, stride in index.terms] for index in (self, other))
        return self.axes == other.axes and same(self.offset, other.offset) and same(*strides)

    def covers(self, size: Size) -> bool:
        """Whether it runs over a whole dimension of `size`."""
        return same(self.offset, 0) and same(math.prod(axis.size for axis in self.axes), size)


def hint(size: Size) -> int:
    """A size's value in the first call. One that depends on data counts as large."""
    return size if isinstance(size, int) else size.node.hint or 1 << 20


def atoms(indices: Iterable[Index]) -> tuple[Axis, ...]:
    """All their axes, in order."""
    return tuple(axis for index in indices for axis in index.axes)


def row_major(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[i + 1 :]) for i in range(len(shape))]


def ravel(dims: Sequence[Index], strides: Sequence[Size], offset: Size = 0) -> Index:
    """One position for each dimension, as a single position in memory with these strides."""
    pairs = [(index, stride) for index, stride in zip(dims, strides) if not same(stride, 0)]
    parts = tuple((axis, step * stride) for index, stride in pairs for axis, step in index.parts)
    return Index(parts, offset + sum(index.offset * stride for index, stride in pairs if not same(index.offset, 0)))


def _quotient(multiple: Size, size: Size) -> Size | None:
    """None unless it is exact. torch does not see that a sum such as 4 * n + 7 divides 12 * n + 21, so we try."""
    guess = hint(multiple) // hint(size)
    if same(guess * size, multiple):
        return guess
    return multiple // size if divides(size, multiple) else None


def unravel(flat: Index, shape: Sequence[Size]) -> tuple[Index, ...] | None:
    """Split a row-major position into one for each dimension, or None when a sum would carry between them."""
    dims, terms, offset = [Index()] * len(shape), flat.terms, flat.offset
    real = [i for i, size in enumerate(shape) if not same(size, 1)]
    if len(real) > 1 and any(same(size, 0) for size in (*shape, *(axis.size for axis, _ in terms))):
        return None
    for i in reversed(real[1:]):
        size, inner, outer = shape[i], [], []
        for axis, stride in terms:
            if (steps := _quotient(stride, size)) is not None:
                outer.append((axis, steps))
            elif divides(stride * axis.size, size) or known(stride * (axis.size - 1) < size):
                inner.append((axis, stride))
            elif divides(stride, size) and divides(size // stride, axis.size):
                high, low = axis.split(size // stride)
                outer.append((high, 1))
                inner.append((low, stride))
            else:
                return None
        offset, here = (0, offset) if known(offset < size) else (offset // size, offset % size)
        if not known(here + sum(stride * (axis.size - 1) for axis, stride in inner) < size):
            return None
        dims[i], terms = Index(tuple(inner), here), tuple(outer)
    if real:
        dims[real[0]] = Index(terms, offset)
    return tuple(dims)


class View(NamedTuple):
    """Positions in a node's value. `through` is "not", "real" or "imag" of it, or "rows" for the cache it reads."""

    node: Node
    dims: tuple[Index, ...]
    through: str | None = None

    @staticmethod
    def of(node: Node) -> "View":
        return View(node, tuple(Index.over(size) for size in value(node).shape))


def _placement(node: Node) -> tuple[Sequence[Size], Size] | None:
    """The strides and offset that a view op's result would have if its source were contiguous."""
    call = call_of(node)
    if not is_aten(call) or call.target is torch.ops.aten.view.dtype or not isinstance(value(node), Tensor):
        return None
    name, source = name_of(call), input_of(call)
    if not isinstance(source, Node) or name not in VIEWS | {"repeat"}:
        return None
    if has_data_bounds(call):
        return None
    # An op on fake tensors takes milliseconds if their sizes are symbols, and most answers need none.
    fake, like = value(source), value(node)
    if name in RESHAPES:
        return row_major(like.shape), 0
    if name in VIEWS and same(fake.stride(), row_major(fake.shape)) and is_view(call):
        return like.stride(), like.storage_offset() - fake.storage_offset()
    with _disable_current_modes(), fake.fake_mode:  # a rewrite that is being recorded must not see this
        (_, *args), kwargs = map_arg((call.args, call.kwargs), value)
        blank = torch.empty(fake.shape, dtype=torch.uint8, device=fake.device)
        if name != "repeat":
            result = call.target(blank, *args, **kwargs)
        elif all(same(a, 1) or same(a, b) for a, b in zip(fake.shape[::-1], value(node).shape[::-1])):
            result = blank.expand(value(node).shape)
        else:
            return None
        result = result if call is node else result[index_of(node)]
    return result.stride(), result.storage_offset()


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether casting from `narrow` to `wide` keeps every value, and the kind of number."""
    if wide.is_floating_point != narrow.is_floating_point or 1 in (wide.itemsize, narrow.itemsize) or narrow.is_complex:
        return wide == narrow
    return torch.promote_types(wide, narrow) == wide


def step_back(view: View, rounds_to: torch.dtype | None = None) -> View | None:
    """The same values one view, copy or widening cast earlier. Casts to `rounds_to` are passed too.

    A copy that the graph writes to is not passed, since it holds other values than its source.
    """
    node = view.node
    if node.op != "call_function" or view.through == "rows":
        return None
    if writers_of(node) and not is_view(node):
        return None
    name = name_of(node)
    if name in COPIES | CASTS:
        source = input_of(node)
        before, after = value(source), value(node)
        integers = rounds_to and {before.dtype, after.dtype} <= {torch.int32, torch.int64}
        rounding = after.dtype == rounds_to and before.dtype.is_floating_point and after.dtype.is_floating_point
        # The ops work in float32 at most, so a cast to float64 is part of the meaning.
        widens = holds(after.dtype, before.dtype) and (after.dtype != torch.float64 or before.dtype == after.dtype)
        passes = widens or (rounding and after.dtype != torch.float64) or integers
        return view._replace(node=source) if passes and before.device == after.device else None
    if name in ("bitwise_not", "logical_not") and value(node.all_input_nodes[0]).dtype == torch.bool:
        return View(node.all_input_nodes[0], view.dims, None if view.through else "not")
    if "placement" not in node.meta:  # it depends on shapes alone, which no rewrite changes
        node.meta["placement"] = _placement(node)
    if node.meta["placement"] is None:
        return None
    strides, offset = node.meta["placement"]
    source = input_of(call_of(node))
    dims = unravel(ravel(view.dims, strides, offset), value(source).shape)
    return None if dims is None else View(source, dims, view.through)


def _is_snapshot(node: Node, source: Node) -> bool:
    """Whether a node copies a tensor that is written to afterwards."""
    return any(writer > node for writer in writers_of(source)) and not is_view(node)


def walk_back(view: View, rounds_to: torch.dtype | None = None, visit: Callable[[Node], Any] | None = None) -> View:
    """Step back as far as possible, and `visit` each node that is passed.

    A caller that visits them must ask whether they can move. For others the walk ends at a copy whose source changes.
    """
    while (earlier := step_back(view, rounds_to)) and (visit or not _is_snapshot(view.node, earlier.node)):
        if visit:
            visit(view.node)
        view = earlier
    return view
