"""Grouped-query attention over rows of paged caches.

    slots = cache.visible(batch); k, v = split(cache.read(slots)); softmax(mask(rope(q) . k, slots < 0)) . v
        ->    paged_attention(q, cache, cache, block table and positions)

Slots that are neither a whole context nor a window stay a list.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import Pages, parse_layout
from ...graph.nodes import Declined, arguments, require, same, value
from ...ops.attention import Softmax
from ...ops.indexer import Context
from ...ops.paged_attention import Grouped, HeadColumns, paged_attention
from ...ops.rows import Rotation
from ...ops.storage import locate, read_rows
from ..engine.apply import Family, after, before
from ..engine.axes import holds
from ..engine.concatenations import rotated
from ..engine.matcher import first_match
from ..engine.operand import Operand
from ..engine.pattern import Match, Template, hole
from .dense import causal_slots
from .latent import SPARSE_MLA, pages_read_by, scale_of, tested_slots


def _latest(last: Tensor, offsets: Tensor) -> Tensor:
    return (last[:, None] + offsets).clamp_min(-1)


_LATEST = Template(_latest, {"last": "int: t", "offsets": "int: w"})


def _formula(form: str, masking: str) -> Callable[..., Tensor]:
    def formula(  # type: ignore[no-untyped-def]
        q, keys, values, key_slots, value_slots, hidden, scale: float, outer: float, fill: float,
        zeroed=None, sinks=None,
    ) -> Tensor:  # fmt: skip
        scores, hidden = torch.einsum("tghc,tkgc->tghk", q, keys[key_slots]) * scale, hidden[:, None, None]
        if form != "usual":
            scores, outer = hole(scores), 1.0
        if masking == "added":
            scores = (scores + torch.where(hidden, fill, 0.0)) * outer
        else:
            scores = scores.masked_fill(hidden, fill) * outer
        if form == "sinks":
            shares = torch.cat([scores, sinks[..., None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
        else:
            shares = scores.softmax(-1)
        if masking == "zeroed":
            shares = shares.masked_fill(zeroed[:, None, None], 0)
        return torch.einsum("tghk,tkgv->tghv", shares, values[value_slots])

    return formula


class Extent(NamedTuple):
    """Slots of each token's context up to position `last`, or of the `window` positions that end there."""

    table: Operand
    requests: Operand
    last: Operand
    window: int | None

    def equals(self, other: "Extent") -> bool:
        return self.window == other.window and all(map(Operand.equals, self[:3], other[:3]))


def _located(call: Node, last: Operand, window: int | None) -> Extent:
    given = arguments(call)
    return Extent(Operand.of(given["block_table"]), Operand.of(given["requests"]), last, window)


def _window(call: Node, page_size: int, nodes: set[Node]) -> Extent | None:
    given = arguments(call)
    positions = given["positions"] and Operand.of(given["positions"], torch.int64)
    if not positions or not positions.is_whole or parse_layout(given["layout"]).page_size != page_size:
        return None
    match = first_match(_LATEST, positions.node) if positions.node.op == "call_function" else None
    if match is None or not match.in_order or not same(positions.shape, value(positions.node).shape):
        return None
    offsets, window = match["offsets"], positions.shape[1]
    if not isinstance(window, int) or not offsets.result_of(torch.ops.aten.arange.start):
        return None
    bounds = arguments(offsets.node)
    if (bounds["start"], bounds["end"]) != (1 - window, 1):
        return None
    nodes |= {call, *match.nodes}
    return _located(call, match["last"], window)


def extent_of(slots: Node, page_size: int, nodes: set[Node]) -> Extent | None:
    """The nodes that the answer relies on are added to `nodes`."""
    if slots.target is locate:
        return _window(slots, page_size, nodes)
    with contextlib.suppress(Declined):
        if match := causal_slots(slots, page_size):
            nodes |= match.nodes
            return _located(match["slots"].node, match["last"], None)
    return None


