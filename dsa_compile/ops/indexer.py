"""The lightning indexer: score every earlier token, keep the best."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import fp4
from ..formats.caches import Pages, locate
from ..formats.fp8 import quantize_vectors
from .op import chunks, op
from .rows import Rotation, random_rotation
from .samples import Maker


class Context(NamedTuple):
    """Each token sees positions 0 to `positions[t]` of request `requests[t]`."""

    block_table: Tensor
    requests: Tensor
    positions: Tensor

    def rows(self, rows: slice | Tensor) -> "Context":
        return Context(self.block_table, self.requests[rows], self.positions[rows])


class Queries(NamedTuple):
    """`q` is [tokens, heads, width] before its `rotation`; head h counts `weights[t, h] * scale`."""

    q: Tensor
    weights: Tensor
    scale: float
    rotation: Rotation | None = None

    def rows(self, rows: slice | Tensor) -> "Queries":
        rotation = self.rotation and self.rotation._replace(cos=self.rotation.cos[rows], sin=self.rotation.sin[rows])
        return Queries(self.q[rows], self.weights[rows], self.scale, rotation)

    def rotated(self) -> Tensor:
        return self.rotation.apply(self.q).to(self.q.dtype) if self.rotation else self.q

    def as_fp8(self) -> "Queries":
        """The values that a kernel computes with when its contract quantizes them."""
        codes, scales = quantize_vectors(self.rotated())
        return Queries(codes.float() * scales, self.weights, self.scale)

    def as_fp4(self) -> "Queries":
        return Queries(fp4.decode_vectors(*fp4.quantize_vectors(self.rotated())), self.weights, self.scale)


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


def selection_fault(
    picks: Tensor, slots: Tensor, scores: Tensor, where: Context, page_size: int, slack: float
) -> str | None:
    """What is wrong with a top-k of `scores`. A pick may lie `slack` times the row's largest score below the cut."""
    visible = torch.arange(scores.shape[1], device=scores.device) <= where.positions[:, None]
    if (picks > where.positions[:, None]).any() or (picks < -1).any():
        return "a pick is out of range"
    counts = torch.zeros_like(scores, dtype=torch.int32).scatter_add(1, picks.clamp_min(0).long(), (picks >= 0).int())
    if (counts > 1).any() or not counts.sum(1).equal(visible.sum(1).clamp_max(picks.shape[1])):
        return "picks are missing or repeated"
    if not slots.equal(locate(where.block_table, where.requests, picks, page_size)):
        return "the slots are not those of the picks"
    worst = scores.masked_fill(counts == 0, torch.inf).amin(1)
    best_left = scores.masked_fill((counts > 0) | ~visible, -torch.inf).amax(1)
    margin = slack * scores.masked_fill(~visible, 0).abs().amax(1) if slack else 0
    return "a better score was left out" if (best_left > worst + margin).any() else None


def _scores_for_the_table(scores: Tensor, context: Context, page_size: int, k: int) -> tuple[Any, ...]:
    return scores.new_empty(len(scores), context.block_table.shape[1] * page_size).normal_(), context, page_size, k


@op(
    shapes=lambda scores, context, page_size, k: _selection_shapes(scores, k),
    compare=lambda got, args, rounding: selection_fault(got[0], got[1], args[0], args[1], args[2], slack=0),
    valid=_scores_for_the_table,
)
def topk(scores: Tensor, context: Context, page_size: int, k: int) -> tuple[Tensor, Tensor]:
    """Positions and slots [tokens, k] of each row's best visible scores, in any order, with -1 for unused entries."""
    last = context.positions[:, None]
    hidden = torch.arange(scores.shape[1], device=scores.device) > last
    # A visible -inf must outrank a hidden one, or a short row would lose one of its tokens.
    ranked = scores.clamp_min(torch.finfo(scores.dtype).min).masked_fill(hidden, -torch.inf)
    best = ranked.topk(min(k, scores.shape[1])).indices
    best = torch.nn.functional.pad(best.masked_fill(best > last, -1), (0, k - best.shape[1]), value=-1).int()
    return best, locate(context.block_table, context.requests, best, page_size)


