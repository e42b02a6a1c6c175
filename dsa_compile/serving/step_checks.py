"""Refuse caches and batches with which a step would read or write the wrong memory."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats.errors import DsaError
from ..model.families.deepseek.attention import Batch, LayerCache


def check_caches_are_apart(caches: Sequence[LayerCache]) -> None:
    tensors = [(layer, paged.data) for layer, cache in enumerate(caches) for paged in cache if paged]
    spans = sorted((t.data_ptr(), t.nbytes, layer) for layer, t in tensors if t.numel() and not t.is_meta)
    for (start, length, layer), (following, _, other) in itertools.pairwise(spans):
        if following < start + length:
            raise DsaError(f"caches of layers {layer} and {other} share memory: give each a tensor of its own")


def check_shapes(tokens: Tensor, batch: Batch) -> None:
    if any(t.shape != tokens.shape or t.ndim != 1 for t in batch[:3]) or batch.block_table.ndim != 2:
        shapes = [list(t.shape) for t in (tokens, *batch)]
        raise DsaError(f"tokens, positions, requests and slots must be [tokens] and the table 2-D, got {shapes}")


def _has_missing_page(batch: Batch, pages: int, page_size: int) -> Tensor:
    """For each token: whether its request has no row in the table, or that row lacks a page that the token sees."""
    (rows, width), table = batch.block_table.shape, batch.block_table
    if not table.numel():
        return torch.ones_like(batch.slots, dtype=torch.bool)
    columns = torch.arange(width, device=table.device)
    valid_pages = torch.where((table < 0) | (table >= pages), columns, width).amin(1)
    row = batch.requests.long().clamp(0, rows - 1)
    return (row != batch.requests) | (batch.positions < 0) | (batch.positions >= valid_pages[row] * page_size)


def check_bounds(batch: Batch, caches: Sequence[LayerCache]) -> None:
    """On a GPU a fault is a device-side assertion, as in torch's own indexing, so that no step waits for the host."""
    pages = min(paged.data.shape[0] for cache in caches for paged in cache if paged)
    page_size = caches[0].latent.layout.page_size
    past_the_end = batch.slots >= pages * page_size
    missing_page = _has_missing_page(batch, pages, page_size) & (batch.slots >= 0)
    if batch.slots.device.type != "cpu":
        torch._assert_async(~(past_the_end | missing_page).any(), "a step's slot or page is outside the caches")
    elif past_the_end.any():
        raise DsaError(f"slot {int(batch.slots.max())} is past the end of a cache of {pages * page_size} tokens")
    elif missing_page.any():
        token = int(missing_page.nonzero()[0])
        where = f"position {int(batch.positions[token])} of request {int(batch.requests[token])}"
        raise DsaError(f"the block table must hold pages from 0 to {pages - 1} for all up to {where}")
