"""Other spellings of some code, in which a pattern can match it. Each is kept only if one does.

A respelling gives the new node that a rewrite must take in, or None where it does not apply.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.aliases import accessors, storages
from ..graph.nodes import arguments, input_of, leaves, name_of, require, same, value
from ..graph.rewriter import Rewriter, restrided
from ..ops.storage import dequantize
from .attention import sinks
from .attention.scales import scale_first
from .engine.axes import View, step_back
from .engine.operand import Operand
from .recurrences.substitution import as_an_inverse
from .rowwise.expansions import EXPANSIONS, expanded

aten = torch.ops.aten


def _dequantize_first(rewriter: Rewriter, node: Node) -> Node | None:
    """dequantize(w[i], scales[i]) -> dequantize(w, scales)[i]."""
    given = arguments(node)
    lookups = {name: given[name] for name in ("data", "scale", "tensor_scale") if given[name] is not None}
    if any(lookup.target is not aten.index.Tensor for lookup in lookups.values()):
        return None
    indices = arguments(given["data"])["indices"]
    if any(arguments(lookup)["indices"] != indices for lookup in lookups.values()):
        return None
    if len(indices) != 1 or value(input_of(given["data"])).ndim < 3:
        return None
    rewriter.aliases.require_movable(lookups.values(), node)
    stacks = {name: input_of(lookup) for name, lookup in lookups.items()}
    first = rewriter.call(node, dequantize, *(given | stacks).values())
    rewriter.rebuild(node, lambda weights, picks: weights[picks], first, *indices)
    return first


def _by_flat_row(rewriter: Rewriter, node: Node) -> Node | None:
    """pages[page, position % size] -> pages.flatten(0, 1)[page * size + position % size]."""
    table, indices = input_of(node), arguments(node)["indices"]
    if len(indices) != 2 or None in indices or not value(table).is_contiguous() or value(indices[0]).itemsize < 4:
        return None
    size, offset = value(table).shape[1], Operand.of(indices[1]).node
    divisor = arguments(offset)["other"] if name_of(offset) == "remainder" else None
    if divisor is None or isinstance(divisor, Node) or not same(divisor, size):
        return None
    if rewriter.aliases.writers(offset) or rewriter.aliases.writers(indices[1]):
        return None

    def build(table: Tensor, page: Tensor, offset: Tensor) -> Tensor:
        return restrided(table.flatten(0, 1)[page.long() * size + offset], value(node))

    return rewriter.rebuild(node, build, table, *indices)


def _repeated_by_expanding(rewriter: Rewriter, node: Node) -> Node | None:
    """x.repeat_interleave(n, dim) -> x.unsqueeze(dim + 1).expand(...).flatten(dim, dim + 1)."""
    given = arguments(node)
    source, repeats, dim = given["self"], given["repeats"], given["dim"]
    if dim is None or not isinstance(repeats, int) or repeats < 2 or value(source).ndim < 3:
        return None
    dim %= value(source).ndim

    def build(x: Tensor) -> Tensor:
        expanded = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
        return restrided(expanded.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1), value(node))

    return rewriter.rebuild(node, build, source)


def _filled_by_copies(rewriter: Rewriter, node: Node) -> Node | None:
    """out = empty(...); out[..., :n].copy_(a); out[..., n:].copy_(b) -> cat([a, b], -1)."""
    like, readers = value(node), accessors(node)
    copies = sorted(rewriter.aliases.writers(node))
    if not copies or readers[: len(copies)] != copies or not like.is_contiguous() or not like.ndim:
        return None
    if any(copy.target is not aten.copy_.default or copy.users for copy in copies):
        return None
    targets = [input_of(copy) for copy in copies]
    slices = [target for target in targets if target is not node]
    if any(len(target.users) > 1 for target in slices):
        return None
    windows = [Operand.of(target) for target in targets]
    if any(len(window.dims) != like.ndim for window in windows):
        return None
    whole = Operand.side_by_side(windows)
    if not (whole and whole.equals(Operand.of(node))):
        return None
    if any(user < copies[-1] and user not in slices for user in node.users):
        return None
    parts = [arguments(copy)["src"] for copy in copies]
    if any(copies[0] <= writer <= copies[-1] for part in parts for writer in rewriter.aliases.writers(part)):
        return None

    def build(*parts: Tensor) -> Tensor:
        fitted = [p.to(like.device, like.dtype).expand(w.shape) for p, w in zip(parts, windows)]
        return torch.cat(fitted, -1).contiguous()

    new = rewriter.emit(copies[-1], build, *parts)
    for written in (*copies, *slices):
        rewriter.graph.erase_node(written)
    rewriter.replace(node, new)
    return new


def _window(target: Node) -> Operand:
    """Where a view lies in the tensor that owns its memory."""
    start = view = View.of(target)
    while (earlier := step_back(view)) and storages(earlier.node) == storages(target):
        view = earlier
    return Operand.bind(view, [index.axes for index in start.dims])


def _copies_side_by_side(rewriter: Rewriter, second: Node) -> Node | None:
    """x[..., :n] = a; x[..., n:] = b -> x[...] = cat([a, b], -1), and likewise for even and odd columns."""
    first = max((node for node in accessors(second.all_input_nodes[0]) if node < second), default=None)
    if first is None or first.target is not second.target or first.users or second.users:
        return None
    targets = input_of(first), input_of(second)
    parts = arguments(first)["src"], arguments(second)["src"]
    shapes = [value(node).shape for node in leaves((targets, parts), Node) if isinstance(value(node), Tensor)]
    if len(shapes) < 4 or not shapes[0] or not all(same(shape, shapes[0]) for shape in shapes):
        return None
    if storages(targets[0]) != storages(targets[1]) or any(storages(part) & storages(targets[0]) for part in parts):
        return None
    # Inductor 2.11 can fuse two whole writes to an input across a GEMM that reads it in between.
    if rewriter.aliases.inputs_behind(targets[0]) and len(set(rewriter.aliases.writers(targets[0]))) > 2:
        return None
    a, b = map(_window, targets)
    if (joined := a.paired_with(b)) is None or value(parts[0]).dtype != value(parts[1]).dtype:
        return None
    rewriter.aliases.require_unchanged(parts[:1], first, second)
    whole, interleaved = joined

    def build(left: Tensor, right: Tensor) -> Tensor:
        target, both = whole.build(rewriter.tensors), (torch.stack if interleaved else torch.cat)([left, right], -1)
        require(id(target.untyped_storage()) in storages(a.node), "the joined columns are no view of the target")
        target.copy_(both.flatten(-2) if interleaved else both)
        return both

    new = rewriter.emit(second, build, *parts)
    rewriter.erase(first)
    rewriter.erase(second)
    return Operand.of(new).node


class Respelling(NamedTuple):
    targets: tuple[Any, ...]
    respell: Callable[[Rewriter, Node], Node | None]
    text: str  # for the report


EMPTY = aten.new_empty.default, aten.empty.memory_format
RESPELLINGS = (
    Respelling((aten.index.Tensor,), _by_flat_row, "a lookup by page and offset as one by row"),
    Respelling(
        (aten.repeat_interleave.self_int,), _repeated_by_expanding, "repeat_interleave as a copy of an expanded view"
    ),
    Respelling((dequantize,), _dequantize_first, "dequantize before the expert lookup"),
    Respelling((aten.add.Tensor,), as_an_inverse, "a loop of forward substitution as a triangle's inverse"),
    Respelling(EMPTY, _filled_by_copies, "a tensor filled by copies as a concatenation"),
    Respelling((aten.copy_.default,), _copies_side_by_side, "two assignments to neighbouring columns as one"),
    Respelling((aten.mul.Tensor, aten.div.Tensor), scale_first, "a scale held in a tensor, applied to the queries"),
    Respelling((aten.div.Tensor,), sinks.in_the_denominator, "a sink in the softmax's denominator as one more score"),
    Respelling((aten.logsumexp.default,), sinks.as_a_gate, "a sink that gates by the log-sum-exp as one more score"),
    Respelling(tuple(EXPANSIONS), expanded, "a composite function in simpler ones"),
)
