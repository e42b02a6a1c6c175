"""Attention over whole contexts, whose work must follow each one's length and not the block table's width."""

from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..formats.caches import Pages
from ..graph.nodes import arguments, require, value
from ..ops import dense
from ..ops.attention import Softmax, sparse_mla
from ..ops.indexer import Context
from ..ops.linear import absorb_query, project_values
from ..patterns.attention.causal import causal_attention
from ..patterns.attention.dense import causal_slots
from .context import PassContext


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


def _expand(context: PassContext, value_gemm: Node) -> None:
    rewriter, attention = context.rewriter, arguments(value_gemm)["latent"]
    if attention.target is not dense.dense_mla:
        return
    given = arguments(attention)
    query_gemm = given["q"]
    if query_gemm.target is not absorb_query or is_decode(value(value_gemm).shape[0]):
        return
    require(len(attention.users) == len(query_gemm.users) == 1, "the absorbed queries or results are used elsewhere")
    args = *query_gemm.args, given["visible"], given["scale"], arguments(value_gemm)["projection"].rows
    context.require_kernel(dense.expanded_mla, *args)
    rewriter.aliases.require_movable([query_gemm, attention], value_gemm)
    context.applied(attention, "long runs of tokens attend in the non-absorbed form")
    rewriter.replace(value_gemm, rewriter.emit(value_gemm, dense.expanded_mla, *args, origin=attention))


def expand_prefill(context: PassContext) -> None:
    """project_values(dense_mla(absorb_query(q))) -> expanded_mla(q), on more tokens than a decode step has."""
    if context.has_kernel(dense.expanded_mla):
        context.try_each(context.rewriter.calls(project_values), _expand)
