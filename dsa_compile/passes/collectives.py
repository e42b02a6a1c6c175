"""Passes on what ranks send each other. Every rank of a group must run the same ones."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..formats.fp8 import FP8, Activations, cdiv
from ..graph.aliases import accessors
from ..graph.nodes import arguments, is_all_reduce, name_of, require, same, value
from ..ops import exchange
from ..ops.collectives import AllReduce, all_reduce_norm, by_row, dispatch
from ..ops.indexer import indexer
from ..ops.rows import in_fp8, norm, quantize_activations
from ..patterns.engine.operand import Operand
from .context import Context
from .fuse_norm import quantizes

all_gather, wait = exchange.c10d.all_gather_into_tensor.default, exchange.c10d.wait_tensor.default


def _maker(node: Any) -> Any:
    """The node that computes `node`'s values, if views and casts leave them as they are."""
    source = Operand.of(node)
    require(source.is_whole and same(source.shape, value(source.node).shape), "")
    return source.node


def all_to_all(context: Context) -> None:
    """The model's call that sends tokens to their experts -> dispatch(x), for which the table has kernels."""
    for node in context.rewriter.calls(exchange.dispatch):
        context.applied(node, "tokens sent to the ranks of their experts")
        context.rewriter.rebuild(node, dispatch, *node.args[:3], exchange.Deal._make(node.args[3:]))


def share_of(rows: Tensor, rank: int, size: int) -> Tensor:
    """The indices of a rank's run. Where the rows do not divide, the last one repeats."""
    share = cdiv(rows.shape[0], size)
    return (torch.arange(share, device=rows.device) + rank * share).clamp_max(rows.shape[0] - 1)


def _dealt(queries: Any, cache: Any, where: Any, k: int, rank: int, size: int, group: str) -> Tensor:
    own = share_of(queries.q, rank, size)
    picks = indexer(queries.rows(own), cache, where.rows(own), k)[0]
    return wait(all_gather(picks, size, group)).narrow(0, 0, queries.q.shape[0])


def deal_indexer(context: Context) -> None:
    """indexer(q) that every rank repeats -> all_gather(indexer(q[share]))."""
    rewriter = context.rewriter
    for promise in rewriter.calls(exchange.replicated):
        given, rank, size, group = promise.args
        rewriter.graph.erase_node(promise)
        with context.attempt(promise):
            picks = _maker(given)
            require(name_of(picks) == repr(indexer), "what the ranks repeat is not an indexer's picks")
            node = picks.args[0]
            require(list(node.users) == [picks] or not any(u.users for u in node.users if u is not picks), "")
            require(not is_decode(value(picks).shape[0]), "")  # a gather would cost more than it saves
            context.applied(node, f"tokens dealt out over {size} ranks, and their picks gathered")
            rewriter.replace(picks, rewriter.emit(node, _dealt, *node.args, rank, size, group))


def _gathered(local: Activations, size: int, group: Any) -> Activations:
    codes, scales = by_row(local)
    codes, scales = (wait(all_gather(t, size, group)) for t in (codes.view(torch.uint8), scales))  # gloo has no FP8
    rows = codes.shape[0]
    padded = torch.arange(cdiv(rows, 4) * 4, device=codes.device) % rows  # `pad` takes no symbolic size here
    return Activations(codes.view(FP8), scales.T.index_select(1, padded), local.dtype)


def _local(context: Context, x: Node, send: Node) -> Activations:
    """This rank's rows in FP8. Another reader, such as a shared expert, may want the same."""
    rewriter = context.rewriter
    twins = [] if rewriter.aliases.writers(x) else [n for n in rewriter.calls(quantize_activations) if quantizes(n, x)]
    local = rewriter.emit(min(send, send, *twins), in_fp8, x)
    for twin in twins:
        rewriter.replace(twin, [local])
    return local


def _delivered(send: Node) -> Node:
    """`dist.all_gather_into_tensor` is traced as a gather and a copy into the caller's buffer."""
    first = [user for user in send.users if user.target is wait or user.args[1:] == (0,)]
    require(len(first) == 1 and (send.target is dispatch or len(send.users) == 1), "")
    copy, *others = first[0].users or first
    if others or copy.target is not torch.ops.aten.copy.default or copy.args[1] is not first[0]:
        return first[0]
    whole = value(copy).dtype == value(first[0]).dtype and same(value(copy).shape, value(first[0]).shape)
    return copy if whole else first[0]


