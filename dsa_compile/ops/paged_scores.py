"""An indexer's scores on a paged cache, for a model that ranks them in a way of its own."""

from typing import Any

import torch
from torch import Tensor

from ..formats.caches import Pages, locate
from .indexer import Context, Queries, index_scores
from .op import SAMPLES, chunks, op
from .samples import Maker


def _shapes(queries: Queries, cache: Pages, context: Context) -> Tensor:
    length = context.block_table.shape[1] * cache.layout.page_size
    return queries.q.new_empty((queries.q.shape[0], length), dtype=torch.float32)


def _in_chunks(queries: Queries, cache: Pages, context: Context) -> Tensor:
    out, (_, heads, width) = _shapes(queries, cache, context), queries.q.shape
    for rows in chunks(len(out), out.shape[1] * (heads + width)):
        out[rows] = paged_index_scores.formula(queries.rows(rows), cache, context.rows(rows))
    return out


@op(shapes=_shapes, reference=_in_chunks)
def paged_index_scores(queries: Queries, cache: Pages, context: Context) -> Tensor:
    """Float32 scores [tokens, all the positions that the block table spans]. Past a token's own they are 0."""
    keys = cache.read(locate(context.block_table, context.requests, None, cache.layout.page_size), torch.float32)
    scores = index_scores.formula(queries.rotated()[:, None], queries.weights[:, None], keys, queries.scale)[:, 0]
    return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) > context.positions[:, None], 0)


@paged_index_scores.sample("paged scores")
def _sample(make: Maker) -> tuple[Any, ...]:
    _, indexer_sample = SAMPLES["indexer"]
    queries, cache, context, _ = indexer_sample(make)
    return queries, cache, context
