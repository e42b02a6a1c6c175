"""Ops on rows that each token reads from caches: attention over several caches at once, and softmax pooling."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.caches import CacheLayout, Pages, locate
from ..formats.fp8 import GROUP, Activations
from .indexer import Context
from .op import chunks, op
from .rows import Norm, Rotation, random_rotation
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


class PooledRun(NamedTuple):
    """The next `len(bias)` of a token's rows, and the columns at which their values and their gates start."""

    values: int
    gates: int
    bias: Tensor  # [rows, width], added to the gates


def _pool_shapes(wanted: Tensor, rows: CacheRows, runs: tuple[PooledRun, ...]) -> Tensor:
    return wanted.new_empty((wanted.shape[0], runs[0].bias.shape[1]), dtype=torch.float32)


@op(shapes=_pool_shapes)
def softmax_pool(wanted: Tensor, rows: CacheRows, runs: tuple[PooledRun, ...]) -> Tensor:
    """Float32 [tokens, width]: in each column, the rows' values weighted by a softmax of their gates.

    It is zeros for a token whose entry in `wanted` is negative, as the slot of a row that is not stored is.
    """
    out, width = _pool_shapes(wanted, rows, runs), runs[0].bias.shape[1]
    for tokens in chunks(len(out), 3 * rows.count * rows.cache.layout.width):
        slots = rows.slots_of(tokens)
        parts = rows.cache.read(slots, torch.float32).split([len(run.bias) for run in runs], 1)
        values = torch.cat([part.narrow(2, run.values, width) for run, part in zip(runs, parts)], 1)
        gates = torch.cat([part.narrow(2, run.gates, width) + run.bias for run, part in zip(runs, parts)], 1)
        out[tokens] = (values * gates.masked_fill(slots[..., None] < 0, -torch.inf).softmax(1)).sum(1)
    return out.masked_fill(wanted[:, None] < 0, 0)


def _cache(make: Maker, width: int, fp8: bool = False) -> Pages:
    shape, dtype = (make.where[0].numel(), make.page_size, width), torch.uint8 if fp8 else make.dtype
    layout = CacheLayout("fp8_plain" if fp8 else "plain", width, make.page_size)
    fill(cache := Pages(torch.empty(shape, dtype=dtype, device=make.device), layout))
    return cache


def _attention_sample(make: Maker, picked: bool) -> tuple[Any, ...]:
    heads, width, rotated = make.sizes.num_attention_heads, make.sizes.kv_lora_rank, make.sizes.qk_rope_head_dim
    table, requests, positions = make.where
    window = CacheRows(_cache(make, width), None, Context(*make.where), min(128, make.context // 2))
    q, cache, sinks = (
        make.normal(make.tokens, heads, width),
        _cache(make, width, make.fp8_cache and not picked),
        make.normal(heads).float(),
    )
    if not picked:
        return (
            q,
            (window, CacheRows(cache, None, Context(table, requests, positions // 4 - 1))),
            0.1,
            None,
            AroundAttention(),
        )
    slots = torch.randint(-9, table.numel() * make.page_size, (make.tokens, make.sizes.index_topk), device=make.device)
    before, after = (random_rotation(make, width - rotated, True) for _ in range(2))
    around = AroundAttention(1e-6, before, after, quantize=width % GROUP == 0)
    return q, (window, CacheRows(cache, slots.clamp_min(-1).int())), 0.1, sinks + 3, around


joint_attention.sample("window and picks")(lambda make: _attention_sample(make, picked=True))
joint_attention.sample("window and context")(lambda make: _attention_sample(make, picked=False))


@softmax_pool.sample("pooling")
def _pool_sample(make: Maker) -> tuple[Any, ...]:
    width = make.sizes.index_head_dim
    rows = CacheRows(_cache(make, 4 * width), None, Context(*make.where), 6)
    biases = make.normal(3, 2 * width, dtype=torch.float32).chunk(2, 1)
    runs = tuple(PooledRun(i * width, (2 + i) * width, bias) for i, bias in enumerate(biases))
    return 1 - torch.arange(make.tokens, device=make.device) % 3, rows, runs
