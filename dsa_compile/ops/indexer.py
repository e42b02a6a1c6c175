"""The lightning indexer: score every earlier token, keep the best."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.caches import Pages, locate
from ..formats.fp8 import quantize_vectors
from .op import chunks, op
from .rows import Rotation


class Context(NamedTuple):
    """Each token sees positions 0 to `positions[t]` of request `requests[t]`."""

    block_table: Tensor
    requests: Tensor
    positions: Tensor

    def rows(self, rows: slice) -> "Context":
        return Context(self.block_table, self.requests[rows], self.positions[rows])


class Queries(NamedTuple):
    """`q` is [tokens, heads, width] before its `rotation`; head h counts `weights[t, h] * scale`."""

    q: Tensor
    weights: Tensor
    scale: float
    rotation: Rotation | None = None

    def rows(self, rows: slice) -> "Queries":
        rotation = self.rotation and self.rotation._replace(cos=self.rotation.cos[rows], sin=self.rotation.sin[rows])
        return Queries(self.q[rows], self.weights[rows], self.scale, rotation)

    def rotated(self) -> Tensor:
        return self.rotation.apply(self.q).to(self.q.dtype) if self.rotation else self.q

    def as_fp8(self) -> "Queries":
        """The values that a kernel computes with when its contract quantizes them."""
        codes, scales = quantize_vectors(self.rotated())
        return Queries(codes.float() * scales, self.weights, self.scale)


def _scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    return torch.einsum("ths,th->ts", torch.einsum("thd,sd->ths", q.float(), keys.float()).relu(), weights.float())


def _scores_in_chunks(q: Tensor, weights: Tensor, keys: Tensor, scale: float) -> Tensor:
    out = q.new_empty((*q.shape[:2], keys.shape[1]), dtype=torch.float32)
    for b in range(q.shape[0]):
        for rows in chunks(q.shape[1], q.shape[2] * keys.shape[1]):
            out[b, rows] = _scores(q[b, rows], weights[b, rows], keys[b]) * scale
    return out


@op(
    shapes=lambda q, weights, keys, scale: q.new_empty((*q.shape[:2], keys.shape[1]), dtype=torch.float32),
    reference=_scores_in_chunks,
)
def index_scores(q: Tensor, weights: Tensor, keys: Tensor, scale: float) -> Tensor:
    """Scores [batch, tokens, keys] of q [batch, tokens, heads, width] against contiguous keys [batch, keys, width]."""
    per_head = torch.einsum("bthd,bsd->bths", q.float(), keys.float()).relu()
    return torch.einsum("bths,bth->bts", per_head, weights.float()) * scale


def _selection_shapes(like: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = like.shape[0], k
    return like.new_empty(shape, dtype=torch.int32), like.new_empty(shape, dtype=torch.int32)


@op(shapes=lambda scores, context, page_size, k: _selection_shapes(scores, k))
def topk(scores: Tensor, context: Context, page_size: int, k: int) -> tuple[Tensor, Tensor]:
    """Positions and slots [tokens, k] of each row's best visible scores, in any order, with -1 for unused entries."""
    last = context.positions[:, None]
    hidden = torch.arange(scores.shape[1], device=scores.device) > last
    # A visible -inf must outrank a hidden one, or a short row would lose one of its tokens.
    ranked = scores.clamp_min(torch.finfo(scores.dtype).min).masked_fill(hidden, -torch.inf)
    best = ranked.topk(min(k, scores.shape[1])).indices
    best = torch.nn.functional.pad(best.masked_fill(best > last, -1), (0, k - best.shape[1]), value=-1).int()
    return best, locate(context.block_table, context.requests, best, page_size)


Select = Callable[[Tensor, Context, int, int], tuple[Tensor, Tensor]]


def _indexer_in_chunks(queries: Queries, cache: Pages, context: Context, k: int) -> tuple[Tensor, Tensor]:
    q, page_size = queries.rotated(), cache.layout.page_size
    positions, slots = _selection_shapes(q, k)
    length = context.block_table.shape[1] * page_size

    def select(rows: slice | Tensor, scores: Tensor) -> None:
        part = Context(context.block_table, context.requests[rows], context.positions[rows])
        positions[rows], slots[rows] = topk.formula(scores * queries.scale, part, page_size, k)

    if q.is_cuda and torch.cuda.is_current_stream_capturing():  # no reading the requests back: gather for each token
        for rows in chunks(q.shape[0], length * (q.shape[1] + q.shape[2])):
            keys = cache.read(locate(context.block_table, context.requests[rows], None, page_size), torch.float32)
            select(rows, index_scores.formula(q[rows, None], queries.weights[rows, None], keys, 1.0)[:, 0])
        return positions, slots
    for request in context.requests.unique():
        members = (context.requests == request).nonzero()[:, 0]
        seen = max(1, int(context.positions[members].max()) + 1)
        keys = cache.read(locate(context.block_table, request[None], None, page_size)[0, :seen], torch.float32)
        for rows in chunks(len(members), seen * q.shape[1]):
            select(members[rows], _scores(q[members[rows]], queries.weights[members[rows]], keys))
    return positions, slots


@op(shapes=lambda queries, cache, context, k: _selection_shapes(queries.q, k), reference=_indexer_in_chunks)
def indexer(queries: Queries, cache: Pages, context: Context, k: int) -> tuple[Tensor, Tensor]:
    """Scores against a paged cache, then `topk`."""
    page_size = cache.layout.page_size
    keys = cache.read(locate(context.block_table, context.requests, None, page_size), torch.float32)
    scores = index_scores.formula(queries.rotated()[:, None], queries.weights[:, None], keys, queries.scale)
    return topk.formula(scores[:, 0], context, page_size, k)
