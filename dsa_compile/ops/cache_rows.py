"""The rows that each token reads from a cache, and attention over those of several caches at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.caches import CacheLayout, Pages, locate
from ..formats.fp8 import GROUP, Activations
from .indexer import Context
from .op import chunks, op
from .rows import Norm, Rotation, Row, cache_write, random_rotation
from .samples import Maker, fill


class CacheRows(NamedTuple):
    """The rows of a cache that each token reads.

    They are `slots` [tokens, k], with -1 for none. Or they are the token's `context`: all of it, or its last `window`
    positions, oldest first.
    """

    cache: Pages
    slots: Tensor | None = None
    context: Context | None = None
    window: int | None = None

    @property
    def count(self) -> int:  # type: ignore[override]
        """The most that a token can have."""
        if self.slots is not None:
            return self.slots.shape[1]
        assert self.context is not None
        return self.window or self.context.block_table.shape[1] * self.cache.layout.page_size

    @property
    def fixed_count(self) -> int | None:
        """`count`, unless that follows the width of a step's block table."""
        return self.count if self.context is None or self.window else None

    def slots_of(self, tokens: slice) -> Tensor:
        if self.slots is not None:
            return self.slots[tokens]
        assert self.context is not None
        table, requests, last = self.context.rows(tokens)
        first = last + 1 - self.window if self.window else torch.zeros_like(last)
        positions = first[:, None] + torch.arange(self.count, device=last.device)
        positions = positions.masked_fill(positions > last[:, None], -1)
        return locate(table, requests, positions, self.cache.layout.page_size)


class AroundAttention(NamedTuple):
    """What is done to each head on its way in and out.

    A query gets an RMSNorm with this `eps` and no weight, and then the rotation `before`. A result gets the rotation
    `after`, and with `quantize` all of a token's results become one row of FP8.
    """

    eps: float | None = None
    before: Rotation | None = None
    after: Rotation | None = None
    quantize: bool = False


def _attention_shapes(q: Tensor, sources: Any, scale: float, sinks: Any, around: AroundAttention) -> Any:
    tokens, heads, width = q.shape
    return Activations.empty(q, tokens, heads * width, q.dtype) if around.quantize else q.new_empty(q.shape)


def _attend(q: Tensor, sources: tuple[CacheRows, ...], scale: float, sinks: Tensor | None, tokens: slice) -> Tensor:
    dtype = torch.promote_types(q.dtype, torch.float32)
    slots = [source.slots_of(tokens) for source in sources]
    rows = torch.cat([source.cache.read(own, dtype) for source, own in zip(sources, slots)], 1)
    unused = torch.cat(slots, 1)[:, None] < 0
    scores = (torch.einsum("thc,tkc->thk", q[tokens].to(dtype), rows) * scale).masked_fill(unused, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype)[:, None].expand(len(scores), -1, 1)], -1)
    shares = scores.softmax(-1)[..., : rows.shape[1]].masked_fill(unused, 0)
    return torch.einsum("thk,tkc->thc", shares, rows).to(q.dtype)


@op(shapes=_attention_shapes)
def joint_attention(
    q: Tensor, sources: tuple[CacheRows, ...], scale: float, sinks: Tensor | None, around: AroundAttention
) -> Tensor | Activations:
    """One softmax of q [tokens, heads, width] over the rows of all `sources`, which are both keys and values.

    `sinks` [heads] are logits that take part and bring no value. No rows gives zeros.
    """
    if around.eps is not None:
        q = Norm(None, None, around.eps).apply(q).to(q.dtype)
    if around.before:
        q = around.before.apply(q).to(q.dtype)
    out = q.new_empty(q.shape)
    for tokens in chunks(len(q), 3 * sum(source.count for source in sources) * (q.shape[1] + q.shape[2])):
        out[tokens] = _attend(q, sources, scale, sinks, tokens)
    if around.after:
        out = around.after.apply(out).to(q.dtype)
    return Activations.encode(out.flatten(1)) if around.quantize else out


def random_cache(make: Maker, width: int, fp8: bool = False) -> Pages:
    layout = CacheLayout("fp8_scaled", width, make.page_size, make.sizes.qk_rope_head_dim)
    layout, dtype = (layout, torch.uint8) if fp8 else (layout.unquantized(), make.dtype)
    shape = make.where[0].numel(), make.page_size, layout.row_size
    fill(cache := Pages(torch.empty(shape, dtype=dtype, device=make.device), layout))
    return cache


def _attention_sample(make: Maker, picked: bool) -> tuple[Any, ...]:
    heads, width, rotated = make.sizes.num_attention_heads, make.sizes.kv_lora_rank, make.sizes.qk_rope_head_dim
    table, requests, positions = make.where
    recent, cache = (random_cache(make, width, make.fp8_cache) for _ in range(2))
    window = CacheRows(recent, None, Context(*make.where), min(128, make.context // 2))
    q, sinks = make.normal(make.tokens, heads, width), make.normal(heads).float()
    if not picked:
        compressed = CacheRows(cache, None, Context(table, requests, positions // 4 - 1))
        return q, (window, compressed), 0.1, None, AroundAttention()
    slots = torch.randint(-9, table.numel() * make.page_size, (make.tokens, make.sizes.index_topk), device=make.device)
    before, after = (random_rotation(make, width - rotated, True) for _ in range(2))
    around = AroundAttention(1e-6, before, after, quantize=width % GROUP == 0)
    return q, (window, CacheRows(cache, slots.clamp_min(-1).int())), 0.1, sinks + 3, around


joint_attention.sample("window and picks")(lambda make: _attention_sample(make, picked=True))
joint_attention.sample("window and context")(lambda make: _attention_sample(make, picked=False))


@cache_write.sample("scaled row write")
def _write_sample(make: Maker) -> tuple[Row]:
    width, (table, requests, positions) = make.sizes.kv_lora_rank, make.where
    slots = locate(table, requests, positions[:, None], make.page_size)[:, 0].long()
    slots[2::3] = -1
    rows = make.normal(make.tokens, width) * torch.logspace(-3, 1, width, device=make.device, dtype=make.dtype)
    rotation = random_rotation(make, width - make.sizes.qk_rope_head_dim, True)
    return (
        Row(rows.flip(1), make.dtype, rotation=rotation, cache=random_cache(make, width, make.fp8_cache), slots=slots),
    )
