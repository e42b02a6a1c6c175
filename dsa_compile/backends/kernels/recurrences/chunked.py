"""The delta rule on tensor cores, for steps with long runs of one request.

The step's tokens lie in tiles of CHUNK. A segment is a run within a tile that ends with the tile, with its request, or
with a token whose state is kept. From the state S before a segment, its corrections N, results O and last state are

    N = U - W S'        O = Q S' + P N        S * kept + N' K

where ' transposes. `_prepare` makes U, W, Q, P, K and log2(`kept`) for all tiles, and `_carry` takes S through them.

Token i meets an earlier token j through exp(the log decays of j + 1 to i). Written as one factor for i and one for
j, that overflows under strong decay. So a tile is halved again and again, and i and j meet at the cut that parts them.
Each factor then runs from its token to that cut, and is at most 1. The same levels invert the triangular system.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.recurrences import UNIT_EPS, CarriedStates
from ...tuning import recurrence_rules
from ..common import dense_rows, launch, pdl_wait
from .states import keep_state, load_state, owner_of, slot_of, start_of, state_args

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(64)
SEARCHED = tl.constexpr(1024)  # tokens at a time
LOG2_E = tl.constexpr(1.4426950408889634)
LEAST_EXPONENT = tl.constexpr(-200.0)  # it leaves nothing, as any lower one does


@triton.jit
def _tile_of(tensor: tl.tuple, token: tl.tensor, head: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    pointers = tensor[0] + token[:, None] * tensor[1] + head * tensor[2] + tl.arange(0, WIDTH)[None, :]
    return tl.load(pointers, real[:, None], 0.0).to(tl.float32)


@triton.jit
def _isolated(x: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Zeros for the rows whose `size` is not finite, since a product would spread them to other requests."""
    return tl.where((tl.abs(size) < float("inf"))[:, None], x, 0.0)


@triton.jit
def _unit(x: tl.tensor, EPS: tl.constexpr) -> tl.tuple:
    squares = tl.sum(x * x, 1)
    return _isolated(x * tl.rsqrt(squares + EPS)[:, None], squares).to(tl.float16), squares


