"""Refuse caches and batches with which a step would read or write the wrong memory."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.errors import DsaError
from ..model.caches import declared, leaves
from ..ops.batch import PAGED, Batch
from ..ops.storage import PagedCache, StateCache


def check_caches_fit(model: nn.Module, caches: Sequence[Any]) -> None:
    """Each cache must be what its module declared, and those on one table must be paged alike."""
    declarations, page_sizes = declared(model), dict[str, int]()
    if len(caches) != len(declarations):
        raise DsaError(f"the model needs {len(declarations)} layer caches, got {len(caches)}")
    for (path, wanted), given in zip(declarations.items(), caches):
        expected = [(declaration.table, declaration.width) for declaration in leaves(wanted)]
        found = [(c.table, c.layout.width) if isinstance(c, PagedCache) else type(c).__name__ for c in leaves(given)]
        if found != expected:
            raise DsaError(f"{path} declares caches with the tables and widths {expected}, but is given {found}")
    for cache in leaves(caches):
        if page_sizes.setdefault(cache.table, cache.layout.page_size) != cache.layout.page_size:
            sizes = f"{page_sizes[cache.table]} and {cache.layout.page_size}"
            raise DsaError(f"caches on the table {cache.table!r} need one page size, but have {sizes}")


def check_caches_are_apart(caches: Sequence[Any]) -> None:
    """Caches on different tables may overlap, since an engine can lend each page of one pool to any table."""
    stored = [(layer, cache) for layer, entry in enumerate(caches) for cache in leaves(entry)]
    spans = sorted(
        (cache.table, cache.data.data_ptr(), cache.data.nbytes, layer)
        for layer, cache in stored
        if cache.data.numel() and not cache.data.is_meta
    )
    for (table, start, length, layer), (next_table, next_start, _, next_layer) in itertools.pairwise(spans):
        if table == next_table and next_start < start + length:
            raise DsaError(f"caches of layers {layer} and {next_layer} share memory: give each a tensor of its own")


def check_shapes(tokens: Tensor, batch: Batch) -> None:
    for slots, table in batch.all_tables().values():
        per_token = batch.positions, batch.requests, slots
        if any(t.shape != tokens.shape or t.ndim != 1 for t in per_token) or table.ndim != 2:
            shapes = [list(t.shape) for t in (tokens, *per_token, table)]
            raise DsaError(f"tokens, positions, requests and slots must be [tokens] and the table 2-D, got {shapes}")


def _has_missing_page(batch: Batch, cache: PagedCache) -> Tensor:
    """For each token: whether its request has no row in the table, or that row lacks a page that the token sees."""
    own, pages, page_size = batch.of(cache), len(cache.data), cache.layout.page_size
    table, newest = own.block_table, own.positions.long()
    if not table.numel():
        return torch.ones_like(own.slots, dtype=torch.bool)
    row = own.requests.long().clamp(0, len(table) - 1)
    is_lost = (row != own.requests) | (batch.positions < 0)
    if isinstance(cache, StateCache):
        return is_lost | (table[row, 0] >= pages)
    # How many invalid pages lie before each column. Past the table's end every page is invalid.
    invalid_before = F.pad(F.pad((table < 0) | (table >= pages), (0, 1), value=True).cumsum(1), (1, 0))
    oldest = (newest - cache.window + 1).clamp_min(0) if cache.window else torch.zeros_like(newest)
    start = (oldest // page_size).clamp_max(table.shape[1])
    stop = (newest // page_size + 1).clamp(0, table.shape[1] + 1)
    return is_lost | (invalid_before[row, stop] > invalid_before[row, start])


def check_bounds(batch: Batch, caches: Sequence[Any]) -> None:
    """On a GPU a fault is a device-side assertion, as in torch's own indexing, so that no step waits for the host."""
    smallest = {cache.table: cache for cache in sorted(leaves(caches), key=lambda cache: -len(cache.data))}
    for name, cache in smallest.items():
        slots, pages = batch.of(cache).slots, len(cache.data)
        past_the_end = slots >= pages * cache.layout.page_size
        missing_page = _has_missing_page(batch, cache) & (batch.slots >= 0)
        if slots.device.type != "cpu":
            torch._assert_async(~(past_the_end | missing_page).any(), "a step's slot or page is outside the caches")
        elif past_the_end.any():
            size = pages * cache.layout.page_size
            raise DsaError(f"slot {int(slots.max())} is past the end of a cache of {size} tokens")
        elif missing_page.any():
            token = int(missing_page.nonzero()[0])
            table = "block table" if name == PAGED else f"block table {name!r}"
            where = f"position {int(batch.positions[token])} of request {int(batch.requests[token])}"
            raise DsaError(f"the {table} must hold pages from 0 to {pages - 1} for all up to {where}")
