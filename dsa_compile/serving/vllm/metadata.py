"""Turn vLLM's padded description of a step into a `Batch`, on the device. This module does not import vLLM.

vLLM hands out blocks of tokens, and gives each token the slot `block * block size + offset`. For each of our tables:

| kind | a block holds |
|---|---|
| paged, compressed | one or several pages, side by side |
| windowed | one page |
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


def _page_table(metadata: Metadata, block: Block) -> Tensor:
    """A captured step reads vLLM's table in place. Any other gets a copy of the columns in use, if they are few."""
    table, used = metadata.block_table, cdiv(metadata.max_seq_len, block.tokens)
    if block.pages > 1:
        within = torch.arange(block.pages, dtype=table.dtype, device=table.device)
        return (table[:, :used, None] * block.pages + within).flatten(1)
    if 8 * used < 7 * table.shape[1]:
        return table[:, :used].clone()
    # A runner pads a table of one row on every step. The buffer's next row serves as well, since no token names it.
    room = table.untyped_storage().nbytes() // table.itemsize - table.storage_offset()
    return _first_rows(table, max(len(table), min(2, room // table.stride(0))))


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


def translate(
    tokens: Tensor, positions: Tensor, by_table: Mapping[str, Metadata], blocks: Mapping[str, Block]
) -> tuple[Tensor, Batch]:
    """For paged caches this is one launch on a GPU, which a CUDA graph repeats on each step's values."""
    first = PAGED if PAGED in by_table else next(iter(by_table))
    if tokens.is_cuda:
        from . import metadata_kernel  # imports Triton

        tokens, positions, requests, first_slots = metadata_kernel.per_token(tokens, positions, by_table[first])
    else:
        tokens, positions, requests, first_slots = per_token(tokens, positions, by_table[first])
    tables = {}
    for name, metadata in by_table.items():
        block = blocks[name]
        slots = first_slots if name == first else torch.where(first_slots >= 0, metadata.slot_mapping, -1)
        if block.holds_states:
            tables[name] = _state_table(metadata, block, slots, positions, requests)
            continue
        if block.ratio > 1:
            slots = torch.where((slots + 1) % block.ratio == 0, slots // block.ratio, -1)
        tables[name] = PageTable(slots, _page_table(metadata, block))
    if PAGED not in tables:  # a batch always has this table, whose slots tell tokens from padding
        tables[PAGED] = PageTable(first_slots, tables[first].block_table.new_zeros(len(tables[first].block_table), 2))
    return tokens, Batch.from_tables(positions, requests, tables)
