"""Rewrites that turn a formula, however it is spelled, into one semantic op."""

import functools
from typing import Any

import torch
from torch.fx import Node

from ..graph.nodes import NoKernel, along_rows, arguments, require, value, values
from ..graph.rewriter import restrided
from ..ops import rows
from ..ops.attention import sparse_mla as sparse_mla_op
from ..ops.experts import moe as moe_op
from ..ops.indexer import dense_topk, index_scores
from ..ops.paged_scores import paged_index_scores
from ..ops.storage import read_rows
from ..patterns.attention import indexer as indexer_patterns
from ..patterns.attention import latent
from ..patterns.attention.grouped import grouped, is_repeat
from ..patterns.attention.masked import MASKED_ATTENTION, expanded_attention
from ..patterns.attention.paged import PAGED_ATTENTION
from ..patterns.attention.top_k import rankings_of
from ..patterns.diagnosis import near_misses
from ..patterns.engine.capture import FLOATS
from ..patterns.engine.concatenations import concatenated_parts, per_head, rotated
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match
from ..patterns.experts import routed
from ..patterns.experts import routing as routers
from ..patterns.experts.sorted_experts import SORTED_EXPERTS, raise_added_back
from ..patterns.rowwise import norms
from .context import PassContext

aten = torch.ops.aten


def rms_norm(context: PassContext) -> None:
    """x * rsqrt(mean(x ** 2) + eps) * weight -> norm(x)."""
    context.apply(norms.RMS_NORM, "RMSNorm")


def _widen(context: PassContext, cat: Node) -> None:
    """cat(x[:a], rope(x[a:b]), x[b:]) -> rope(x) on columns a to b."""
    parts = concatenated_parts(cat)
    turned = [part for part in parts if rotated(part)[1]]
    if len(turned) != 1 or len(parts) == 1 or not value(cat).is_contiguous():
        return
    inner, (source, rotation) = turned[0].node, rotated(turned[0])
    windows = [source if part is turned[0] else per_head(part, source) for part in parts]
    columns = [x for x, part in zip(windows, parts) if x and x.dtype == part.dtype == value(cat).dtype]
    whole = Operand.side_by_side(columns) if len(columns) == len(parts) else None
    if whole is None or rotation is None:
        return
    wide = rotation._replace(start=rotation.start + sum(x.shape[-1] for x in parts[: parts.index(turned[0])]))
    context.rewriter.aliases.require_movable([inner], cat)
    tensors = context.rewriter.tensors

    def build() -> torch.Tensor:
        return rows.rope(whole.build(tensors), tensors(wide), value(cat).dtype).reshape(value(cat).shape)

    context.rewriter.replace(cat, context.rewriter.emit(cat, build, origin=inner))


def rope(context: PassContext) -> None:
    """A rotation of pairs, of halves or of complex numbers -> rope(x)."""
    context.apply(norms.ROPE, "RoPE")
    context.try_each(context.rewriter.calls(aten.cat.default), _widen)


def routing(context: PassContext) -> None:
    """Scores, a bias, the best groups, the best experts, their normalised weights -> route(logits)."""
    context.apply(routers.GATHERED, "routing")
    context.apply(routers.TOP_VALUES, "routing")
    context.apply(routers.BY_TABLE, "routing by a table")
    context.note_near_misses(near_misses.ROUTER, "a router")


def _raise_added_back(context: PassContext, total: Node) -> None:
    if raise_added_back(context.rewriter, total):
        context.applied(total, "experts on rows sorted for grouped GEMMs")


def moe(context: PassContext) -> None:
    """sum over k of weight * down[e](activation(gate[e] x, up[e] x)) -> moe(x)."""
    context.apply(routed.EXPERTS, "routed experts")
    context.apply(SORTED_EXPERTS, "experts on rows sorted for grouped GEMMs")
    context.try_each(context.rewriter.calls(aten.scatter_add.default, aten.index_add.default), _raise_added_back)
    context.note_near_misses(near_misses.EXPERTS, "routed experts")


def shared_expert(context: PassContext) -> None:
    """moe(x) + mlp(x) -> moe(x) with a shared expert, if the same kernel still serves."""

    def accept(match: Match, args: tuple[Any, ...]) -> None:
        before, after = context.launch(match["routed"].node), context.chooser.choose(moe_op, args, strict=False)
        reason = dict(after.rejected).get(before.provider)
        require(before.provider == after.provider, f"{before.provider} would not take it: {reason}")

    context.apply(routed.fold_shared(accept), "shared expert folded into the experts' kernels")


def sparse_mla(context: PassContext) -> None:
    """softmax(q . rows[picks]) . rows[picks] -> sparse_mla(q, rows, picks).

    With a kernel, so is attention of few queries over all the rows, if its keys and values are expanded from them.
    """
    context.apply(MASKED_ATTENTION, "dense attention under a top-k mask, as attention over the picked rows")
    context.apply(latent.SPARSE_MLA, "attention over selected rows")
    if context.has_kernel(sparse_mla_op):
        accept = functools.partial(context.require_kernel, sparse_mla_op)
        context.apply(expanded_attention(accept), "attention on the latent cache, without expanding keys and values")
    context.note_near_misses(near_misses.ATTENTION, "attention over selected rows")


def grouped_attention(context: PassContext) -> None:
    """Attention of grouped heads on rows of a paged cache -> paged_attention(q, keys, values).

    attention(q, repeat(k), repeat(v)) -> sparse_mla with a token for each group of heads, on few queries.
    """
    context.apply(PAGED_ATTENTION, "attention of grouped heads on the paged cache")
    context.made_up_for_matches("sparse_mla")

    def accept(*args: Any) -> None:
        if objection := context.chooser.objection(sparse_mla_op, values(args)):
            raise NoKernel(objection)  # Inductor's attention is a fair choice here

    if context.has_kernel(sparse_mla_op) and any(map(is_repeat, context.rewriter.graph.nodes)):
        context.apply(grouped(accept), "each group of heads reads its keys and values where they lie")


def indexer(context: PassContext) -> None:
    """topk(sum over heads of weight * relu(q . key)) -> indexer(q, cache), or index_scores(q, keys) under the top-k."""
    if context.rewriter.calls(read_rows):
        context.apply(indexer_patterns.PAGED, "scores and top-k on the paged cache")
    context.apply(indexer_patterns.SCORES, "the scores, with the mask and the top-k as they are written")


def _raise_top_k(context: PassContext, node: Node) -> None:
    given = arguments(node)
    scores, k = given["self"], given["k"]
    if not (given["largest"] and along_rows(node) and value(scores).dtype in FLOATS):
        return
    any_order = not given["sorted"] or node in context.unordered
    require(any_order, "the picks make more than a mask, so their order counts: pass sorted=False")
    require(isinstance(k, int) and k > 0, "k is dynamic or zero")

    def build(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        flat = x.float().reshape(-1, x.shape[-1])
        context.require_kernel(dense_topk, flat, k)
        picks = dense_topk(flat, k).long().reshape(*x.shape[:-1], k)
        return tuple(map(restrided, (x.gather(-1, picks), picks), value(node)))

    context.rewriter.rebuild(node, build, scores)
    context.applied(node, "top-k of an indexer's scores, in any order")


def top_k(context: PassContext) -> None:
    """topk(mask(index_scores(q, keys))) -> dense_topk, with a kernel."""
    if context.has_kernel(dense_topk):
        for scores in context.rewriter.calls(index_scores, paged_index_scores):
            context.try_each(rankings_of(scores), _raise_top_k)
