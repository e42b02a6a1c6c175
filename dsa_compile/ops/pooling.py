"""Softmax pooling over a window of a cache's rows, as a compressor does it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.caches import Pages, locate
from .cache_rows import CacheRows, random_cache
from .formula import Formula, Steps
from .indexer import Context
from .op import chunks, op
from .rows import Rotation, Row, random_rotation
from .samples import Maker


class PooledRun(NamedTuple):
    """The next so many of a token's `rows`, and the columns at which their values and their gates start."""

    rows: int
    values: int
    gates: int
    bias: Tensor | None  # [rows, width], added to the gates


class Pooled(NamedTuple):
    """For each token, and in each of `width` columns: the values of a window's rows under a softmax of their gates."""

    rows: CacheRows
    runs: tuple[PooledRun, ...]
    width: int

    @property
    def tokens(self) -> int:
        assert self.rows.context is not None
        return self.rows.context.requests.shape[0]


def _pool_shapes(pooled: Pooled) -> Tensor:
    return pooled.rows.cache.data.new_empty((pooled.tokens, pooled.width), dtype=torch.float32)


@op(shapes=_pool_shapes)
def softmax_pool(pooled: Pooled) -> Tensor:
    """Float32 [tokens, width]."""
    out, (rows, runs, width) = _pool_shapes(pooled), pooled
    for tokens in chunks(len(out), 3 * rows.count * rows.cache.layout.width):
        slots, values, gates = rows.slots_of(tokens), [], []
        for run, part in zip(runs, rows.cache.read(slots, torch.float32).split([run.rows for run in runs], 1)):
            values.append(part.narrow(2, run.values, width))
            gates.append(part.narrow(2, run.gates, width) + (0 if run.bias is None else run.bias))
        shares = torch.cat(gates, 1).masked_fill(slots[..., None] < 0, -torch.inf).softmax(1)
        out[tokens] = (torch.cat(values, 1) * shares).sum(1)
    return out


class PooledWrite(NamedTuple):
    """A cache write whose `x` is `pooled`. The other fields are those of a `Row`."""

    slots: Tensor
    cache: Pages
    pooled: Pooled
    dtype: torch.dtype
    others: tuple[Tensor, ...] = ()
    formula: Formula | None = None
    rotation: Rotation | None = None


def _with_distinct_slots(*args: Any) -> list[Any]:
    def valid(write: PooledWrite) -> PooledWrite:
        tokens = torch.arange(len(write.slots), device=write.slots.device)
        is_stored = (tokens % 2 == 0) & (tokens < write.cache.data.shape[:2].numel())
        return write._replace(slots=tokens.masked_fill(~is_stored, -1))

    return [valid(arg) if isinstance(arg, PooledWrite) else arg for arg in args]


@op(shapes=lambda *_: [], writes=lambda *writes: [write.cache.data for write in writes], valid=_with_distinct_slots)
def pooled_write(*writes: PooledWrite) -> list[Tensor]:
    """Independent writes. A kernel pools only for the tokens that have a slot."""
    for write in writes:
        given = write._asdict()
        Row(softmax_pool.reference(given.pop("pooled")), **given).run()
    return []


def _random_pooled(make: Maker, width: int, counts: tuple[int, ...], biased: bool) -> Pooled:
    rows = CacheRows(random_cache(make, 2 * len(counts) * width), None, Context(*make.where), sum(counts))
    biases = (make.normal(count, 2 * width, dtype=torch.float32)[:, width:] if biased else None for count in counts)
    runs = (PooledRun(counts[i], i * width, (len(counts) + i) * width, bias) for i, bias in enumerate(biases))
    return Pooled(rows, tuple(runs), width)


softmax_pool.sample("pooling")(lambda make: (_random_pooled(make, make.sizes.index_head_dim, (3, 3), biased=True),))


@pooled_write.sample("pooled writes")
def _write_sample(make: Maker) -> tuple[Any, ...]:
    sizes, (table, requests, positions), steps = make.sizes, make.where, Steps()
    slots = locate(table, requests, positions[:, None], make.page_size)[:, 0].long()
    slots[torch.arange(len(slots), device=make.device) % 4 != 0] = -1
    width = sizes.kv_lora_rank
    normed = steps.norm("x0", width, 1e-6, False, "x1", None)
    rest = (make.normal(width),), Formula(tuple(steps), (normed,))
    rotation = random_rotation(make, width - sizes.qk_rope_head_dim, True)
    rows, keys = _random_pooled(make, width, (4, 4), True), _random_pooled(make, sizes.index_head_dim, (35,), False)
    return (
        PooledWrite(slots, random_cache(make, width, make.fp8_cache), rows, make.dtype, *rest, rotation),
        PooledWrite(slots, make.key_cache(), keys, make.dtype),
    )
