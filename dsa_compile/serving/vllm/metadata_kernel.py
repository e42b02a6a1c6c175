"""`metadata.per_token` as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...backends.kernels.common import launch, pdl_wait
from .metadata import Metadata

BLOCK = 128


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


def per_token(tokens: Tensor, positions: Tensor, metadata: Metadata) -> list[Tensor]:
    count, requests = len(tokens), len(metadata.query_start_loc) - 1
    given = tokens, positions, metadata.query_start_loc, metadata.seq_lens, metadata.slot_mapping
    results = [tokens.new_empty(count, dtype=torch.int64) for _ in range(4)]
    sizes = count, requests, requests.bit_length()
    launch(_per_token, (triton.cdiv(count, BLOCK),), *(t.contiguous() for t in given), *results, *sizes, BLOCK=BLOCK)
    return results
