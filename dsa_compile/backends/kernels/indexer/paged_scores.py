"""The indexer's kernel for scores, with no top-k after it."""

from torch import Tensor

from ....formats.caches import Pages
from ....ops import paged_scores
from ....ops.indexer import Context, Queries
from ..common import dense_rows
from .scores import write_scores


def paged_index_scores(queries: Queries, cache: Pages, context: Context) -> Tensor:
    out = paged_scores.paged_index_scores.shapes(queries, cache, context).zero_()
    context = Context(dense_rows(context.block_table), context.requests.contiguous(), context.positions.contiguous())
    write_scores(queries, cache, context, 0, out)
    return out