def _move(context: Context, send: Any) -> None:
    rewriter, rows, (x, *rest) = context.rewriter, _delivered(send), send.args
    readers = [reader for reader in accessors(rows) if rows in reader.all_input_nodes or reader not in send.users]
    quantizer: Any = next((reader for reader in readers if reader.target is quantize_activations), None)
    require(quantizer, "")
    others = [name_of(reader) if reader.op != "output" else "the caller" for reader in readers if reader != quantizer]
    require(not others, f"{', '.join(others)} reads the gathered rows unquantized")
    whole_rows = quantizes(quantizer, rows) and same(value(rows).ndim, 2)
    require(whole_rows, "what is quantized is not the rows as they were gathered")
    context.applied(send, "rows quantized to FP8 before they are sent")
    if send.target is dispatch:
        arrived = rewriter.emit(send, dispatch, _local(context, x, send), *rest)
        rewriter.replace(quantizer, arrived[:1])
        rewriter.replace(send, arrived)
    else:
        rewriter.replace(quantizer, [rewriter.emit(send, _gathered, _local(context, x, send), *rest)])
        rewriter.erase(*send.users)  # a wait counts as an effect, so nothing else would drop it


def gather_fp8(context: Context) -> None:
    """quantize(all_gather(x)) -> all_gather(quantize(x)), and so for `dispatch`. Each row has scales of its own."""
    for send in context.rewriter.calls(all_gather, dispatch):
        with context.attempt(send):
            _move(context, send)


def _fuse(context: Context, reduce: Any) -> None:
    rewriter, (x, how, group) = context.rewriter, reduce.args
    summed = next((user for user in reduce.users if user.target is wait), reduce)
    found = [n for n in rewriter.calls(norm) if summed in Operand.of(n.args[0]).node.all_input_nodes]
    require(found and context.chooser.chain(all_reduce_norm.name), "")
    node: Any = found[0]
    add, scaling, like = _maker(node.args[0]), node.args[1], value(x)
    plain = name_of(add) == "add" and arguments(add).get("alpha", 1) == 1 and len(add.all_input_nodes) == 2
    require(plain and how == "sum", "what the norm reads is not a sum over ranks plus a residual")
    require(len(summed.users) == len(reduce.users) == 1, "the sum over ranks is used on its own too")
    (residual,) = (term for term in add.all_input_nodes if term is not summed)
    alike = all(same(value(n).shape, like.shape) and value(n).dtype == like.dtype for n in (residual, add, node))
    require(alike and like.ndim == 2 and value(add).is_contiguous(), "the residual or the result has another form")
    require(scaling.weight and not (scaling.bias or scaling.centered), "the norm is not an RMSNorm with a weight")
    early = [reader for reader in accessors(add) if reader < node]
    require(not early and not rewriter.aliases.writers(add), "the residual sum is used before the norm, or written to")
    rewriter.aliases.require_movable([reduce, add], node)
    readers = accessors(node)
    quantizer = next((r for r in readers if quantizes(r, node) and not rewriter.aliases.writers(node)), None)
    emits = ("value",) * (readers != [quantizer]) + ("fp8",) * bool(quantizer)

    def build(x: Tensor, residual: Tensor, scaling: Any) -> Any:
        args = scaling.row(x, like.dtype, residual, emits=emits), scaling.eps, AllReduce(name_of(reduce), group)
        context.require_kernel(all_reduce_norm, *args)
        return all_reduce_norm(*args)

    *results, total = rewriter.emit(node, build, x, residual, scaling)
    context.applied(node, "all-reduce + add + RMSNorm" + " + quantization" * bool(quantizer))
    for old, new in ((quantizer, results[-1:]), (node, results[0]), (add, total)):
        if old and not old._erased:
            rewriter.replace(old, new)
    rewriter.erase(summed)


def fuse_all_reduce(context: Context) -> None:
    """total = all_reduce(x) + residual; quantize(norm(total)) -> all_reduce_norm(x, residual)."""
    for node in list(filter(is_all_reduce, context.rewriter.graph.nodes)):
        with context.attempt(node):
            _fuse(context, node)
