"""The only ops that a plain model calls: read or write a paged cache, and dequantize a weight."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ..formats import caches
from ..formats.arrangements import DATA, SCALE, base_of, rearranged, traits_of
from ..formats.caches import CacheLayout, Pages, parse_layout
from ..formats.errors import DsaError
from ..formats.weights import Weight
from .batch import PAGED, Batch

LIBRARY = torch.library.Library("dsa", "FRAGMENT")


def _dequantize(
    data: Tensor,
    scale: Tensor | None,  # None for plain values that are only arranged
    tensor_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
    input_scale: Tensor | None = None,  # only passed on, to a kernel that quantizes the activations
) -> Tensor:
    if "interleaved" in traits_of(format):
        data = rearranged(format, DATA, data, undo=True)
        scale = None if scale is None else rearranged(format, SCALE, scale, undo=True)
        format = base_of(format)
    if scale is not None and scale.ndim > data.ndim:  # the rows stack several projections, each with scales of its own
        parts = data.unflatten(-2, (scale.shape[-3], -1))
        values = Weight(parts, scale, tensor_scale, format).decode(dtype)
        return (values.flip(-3) if "up_first" in traits_of(format) else values).flatten(-3, -2)
    return Weight(data, scale, tensor_scale, format).decode(dtype)


def rows_of_groups(picks: Tensor, newest: Tensor, size: int) -> Tensor:
    """The rows of each token's unfinished group, and of the groups that it `picks`. Those past its `newest` are -1."""
    unfinished = torch.div(newest[:, None] + 1, size, rounding_mode="floor")
    groups = torch.cat([unfinished.to(picks.dtype), picks], 1)
    rows = (groups[..., None] * size + torch.arange(size, dtype=picks.dtype, device=picks.device)).flatten(1)
    return rows.masked_fill((rows < 0) | (rows > newest[:, None]), -1)


def _locate(block_table: Tensor, requests: Tensor, positions: Tensor | None, layout: str) -> Tensor:
    return caches.locate(block_table, requests, positions, parse_layout(layout).page_size)


def _locate_groups(
    block_table: Tensor, requests: Tensor, picks: Tensor, newest: Tensor, size: int, layout: str
) -> Tensor:
    return _locate(block_table, requests, rows_of_groups(picks, newest, size), layout)