def _dense_fault(picks: Tensor, args: Sequence[Any], rounding: str | None) -> str | None:
    """Every row is all of one page, so a pick is its own slot."""
    (tokens, length), zeros = args[0].shape, picks.new_zeros
    whole = Context(zeros(1, 1), zeros(tokens), zeros(tokens) + length - 1)
    return selection_fault(picks, picks, args[0], whole, length, slack=0)


@op(shapes=lambda scores, k: _selection_shapes(scores, k)[0], compare=_dense_fault)
def dense_topk(scores: Tensor, k: int) -> Tensor:
    """The columns [tokens, k] of each row's best scores, in any order."""
    return scores.topk(k, sorted=False).indices.int()


def scores_for(queries: Queries, cache: Pages, context: Context, k: int, *_: Any) -> tuple[Any, ...]:
    """The arguments of the `topk` inside an `indexer`, with scores that have a shape and no memory."""
    shape = queries.q.shape[0], context.block_table.shape[1] * cache.layout.page_size
    return queries.q.new_empty((), dtype=torch.float32).expand(shape), context, cache.layout.page_size, k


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


def _indexer_fault(got: Sequence[Tensor], args: Sequence[Any], rounding: str | None) -> str | None:
    queries, cache, where, _ = args
    queries = queries.as_fp4() if rounding == "fp4" else queries.as_fp8() if rounding else queries
    q, page_size = queries.rotated(), cache.layout.page_size
    for request in where.requests.unique():
        keys = cache.read(locate(where.block_table, request[None], None, page_size), torch.float32)
        members = (where.requests == request).nonzero()[:, 0]
        for rows in (members[part] for part in chunks(len(members), 8 * keys.shape[1])):
            scores = index_scores.reference(q[None, rows], queries.weights[None, rows], keys, queries.scale)[0]
            if found := selection_fault(got[0][rows], got[1][rows], scores, where.rows(rows), page_size, 0.01):
                return found
    return None


@op(
    shapes=lambda queries, *rest: _selection_shapes(queries.q, rest[-1]),
    reference=_indexer_in_chunks,
    compare=_indexer_fault,
)
def indexer(queries: Queries, cache: Pages, context: Context, k: int) -> tuple[Tensor, Tensor]:
    """Scores against a paged cache, then `topk`."""
    page_size = cache.layout.page_size
    keys = cache.read(locate(context.block_table, context.requests, None, page_size), torch.float32)
    scores = index_scores.formula(queries.rotated()[:, None], queries.weights[:, None], keys, queries.scale)
    return topk.formula(scores[:, 0], context, page_size, k)


def _random_queries(make: Maker) -> Queries:
    s, heads = make.sizes, (make.tokens, make.sizes.index_n_heads)
    rotation = random_rotation(make, 0, s.indexer_rope_interleave)
    return Queries(make.normal(*heads, s.index_head_dim), make.normal(*heads), 0.01, rotation)


@indexer.sample("indexer")
def _paged_sample(make: Maker) -> tuple[Any, ...]:
    return _random_queries(make), make.key_cache(), Context(*make.where), make.sizes.index_topk


@index_scores.sample("dense scores")
def _dense_sample(make: Maker) -> tuple[Any, ...]:
    q, weights, scale, _ = _random_queries(make)
    return q[None], weights[None], make.normal(1, make.context, q.shape[-1]), scale


@topk.sample("top-k")
def random_selection(make: Maker) -> tuple[Any, ...]:
    scores = make.normal(make.tokens, make.where[0].shape[1] * make.page_size, dtype=torch.float32)
    return scores, Context(*make.where), make.page_size, make.sizes.index_topk


@dense_topk.sample("dense top-k")
def _dense_selection(make: Maker) -> tuple[Any, ...]:
    return make.normal(make.tokens, make.context, dtype=torch.float32), min(make.sizes.index_topk, make.context)
