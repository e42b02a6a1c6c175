"""Attention over whole contexts, whose work must follow each one's length, and the non-absorbed form for prefill."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..formats.caches import Pages, parse_layout
from ..graph.nodes import arguments, call_of, require, same, value, values
from ..ops import dense
from ..ops.attention import Selected, Softmax, sparse_mla
from ..ops.expanded_sparse import Picked, expanded_sparse_mla
from ..ops.indexer import Context
from ..ops.linear import absorb_query, project_values
from ..ops.op import Op
from ..ops.storage import locate, locate_groups, rows_of_groups
from ..patterns.attention.causal import causal_attention
from ..patterns.attention.dense import causal_slots
from ..patterns.engine.operand import Operand
from .context import PassContext

EXPANDED_FORMS: dict[Any, Op] = {dense.dense_mla: dense.expanded_mla, sparse_mla: expanded_sparse_mla}


def _read_block_table(context: PassContext, node: Node) -> None:
    rewriter, given = context.rewriter, arguments(node)
    selected = given["selected"]
    match = causal_slots(selected.slots, selected.cache.layout.page_size)
    if match is None:
        return
    require(selected.tail is None and selected.bias is None, "dense attention takes one cache and no bias")
    rewriter.aliases.require_movable(match.nodes, node)
    located = arguments(match["slots"].node)

    def build(q: Tensor, cache: Pages, softmax: Softmax | None, block_table: Tensor, requests: Tensor) -> Tensor:
        seen = Context(block_table, requests, match["last"].build(rewriter.tensors))
        return dense.dense_mla(q, dense.Visible(cache, seen, selected.value_width, softmax), given["scale"])

    context.applied(node, "attention over each token's whole context")
    rewriter.rebuild(
        node, build, given["q"], selected.cache, selected.softmax, located["block_table"], located["requests"]
    )


def dense_mla(context: PassContext) -> None:
    """sparse_mla(q, every slot up to the token's position) -> dense_mla(q, block table, positions).

    With a kernel, so is attention against all the rows of a cache, under a causal mask.
    """
    context.try_each(context.rewriter.calls(sparse_mla), _read_block_table)
    if context.has_kernel(dense.dense_mla):
        context.apply(causal_attention(context.require_kernel), "causal attention over all the rows of a cache")
        context.made_up_for_matches("sparse_mla")


def _picked(context: PassContext, selected: Selected) -> tuple[Picked, Node]:
    """The same rows by their positions in each token's request, and the node that locates them."""
    is_usual = selected.tail is None and selected.bias is None and selected.softmax is None
    require(is_usual, "masked attention takes one cache and the usual softmax")
    slots = Operand.of(selected.slots)
    is_located = call_of(slots.node).target in (locate, locate_groups) and slots.is_whole
    require(is_located and same(slots.shape, value(slots.node).shape), "the rows are not looked up in a block table")
    given = arguments(slots.node)
    if slots.node.target is locate_groups:
        groups = given["picks"], given["newest"], given["size"]
        given["positions"] = context.rewriter.emit(slots.node, rows_of_groups, *groups)
    require(given["positions"] is not None, "the rows are not picked by their positions")
    require(parse_layout(given["layout"]).page_size == selected.cache.layout.page_size, "the page sizes differ")
    where = given["block_table"], given["requests"], given["positions"]
    return Picked(selected.cache, *where, selected.slots, selected.value_width), slots.node


def _expand(context: PassContext, value_gemm: Node) -> None:
    rewriter, attention = context.rewriter, arguments(value_gemm)["latent"]
    expanded = EXPANDED_FORMS.get(attention.target)
    if expanded is None or not context.has_kernel(expanded):
        return
    given = arguments(attention)
    query_gemm = given["q"]
    if query_gemm.target is not absorb_query or is_decode(value(value_gemm).shape[0]):
        return
    require(len(attention.users) == len(query_gemm.users) == 1, "the absorbed queries or results are used elsewhere")
    moved = [query_gemm, attention]
    if attention.target is sparse_mla:
        rows, locating = _picked(context, given["selected"])
        moved.append(locating)
    else:
        rows = given["visible"]
    args = *query_gemm.args, rows, given["scale"], arguments(value_gemm)["projection"].rows
    context.require_kernel(expanded, *args)
    if attention.target is sparse_mla:
        chosen = context.chooser.choose(sparse_mla, values(attention.args), strict=False).provider
        own = context.chooser.choose(expanded, values(args), strict=False).provider
        require(chosen == own, f"sparse_mla is to run on {chosen}, and {expanded.name} on {own}")
    rewriter.aliases.require_movable(moved, value_gemm)
    context.applied(attention, "long runs of tokens attend in the non-absorbed form")
    rewriter.replace(value_gemm, rewriter.emit(value_gemm, expanded, *args, origin=attention))


def expand_prefill(context: PassContext) -> None:
    """project_values(dense_mla(absorb_query(q))) -> expanded_mla(q), on more tokens than a decode step has.

    Likewise `sparse_mla` on located picks becomes `expanded_sparse_mla`.
    """
    context.try_each(context.rewriter.calls(project_values), _expand)
