"""Turn vLLM's padded description of a step into a `Batch`, on the device. This module does not import vLLM.

vLLM hands out blocks of tokens, and gives each token the slot `block * block size + offset`. For each of our tables:

| kind | a block holds |
|---|---|
| paged, windowed, compressed | one or several pages, side by side |
| a request's state | a ring of states: those after the block's last tokens so far, one more than there are drafts |

So a full block of states ends with the state from which a request that shares the prefix goes on.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.fp8 import cdiv
from ...ops.batch import PAGED, Batch, PageTable


class Metadata(NamedTuple):
    """Views of buffers that vLLM refills before each step. Past the real tokens and requests they hold stale values."""

    query_start_loc: Tensor  # [requests + 1]; a padding request has no token
    seq_lens: Tensor  # [requests], with this step's tokens
    block_table: Tensor  # [requests, blocks of the longest context allowed]
    slot_mapping: Tensor  # [tokens], -1 for padding
    max_seq_len: int  # while a CUDA graph is captured, the longest context allowed


class Block(NamedTuple):
    """What one of vLLM's blocks is to the caches of one table."""

    tokens: int
    pages: int = 1
    ratio: int = 1  # tokens to a row
    holds_states: bool = False


def _first_rows(table: Tensor, rows: int) -> Tensor:
    """The same memory as a tensor that is no view, since Dynamo would compile again for one."""
    return table.new_empty(0).set_(
        table.untyped_storage(), table.storage_offset(), (rows, table.shape[1]), table.stride()
    )


def in_place(metadata: Metadata, block: Block) -> Tensor | None:
    """vLLM's own block table, if its blocks are our pages and most columns are in use, as in a captured step."""
    table = metadata.block_table
    if block.pages > 1 or block.holds_states or 8 * cdiv(metadata.max_seq_len, block.tokens) < 7 * table.shape[1]:
        return None
    # A runner pads a table of one row on every step. The buffer's next row serves as well, since no token names it.
    room = table.untyped_storage().nbytes() // table.itemsize - table.storage_offset()
    return _first_rows(table, max(len(table), min(2, room // table.stride(0))))


def _pages_in_use(metadata: Metadata, block: Block) -> Tensor:
    table, used = metadata.block_table, cdiv(metadata.max_seq_len, block.tokens)
    within = torch.arange(block.pages, dtype=table.dtype, device=table.device)
    return (table[:, :used, None] * block.pages + within).flatten(1)


def _state_table(metadata: Metadata, block: Block, slots: Tensor, positions: Tensor, requests: Tensor) -> PageTable:
    """Where each token's state is kept, if it is, and where each request's state before this step lies."""
    ring, count = block.pages, len(slots)
    starts, ends = metadata.query_start_loc[:-1].long(), metadata.query_start_loc[1:].long()
    offsets = slots % block.tokens
    is_near_the_end = ends[requests] - torch.arange(count, device=slots.device) <= ring
    is_kept = (slots >= 0) & (is_near_the_end | (offsets == block.tokens - 1))
    kept_at = torch.where(is_kept, slots // block.tokens * ring + offsets % ring, -1)

    previous = (positions[starts.clamp_max(count - 1)] - 1).masked_fill(starts == ends, -1)[:, None]
    blocks = metadata.block_table[: len(starts)].gather(1, previous.clamp_min(0) // block.tokens)
    return PageTable(kept_at, torch.where(previous >= 0, blocks * ring + previous % block.tokens % ring, -1))


def per_token(tokens: Tensor, positions: Tensor, metadata: Metadata) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tokens, positions, requests and slots, as int64, with valid values for padding.

    A drafter's step also holds the drafts that were just rejected. Their tokens and positions are stale.
    """
    ends = metadata.query_start_loc[1:]
    requests = torch.searchsorted(ends, torch.arange(len(tokens), dtype=ends.dtype, device=ends.device), right=True)
    padding = (requests == len(ends)) | (metadata.slot_mapping < 0)
    requests = requests.masked_fill(padding, 0)
    positions = positions.minimum(metadata.seq_lens[requests] - 1)
    tokens, positions = (t.long().masked_fill(padding, 0).clamp_min(0) for t in (tokens, positions))
    return tokens, positions, requests, metadata.slot_mapping.long().masked_fill(padding, -1)


def page_table(metadata: Metadata, block: Block, positions: Tensor, requests: Tensor, real_slots: Tensor) -> PageTable:
    """One kind's slots and block table. The last three arguments are results of `per_token`."""
    slots = torch.where(real_slots >= 0, metadata.slot_mapping.long(), -1)
    if block.holds_states:
        return _state_table(metadata, block, slots, positions, requests)
    if block.ratio > 1:
        slots = torch.where((slots + 1) % block.ratio == 0, slots // block.ratio, -1)
    table = in_place(metadata, block)
    return PageTable(slots, _pages_in_use(metadata, block) if table is None else table)


def translate(
    tokens: Tensor, positions: Tensor, by_table: Mapping[str, Metadata], blocks: Mapping[str, Block]
) -> tuple[Tensor, Batch]:
    """On a GPU this is a launch for the tokens and at most one for each table, which a CUDA graph repeats."""
    for_tokens, for_table = per_token, page_table
    if tokens.is_cuda:
        from . import metadata_kernel  # imports Triton

        for_tokens, for_table = metadata_kernel.per_token, metadata_kernel.page_table
    first = PAGED if PAGED in by_table else next(iter(by_table))
    tokens, positions, requests, slots = for_tokens(tokens, positions, by_table[first])
    tables = {}
    for name, metadata in by_table.items():
        as_it_is = in_place(metadata, blocks[name]) if name == PAGED else None
        if as_it_is is None:
            tables[name] = for_table(metadata, blocks[name], positions, requests, slots)
        else:
            tables[name] = PageTable(slots, as_it_is)
    if PAGED not in tables:  # a batch always has this table, whose slots tell tokens from padding; no cache is on it
        tables[PAGED] = PageTable(slots, slots.new_empty(2, 2, dtype=torch.int32))
    return tokens, Batch.from_tables(positions, requests, tables)
