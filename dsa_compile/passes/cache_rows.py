"""Attention over several caches and softmax pooling: find them, and fold their neighbours into their kernels."""

import functools
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..graph.aliases import accessors
from ..graph.nodes import arguments, require, same, value
from ..ops import cache_rows as ops
from ..ops import pooling
from ..ops.linear import HeadRows, Projection, project_values
from ..ops.rows import cache_write, norm, quantize_activations, rope
from ..patterns.attention.cache_rows import JOINT_ATTENTION, SOFTMAX_POOL
from ..patterns.engine.apply import after, substitute
from ..patterns.engine.concatenations import rotated
from ..patterns.engine.matcher import Search
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match
from ..patterns.linear.weights import PER_HEAD, head_rows
from .context import PassContext


def joint_attention(context: PassContext) -> None:
    """softmax(q . cat(rows of each cache)) . cat(those rows) -> joint_attention(q, caches), also for one window."""
    context.apply(JOINT_ATTENTION, "attention over windows and other rows of caches")


def softmax_pool(context: PassContext) -> None:
    """sum over a window of values * softmax(gates + bias) -> softmax_pool(cache)."""
    context.apply(SOFTMAX_POOL, "softmax pooling over a window")


def around_attention(context: PassContext) -> None:
    """rope(joint_attention(rope(norm(q)))) -> joint_attention(q), and a GEMM for each group of its heads."""
    for rewrite in (_take_query_rope, _take_query_norm, _take_result_rope, _grouped_gemm):
        context.try_each(context.rewriter.calls(ops.joint_attention), rewrite)


def pool_stored_rows(context: PassContext) -> None:
    """cache_write(softmax_pool(...), slots) -> pooled_write(...), which skips a token whose slot is -1."""
    context.try_each(context.rewriter.calls(cache_write), _pool_in_write)


def quantize_attention(context: PassContext) -> None:
    """quantize_activations(joint_attention(q)) -> joint_attention(q) with an FP8 result."""
    context.try_each(context.rewriter.calls(ops.joint_attention), _take_quantization)


def _rebuilt(context: PassContext, attention: Node, place: Node, q: Operand, **around: object) -> Node:
    """The attention at `place`, on these queries and with more done around it."""
    rewriter, given = context.rewriter, arguments(attention)

    def build(*rest: object) -> Tensor:
        queries = q.build(rewriter.tensors).reshape(value(given["q"]).shape)
        context.require_kernel(ops.joint_attention, queries, *rest)
        return ops.joint_attention(queries, *rest)

    rest = given["sources"], given["scale"], given["sinks"], given["around"]._replace(**around)
    return rewriter.emit(place, build, *rest, origin=attention)


def _take_query_rope(context: PassContext, attention: Node) -> None:
    turned = Operand.of(arguments(attention)["q"])
    q, rotation = rotated(turned)
    if rotation and same(q.shape, turned.shape) and q.dtype == value(attention).dtype:
        context.rewriter.aliases.require_movable([turned.node], attention)
        new = _rebuilt(context, attention, attention, q, before=rotation)
        context.applied(attention, "the queries' RoPE inside attention")
        context.rewriter.replace(attention, new)


def _by_head(rows: Operand, heads: int) -> Operand:
    """[tokens * heads, width] with those two apart, if they have strides of their own."""
    runs, columns = rows.dims
    if len(runs) == 2 and same(runs[1][1], heads):
        return Operand(rows.node, rows.offset, (runs[:1], runs[1:], columns), rows.through)
    return rows


def _take_query_norm(context: PassContext, attention: Node) -> None:
    normed, (_, heads, width) = Operand.of(arguments(attention)["q"]), value(attention).shape
    if not (normed.result_of(norm) and same(value(normed.node).shape[-1], width)):
        return
    q, how = Operand.of(arguments(normed.node)["x"]), arguments(normed.node)["how"]
    require(how.weight is None and how.bias is None and not how.centered, "the queries' norm is not a bare RMSNorm")
    require(q.dtype == normed.dtype == value(attention).dtype, "the queries change their dtype in their norm")
    context.rewriter.aliases.require_movable([normed.node], attention)
    new = _rebuilt(context, attention, attention, _by_head(q, heads), eps=how.eps)
    context.applied(attention, "the queries' norm inside attention")
    context.rewriter.replace(attention, new)


