"""Passes that turn a formula, however it is spelled, into one semantic op."""

import functools
from typing import Any

import torch
from torch.fx import Node

from ..graph.nodes import along_rows, arguments, require, value, values
from ..graph.rewriter import restrided
from ..ops import rows
from ..ops.attention import sparse_mla as sparse_mla_op
from ..ops.experts import moe as moe_op
from ..ops.indexer import dense_topk, index_scores
from ..ops.storage import read_rows
from ..patterns.attention import indexer as indexer_patterns
from ..patterns.attention import latent
from ..patterns.attention.grouped import grouped, is_repeat
from ..patterns.attention.masked import MASKED_ATTENTION
from ..patterns.attention.paged import PAGED_ATTENTION
from ..patterns.attention.top_k import rankings_of
from ..patterns.diagnosis import near_misses
from ..patterns.engine.capture import FLOATS
from ..patterns.engine.concatenations import per_head, pieces, rotated
from ..patterns.engine.pattern import Match
from ..patterns.experts import routed
from ..patterns.experts import routing as routers
from ..patterns.experts.sorted_experts import SORTED_EXPERTS, raise_added_back
from ..patterns.rowwise import norms
from .context import Context

aten = torch.ops.aten


def rms_norm(context: Context) -> None:
    """x * rsqrt(mean(x ** 2) + eps) * weight -> norm(x)."""
    context.apply(norms.RMS_NORM, "RMSNorm")


def _widen(context: Context, cat: Node) -> None:
    """cat(x[:a], rope(x[a:b]), x[b:]) -> rope(x) on columns a to b."""
    parts = pieces(cat)
    turned = [part for part in parts if rotated(part)[1]]
    require(len(turned) == 1 and len(parts) > 1 and value(cat).is_contiguous(), "")
    inner, (source, rotation) = turned[0].node, rotated(turned[0])
    columns = [source if part is turned[0] else per_head(part, source) for part in parts]
    require(all(x and x.dtype == part.dtype == value(cat).dtype for x, part in zip(columns, parts)), "")
    whole: Any = functools.reduce(lambda left, right: left and left.beside(right), columns)  # type: ignore
    require(whole, "")
    assert rotation is not None
    wide = rotation._replace(start=rotation.start + sum(x.shape[-1] for x in parts[: parts.index(turned[0])]))
    context.rewriter.aliases.require_movable([inner], cat)
    tensors = context.rewriter.tensors

    def build() -> torch.Tensor:
        return rows.rope(whole.build(tensors), tensors(wide), value(cat).dtype).reshape(value(cat).shape)

    context.rewriter.replace(cat, context.rewriter.emit(cat, build, origin=inner))


def rope(context: Context) -> None:
    """A rotation of pairs, of halves or of complex numbers -> rope(x)."""
    context.apply(norms.ROPE, "RoPE")
    for cat in context.rewriter.calls(aten.cat.default):
        with context.attempt(cat):
            _widen(context, cat)


def routing(context: Context) -> None:
    """Scores, a bias, the best groups, the best experts, their normalised weights -> route(logits)."""
    context.apply(routers.GATHERED, "routing")
    context.apply(routers.TOP_VALUES, "routing")
    context.note_near_misses(near_misses.ROUTER, "a router")


def moe(context: Context) -> None:
    """sum over k of weight * down[e](activation(gate[e] x, up[e] x)) -> moe(x)."""
    context.apply(routed.EXPERTS, "routed experts")
    context.apply(SORTED_EXPERTS, "experts on rows sorted for grouped GEMMs")
    for total in context.rewriter.calls(aten.scatter_add.default, aten.index_add.default):
        with context.attempt(total):
            raise_added_back(context.rewriter, total)
            context.applied(total, "experts on rows sorted for grouped GEMMs")
    context.note_near_misses(near_misses.EXPERTS, "routed experts")


def shared_expert(context: Context) -> None:
    """moe(x) + mlp(x) -> moe(x) with a shared expert, if the same kernel still serves."""

    def accept(match: Match, args: tuple[Any, ...]) -> None:
        before, after = context.launch(match["routed"].node), context.chooser.choose(moe_op, args, strict=False)
        reason = dict(after.rejected).get(before.provider)
        require(before.provider == after.provider, f"{before.provider} would not take it: {reason}")

    context.apply(routed.fold_shared(accept), "shared expert folded into the experts' kernels")


def sparse_mla(context: Context) -> None:
    """softmax(q . rows[picks]) . rows[picks] -> sparse_mla(q, rows, picks)."""
    context.apply(MASKED_ATTENTION, "dense attention under a top-k mask, as attention over the picked rows")
    context.apply(latent.SPARSE_MLA, "attention over selected rows")
    context.note_near_misses(near_misses.ATTENTION, "attention over selected rows")


def grouped_attention(context: Context) -> None:
    """Attention of grouped heads on rows of a paged cache -> paged_attention(q, keys, values).

    attention(q, repeat(k), repeat(v)) -> sparse_mla with a token for each group of heads, on few queries.
    """
    context.apply(PAGED_ATTENTION, "attention of grouped heads on the paged cache")
    for node in [node for node in context.settled if node._erased]:
        context.made_up_for("sparse_mla", node)

    def accept(*args: Any) -> None:
        require(context.chooser.objection(sparse_mla_op, values(args)) is None, "")

    if context.chooser.chain(sparse_mla_op.name) and any(map(is_repeat, context.rewriter.graph.nodes)):
        context.apply(grouped(accept), "each group of heads reads its keys and values where they lie")


def indexer(context: Context) -> None:
    """topk(sum over heads of weight * relu(q . key)) -> indexer(q, cache), or index_scores(q, keys) under the top-k."""
    if context.rewriter.calls(read_rows):
        context.apply(indexer_patterns.PAGED, "scores and top-k on the paged cache")
    context.apply(indexer_patterns.SCORES, "scores on contiguous keys")


def _raise_top_k(context: Context, node: Node) -> None:
    scores, k, _, largest, in_order = arguments(node).values()
    require(largest and along_rows(node) and value(scores).dtype in FLOATS, "")
    any_order = not in_order or node in context.unordered
    require(any_order, "the picks make more than a mask, so their order counts: pass sorted=False")
    require(isinstance(k, int) and k > 0, "k is dynamic or zero")

    def build(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        flat = x.float().reshape(-1, x.shape[-1])
        context.require_kernel(dense_topk, flat, k)
        picks = dense_topk(flat, k).long().reshape(*x.shape[:-1], k)
        return tuple(map(restrided, (x.gather(-1, picks), picks), value(node)))

    context.rewriter.rebuild(node, build, scores)
    context.applied(node, "top-k of an indexer's scores, in any order")


def top_k(context: Context) -> None:
    """topk(mask(index_scores(q, keys))) -> dense_topk, with a kernel."""
    for scores in context.rewriter.calls(index_scores) if context.chooser.chain(dense_topk.name) else ():
        for node in rankings_of(scores):
            with context.attempt(node):
                _raise_top_k(context, node)
