"""Rewrites of what ranks send each other. Every rank of a group must run the same ones."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..formats.fp8 import FP8, Activations, cdiv
from ..graph.aliases import accessors
from ..graph.nodes import arguments, call_of, index_of, input_of, is_all_reduce, name_of, require, same, value
from ..ops import exchange
from ..ops.collectives import AllReduce, all_reduce_norm, by_row, dispatch
from ..ops.exchange import Deal
from ..ops.indexer import indexer
from ..ops.rows import Norm, in_fp8, norm, quantize_activations
from ..patterns.engine.operand import Operand
from .activation_quant import quantizer_of, quantizes
from .context import PassContext

all_gather, wait = exchange.c10d.all_gather_into_tensor.default, exchange.c10d.wait_tensor.default


def _maker(node: Node) -> Node | None:
    """The node that computes `node`'s values, if views and casts leave them as they are."""
    source = Operand.of(node)
    return source.node if source.is_whole and same(source.shape, value(source.node).shape) else None


def deal_of(call: Node) -> Deal:
    """How the experts are dealt out, from the model's call of `dispatch` or `combine`."""
    given = arguments(call)
    return Deal(*(given[name] for name in Deal._fields))


def all_to_all(context: PassContext) -> None:
    """The model's call that sends tokens to their experts -> dispatch(x), for which the table has kernels."""
    for node in context.rewriter.calls(exchange.dispatch):
        given = arguments(node)
        context.applied(node, "tokens sent to the ranks of their experts")
        context.rewriter.rebuild(node, dispatch, given["x"], given["weights"], given["experts"], deal_of(node))


def share_of(rows: Tensor, rank: int, size: int) -> Tensor:
    """The indices of a rank's run. Where the rows do not divide, the last one repeats."""
    share = cdiv(rows.shape[0], size)
    return (torch.arange(share, device=rows.device) + rank * share).clamp_max(rows.shape[0] - 1)


def _dealt(queries: Any, cache: Any, where: Any, k: int, rank: int, size: int, group: str) -> Tensor:
    own = share_of(queries.q, rank, size)
    picks = indexer(queries.rows(own), cache, where.rows(own), k)[0]
    return wait(all_gather(picks, size, group)).narrow(0, 0, queries.q.shape[0])


def _deal_out(context: PassContext, promise: Node) -> None:
    rewriter, given = context.rewriter, arguments(promise)
    rewriter.graph.erase_node(promise)
    picks = _maker(given["x"])
    if picks is None:
        return
    node = call_of(picks)
    require(node.target is indexer, "what the ranks repeat is not an indexer's picks")
    require(not any(other.users for other in node.users if other is not picks), "the indexer's slots are used too")
    if is_decode(value(picks).shape[0]):  # a gather would cost more than it saves
        return
    context.applied(node, f"tokens dealt out over {given['size']} ranks, and their picks gathered")
    rewriter.replace(picks, rewriter.emit(node, _dealt, *node.args, given["rank"], given["size"], given["group"]))


def deal_indexer(context: PassContext) -> None:
    """indexer(q) that every rank repeats -> all_gather(indexer(q[share]))."""
    context.try_each(context.rewriter.calls(exchange.replicated), _deal_out)


def _gathered(local: Activations, size: int, group: Any) -> Activations:
    codes, scales = by_row(local)
    codes, scales = (wait(all_gather(t, size, group)) for t in (codes.view(torch.uint8), scales))  # gloo has no FP8
    rows = codes.shape[0]
    padded = torch.arange(cdiv(rows, 4) * 4, device=codes.device) % rows  # `pad` takes no symbolic size here
    return Activations(codes.view(FP8), scales.T.index_select(1, padded), local.dtype)


def _quantized_before(context: PassContext, send: Node) -> Activations:
    """This rank's rows in FP8. Another reader, such as a shared expert, may want the same."""
    rewriter, x = context.rewriter, input_of(send)
    twins = [] if rewriter.aliases.writers(x) else [n for n in rewriter.calls(quantize_activations) if quantizes(n, x)]
    local = rewriter.emit(min([send, *twins]), in_fp8, x)
    for twin in twins:
        rewriter.replace(twin, [local])
    return local


def _delivered(send: Node) -> Node | None:
    """The rows as they arrive. `dist.all_gather_into_tensor` is traced as a gather and a copy into a buffer."""
    arrivals = [user for user in send.users if user.target is wait or index_of(user) == 0]
    if len(arrivals) != 1 or (send.target is not dispatch and len(send.users) > 1):
        return None
    (rows,) = arrivals
    if len(rows.users) != 1:
        return rows
    (copy,) = rows.users
    if copy.target is not torch.ops.aten.copy.default or arguments(copy)["src"] is not rows:
        return rows
    whole = value(copy).dtype == value(rows).dtype and same(value(copy).shape, value(rows).shape)
    return copy if whole else rows


