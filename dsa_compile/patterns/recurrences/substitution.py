"""Forward substitution, a loop that inverts a unit lower triangle in place, as one op.

m = -a.tril(-1); for i in 1 .. n - 1: m[i, :i] += m[i, :i] @ m[:i, :i]; m + eye    ->    solve_triangular(a, eye)
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.aliases import accessors, is_view
from ...graph.nodes import arguments, name_of, same, value
from ...graph.rewriter import Rewriter, restrided
from ..engine.matcher import match_window
from ..engine.operand import Operand
from ..engine.pattern import Match, Template


def _from_diagonal_on(matrices: Tensor) -> Tensor:
    index = torch.arange(matrices.shape[1])
    return index >= index[:, None]


_NEGATED_TRIANGLES = (
    Template(lambda a: -a.masked_fill(_from_diagonal_on(a), 0), {"a": "b n n"}),
    Template(lambda a: (-a).masked_fill(_from_diagonal_on(a), 0), {"a": "b n n"}),
)
_NEXT_ROW = Template(lambda row, above: row + (row[:, :, None] * above).sum(1), {"row": "b n", "above": "b n n"})


def _batched(node: Node, rank: int) -> Operand:
    """A node's own value, with all but its last `rank` dimensions as one."""
    window = Operand.whole(node)
    lead = len(window.dims) - rank
    return window.merged(0, lead - 1) if lead else replace(window, dims=((), *window.dims))


def _row_step(matrices: Operand, write: Node, row: int) -> Match | None:
    """The code that this write stores, if it is the step for this row."""
    if write.target is not torch.ops.aten.copy_.default or write.users:
        return None
    corner = matrices.narrowed(1, 0, row).narrowed(2, 0, row)
    own = matrices.narrowed(1, row, 1).narrowed(2, 0, row).without(1)
    target, source = arguments(write)["self"], arguments(write)["src"]
    written, shape = Operand.of(target), value(target).shape
    if not (shape and same(value(source).shape, shape) and written.merged(0, len(shape) - 1).equals(own.merged(0, 1))):
        return None
    step = match_window(_NEXT_ROW, _batched(source, 1))
    return step if step and step["row"].equals(own) and step["above"].equals(corner) else None


def _loop_nodes(rewriter: Rewriter, matrices: Operand, writes: list[Node]) -> set[Node] | None:
    """All the loop's nodes. Each step must read the matrices after the write before it."""
    nodes, previous = set(writes), matrices.node
    for row, write in enumerate(writes, 1):
        step = _row_step(matrices, write, row)
        if step is None:
            return None
        computed = [node for node in step.nodes if not is_view(node)]
        if any(node < previous or rewriter.aliases.writers(node) for node in computed):
            return None
        nodes, previous = nodes | step.nodes, write
    return nodes


def as_an_inverse(rewriter: Rewriter, total: Node) -> Node | None:
    """`total` is the sum with the identity that ends the loop."""
    given, like = arguments(total), value(total)
    if not any(name_of(node) == "eye" for node in total.all_input_nodes) or len(total.all_input_nodes) != 2:
        return None
    identity, looped = sorted(total.all_input_nodes, key=lambda node: name_of(node) != "eye")
    size, writes = like.shape[-1], sorted(set(rewriter.aliases.writers(looped)))
    is_plain = given["alpha"] == 1 and same(value(identity).shape, (size, size)) and like.dtype == torch.float32
    if not (is_plain and same(value(looped).shape, like.shape) and value(looped).dtype == like.dtype):
        return None
    if not (writes and same(len(writes), size - 1) and writes[-1] < total) or rewriter.aliases.writers(identity):
        return None
    matrices = _batched(looped, 2)
    start = next(filter(None, (match_window(form, matrices) for form in _NEGATED_TRIANGLES)), None)
    loop = _loop_nodes(rewriter, matrices, writes) if start else None
    if start is None or loop is None or not loop.issuperset(set(accessors(looped)) - {total}):
        return None
    rewriter.aliases.require_movable(start.nodes - {looped}, total)
    rewriter.aliases.require_unchanged(looped.all_input_nodes, looped, total)

    def build() -> Tensor:
        triangles = start["a"].build(rewriter.tensors).float()
        eye = torch.eye(size, dtype=like.dtype, device=like.device)
        return torch.linalg.solve_triangular(triangles, eye, upper=False, unitriangular=True)

    inverse = rewriter.emit(total, build)
    rewriter.rebuild(total, lambda x: restrided(x.view(like.shape), like), inverse)
    for write in reversed(writes):
        rewriter.erase(write)
    return inverse
