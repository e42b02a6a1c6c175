"""Fuse the per-head GEMMs on both sides of attention, reading their weight as it is stored.

cat(q_nope @ W[:, :n], rope(q_rope))    ->    absorb_query(q_nope, W, q_rope)
sparse_mla(...) @ W[:, n:].T            ->    project_values(sparse_mla(...), W), and so for dense_mla
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..graph.nodes import Declined, require, same, value
from ..ops.attention import sparse_mla
from ..ops.dense import dense_mla
from ..ops.linear import HeadRows, Projection, absorb_query, project_values
from ..patterns.engine.apply import after, substitute
from ..patterns.engine.concatenations import per_head, pieces, rotated
from ..patterns.engine.matcher import Match, Search
from ..patterns.engine.operand import Operand
from ..patterns.linear.weights import PER_HEAD, head_rows
from ..patterns.rowwise.rows import row_work
from .context import Context


def _per_head_products(node: Node, like: Any, rows_axis: int) -> Iterator[tuple[Match, HeadRows]]:
    for match in Search(PER_HEAD, node).matches():
        rows = head_rows(match["weight"], rows_axis)
        if rows and same(match["x"].shape[:2], like.shape[:2]):
            match.nodes.add(match["weight"].node)
            yield match, rows


def _query_weight(q: Node) -> tuple[Match, HeadRows] | None:
    latent, *rest = pieces(q)
    if len(rest) > 1 or latent.through or latent.node.op != "call_function":
        return None
    flat = latent.merged(0, len(latent.dims) - 1)
    return next((found for found in _per_head_products(latent.node, value(q), 1) if found[0].flat.equals(flat)), None)


def _before_row_work(context: Context, q: Node) -> Node:
    """The queries as they were before row-wise code, such as a norm or a scale for each head."""
    last = Operand.of(q).node
    with contextlib.suppress(Declined):
        first = row_work(context.rewriter.aliases, last, last).inputs[0].node
        if same(value(first).shape, value(q).shape) and value(first).is_contiguous():
            return first
    return q


def _query(context: Context, attention: Node) -> None:
    q = _before_row_work(context, attention.all_input_nodes[0])
    reader = attention if q is attention.args[0] else q
    found, rewriter, dtype = _query_weight(q), context.rewriter, value(q).dtype
    require(found and found[0].dtype == dtype, "")
    assert found is not None
    (match, rows), rest = found, pieces(q)[1:]
    tail, rotation = rotated(rest[0]) if rest else (None, None)
    if tail and not (rotation and same(tail.shape[:2], value(q).shape[:2]) and tail.dtype == dtype):
        tail, rotation = per_head(rest[0], Operand.of(q)), None
        require(tail, "")
    taken = [*match.nodes, Operand.of(q).node, *([rest[0].node] if rotation else [])]
    rewriter.aliases.require_movable(taken, reader)

    def build() -> Tensor:
        x, end = (part and part.build(rewriter.tensors).to(dtype) for part in (match["x"], tail))
        args = x, rewriter.tensors(rows), end, rewriter.tensors(rotation)
        context.require_kernel(absorb_query, *args)
        return absorb_query(*args)

    absorbed = rewriter.emit(reader, build, origin=match.root)
    if reader is attention:
        attention.update_arg(0, absorbed)
        rewriter.prune_from(q)
    else:
        rewriter.replace(q, absorbed)
    context.applied(match.root, f"query GEMM on {rows.weight.format} weights" + " + RoPE" * bool(rotation))


def _values(context: Context, attention: Node) -> None:
    def rewrite(m: Match) -> Tensor:
        args = m.tensor("x", m.dtype), Projection(m.tensor_of(rows))
        context.require_kernel(project_values, *args)
        return project_values(*args)

    for reader in after(2)(attention):
        for match, rows in _per_head_products(reader, value(attention), 2):
            if match["x"].node is attention:
                substitute(context.rewriter, match, rewrite, reader)
                context.applied(reader, f"value GEMM on {rows.weight.format} weights")
                return


def absorb(context: Context) -> None:
    for attention in context.rewriter.calls(sparse_mla, dense_mla):
        for side in (_query, _values):
            with context.attempt(attention):
                side(context, attention)