def _only_reader(context: PassContext, attention: Node, op: object) -> Node | None:
    readers = accessors(attention)
    alone = len(readers) == 1 and readers[0].target is op and not context.rewriter.aliases.writers(attention)
    return readers[0] if alone else None


def _take_result_rope(context: PassContext, attention: Node) -> None:
    turned = _only_reader(context, attention, rope)
    if turned is None or value(turned).dtype != value(attention).dtype:
        return
    result = Operand.of(arguments(turned)["x"])
    if result.result_of(ops.joint_attention) and same(result.shape, value(attention).shape):
        context.rewriter.aliases.require_movable([attention], turned)
        q = Operand.of(arguments(attention)["q"])
        new = _rebuilt(context, attention, turned, q, after=arguments(turned)["rotation"])
        context.applied(attention, "the results' RoPE inside attention")
        context.rewriter.replace(turned, new)


def _grouped_gemm(context: PassContext, attention: Node) -> None:
    def rewrite(rows: HeadRows, m: Match) -> Tensor:
        args = m.tensor("x", m.dtype), Projection(m.tensor_of(rows))
        context.require_kernel(project_values, *args)
        return project_values(*args)

    for reader in after(1)(attention):
        for match in Search(PER_HEAD, reader).matches():
            rows = head_rows(match["weight"], rows_axis=2)
            if rows and match["x"].node is attention:
                match.nodes.add(match["weight"].node)
                substitute(context.rewriter, match, functools.partial(rewrite, rows), reader)
                context.applied(reader, f"a GEMM for each of {rows.heads} groups, on {rows.weight.format} weights")
                return


def _take_quantization(context: PassContext, attention: Node) -> None:
    quantizer = _only_reader(context, attention, quantize_activations)
    if quantizer is None:
        return
    row, (tokens, heads, width) = arguments(quantizer)["row"], value(attention).shape
    result = Operand.of(row.x)
    is_bare = row.formula is None and row.emits == ("fp8",) and row.dtype == value(attention).dtype
    if is_bare and result.result_of(ops.joint_attention) and same(result.shape, (tokens, heads * width)):
        context.rewriter.aliases.require_movable([attention], quantizer)
        new = _rebuilt(context, attention, quantizer, Operand.of(arguments(attention)["q"]), quantize=True)
        context.applied(attention, "quantization inside attention")
        context.rewriter.replace(quantizer, [new])


def _leads_only_to(node: Node, reader: Node) -> bool:
    return node is reader or (node < reader and all(_leads_only_to(user, reader) for user in node.users))


def _pool_in_write(context: PassContext, write: Node) -> None:
    rewriter, row = context.rewriter, arguments(write)["row"]
    source = Operand.of(row.x, rounds_to=None if row.formula else row.dtype)
    pool = source.node
    if not (source.result_of(pooling.softmax_pool) and same(source.shape, value(pool).shape)):
        return
    only_as_x = all(Operand.of(other).node is not pool for other in write.all_input_nodes if other is not row.x)
    require(only_as_x and _leads_only_to(pool, write), "the pooled rows are used elsewhere too")
    require(not (row.tail or row.emits or row.kept), "the write has other parts than the pooled rows")
    rewriter.aliases.require_movable([pool], write)

    def build(*fields: Any) -> list[Tensor]:
        context.require_kernel(pooling.pooled_write, pooling.PooledWrite(*fields))
        return pooling.pooled_write(pooling.PooledWrite(*fields))

    pooled = arguments(pool)["pooled"]
    rewriter.emit(write, build, row.slots, row.cache, pooled, row.dtype, row.others, row.formula, row.rotation)
    context.applied(pool, "pooling inside the paged write, only for the tokens whose row is stored")
    rewriter.erase(write)
