"""Latent attention over all of a request's tokens so far."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.caches import Pages, locate
from ..formats.fp8 import cdiv
from .attention import Selected, Softmax, sparse_mla
from .indexer import Context
from .linear import HeadRows, Projection, absorb_query, project_values
from .op import REFERENCE_BUDGET, SAMPLES, chunks, op
from .rows import Rotation
from .samples import Maker


class Visible(NamedTuple):
    """The rows of a cache that each token sees. The first `value_width` columns of a key are its value."""

    cache: Pages
    context: Context
    value_width: int
    softmax: Softmax | None = None

    def selected(self, rows: slice = slice(None), pages: int | None = None) -> Selected:
        """The same rows as a list for each of these tokens, as far as the first `pages` of a request."""
        table, requests, last = self.context.rows(rows)
        slots = locate(table[:, :pages], requests, None, self.cache.layout.page_size)
        slots = slots.masked_fill(torch.arange(slots.shape[1], device=slots.device) > last[:, None], -1)
        return Selected(self.cache, slots, self.value_width, softmax=self.softmax)


def _shapes(q: Tensor, visible: Visible, scale: float) -> Tensor:
    return q.new_empty((*q.shape[:2], visible.value_width))


def _in_chunks(q: Tensor, visible: Visible, scale: float) -> Tensor:
    out, (table, _, last), page_size = _shapes(q, visible, scale), visible.context, visible.cache.layout.page_size
    pages = table.shape[1]
    if len(q) and not (q.is_cuda and torch.cuda.is_current_stream_capturing()):  # a capture cannot read lengths back
        pages = min(pages, cdiv(max(int(last.max()), 0) + 1, page_size))
    for rows in chunks(len(q), pages * page_size, REFERENCE_BUDGET // 8):
        out[rows] = sparse_mla.reference(q[rows], visible.selected(rows, pages), scale)
    return out


@op(shapes=_shapes, reference=_in_chunks)
def dense_mla(q: Tensor, visible: Visible, scale: float) -> Tensor:
    """Causal attention of q [tokens, heads, width] over paged rows that all heads share. No rows gives zeros."""
    return sparse_mla.formula(q, visible.selected(), scale)


def _in_runs(q: Tensor, keys: HeadRows, tail: Tensor, rotation: Rotation | None, visible: Visible, *rest: Any) -> Any:
    """Most tokens follow one another, as in a prompt."""
    table, requests, positions = visible.context
    following = (300 + torch.arange(len(q), device=q.device)) % (table.shape[1] * visible.cache.layout.page_size)
    context = Context(table, requests, torch.cat([positions[:3], following[3:].to(positions.dtype)]))
    return q, keys, tail, rotation, visible._replace(context=context), *rest


@op(shapes=lambda q, *rest: Projection(rest[-1]).empty(q), valid=_in_runs)
def expanded_mla(
    q: Tensor, keys: HeadRows, tail: Tensor, rotation: Rotation | None, visible: Visible, scale: float, values: HeadRows
) -> Tensor:
    """`dense_mla` with the per-head GEMMs on both sides, which a kernel may apply to the cache's rows instead.

    That non-absorbed form has narrower heads, so it is cheaper where many tokens see the same rows.
    """
    mixed = dense_mla.reference(absorb_query.reference(q, keys, tail, rotation), visible, scale)
    return project_values.reference(mixed, Projection(values))


@dense_mla.sample("dense attention")
def _sample(make: Maker) -> tuple[Any, ...]:
    visible = Visible(make.latent_cache(), Context(*make.where), make.sizes.kv_lora_rank)
    return make.normal(make.tokens, make.sizes.num_attention_heads, visible.cache.layout.width), visible, 0.1


@expanded_mla.sample("expanded attention")
def _expanded(make: Maker) -> tuple[Any, ...]:
    q, keys, tail, rotation = SAMPLES["absorb"][1](make)
    values = keys._replace(start=keys.size, size=make.sizes.v_head_dim)
    return q, keys, tail, rotation, _sample(make)[1], (keys.size + tail.shape[-1]) ** -0.5, values
