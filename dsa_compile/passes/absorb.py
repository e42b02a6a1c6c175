"""Fuse the per-head GEMMs on both sides of attention, reading their weight as it is stored.

cat(q_nope @ W[:, :n], rope(q_rope))    ->    absorb_query(q_nope, W, q_rope)
sparse_mla(...) @ W[:, n:].T            ->    project_values(sparse_mla(...), W), and so for dense_mla
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..graph.nodes import Declined, arguments, require, same, value
from ..ops.attention import sparse_mla
from ..ops.dense import dense_mla
from ..ops.linear import HeadRows, Projection, absorb_query, project_values
from ..patterns.engine.apply import after, substitute
from ..patterns.engine.concatenations import concatenated_parts, per_head, rotated
from ..patterns.engine.matcher import Search
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match
from ..patterns.linear.weights import PER_HEAD, head_rows
from ..patterns.rowwise.regions import grow_region
from .context import PassContext


def _per_head_products(node: Node, like: Any, rows_axis: int) -> Iterator[tuple[Match, HeadRows]]:
    """Ways to read a node as a product with each head's rows of a stored matrix, on the tokens and heads of `like`."""
    for match in Search(PER_HEAD, node).matches():
        rows = head_rows(match["weight"], rows_axis)
        if rows and same(match["x"].shape[:2], like.shape[:2]):
            match.nodes.add(match["weight"].node)
            yield match, rows


def _query_product(q: Node) -> tuple[Match, HeadRows] | None:
    """The per-head product that makes the leading columns of the queries."""
    latent, *rest = concatenated_parts(q)
    if len(rest) > 1 or latent.through or latent.node.op != "call_function":
        return None
    flat = latent.merged(0, len(latent.dims) - 1)
    for match, rows in _per_head_products(latent.node, value(q), rows_axis=1):
        if match.flat.equals(flat):
            return (match, rows) if match.dtype == value(q).dtype else None
    return None


def _before_row_work(context: PassContext, q: Node) -> Node:
    """The queries as they were before row-wise code, such as a norm or a scale for each head."""
    last = Operand.of(q).node
    with contextlib.suppress(Declined):
        if region := grow_region(context.rewriter.aliases, last, last):
            first = region.inputs[0].node
            if same(value(first).shape, value(q).shape) and value(first).is_contiguous():
                return first
    return q


def _query_side(context: PassContext, attention: Node) -> None:
    rewriter, attended = context.rewriter, arguments(attention)["q"]
    q = _before_row_work(context, attended)
    found, dtype = _query_product(q), value(q).dtype
    if found is None:
        return
    match, rows = found
    replaced = [*match.nodes, Operand.of(q).node]
    tail: Operand | None = None
    rotation = None
    for part in concatenated_parts(q)[1:]:  # at most one: the columns that are not absorbed
        tail, rotation = rotated(part)
        if rotation and same(tail.shape[:2], value(q).shape[:2]) and tail.dtype == dtype:
            replaced.append(part.node)
        else:
            tail, rotation = per_head(part, Operand.of(q)), None
            require(tail, "the queries' last columns are not laid out by token and head")
    place = attention if q is attended else q
    rewriter.aliases.require_movable(replaced, place)

    def build() -> Tensor:
        x = match["x"].build(rewriter.tensors).to(dtype)
        end = tail.build(rewriter.tensors).to(dtype) if tail else None
        args = x, rewriter.tensors(rows), end, rewriter.tensors(rotation)
        context.require_kernel(absorb_query, *args)
        return absorb_query(*args)

    absorbed = rewriter.emit(place, build, origin=match.root)
    if place is attention:
        rewriter.update(attention, q=absorbed)
    else:
        rewriter.replace(q, absorbed)
    context.applied(match.root, f"query GEMM on {rows.weight.format} weights" + (" + RoPE" if rotation else ""))


def _value_side(context: PassContext, attention: Node) -> None:
    def rewrite(rows: HeadRows, m: Match) -> Tensor:
        args = m.tensor("x", m.dtype), Projection(m.tensor_of(rows))
        context.require_kernel(project_values, *args)
        return project_values(*args)

    for reader in after(2)(attention):
        for match, rows in _per_head_products(reader, value(attention), rows_axis=2):
            if match["x"].node is attention:
                substitute(context.rewriter, match, functools.partial(rewrite, rows), reader)
                context.applied(reader, f"value GEMM on {rows.weight.format} weights")
                return


def absorb(context: PassContext) -> None:
    for attention in context.rewriter.calls(sparse_mla, dense_mla):
        context.try_each([attention], _query_side)
        context.try_each([attention], _value_side)
