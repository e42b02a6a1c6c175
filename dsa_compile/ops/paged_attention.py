"""Grouped-query attention over keys and values in paged caches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.caches import CacheLayout, Pages, locate
from .attention import Softmax
from .formula import IDENTITY
from .indexer import Context
from .op import REFERENCE_BUDGET, chunks, op
from .rows import Rotation, random_rotation
from .samples import Maker, fill


class HeadColumns(NamedTuple):
    """Where the heads lie in a cache's row: head g has `width` columns from `start + g * stride` on."""

    heads: int
    start: int
    stride: int
    width: int

    def of(self, rows: Tensor) -> Tensor:
        """[..., row width] -> [..., heads, width]."""
        span = rows.narrow(-1, self.start, (self.heads - 1) * self.stride + self.width)
        return span.unfold(-1, self.width, max(1, self.stride))


class Grouped(NamedTuple):
    """How queries meet the rows. Query head h uses key and value head `h // (query heads / key heads)`.

    `rotation` is RoPE on the queries. With a `window`, a token sees only so many positions, its own included.
    `empty` is the result of a token that sees no row: 0, or NaN as from a plain softmax.
    """

    keys: HeadColumns
    values: HeadColumns
    scale: float
    rotation: Rotation | None = None
    softmax: Softmax | None = None
    window: int | None = None
    empty: float = 0.0


def _shapes(q: Tensor, keys: Pages, values: Pages, seen: Context | Tensor, how: Grouped) -> Tensor:
    return q.new_empty((*q.shape[:2], how.values.width))


def _queries(q: Tensor, how: Grouped) -> Tensor:
    """[tokens, key heads, query heads of each, width], rotated, in the dtype of the sums."""
    rotated = how.rotation.apply(q).to(q.dtype) if how.rotation else q
    return rotated.to(torch.promote_types(q.dtype, torch.float32)).unflatten(1, (how.keys.heads, -1))


def _attend(q: Tensor, keys: Pages, values: Pages, slots: Tensor, hidden: Tensor, how: Grouped) -> Tensor:
    """`slots` is [tokens, rows], or [rows] for all tokens. `hidden` is [tokens, rows]."""
    rows = "tk" if slots.ndim == 2 else "k"
    key_rows = keys.read(slots, q.dtype)
    value_rows = key_rows if values.data is keys.data else values.read(slots, q.dtype)
    score_mod, sinks = how.softmax or (IDENTITY, None)
    scores = torch.einsum(f"tghc,{rows}gc->tghk", q, how.keys.of(key_rows)) * how.scale
    scores = score_mod.apply(scores)[0] if how.softmax else scores
    scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype).view(*q.shape[1:3], 1).expand(len(q), -1, -1, 1)], -1)
    shares = scores.softmax(-1)[..., : hidden.shape[1]]
    mixed = torch.einsum(f"tghk,{rows}gv->tghv", shares, how.values.of(value_rows))
    return mixed.flatten(1, 2).masked_fill(hidden.all(-1)[:, None, None], how.empty)


def _is_hidden(key_positions: Tensor, positions: Tensor, window: int | None) -> Tensor:
    age = positions[:, None] - key_positions
    return age < 0 if window is None else (age < 0) | (age >= window)


def _slots_of(seen: Context | Tensor, tokens: slice, page_size: int, window: int | None) -> Tensor:
    """A list of rows for each of these tokens, with -1 for none."""
    if isinstance(seen, Tensor):
        return seen[tokens]
    table, requests, positions = seen.rows(tokens)
    slots = locate(table, requests, None, page_size)
    return slots.masked_fill(_is_hidden(torch.arange(slots.shape[1], device=slots.device), positions, window), -1)


def _runs(context: Context) -> Iterator[tuple[slice, int, int, int]]:
    """Each run of tokens that follow one another in a request: its tokens, the request, its first and last position."""
    requests, positions, start = context.requests.tolist(), context.positions.tolist(), 0
    for end in range(1, len(requests) + 1):
        follows = end < len(requests) and requests[end] == requests[start] and positions[end] == positions[end - 1] + 1
        if not follows:
            yield slice(start, end), requests[start], positions[start], positions[end - 1]
            start = end


def _in_chunks(q: Tensor, keys: Pages, values: Pages, seen: Context | Tensor, how: Grouped) -> Tensor:
    """A run of tokens reads its context once, and no further than it reaches."""
    out, queries, page_size = _shapes(q, keys, values, seen, how), _queries(q, how), keys.layout.page_size
    listed = isinstance(seen, Tensor)
    if listed or (q.is_cuda and torch.cuda.is_current_stream_capturing()):  # a capture cannot read lengths back
        count = seen.shape[1] if isinstance(seen, Tensor) else seen.block_table.shape[1] * page_size
        for tokens in chunks(len(q), 2 * count * (keys.layout.width + values.layout.width + 2 * q.shape[1])):
            slots = _slots_of(seen, tokens, page_size, how.window)
            out[tokens] = _attend(queries[tokens], keys, values, slots, slots < 0, how)
        return out
    assert isinstance(seen, Context)
    for run, request, first, last in _runs(seen):
        start = max(0, first - how.window + 1) if how.window else 0
        end = min(last + 1, seen.block_table.shape[1] * page_size)
        key_positions = torch.arange(start, max(start, end), device=q.device)
        slots = seen.block_table[request, key_positions // page_size] * page_size + key_positions % page_size
        for tokens in chunks(run.stop - run.start, len(slots) * q.shape[1], REFERENCE_BUDGET // 4):
            hidden = _is_hidden(key_positions, seen.positions[run][tokens], how.window) | (slots < 0)
            out[run][tokens] = _attend(queries[run][tokens], keys, values, slots, hidden, how)
    return out


def _valid(q: Tensor, keys: Pages, values: Pages, seen: Context | Tensor, how: Grouped) -> tuple[Any, ...]:
    if isinstance(seen, Tensor):
        seen = torch.randint_like(seen, -1, min(len(keys.data), len(values.data)) * keys.layout.page_size)
    return q, keys, values, seen, how


@op(shapes=_shapes, reference=_in_chunks, valid=_valid)
def paged_attention(q: Tensor, keys: Pages, values: Pages, seen: Context | Tensor, how: Grouped) -> Tensor:
    """Softmax attention of q [tokens, heads, width]. `keys` and `values` may be one cache, and have one page size.

    Each token has `seen` its context so far, or the slots [tokens, k] that are not -1.
    """
    slots = _slots_of(seen, slice(None), keys.layout.page_size, how.window)
    return _attend(_queries(q, how), keys, values, slots, slots < 0, how).to(q.dtype)


@paged_attention.sample("grouped attention")
def _sample(make: Maker) -> tuple[Any, ...]:
    """The configs at hand have latent attention, so this borrows their numbers of heads and their values' width."""
    heads, width = make.sizes.num_attention_heads, make.sizes.v_head_dim
    key_heads = next(count for count in (8, 2, 1) if heads % (4 * count) == 0 or count == 1)
    layout = CacheLayout("fp8_plain" if make.fp8_cache else "plain", 2 * key_heads * width, make.page_size)
    shape, dtype = (make.where[0].numel(), make.page_size, layout.width), torch.uint8 if make.fp8_cache else make.dtype
    cache = Pages(torch.empty(shape, dtype=dtype, device=make.device), layout)
    fill(cache)
    keys, values = (HeadColumns(key_heads, start, 2 * width, width) for start in (0, width))
    how = Grouped(keys, values, width**-0.5, random_rotation(make, 0, False))
    return make.normal(make.tokens, heads, width), cache, cache, Context(*make.where), how
