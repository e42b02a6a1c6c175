"""`metadata.per_token` and `metadata.page_table`, each as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...backends.kernels.common import launch, pdl_wait
from ...ops.batch import PageTable
from .metadata import Block, Metadata, in_place

BLOCK = 128
TABLE_BLOCK = 512


@triton.jit(do_not_specialize=["count", "requests", "halvings"])
def _per_token(
    tokens: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    out_tokens: tl.tensor,
    out_positions: tl.tensor,
    out_requests: tl.tensor,
    out_slots: tl.tensor,
    count: tl.tensor,
    requests: tl.tensor,
    halvings: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    token, position = tl.load(tokens + at, inside, 0), tl.load(positions + at, inside, 0)
    slot = tl.load(slots + at, inside, -1)
    owner = tl.zeros((BLOCK,), tl.int32)  # the number of requests that end at or before the token, found bit by bit
    for i in range(halvings):
        further = owner + (1 << (halvings - 1 - i))
        owner = tl.where(tl.load(starts + further, further <= requests, count) <= at, further, owner)
    real = inside & (owner < requests) & (slot >= 0)
    last = tl.load(lengths + owner, real, 1) - 1
    tl.store(out_tokens + at, tl.where(real, tl.maximum(token, 0), 0), inside)
    tl.store(out_positions + at, tl.maximum(tl.minimum(position, last), 0), inside)
    tl.store(out_requests + at, tl.where(real, owner, 0), inside)
    tl.store(out_slots + at, tl.where(real, slot, -1), inside)


def per_token(tokens: Tensor, positions: Tensor, metadata: Metadata) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count, requests = len(tokens), len(metadata.query_start_loc) - 1
    given = tokens, positions, metadata.query_start_loc, metadata.seq_lens, metadata.slot_mapping
    results = [tokens.new_empty(count, dtype=torch.int64) for _ in range(4)]
    sizes = count, requests, requests.bit_length()
    launch(_per_token, (triton.cdiv(count, BLOCK),), *(t.contiguous() for t in given), *results, *sizes, BLOCK=BLOCK)
    return results[0], results[1], results[2], results[3]


@triton.jit(do_not_specialize=["count", "requests", "stride", "used", "columns", "entries"])
def _page_table(
    real_slots: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    out_slots: tl.tensor,
    out_table: tl.tensor,
    count: tl.tensor,
    requests: tl.tensor,
    stride: tl.tensor,
    used: tl.tensor,
    columns: tl.tensor,
    entries: tl.tensor,
    PAGES: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + at, at < count, -1)
    is_written = (tl.load(real_slots + at, at < count, -1) >= 0) & (slot >= 0) & ((slot + 1) % RATIO == 0)
    tl.store(out_slots + at, tl.where(is_written, slot // RATIO, -1), at < count)

    request, page = at // columns, at % columns
    is_given = (at < entries) & (request < requests) & (page // PAGES < used)
    block = tl.load(table + request * stride + page // PAGES, is_given, 0)
    tl.store(out_table + at, block * PAGES + page % PAGES, at < entries)


@triton.jit(do_not_specialize=["count", "requests", "stride", "rows"])
def _state_table(
    real_slots: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    out_slots: tl.tensor,
    out_table: tl.tensor,
    count: tl.tensor,
    requests: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    TOKENS: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + at, at < count, -1)
    is_real = (tl.load(real_slots + at, at < count, -1) >= 0) & (slot >= 0)
    is_near_the_end = tl.load(starts + 1 + tl.load(owners + at, is_real, 0), is_real, 0) - at <= RING
    is_kept = is_real & (is_near_the_end | (slot % TOKENS == TOKENS - 1))
    tl.store(out_slots + at, tl.where(is_kept, slot // TOKENS * RING + slot % TOKENS % RING, -1), at < count)

    start, end = tl.load(starts + at, at < requests, 0), tl.load(starts + at + 1, at < requests, 0)
    previous = tl.load(positions + tl.minimum(start, count - 1), start != end, 0) - 1
    block = tl.load(table + at * stride + previous // TOKENS, previous >= 0, 0)
    tl.store(out_table + 2 * at, tl.where(previous >= 0, block * RING + previous % TOKENS % RING, -1), at < rows)
    tl.store(out_table + 2 * at + 1, 0, at < rows)


def page_table(metadata: Metadata, block: Block, positions: Tensor, requests: Tensor, real_slots: Tensor) -> PageTable:
    """A new table has at least two rows and two columns, which spares the runner the launches that pad it."""
    table, count = metadata.block_table, len(real_slots)
    given, out_slots = (real_slots, metadata.slot_mapping.contiguous(), table), torch.empty_like(real_slots)
    if block.holds_states:
        starts = metadata.query_start_loc
        out = table.new_empty(max(2, len(starts) - 1), 2)
        sizes = count, len(starts) - 1, table.stride(0), len(out)
        tensors, grid = (*given, starts, positions, requests, out_slots, out), triton.cdiv(max(count, len(out)), BLOCK)
        launch(_state_table, (grid,), *tensors, *sizes, TOKENS=block.tokens, RING=block.pages, BLOCK=BLOCK)
        return PageTable(out_slots, out)
    used, as_it_is = min(table.shape[1], triton.cdiv(metadata.max_seq_len, block.tokens)), in_place(metadata, block)
    out = table.new_empty(max(2, len(table)), max(2, used * block.pages)) if as_it_is is None else as_it_is
    entries = out.numel() if as_it_is is None else 0
    table_sizes = count, len(table), table.stride(0), used, out.shape[1], entries
    constants = {"PAGES": block.pages, "RATIO": block.ratio, "BLOCK": TABLE_BLOCK}
    launch(
        _page_table, (triton.cdiv(max(count, entries), TABLE_BLOCK),), *given, out_slots, out, *table_sizes, **constants
    )
    return PageTable(out_slots, out)
