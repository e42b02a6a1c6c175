"""An indexer in two levels: one layer also ranks blocks of rows, and later ones pick only within its best blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.caches import Pages, locate
from ..formats.fp8 import cdiv
from .indexer import Context, Queries, index_scores, selection_fault, topk
from .op import SAMPLES, chunks, op
from .samples import Maker

SLACK = 0.01  # of a row's largest score, as for `indexer`


class Blocks(NamedTuple):
    """Runs of `size` rows. Either the best `count` are chosen, or the picks stay `within` these [tokens, n]."""

    size: int
    count: int = 0  # type: ignore[assignment]
    within: Tensor | None = None

    def rows(self, rows: slice | Tensor) -> "Blocks":
        return self if self.within is None else self._replace(within=self.within[rows])

    def peaks(self, scores: Tensor, last: Tensor) -> Tensor:
        """Each block's best visible score. That of the block which holds row `last` is infinite."""
        hidden = torch.arange(scores.shape[1], device=scores.device) > last[:, None]
        padded = F.pad(scores.masked_fill(hidden, -torch.inf), (0, -scores.shape[1] % self.size), value=-torch.inf)
        peaks = padded.unflatten(1, (-1, self.size)).amax(-1)
        is_newest = torch.arange(peaks.shape[1], device=scores.device) == last[:, None] // self.size
        return peaks.masked_fill(is_newest, torch.inf)

    def masked(self, scores: Tensor) -> Tensor:
        """The scores, with -inf outside the blocks that the picks must stay within."""
        if self.within is None:
            return scores
        blank = scores.new_zeros((len(scores), cdiv(scores.shape[1], self.size)), dtype=torch.bool)
        is_kept = blank.scatter(1, self.within.long(), True).repeat_interleave(self.size, 1)
        return scores.masked_fill(~is_kept[:, : scores.shape[1]], -torch.inf)


def _scores(queries: Queries, cache: Pages, context: Context) -> Tensor:
    keys = cache.read(locate(context.block_table, context.requests, None, cache.layout.page_size), torch.float32)
    return index_scores.formula(queries.rotated()[:, None], queries.weights[:, None], keys, queries.scale)[:, 0]


def _runs(queries: Queries, cache: Pages, context: Context) -> list[slice]:
    tokens, heads, width = queries.q.shape
    return list(chunks(tokens, context.block_table.shape[1] * cache.layout.page_size * (heads + width)))


def _shapes(queries: Queries, cache: Pages, context: Context, k: int, blocks: Blocks) -> tuple[Tensor, ...]:
    widths = (k, k, blocks.count) if blocks.count else (k, k)
    return tuple(queries.q.new_empty((queries.q.shape[0], width), dtype=torch.int32) for width in widths)


def _in_chunks(queries: Queries, cache: Pages, context: Context, k: int, blocks: Blocks) -> tuple[Tensor, ...]:
    results = _shapes(queries, cache, context, k, blocks)
    for rows in _runs(queries, cache, context):
        parts = block_indexer.formula(queries.rows(rows), cache, context.rows(rows), k, blocks.rows(rows))
        for result, part in zip(results, parts):
            result[rows] = part
    return results


def _choice_fault(chosen: Tensor, peaks: Tensor, margin: Tensor) -> str | None:
    if (chosen < 0).any() or (chosen >= peaks.shape[1]).any():
        return "a block is out of range"
    is_chosen = torch.zeros_like(peaks, dtype=torch.bool).scatter(1, chosen.long(), True)
    if (is_chosen.sum(1) < chosen.shape[1]).any():
        return "a block is repeated"
    worst, best_left = (
        peaks.masked_fill(~is_chosen, torch.inf).amin(1),
        peaks.masked_fill(is_chosen, -torch.inf).amax(1),
    )
    return "a better block was left out" if (best_left > worst + margin).any() else None


def _fault(got: Sequence[Tensor], args: Sequence[Any], rounding: str | None) -> str | None:
    queries, cache, context, _, blocks = args
    queries = queries.as_fp4() if rounding == "fp4" else queries.as_fp8() if rounding else queries
    for rows in _runs(queries, cache, context):
        (picks, slots, *chosen), where = (result[rows] for result in got), context.rows(rows)
        scores = _scores(queries.rows(rows), cache, where)
        is_visible = torch.arange(scores.shape[1], device=scores.device) <= where.positions[:, None]
        largest = scores.masked_fill(~is_visible, 0).abs().amax(1)
        masked = blocks.rows(rows).masked(scores).maximum(-2 * largest[:, None])  # finite, since it sets the slack
        found = selection_fault(picks, slots, masked, where, cache.layout.page_size, SLACK)
        if chosen and not found:
            found = _choice_fault(chosen[0], blocks.peaks(scores, where.positions), SLACK * largest)
        if found:
            return found
    return None


def _valid(queries: Queries, cache: Pages, context: Context, k: int, blocks: Blocks) -> tuple[Any, ...]:
    """The block table is made wide enough for the blocks."""
    count = blocks.count if blocks.within is None else blocks.within.shape[1]
    table = context.block_table
    table = table.repeat(1, cdiv(count * blocks.size, table.shape[1] * cache.layout.page_size))
    if blocks.within is not None:
        total = cdiv(table.shape[1] * cache.layout.page_size, blocks.size)
        blocks = blocks._replace(within=torch.randint_like(blocks.within, total))
    return queries, cache, context._replace(block_table=table), k, blocks


@op(shapes=_shapes, reference=_in_chunks, compare=_fault, valid=_valid)
def block_indexer(queries: Queries, cache: Pages, context: Context, k: int, blocks: Blocks) -> tuple[Tensor, ...]:
    """The two results of `indexer`, and with a `count` of blocks also the best of those, in any order.

    A token that sees too few blocks gets some that it does not see.
    """
    scores = _scores(queries, cache, context)
    selected = topk.formula(blocks.masked(scores), context, cache.layout.page_size, k)
    if not blocks.count:
        return selected
    return *selected, blocks.peaks(scores, context.positions).topk(blocks.count).indices.int()


def _sample(make: Maker, chooses: bool) -> tuple[Any, ...]:
    _, indexer_sample = SAMPLES["indexer"]
    *args, k = indexer_sample(make)
    size, count = 8, cdiv(k, 8) + 1
    within = torch.empty(make.tokens, count, dtype=torch.int32, device=make.device)
    return _valid(*args, k, Blocks(size, count) if chooses else Blocks(size, within=within))  # type: ignore[call-arg]


block_indexer.sample("indexer that ranks blocks")(lambda make: _sample(make, chooses=True))
block_indexer.sample("indexer within blocks")(lambda make: _sample(make, chooses=False))
