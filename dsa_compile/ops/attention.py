"""Attention over the rows that each token selected."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.caches import Pages
from .formula import Formula
from .indexer import random_selection, topk
from .op import chunks, op
from .samples import Maker


class Softmax(NamedTuple):
    """`score_mod` changes each scaled score. `sinks` are logits that take part and bring no value.

    They are [heads], or [tokens, heads] where a token stands for a group of heads, whose keys have a `tail`.
    """

    score_mod: Formula
    sinks: Tensor | None = None


class Selected(NamedTuple):
    """Rows `slots` [tokens, k] of a cache, -1 for none. The first `value_width` columns of a key are its value.

    `tail` is a second cache that holds the rest of each key. `bias` [tokens, k] is added to the scaled scores, in
    float32. `bias_peak` [tokens] is its largest value on a token's rows. That changes no result: a kernel subtracts it
    afterwards, so that its running maximum stays small under a bias like -1e9.
    """

    cache: Pages
    slots: Tensor
    value_width: int
    tail: Pages | None = None
    bias: Tensor | None = None
    softmax: Softmax | None = None
    bias_peak: Tensor | None = None


def _attend(q: Tensor, selected: Selected, scale: float, rows: slice) -> Tensor:
    slots, dtype = selected.slots[rows], torch.promote_types(q.dtype, torch.float32)
    keys = torch.cat([cache.read(slots, dtype) for cache in (selected.cache, selected.tail) if cache], -1)
    scores = torch.einsum("thc,tkc->thk", q[rows].to(dtype), keys) * scale
    score_mod, sinks = selected.softmax or (None, None)
    scores = score_mod.apply(scores)[0] if score_mod else scores
    if selected.bias is not None:
        scores = scores + selected.bias[rows, None]
    scores = scores.masked_fill(slots[:, None] < 0, -torch.inf)
    logits = scores if sinks is None else torch.cat([scores, sinks.to(dtype).expand(q.shape[:2])[rows, :, None]], -1)
    shares = logits.softmax(-1)[..., : slots.shape[1]].masked_fill(scores == -torch.inf, 0)
    return torch.einsum("thk,tkc->thc", shares, keys[..., : selected.value_width]).to(q.dtype)


def _shapes(q: Tensor, selected: Selected, scale: float) -> Tensor:
    return q.new_empty((*q.shape[:2], selected.value_width))


def _in_chunks(q: Tensor, selected: Selected, scale: float) -> Tensor:
    out = _shapes(q, selected, scale)
    for rows in chunks(q.shape[0], 3 * selected.slots.shape[1] * (q.shape[1] + q.shape[2])):
        out[rows] = _attend(q, selected, scale, rows)
    return out


@op(shapes=_shapes, reference=_in_chunks)
def sparse_mla(q: Tensor, selected: Selected, scale: float) -> Tensor:
    """Softmax attention of q [tokens, heads, width] over rows that all heads share. No rows gives zeros."""
    return _attend(q, selected, scale, slice(None))


@sparse_mla.sample("attention")
def _sample(make: Maker) -> tuple[Any, ...]:
    cache, slots = make.latent_cache(), topk.formula(*random_selection(make))[1]
    q = make.normal(make.tokens, make.sizes.num_attention_heads, cache.layout.width)
    return q, Selected(cache, slots, make.sizes.kv_lora_rank), 0.1
