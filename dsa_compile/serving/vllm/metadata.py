"""Turn vLLM's padded description of a step into a `Batch`, on the device. This module does not import vLLM."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.fp8 import cdiv
from ...ops.batch import Batch


class Metadata(NamedTuple):
    """Views of buffers that vLLM refills before each step. Past the real tokens and requests they hold stale values."""

    query_start_loc: Tensor  # [requests + 1]; a padding request has no token
    seq_lens: Tensor  # [requests], with this step's tokens
    block_table: Tensor  # [requests, pages of the longest context allowed]
    slot_mapping: Tensor  # [tokens], -1 for padding
    max_seq_len: int  # while a CUDA graph is captured, the longest context allowed


def alias(view: Tensor, rows: int | None = None) -> Tensor:
    """The same memory as a tensor that is no view, since Dynamo would compile again for one."""
    shape = len(view) if rows is None else rows, *view.shape[1:]
    return view.new_empty(0).set_(view.untyped_storage(), view.storage_offset(), shape, view.stride())


def _table(metadata: Metadata, page_size: int) -> Tensor:
    """A captured step reads vLLM's table in place. Any other gets a copy of the columns in use, if they are few."""
    table, pages = metadata.block_table, cdiv(metadata.max_seq_len, page_size)
    if 8 * pages < 7 * table.shape[1]:
        return table[:, :pages].clone()
    # A runner pads a table of one row on every step. The buffer's next row serves as well, since no token names it.
    room = table.untyped_storage().nbytes() // table.itemsize - table.storage_offset()
    return alias(table, max(len(table), min(2, room // table.stride(0))))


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


def translate(tokens: Tensor, positions: Tensor, metadata: Metadata, page_size: int) -> tuple[Tensor, Batch]:
    """On a GPU this is one launch, which a CUDA graph repeats on each step's values."""
    if tokens.is_cuda:
        from . import metadata_kernel  # imports Triton

        tokens, *where = metadata_kernel.per_token(tokens, positions, metadata)
    else:
        tokens, *where = per_token(tokens, positions, metadata)
    return tokens, Batch._make([*where, _table(metadata, page_size)])
