"""Sparse latent attention for prefill, in the form that is cheaper for each token.

With few heads, gathering each token's own rows costs more than scoring the whole of a short context. So a long run of
tokens has its context expanded to keys and values for each head, and gets flash attention under a bit mask of its
picks. The other tokens gather their rows in the latent space. The device decides which is which.
"""

from ctypes import c_float, c_longlong
from typing import Any

from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.expanded_sparse import Picked
from ....ops.indexer import Context
from ....ops.linear import HeadRows, Projection
from ....ops.rows import Rotation
from ...tuning import attention_rules
from ..cuda.launch import aligned, build, in_words, launch
from . import cuda_attention, heads
from .expanded import multiply_heads
from .panels import expand_runs
from .runs import Runs, find_runs

TOKENS = 128  # of a block of masked_attention.cu


def _masks(picked: Picked, longest: int) -> tuple[Tensor, Tensor]:
    """Each token's mask over `longest` positions, and its highest pick, or -1 if it has no mask."""
    picks, table = picked.positions.int().contiguous(), picked.block_table.int().contiguous()
    masks, lasts = picks.new_empty((len(picks), longest // 32)), picks.new_empty(len(picks))
    kernel = build("pick_masks.cu", "mask_picks", picks.device, LONGEST=longest, PAGE=picked.cache.layout.page_size)
    args = picks, table, picked.requests.long().contiguous(), masks, lasts, picks.shape[1], table.shape[1]
    launch(kernel, (len(picks), 1), 128, *args)
    return masks, lasts


def _in_units(x: Tensor) -> tuple[Any, ...]:
    """A tensor [tokens, heads, columns] and its strides, in units of 16 bytes."""
    x = in_words(x)
    return x, *(c_longlong(stride // 8) for stride in x.stride()[:2])


def _attend_runs(
    q: Tensor,
    q_tail: Tensor,
    expanded: tuple[Tensor, Tensor, Tensor],
    masks: Tensor,
    lasts: Tensor,
    runs: Runs,
    scale: float,
    out: Tensor,
) -> None:
    (tokens, count, nope), value, most = q.shape, out.shape[2], len(runs.requests)
    settings = attention_rules.masked_attention(count, nope, value)
    sizes = {"NOPE": nope, "TAIL": q_tail.shape[2], "VALUE": value, "LONGEST": 32 * masks.shape[1]}
    kernel = build("masked_attention.cu", "attend_masked", q.device, cuda_attention.SHARED, **sizes, **settings)
    grid = (cdiv(tokens, TOKENS) + most) * settings["HEAD_GROUP"], cdiv(count, settings["HEAD_GROUP"])
    tensors = (
        *_in_units(q),
        *_in_units(q_tail if q_tail.shape[2] else q),
        *map(aligned, expanded),
        masks,
        lasts,
        runs.tokens,
        runs.keys,
        out,
    )
    launch(kernel, grid, 384, *tensors, most, expanded[0].shape[1], count, c_float(scale))


def expanded_sparse_mla(
    q: Tensor,
    keys: HeadRows,
    tail: Tensor | None,
    rotation: Rotation | None,
    picked: Picked,
    scale: float,
    values: HeadRows,
) -> Tensor:
    (tokens, count, nope), rank = q.shape, picked.value_width
    if tokens <= attention_rules.NEVER_MASKED:
        mixed = cuda_attention.sparse_mla(heads.absorb_query(q, keys, tail, rotation), picked.selected, scale)
        assert isinstance(mixed, Tensor)
        return heads.project_values(mixed, Projection(values))  # type: ignore[return-value]

    extra = 0 if tail is None else tail.shape[-1]
    longest = attention_rules.longest_masked_context(count, nope + extra + values.size, picked.positions.shape[1])
    masks, lasts = _masks(picked, longest)
    table, page_size = picked.block_table.contiguous(), picked.cache.layout.page_size
    room = attention_rules.MASKED_ROWS  # whatever the table's size, so that an engine's dry run takes it all
    runs = find_runs(
        Context(table, picked.requests, lasts), page_size, attention_rules.LONG_RUN, room, masked_up_to=longest
    )

    to_key, to_value = (heads.decoded(rows, q).weight.data for rows in (keys, values))
    latent_q, out = q.new_empty((tokens, count, rank + extra)), q.new_empty((tokens, count, values.size))
    if tail is not None:
        heads.rotate_tails(tail, rotation, latent_q)
    expanded = expand_runs(picked.cache, table, runs, room, to_key, to_value)
    _attend_runs(q, latent_q[..., rank:], expanded, masks, lasts, runs, scale, out)
    del expanded, masks

    others = {"count": runs.others, "sources": runs.listed, "targets": runs.listed}
    multiply_heads(in_words(q), to_key.unflatten(0, (count, -1)), latent_q, **others)
    mixed = cuda_attention.sparse_mla(latent_q, picked.selected, scale, places=runs.places)
    assert isinstance(mixed, Tensor)
    multiply_heads(mixed, to_value.unflatten(0, (count, -1)).mT, out, **others)
    return out.flatten(1)
