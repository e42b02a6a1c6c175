"""An indexer that ranks blocks of rows, or picks within such blocks, as one op that never writes out all its scores."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..graph.nodes import Declined, arguments, name_of, require, same, value
from ..ops import block_indexer as ops
from ..ops.indexer import indexer
from ..ops.paged_scores import paged_index_scores
from ..patterns.attention.blocks import BEST_BLOCKS, BEST_WITHIN
from ..patterns.attention.indexer import CAUSAL_MASK
from ..patterns.engine.apply import after, substitute, with_final_cast
from ..patterns.engine.matcher import Search, first_match
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match, Template
from .context import PassContext


def _match_around(ranking: Node, template: Template) -> Match | None:
    searches = (Search(template, with_final_cast(root), ranking) for root in after(3)(ranking))
    return next((match for search in searches for match in search.matches()), None)


def _scorer(m: Match, ranking: Node) -> Node | None:
    """The call of `paged_index_scores` whose results, under a causal mask and no other, the match cuts into blocks."""
    scores = m["scores"]
    mask = first_match(CAUSAL_MASK, scores.node) if scores.node.op == "call_function" else None
    if not (mask and mask.in_order and mask["scores"].result_of(paged_index_scores)):
        return None
    scorer = mask["scores"].node
    is_causal = mask.scalars["fill"] == -math.inf and mask["last"].equals(_last_of(scorer))
    require(is_causal, "the rows past a token's own do not score -inf")
    in_order = isinstance(scores.shape[2], int) and scores.merged(1, 2).equals(Operand.of(scores.node))
    require(in_order, "the blocks are not runs of neighbouring rows")
    is_unread = not arguments(ranking)["sorted"] and len(ranking.users) == 1
    require(is_unread, "the order or the scores of the top-k are used: pass sorted=False")
    m.nodes |= {scorer, *mask.nodes}
    return scorer


def _last_of(scorer: Node) -> Operand:
    return Operand.of(arguments(scorer)["context"].positions)


def _pick_within(context: PassContext, ranking: Node) -> None:
    match = _match_around(ranking, BEST_WITHIN)
    scorer = _scorer(match, ranking) if match else None
    if match is None or scorer is None:
        return
    require(match["last"].equals(_last_of(scorer)), "the picks end at another row than the scores")

    def rewrite(m: Match) -> Tensor:
        blocks = ops.Blocks(int(m["scores"].shape[2]), within=m.tensor("blocks"))
        return ops.block_indexer(*m.tensor_of(scorer.args), int(m.scalars["k"]), blocks)[0]

    substitute(context.rewriter, match, rewrite, ranking)
    context.applied(ranking, "scores and top-k within given blocks")


def _is_block_of(newest: Operand, last: Operand, size: int) -> bool:
    """Whether `newest` is `last // size`."""
    node = newest.node
    given = arguments(node) if name_of(node) in ("floor_divide", "div") else {}
    divides = name_of(node) == "floor_divide" or given.get("rounding_mode") == "floor"
    if not (divides and newest.is_whole and isinstance(given["self"], Node) and given["other"] == size):
        return False
    dividend = Operand.of(given["self"])
    return dividend.merged(0, len(dividend.dims) - 1).equals(last)


def _what_is_scored(call: Node) -> tuple[Any, ...]:
    given = arguments(call)
    return given["queries"], given["cache"], given["context"]


def _scores_alike(a: Node, b: Node) -> bool:
    """Whether two ops' queries, caches and contexts are the same."""
    ours, theirs = (tree_leaves(_what_is_scored(node)) for node in (a, b))
    pairs = zip(ours, theirs, strict=True)
    return all(Operand.of(x).equals(Operand.of(y)) if isinstance(x, Node) else x == y for x, y in pairs)


def _rank_blocks(context: PassContext, ranking: Node) -> None:
    rewriter, match = context.rewriter, _match_around(ranking, BEST_BLOCKS)
    scorer = _scorer(match, ranking) if match else None
    if match is None or scorer is None:
        return
    blocks = ops.Blocks(int(match["scores"].shape[2]), int(match.scalars["count"]))
    require(_is_block_of(match["newest"], _last_of(scorer), blocks.size), "the pinned block is not the newest one")
    match.nodes.add(match["newest"].node)
    picker = next((node for node in rewriter.calls(indexer) if _scores_alike(node, scorer)), None)
    if picker is None or not same(value(match.root).shape[1:], (blocks.count,)):
        raise Declined("no rows are picked by the same scores")
    first = min(picker, scorer)
    rewriter.aliases.require_movable([picker, *match.nodes], first)
    args = *_what_is_scored(first), arguments(picker)["k"], blocks
    *selected, chosen = rewriter.emit(first, ops.block_indexer, *args, origin=picker)
    substitute(rewriter, match, lambda m: m.tensor_of(chosen), ranking)
    rewriter.replace(picker, selected)
    context.applied(ranking, "the best blocks, from the scores of the indexer's own top-k")


def block_indexer(context: PassContext) -> None:
    """topk(max of each block of scores) and topk(scores within such blocks) -> block_indexer(q, cache, blocks)."""
    if context.rewriter.calls(paged_index_scores):
        for rewrite in (_pick_within, _rank_blocks):
            context.try_each(context.rewriter.calls(torch.ops.aten.topk.default), rewrite)