def _send_in_fp8(context: PassContext, send: Node) -> None:
    rewriter, rows, given = context.rewriter, _delivered(send), arguments(send)
    if rows is None:
        return
    readers = [reader for reader in accessors(rows) if rows in reader.all_input_nodes or reader not in send.users]
    quantizer = next((reader for reader in readers if reader.target is quantize_activations), None)
    if quantizer is None:
        return
    others = [name_of(reader) if reader.op != "output" else "the caller" for reader in readers if reader != quantizer]
    require(not others, f"{', '.join(others)} reads the gathered rows unquantized")
    whole_rows = quantizes(quantizer, rows) and same(value(rows).ndim, 2)
    require(whole_rows, "what is quantized is not the rows as they were gathered")
    context.applied(send, "rows quantized to FP8 before they are sent")
    local = _quantized_before(context, send)
    if send.target is dispatch:
        arrived = rewriter.emit(send, dispatch, local, given["weights"], given["experts"], given["deal"])
        rewriter.replace(quantizer, arrived[:1])
        rewriter.replace(send, arrived)
    else:
        gathered = rewriter.emit(send, _gathered, local, given["group_size"], given["group_name"])
        rewriter.replace(quantizer, [gathered])
        rewriter.erase(*send.users)  # a wait counts as an effect, so nothing else would drop it


def gather_fp8(context: PassContext) -> None:
    """quantize(all_gather(x)) -> all_gather(quantize(x)), and so for `dispatch`. Each row has scales of its own."""
    context.try_each(context.rewriter.calls(all_gather, dispatch), _send_in_fp8)


def _sum_with_norm(context: PassContext, reduce: Node) -> None:
    rewriter, given, like = context.rewriter, arguments(reduce), value(input_of(reduce))
    summed = next((user for user in reduce.users if user.target is wait), reduce)
    norms = [n for n in rewriter.calls(norm) if summed in Operand.of(arguments(n)["x"]).node.all_input_nodes]
    add = _maker(arguments(norms[0])["x"]) if norms else None
    if add is None:
        return
    node, how = norms[0], arguments(norms[0])["how"]
    plain = name_of(add) == "add" and arguments(add).get("alpha", 1) == 1 and len(add.all_input_nodes) == 2
    require(plain and given["reduce_op"] == "sum", "what the norm reads is not a sum over ranks plus a residual")
    require(len(summed.users) == len(reduce.users) == 1, "the sum over ranks is used on its own too")
    (residual,) = (term for term in add.all_input_nodes if term is not summed)
    alike = all(same(value(n).shape, like.shape) and value(n).dtype == like.dtype for n in (residual, add, node))
    require(alike and like.ndim == 2 and value(add).is_contiguous(), "the residual or the result has another form")
    require(how.weight and not (how.bias or how.centered), "the norm is not an RMSNorm with a weight")
    early = [reader for reader in accessors(add) if reader < node]
    require(not early and not rewriter.aliases.writers(add), "the residual sum is used before the norm, or written to")
    rewriter.aliases.require_movable([reduce, add], node)
    quantizer = quantizer_of(context, node)
    wanted = {"value": accessors(node) != [quantizer], "fp8": quantizer is not None}
    emits = tuple(form for form, is_wanted in wanted.items() if is_wanted)

    def build(x: Tensor, residual: Tensor, how: Norm) -> Any:
        args = how.row(x, like.dtype, residual, emits=emits), how.eps, AllReduce(name_of(reduce), given["group_name"])
        context.require_kernel(all_reduce_norm, *args)
        return all_reduce_norm(*args)

    *results, total = rewriter.emit(node, build, input_of(reduce), residual, how)
    context.applied(node, "all-reduce + add + RMSNorm" + (" + quantization" if quantizer else ""))
    for old, new in ((quantizer, results[-1:]), (node, results[0]), (add, total)):
        if old and not old._erased:
            rewriter.replace(old, new)
    rewriter.erase(summed)


def fuse_all_reduce(context: PassContext) -> None:
    """total = all_reduce(x) + residual; quantize(norm(total)) -> all_reduce_norm(x, residual)."""
    if context.has_kernel(all_reduce_norm):
        context.try_each(filter(is_all_reduce, context.rewriter.graph.nodes), _sum_with_norm)
