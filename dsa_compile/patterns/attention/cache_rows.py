"""Rows that are read from several caches, or through a sliding window: attention over them, and softmax pooling."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import parse_layout
from ...graph.nodes import Declined, arguments, require, same, value
from ...ops.cache_rows import AroundAttention, CacheRows, joint_attention
from ...ops.indexer import Context
from ...ops.pooling import Pooled, PooledRun, softmax_pool
from ...ops.storage import read_rows
from ..engine.apply import Family, after, before
from ..engine.concatenations import parts_along
from ..engine.operand import Operand
from ..engine.pattern import Match, Template
from .latent import pages_read_by
from .paged import Extent, extent_of

ONLY_WHOLE_MISSES = 2  # other code looks much like these formulas, and has patterns of its own


def _extent(slots: Operand, read: Node, relied_on: set[Node]) -> Extent | None:
    """The window or the context that these slots of a call of `read_rows` stand for, unless they are just a list."""
    as_made = slots.is_whole and same(slots.shape, value(slots.node).shape)
    page_size = parse_layout(arguments(read)["layout"]).page_size
    return extent_of(slots.node, page_size, relied_on) if as_made else None


def _cache_rows(m: Match, read: Node, slots: Operand) -> CacheRows:
    """What a call of `read_rows` reads. Slots that follow from a block table alone are left to the kernel."""
    asked = Operand.of(arguments(read)["slots"])
    flat = [operand.merged(0, len(operand.dims) - 1) for operand in (asked, slots)]
    require(flat[0].equals(flat[1]), "the mask is not made from the slots that are read")
    cache = pages_read_by(m, read)
    m.nodes.add(read)
    extent = _extent(slots, read, m.nodes)
    if extent is None:
        return CacheRows(cache, m.tensor(slots))
    context = Context(m.tensor(extent.table), m.tensor(extent.requests), m.tensor(extent.last))
    return CacheRows(cache, None, context, extent.window)


def _scores(q: Tensor, rows: Tensor, slots: Tensor, scale: float) -> Tensor:
    return (torch.einsum("thc,tkc->thk", q, rows) * scale).masked_fill(slots[:, None] < 0, -math.inf)


def _with_sinks(q: Tensor, rows: Tensor, slots: Tensor, sinks: Tensor, scale: float) -> Tensor:
    logits = torch.cat([_scores(q, rows, slots, scale), sinks[:, None].expand(*q.shape[:2], 1)], -1)
    return torch.einsum("thk,tkc->thc", logits.softmax(-1)[..., :-1], rows)


def _zeroed(q: Tensor, rows: Tensor, slots: Tensor, scale: float) -> Tensor:
    shares = _scores(q, rows, slots, scale).softmax(-1).masked_fill(slots[:, None] < 0, 0)
    return torch.einsum("thk,tkc->thc", shares, rows)


def _as_joint_attention(m: Match) -> Tensor | None:
    reads, slots = parts_along(m["rows"], 1), parts_along(m["slots"], 1)
    if not all(part.result_of(read_rows) and same(part.shape, value(part.node).shape) for part in reads):
        return None
    if len(reads) == 1 and not getattr(_extent(slots[0], reads[0].node, set()), "window", None):
        return None  # one cache's picks or whole contexts have kernels of their own
    require(len(reads) == len(slots), "the mask is not made from the slots that are read")
    require(all(part.dtype == m.dtype for part in (m["q"], *reads)), "the queries and the rows differ in dtype")
    m.nodes |= {m["rows"].node, m["slots"].node}
    sources = tuple(_cache_rows(m, read.node, own) for read, own in zip(reads, slots))
    sinks = m.tensor("sinks") if "sinks" in m.operands else None
    return joint_attention(m.tensor("q"), sources, m.scalars["scale"], sinks, AroundAttention())


def _pooled(values: Tensor, gates: Tensor, slots: Tensor) -> Tensor:
    return (values * gates.masked_fill(slots[..., None] < 0, -math.inf).softmax(1)).sum(1)


def _pooled_with_bias(values: Tensor, gates: Tensor, slots: Tensor, bias: Tensor) -> Tensor:
    return _pooled(values, gates + bias, slots)


def _bias_runs(m: Match, counts: list[int]) -> list[Tensor | None]:
    if "bias" not in m.operands:
        return [None] * len(counts)
    m.nodes.add(m["bias"].node)
    parts = parts_along(m["bias"], 0)
    if [part.shape[0] for part in parts] == counts:
        return [m.tensor(part) for part in parts]
    return list(m.tensor("bias").split(counts))


def _first_column(part: Operand, read: Node, first_row: int) -> int:
    """Where a run of columns starts, in rows that start at `first_row` for each token."""
    _, count, width = value(read).shape
    column = part.offset - first_row * width
    fits = part.node is read and part.has_strides(count * width, width, 1) and 0 <= column <= width - part.shape[2]
    require(fits, "the values and the gates are not runs of columns of one window's rows, in order")
    return column


def _as_softmax_pool(m: Match) -> Tensor | None:
    values, gates = parts_along(m["values"], 1), parts_along(m["gates"], 1)
    read = values[0].node
    if read.target is not read_rows or value(read).ndim != 3:
        return None
    require(m.working_dtype("values", "gates") == torch.float32, "the pooling is not done in float32")
    rows = _cache_rows(m, read, m["slots"])
    if rows.context is None or rows.window is None:
        raise Declined("the pooled rows are no sliding window")
    counts = [part.shape[1] for part in values]
    require(counts == [part.shape[1] for part in gates], "the values and the gates are joined from different runs")
    runs, first_row = [], 0
    for count, own_values, own_gates, bias in zip(counts, values, gates, _bias_runs(m, counts)):
        value_column, gate_column = (_first_column(part, read, first_row) for part in (own_values, own_gates))
        runs.append(PooledRun(count, value_column, gate_column, bias))
        first_row += count
    m.nodes |= {m["values"].node, m["gates"].node}
    return softmax_pool(Pooled(rows, tuple(runs), m["values"].shape[2]))


def _roots(softmax: Node) -> list[Node]:
    roots = after(3)(softmax)
    return roots if any(node.target is read_rows for root in roots for node in before(3)(root)) else []


_ATTENTION = {"q": "t h c", "rows": "t k c", "slots": "int: t k"}
JOINT_ATTENTION = Family(
    [
        Template(_with_sinks, _ATTENTION | {"sinks": "h"}, _as_joint_attention),
        Template(_zeroed, _ATTENTION, _as_joint_attention),
    ],
    {"softmax", "_softmax"},
    _roots,
    near=ONLY_WHOLE_MISSES,
)
_POOLING = {"values": "t k c", "gates": "t k c", "slots": "int: t k"}
SOFTMAX_POOL = Family(
    [
        Template(_pooled_with_bias, _POOLING | {"bias": "k c"}, _as_softmax_pool),
        Template(_pooled, _POOLING, _as_softmax_pool),
    ],
    {"softmax", "_softmax"},
    _roots,
    near=ONLY_WHOLE_MISSES,
)