def _read_rows(data: Tensor, slots: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return Pages(data, parse_layout(layout)).read(slots, dtype)


def _check_write(data: Tensor, slots: Tensor, values: Tensor, layout: str) -> None:
    def complaint() -> str:
        return f"a cache in layout {layout} cannot take values {list(values.shape)} at slots {list(slots.shape)}"

    torch._check(slots.ndim == 1 and values.ndim == 2, complaint)
    torch._check(values.shape[0] == slots.shape[0], complaint)
    torch._check(values.shape[1] == parse_layout(layout).width, complaint)


def _write_rows(data: Tensor, slots: Tensor, values: Tensor, layout: str) -> None:
    _check_write(data, slots, values, layout)
    Pages(data, parse_layout(layout)).write(slots, values)


LIBRARY.define(
    "dequantize(Tensor data, Tensor? scale, Tensor? tensor_scale, str format, ScalarType dtype, "
    "Tensor? input_scale=None) -> Tensor"
)
LIBRARY.define("locate(Tensor block_table, Tensor requests, Tensor? positions, str layout) -> Tensor")
LIBRARY.define(
    "locate_groups(Tensor block_table, Tensor requests, Tensor picks, Tensor newest, int size, str layout) -> Tensor"
)
LIBRARY.define("read_rows(Tensor data, Tensor slots, str layout, ScalarType dtype) -> Tensor")
LIBRARY.define("write_rows(Tensor(a!) data, Tensor slots, Tensor values, str layout) -> ()")
# Composite ops stay whole in the graph that our passes see, and any other compiler inlines them.
LIBRARY.impl("dequantize", _dequantize, "CompositeImplicitAutograd")
LIBRARY.impl("locate", _locate, "CompositeImplicitAutograd")
LIBRARY.impl("locate_groups", _locate_groups, "CompositeImplicitAutograd")
LIBRARY.impl("read_rows", _read_rows, "CompositeImplicitAutograd")
LIBRARY.impl("write_rows", _write_rows, "CompositeExplicitAutograd")
torch.library.register_fake("dsa::write_rows", _check_write, lib=LIBRARY)

dequantize = torch.ops.dsa.dequantize.default
locate = torch.ops.dsa.locate.default
locate_groups = torch.ops.dsa.locate_groups.default
read_rows = torch.ops.dsa.read_rows.default
write_rows = torch.ops.dsa.write_rows.default


@dataclass(frozen=True)
class PagedCache:
    """A cache tensor with its layout. The layout reaches every op as a constant, so Dynamo guards it."""

    data: Tensor
    layout: CacheLayout
    _: KW_ONLY
    table: str = PAGED  # which of a batch's tables has its pages
    window: int = 0  # if not 0, only so many of the newest rows can be read
    ratio: int = 1  # tokens to a row
    _key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.layout.check(self.data)
        object.__setattr__(self, "_key", str(self.layout))

    @staticmethod
    def allocate(layout: CacheLayout, pages: int, dtype: torch.dtype, device: torch.device | str) -> "PagedCache":
        layout.check()
        dtype = dtype if layout.kind == "plain" else torch.uint8
        data = torch.zeros(pages, layout.page_size, layout.row_size, dtype=dtype, device=device)
        torch._dynamo.mark_static_address(data, guard=False)  # CUDA graphs refuse to write to other inputs
        return PagedCache(data, layout)

    def on(self, data: Tensor) -> Self:
        """The same cache in another tensor."""
        return replace(self, data=data)

    def append(self, batch: Batch, rows: Tensor) -> None:
        """Store each token's row [tokens, width]. A compressed cache keeps those of the tokens that end a group."""
        self.write(batch.of(self).slots, rows)

    def visible(self, batch: Batch, picks: Tensor | None = None) -> Tensor:
        """The slots [tokens, n] that each token sees, oldest first and up to its own, with -1 for unused entries.

        With `picks`, which number the rows of the token's request, the slots of those. A pick of -1 stays -1.
        """
        own = batch.of(self)
        if picks is None and self.window:
            offsets = torch.arange(1 - self.window, 1, device=own.positions.device)
            picks = (own.positions[:, None] + offsets).clamp_min(-1)
        slots = self.locate(own.block_table, own.requests, picks)
        if picks is not None:
            return slots
        return slots.masked_fill(torch.arange(slots.shape[1], device=slots.device) > own.positions[:, None], -1)

    def visible_groups(self, batch: Batch, picks: Tensor, size: int) -> Tensor:
        """As `visible`, where `picks` number groups of `size` rows. The token's unfinished group comes before them."""
        own = batch.of(self)
        return locate_groups(own.block_table, own.requests, picks, own.positions, size, self._key)

    def locate(self, block_table: Tensor, requests: Tensor, positions: Tensor | None = None) -> Tensor:
        """Slots of `positions` [tokens, n] in each token's request, keeping -1; of its whole context by default."""
        return locate(block_table, requests, positions, self._key)

    def read(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        """Rows [*slots.shape, width], zeros for slot -1."""
        return read_rows(self.data, slots, self._key, dtype)

    def write(self, slots: Tensor, values: Tensor) -> None:
        """Store `values` [tokens, width]. Slot -1 is padding and changes nothing."""
        if not (torch.is_grad_enabled() and values.requires_grad):
            write_rows(self.data, slots, values, self._key)
        elif self.layout.kind == "plain":
            _write_rows(self.data, slots, values, self._key)  # in ops that autograd follows
        elif self.layout.holds_keys:  # they only rank tokens, and a top-k has no gradient
            write_rows(self.data, slots, values.detach(), self._key)
        else:
            raise DsaError(f"no gradient passes through a cache in layout {self._key}: use a plain one, or no_grad")


@dataclass(frozen=True, kw_only=True)
class StateCache(PagedCache):
    """A tensor of `shape` in each slot. The first column of its block table has the slot to start a step from."""

    shape: tuple[int, ...]

    def load(self, batch: Batch) -> Tensor:
        """Each request's state [requests, *shape] before its first token of this step. A new request's is zeros."""
        return self.read(batch.of(self).block_table[:, 0], self.data.dtype).unflatten(1, self.shape)

    def store(self, batch: Batch, states: Tensor) -> None:
        """Given the state after each token [tokens, *shape], keep those that a later step may start from."""
        self.append(batch, states.flatten(1))