@triton.jit
def _summed(wanted: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """For each row of the mask, the sum of the exponents of the tokens that it marks."""
    return tl.dot(tl.where(wanted, 1.0, 0.0).to(tl.float16), exponents)


@triton.jit
def _store_tile(target: tl.tensor, first_row: tl.tensor, tile: tl.tensor, wanted: tl.tensor) -> None:
    offsets = tl.arange(0, CHUNK)[:, None] * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(target + first_row * tile.shape[1] + offsets, tile, wanted)


@triton.jit
def _ends_span(states: tl.tuple, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    is_last = owner_of(states, token, tokens) != owner_of(states, token + 1, tokens)
    return is_last | (slot_of(states, token, tokens) >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    v: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    log_decay: tl.tuple,
    rate: tl.tuple,
    states: tl.tuple,
    prepared: tl.tuple,
    firsts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    KEY: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Keys and queries have length 1, so float16 holds all but the values."""
    pdl_wait(PDL)
    head, index = tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    first = tl.program_id(0).to(tl.int64) // HEADS * CHUNK
    token = first + index
    request, row, column = owner_of(states, token, tokens), index[:, None], index[None, :]
    real, inside = request >= 0, (token < tokens)[:, None]
    tl.store(firsts + request, token, real & (head == 0) & (request != owner_of(states, token - 1, tokens)))
    if tl.min(request) < 0:
        results = out + (token[:, None] * HEADS + head) * VALUE + tl.arange(0, VALUE)[None, :]
        tl.store(results, 0.0, inside & ~real[:, None])

    ends = _ends_span(states, token, tokens).to(tl.int32)
    segment = tl.cumsum(ends, 0) - ends
    together = segment[:, None] == segment[None, :]
    queries, query_size = _unit(_tile_of(q, token, head, real, KEY), EPS)
    keys, key_size = _unit(_tile_of(k, token, head, real, KEY), EPS)
    logs = tl.maximum(_tile_of(log_decay, token, head, real, KEY) * LOG2_E, LEAST_EXPONENT, tl.PropagateNan.ALL)
    log_size = tl.sum(logs, 1)
    exponents = _isolated(logs, log_size).to(tl.float16)
    share = tl.load(rate[0] + token * rate[1] + head * rate[2], real, 0.0).to(tl.float32)
    poison = 0.0 * (query_size + key_size + log_size + share)  # NaN for a token that has a value which is not finite
    share = tl.where(poison == 0, share, 0.0)

    u, w, faded_q, p, faded_k, log_kept = prepared
    place = head.to(tl.int64) * tokens + first
    to_end = tl.exp2(_summed(together & (column > row), exponents))
    _store_tile(faded_k, place, keys * to_end, inside)

    inverse = tl.where(row == column, 1.0, 0.0)
    scores = tl.where(row == column, tl.dot(queries, tl.trans(keys)), 0.0)
    for level in tl.range(LEVELS, num_stages=1):
        half = 1 << level
        cut = (row | (2 * half - 1)) - half  # the last token of the earlier half
        between = (column > tl.minimum(row, cut)) & (column <= tl.maximum(row, cut))
        factors = tl.exp2(_summed(between, exponents)).to(tl.float16)
        faded, meet = keys * factors, together & (row > column) & ((row ^ column) >> level == 1)
        scores = tl.where(meet, tl.dot(queries * factors, tl.trans(faded)), scores)
        overlaps = tl.where(meet, tl.dot(faded, tl.trans(faded)) * -share[:, None], 0.0).to(tl.float16)
        halves = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(halves, overlaps).to(tl.float16), halves, inverse)

    weighted = inverse * share[None, :]
    _store_tile(p, place, scores * SCALE, inside)
    log_from_start = _summed(together & (column <= row), exponents)
    _store_tile(log_kept, place, log_from_start, inside & ((ends > 0) | (index == CHUNK - 1))[:, None])
    from_start = tl.exp2(log_from_start).to(tl.float16)
    _store_tile(faded_q, place, (queries * from_start).to(tl.float32) * SCALE, inside)
    _store_tile(w, place, tl.dot(weighted.to(tl.float16), keys * from_start), inside)
    values = _tile_of(v, token, head, real, VALUE)
    value_size = tl.sum(values * 0.0, 1)
    mixed = tl.dot(weighted.to(u.dtype.element_ty), _isolated(values, value_size).to(u.dtype.element_ty))
    _store_tile(u, place, mixed + (poison + value_size)[:, None], inside)


@triton.jit
def _end_of_span(states: tl.tuple, first: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The next token from `first` on that is its request's last, or whose state is kept."""
    last = tokens
    while last == tokens:
        later = first + tl.arange(0, SEARCHED)
        last = tl.min(tl.where(_ends_span(states, later, tokens), later, tokens))
        first += SEARCHED
    return last


@triton.jit(do_not_specialize=["tokens"])
def _carry(
    prepared: tl.tuple,
    firsts: tl.tensor,
    states: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    KEY: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has some rows of one head's state. The last requests come first, as engines put the long ones there."""
    pdl_wait(PDL)
    PARTS: tl.constexpr = VALUE // BLOCK_V
    request = (tl.num_programs(0) - 1 - tl.program_id(0)) // (HEADS * PARTS)
    head, rows = tl.program_id(0) // PARTS % HEADS, tl.program_id(0) % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
    first = tl.load(firsts + request)  # it is any number if the request has no token
    if owner_of(states, first, tokens) == request:
        u, w, faded_q, p, faded_k, log_kept = prepared
        index, columns, base = tl.arange(0, CHUNK), tl.arange(0, KEY), head.to(tl.int64) * tokens
        offsets = (head * VALUE + rows[None, :]) * KEY + columns[:, None]  # the state is held transposed
        state = load_state(states, start_of(states, request), offsets, True)
        while owner_of(states, first, tokens) == request:
            last = _end_of_span(states, first, tokens)
            for tile in tl.range(first // CHUNK, last // CHUNK + 1, num_stages=STAGES):
                token = (index + tile * CHUNK)[:, None]
                own, place = (token >= first) & (token <= last), base + token
                by_key, before = place * KEY + columns[None, :], state.to(u.dtype.element_ty)
                end = base + tl.minimum(tile * CHUNK + CHUNK - 1, last)
                fade = tl.exp2(tl.load(log_kept + end * KEY + columns).to(tl.float32))
                values = tl.load(u + place * VALUE + rows[None, :], own, 0.0)
                readers, queries = tl.load(w + by_key, own, 0.0), tl.load(faded_q + by_key, own, 0.0)
                keys, scores = (
                    tl.load(faded_k + by_key, own, 0.0),
                    tl.load(p + place * CHUNK + index[None, :], own, 0.0),
                )
                corrections = (values - tl.dot(readers, before)).to(before.dtype)
                state = tl.dot(tl.trans(keys), corrections, state * fade[:, None])
                results = tl.dot(scores, corrections, tl.dot(queries, before))
                tl.store(out + (token.to(tl.int64) * HEADS + head) * VALUE + rows[None, :], results, own)
            keep_state(states, slot_of(states, last, tokens), offsets, True, state)
            first = last + 1


def chunked_delta_rule(
    v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, rate: Tensor, states: CarriedStates
) -> Tensor:
    (tokens, heads, value), key, requests = v.shape, k.shape[2], len(states.starts)
    out, firsts, where = v.new_empty(v.shape), v.new_empty(requests, dtype=torch.int32), state_args(states)
    matrices = (v.new_empty((heads, tokens, width)) for width in (value, key, key, CHUNK.value, key))
    prepared = *matrices, v.new_empty((heads, tokens, key), dtype=torch.float16)
    by_head = ((tensor, *tensor.stride()[:2]) for tensor in (*map(dense_rows, (v, q, k, log_decay)), rate))
    sizes = {"HEADS": heads, "VALUE": value, "KEY": key}
    carrying = recurrence_rules.chunked_delta_rule(tokens, heads, value)

    grid = (cdiv(tokens, CHUNK.value) * heads,)
    scales = {"SCALE": key**-0.5, "EPS": UNIT_EPS}
    launch(_prepare, grid, *by_head, where, prepared, firsts, out, tokens, **sizes, **scales)
    grid = (requests * heads * value // carrying["BLOCK_V"],)
    launch(_carry, grid, prepared, firsts, where, out, tokens, **sizes, **carrying)
    return out