def _seen(m: Match, page_size: int) -> tuple[Context | Tensor, int | None]:
    """What the tokens see, and its window. Keys, values and the mask may each have asked for the same slots anew."""
    masks = [m[name] for name in ("hidden", "zeroed") if name in m.operands]
    uses = m["key_slots"], m["value_slots"], *(tested_slots(m, mask) for mask in masks)
    shape = m["key_slots"].shape
    as_made = all(use.is_whole and same(value(use.node).shape, shape) for use in uses)
    relied_on: set[Node] = set()
    extent, *others = (extent_of(use.node, page_size, relied_on) if as_made else None for use in uses)
    if extent and all(other and other.equals(extent) for other in others):
        m.nodes |= relied_on
        return Context(m.tensor(extent.table), m.tensor(extent.requests), m.tensor(extent.last)), extent.window
    one_list = all(use.is_whole and use.node is uses[0].node for use in uses)
    require(one_list, "the keys, the values and the mask do not go by the same slots")
    return m.tensor("key_slots"), None


def _heads(m: Match, name: str) -> tuple[Pages, HeadColumns]:
    table = m[name]
    require(table.through == "rows", f"the {name} are not read from a paged cache")
    cache, (_, heads, width) = pages_read_by(m, table.node), table.shape
    stride = table.dims[1][0][0] if table.dims[1] else width
    columns = HeadColumns(heads, table.offset, stride, width)
    evenly = all(isinstance(size, int) for size in columns) and table.has_strides(cache.layout.width, stride, 1)
    require(evenly, f"each head's {name} are not a run of columns, at even steps in the cache's row")
    return cache, columns


def _queries(m: Match) -> tuple[Tensor, Rotation | None]:
    """[tokens, heads, width], from before their RoPE if the op can apply that."""
    q = m["q"].merged(1, 2)
    dtype = m.dtype if holds(m.dtype, q.dtype) else m.working_dtype("q")
    source, rotation = rotated(q)
    if rotation is None or not same(source.shape, q.shape) or not source.dtype == q.dtype == dtype:
        return m.tensor(q, dtype), None
    m.nodes.add(q.node)
    return m.tensor(source), m.tensor_of(rotation)


def _rewrite(m: Match, masking: str) -> Tensor:
    fill = m.scalars["fill"]
    scale = scale_of(m, fill)
    (keys, key_columns), (values, value_columns) = _heads(m, "keys"), _heads(m, "values")
    require(keys.layout.page_size == values.layout.page_size, "the two caches' page sizes differ")
    seen, window = _seen(m, keys.layout.page_size)
    q, rotation = _queries(m)
    sinks = m.tensor(m["sinks"].merged(0, 1)) if "sinks" in m.operands else None
    softmax = Softmax(m.holes[0], sinks) if m.holes else None

    # A token that sees nothing reads rows of zeros, so only a plain softmax over nothing but -inf gives another result.
    zeros = (
        masking == "zeroed" or sinks is not None or math.isfinite(fill) or m.nodes_named("scaled_dot_product_attention")
    )
    how = Grouped(key_columns, value_columns, scale, rotation, softmax, window, 0.0 if zeros else math.nan)
    return paged_attention(q, keys, values, seen, how)


def _pattern(form: str, masking: str) -> Template:
    shapes: dict[str, Any] = {"q": "t g h c", "keys": "n g c", "values": "m g v", "hidden": "bool: t k"}
    shapes |= {"key_slots": "int: t k", "value_slots": "int: t k"}
    shapes |= {"zeroed": "bool: t k"} if masking == "zeroed" else {}
    shapes |= {"sinks": "g h"} if form == "sinks" else {}
    return Template(_formula(form, masking), shapes, lambda m: _rewrite(m, masking))


def _roots(softmax: Node) -> list[Node]:
    return [root for root in after(4)(softmax) if any(node.target is read_rows for node in before(2)(root))]


_FORMS = itertools.product(("usual", "score_mod", "sinks"), ("zeroed", "masked", "added"))
PAGED_ATTENTION = Family(list(itertools.starmap(_pattern, _FORMS)), SPARSE_MLA.anchors, _roots, diagnosed=True)
