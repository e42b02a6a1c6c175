"""Run a step from vLLM's padded metadata on vLLM's cache tensors. This module does not import vLLM."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.table import DECODE_TOKENS
from ...compiler import torch_internals
from ...formats.caches import CacheLayout
from ...formats.fp8 import cdiv
from ...model.attention import Batch, LayerCache
from ...model.transformer import CausalLM
from ...ops.storage import PagedCache
from ..caches import allocate_caches
from ..runner import Runner


class Metadata(NamedTuple):
    """Views of buffers that vLLM refills before each step. Past the real tokens and requests they hold stale values."""

    query_start_loc: Tensor  # [requests + 1]; a padding request has no token
    block_table: Tensor  # [requests, pages of the longest context allowed]
    slot_mapping: Tensor  # [tokens], -1 for padding
    max_seq_len: int  # while a CUDA graph is captured, the longest context allowed


def translate(tokens: Tensor, positions: Tensor, metadata: Metadata, page_size: int) -> tuple[Tensor, Batch]:
    """All on the device, so a CUDA graph repeats it on each step's values."""
    ends = metadata.query_start_loc[1:]
    requests = torch.searchsorted(ends, torch.arange(len(tokens), dtype=ends.dtype, device=ends.device), right=True)
    padding = (requests == len(ends)) | (metadata.slot_mapping < 0)
    tokens, positions, requests = (t.masked_fill(padding, 0) for t in (tokens, positions, requests))
    table = metadata.block_table[:, : cdiv(metadata.max_seq_len, page_size)].clone()  # Dynamo tells a view from a copy
    return tokens, Batch(positions, requests, metadata.slot_mapping.masked_fill(padding, -1), table)


def wrap(view: Tensor, layout: CacheLayout) -> PagedCache:
    """The same memory under a storage object of its own.

    vLLM cuts every cache from one allocation, and a compiler takes a write to one view of it for a write to all.
    """
    layout.check(view)
    start = view.storage_offset() * view.itemsize
    with torch.inference_mode(False):
        data = torch.empty(0, dtype=view.dtype, device=view.device)
        data.set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())
    torch_internals.mark_dynamic(data, 0)  # vLLM tries small caches before it knows how many pages fit
    return PagedCache(data, layout)


class Adapter:
    def __init__(
        self, model: CausalLM, kv_cache: str, page_size: int, max_len: int, options: Mapping[str, Any] | None = None
    ) -> None:
        self.page_size, self.max_len = page_size, max_len
        stand_ins = [
            LayerCache(wrap(latent.data, latent.layout), keys and wrap(keys.data, keys.layout))
            for latent, keys in allocate_caches(model, 2, kv_cache=kv_cache, page_size=page_size)
        ]
        self.runner, self.dry_runner = (Runner(model, stand_ins, options=options) for _ in range(2))

    def bind(self, layer: int, field: str, view: Tensor) -> None:
        """Take vLLM's tensor [pages, 1, page size, row] as the `latent` or the `keys` of a layer."""
        cache = self.runner.caches[layer]
        self.runner.caches[layer] = cache._replace(**{field: wrap(view.squeeze(1), getattr(cache, field).layout)})

    def hidden(self, tokens: Tensor, positions: Tensor, metadata: Metadata | None) -> Tensor:
        """With no metadata, vLLM is measuring memory: run padding at the longest context, on caches of our own."""
        runner = self.runner
        if metadata is None:
            runner, count = self.dry_runner, len(tokens)
            table = tokens.new_zeros(1, cdiv(self.max_len, self.page_size))
            metadata = Metadata(tokens.new_zeros(2), table, positions.new_full((count,), -1), self.max_len)
        return runner.hidden(*translate(tokens, positions, metadata, self.page_size))

    def warm_up(self) -> None:
        """Compile each range of token counts, so that no request waits for the compiler."""
        self.dry_runner.warm_up([1, 2, DECODE_TOKENS + 1])
