"""The experts in three kernels: gate and up with the activation, down, and the weighted sum.

Work is cut into tiles of rows that share an expert. The shared expert's tiles come after the routed ones'.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from ....formats.fp8 import GROUP, Activations, cdiv, rows_of
from ....formats.weights import PLAIN, Weight
from ....ops.experts import Biases, Mlp
from ....ops.formula import SWIGLU, Formula
from ... import tuning
from ...codegen import triton_function
from ...table import NARROW_EXPERTS
from ...tuning import expert_rules
from ..common import (
    TYPES,
    abilities,
    activation_args,
    activation_block,
    launch,
    multiply_block,
    pdl_wait,
    scale_stride,
    to_fp8,
    weight_args,
)
from .routing import experts_at, group


@triton.jit
def _pointer(
    routed: tl.tensor, stride: tl.tensor, shared: tl.tensor, expert: tl.tensor, is_shared: tl.tensor
) -> tl.tensor:
    pointer = routed + expert.to(tl.int64) * stride
    if shared is not None:
        if is_hip():  # Triton 3.6 cannot choose between two pointers there; integers lose their known alignment
            pointer = tl.where(is_shared, shared.to(tl.int64), pointer.to(tl.int64)).to(routed.dtype)
        elif is_shared:
            pointer = shared
    return pointer


@triton.jit
def _weight_of(both: tl.tuple, expert: tl.tensor, is_shared: tl.tensor) -> tl.tuple:
    routed, strides, shared = both
    data = _pointer(routed[0], strides[0], shared[0], expert, is_shared)
    scale, tensor_scale = data, data  # unused by formats that lack them
    if routed[1] is not None:
        scale = _pointer(routed[1], strides[1], shared[1], expert, is_shared)
    if routed[2] is not None:
        tensor_scale = _pointer(routed[2], strides[2], shared[2], expert, is_shared)
    if shared[3] is not None:  # its rows are shorter
        row, scale_row = tl.where(is_shared, shared[3], routed[3]), tl.where(is_shared, shared[4], routed[4])
        return data, scale, tensor_scale, row, scale_row
    else:
        return data, scale, tensor_scale, routed[3], routed[4]


@triton.jit
def _multiply_strided(
    total: tl.tensor,
    weight: tl.tuple,
    rows: tl.tensor,
    x: tl.tensor,
    block: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`multiply_block` for a plain weight stored as [in, out]. Clamping the rows would hide that they are adjacent."""
    columns = block * 128 + tl.arange(0, 128)[None, :]
    places = weight[0] + rows.to(tl.int64)[:, None] * weight[3] + columns.to(tl.int64) * weight[4]
    return tl.dot(tl.load(places, (rows < ROWS)[:, None] & (columns < COLUMNS), 0.0), tl.trans(x), total)


@triton.jit
def _multiply_pairs(
    total: tl.tensor,
    gates: tl.tuple,
    ups: tl.tuple,
    first_row: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    """`multiply_block` on whole FP8 blocks, for rows of gate and up in turn."""
    pairs = tl.arange(0, total.shape[0])[:, None]
    is_gate, band = pairs % 2 == 0, first_row // 128
    # Triton 3.8 would load single bytes through a choice of two pointers. Both weights start on 16 bytes.
    units_apart = (ups[0].to(tl.int64) - gates[0].to(tl.int64)) // 16
    starts = gates[0] + pairs % 2 * units_apart * 16 + (first_row + pairs // 2).to(tl.int64) * gates[3]
    codes = tl.load(starts + block * 128 + tl.arange(0, 128)[None, :])
    scales = tl.where(is_gate, tl.load(gates[1] + band * gates[4] + block), tl.load(ups[1] + band * ups[4] + block))
    return total + tl.dot(codes, tl.trans(x)) * (x_scales[None, :] * scales.to(tl.float32))


@triton.jit
def _fixed_swiglu(inputs: tl.tuple, inside: tl.constexpr) -> tl.tuple:
    """With the instructions of `fixed_sigmoid` in ptx.cuh, so that ordered_up.cu can give the same bits."""
    asm: tl.constexpr = """{ .reg .f32 t; mul.rn.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t;
        add.rn.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 $0, t; }"""
    sigmoid = tl.inline_asm_elementwise(asm, "=r,r", [inputs[0]], dtype=tl.float32, is_pure=True, pack=1)
    return (inputs[0] * sigmoid * inputs[1],)


@triton.jit
def _plus_bias(
    total: tl.tensor, bias: tl.tuple, expert: tl.tensor, rows: tl.tensor, FLIPPED: tl.constexpr = False
) -> tl.tensor:
    if bias is not None:
        values = tl.load(bias[0] + expert * bias[1] + rows * bias[2]).to(tl.float32)
        total += values[None, :] if FLIPPED else values[:, None]
    return total


@triton.jit
def _work(
    layout: tl.tuple,
    tile: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tl.tuple:
    """A tile's expert (-1 for an unused tile), and for each of its rows the token and whether there is one."""
    lanes, is_shared = tl.arange(0, BLOCK_T), tile >= tiles
    if layout[1].dtype.element_ty != tl.int32:  # one token's (experts, weights): tile j is its choice j.
        return tl.where(is_shared, 0, experts_at(layout, tile, ~is_shared, EXPERTS)), lanes * 0, lanes == 0
    else:
        expert = tl.load(layout[0] + tile, ~is_shared, 0)
        routed = tl.load(layout[1] + tile * BLOCK_T + lanes, ~is_shared, 0)
        token = tl.where(is_shared, (tile - tiles) * BLOCK_T + lanes, routed // K)
        real = (routed >= 0) & (token < tokens)
        return expert, tl.where(real, token, 0), real


@triton.jit(do_not_specialize=["tokens", "tiles", "capacity"])
def _up(
    x: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    gate_bias: tl.tuple,
    up_bias: tl.tuple,
    layout: tl.tuple,
    out: tl.tuple,
    tokens: tl.tensor,
    tiles: tl.tensor,
    capacity: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
    CUT: tl.constexpr = 0,
    PAIRED: tl.constexpr = False,
    BLOCK_K: tl.constexpr = 128,
) -> None:
    """CUT is the shared expert's number of hidden values, if it has fewer.

    PAIRED makes one product of FP8 gate and up rows, so that 32 of each fill a tensor core's tile.
    """
    PARTS: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    FLIPPED: tl.constexpr = FORMAT == "fp8_block" and BLOCK_T >= 64
    pdl_wait(PDL)
    tile, first_row = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BLOCK_N
    expert, chosen, real = _work(layout, tile, tiles, tokens, K, EXPERTS, BLOCK_T)
    if CUT:
        tl.static_assert(CUT % BLOCK_N == 0)
        expert = tl.where((tile >= tiles) & (first_row >= CUT), -1, expert)
    if expert >= 0:
        rows = first_row + tl.arange(0, BLOCK_N)
        safe = tl.minimum(rows, ROWS - 1)
        gates, ups = _weight_of(gate, expert, tile >= tiles), _weight_of(up, expert, tile >= tiles)
        opening = tl.zeros((BLOCK_T, BLOCK_N) if FLIPPED else (BLOCK_N, BLOCK_T), tl.float32)
        passing = tl.zeros_like(opening)
        if FORMAT == "interleaved" or PAIRED:  # one product gives both, so that every load is contiguous
            pairs, both = 2 * first_row + tl.arange(0, 2 * BLOCK_N), tl.zeros((2 * BLOCK_N, BLOCK_T), tl.float32)
        for block in tl.range(0, (COLUMNS + BLOCK_K - 1) // BLOCK_K, num_stages=STAGES):
            part, gains = activation_block(x, chosen, real, tokens, block, COLUMNS, BLOCK_K)
            if PAIRED:
                both = _multiply_pairs(both, gates, ups, first_row, part, gains, block)
            elif FORMAT == "interleaved":
                both = _multiply_strided(both, gates, pairs, part, block, 2 * ROWS, COLUMNS)
            elif FORMAT == "strided":
                opening = _multiply_strided(opening, gates, rows, part, block, ROWS, COLUMNS)
                passing = _multiply_strided(passing, ups, rows, part, block, ROWS, COLUMNS)
            else:
                opening = multiply_block(
                    opening, gates, safe, first_row, part, gains, block, COLUMNS, FORMAT, FLIPPED, BLOCK_K
                )
                passing = multiply_block(
                    passing, ups, safe, first_row, part, gains, block, COLUMNS, FORMAT, FLIPPED, BLOCK_K
                )
        if FORMAT == "interleaved" or PAIRED:
            opening, passing = tl.split(tl.permute(tl.reshape(both, (BLOCK_N, 2, BLOCK_T)), (0, 2, 1)))
        opening = _plus_bias(opening, gate_bias, expert, safe, FLIPPED)
        passing = _plus_bias(passing, up_bias, expert, safe, FLIPPED)
        hidden = ACTIVATION((opening, passing), True)[0].to(DTYPE)
        if FLIPPED:
            hidden = tl.trans(hidden)
        places = tile.to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
        if out[1] is not None:
            tl.static_assert(BLOCK_N == 128)
            hidden, steps = to_fp8(hidden.to(tl.float32), 0, out[0])
            tl.store(out[1] + first_row // 128 * scale_stride(capacity) + places, steps)
        tl.store(out[0] + places[None, :] * out[2] + rows[:, None], hidden, real[None, :] & (rows < ROWS)[:, None])


@triton.jit(do_not_specialize=["tokens", "tiles", "capacity"])
def _down(
    hidden: tl.tuple,
    down: tl.tuple,
    bias: tl.tuple,
    layout: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    capacity: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
    STEPS: tl.constexpr = 0,
    CUT: tl.constexpr = 0,
    BLOCK_K: tl.constexpr = 128,
) -> None:
    """With STEPS, the hidden rows are narrow: they are quantized here, and held while so many tiles of rows pass."""
    SPAN: tl.constexpr = BLOCK_N * max(STEPS, 1)
    PARTS: tl.constexpr = (ROWS + SPAN - 1) // SPAN
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK_K - 1) // BLOCK_K
    FLIPPED: tl.constexpr = FORMAT == "fp8_block" and BLOCK_T >= 64
    pdl_wait(PDL)
    tile, start = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * SPAN
    expert, _, real = _work(layout, tile, tiles, tokens, K, EXPERTS, BLOCK_T)
    places = tile * BLOCK_T + tl.arange(0, BLOCK_T)
    if expert >= 0:
        weight, held = _weight_of(down, expert, tile >= tiles), ()
        for i in tl.static_range(BLOCKS if STEPS else 0):
            operand = activation_block(hidden, places, real, capacity, i, COLUMNS)
            held += (to_fp8(operand[0].to(tl.float32), 1, weight[0]) if FORMAT == "fp8_block" else operand,)
        for step in tl.range(0, SPAN // BLOCK_N, num_stages=STAGES):
            first_row = start + step * BLOCK_N
            rows = first_row + tl.arange(0, BLOCK_N)
            safe, first_row = tl.minimum(rows, ROWS - 1), tl.minimum(first_row, ROWS - 1)
            if ROWS % SPAN == 0:
                safe = rows
            total = tl.zeros((BLOCK_T, BLOCK_N) if FLIPPED else (BLOCK_N, BLOCK_T), tl.float32)
            if STEPS:
                for i in tl.static_range(BLOCKS):
                    x, factors = held[i]
                    if FORMAT == "strided":
                        total = _multiply_strided(total, weight, rows, x, i, ROWS, COLUMNS)
                    else:
                        total = multiply_block(total, weight, safe, first_row, x, factors, i, COLUMNS, FORMAT, FLIPPED)
            else:
                for j in tl.range(
                    0, tl.where(tile >= tiles, CUT // BLOCK_K, BLOCKS) if CUT else BLOCKS, num_stages=STAGES
                ):
                    x, factors = activation_block(hidden, places, real, capacity, j, COLUMNS, BLOCK_K)
                    if FORMAT == "strided":
                        total = _multiply_strided(total, weight, rows, x, j, ROWS, COLUMNS)
                    else:
                        total = multiply_block(
                            total, weight, safe, first_row, x, factors, j, COLUMNS, FORMAT, FLIPPED, BLOCK_K
                        )
            if FLIPPED:
                total = tl.trans(total)
            total = _plus_bias(total, bias, expert, safe)
            where = places.to(tl.int64)[None, :] * ROWS + rows[:, None]
            tl.store(out + where, total, real[None, :] & (rows < ROWS)[:, None])


@triton.jit
def _sum(
    results: tl.tensor,
    shared: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if shared is not None:
        total += tl.load(shared + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    for j in tl.static_range(K):
        weight = tl.load(weights + token * K + j).to(tl.float32)
        row = (token * K + j) * TILE if rows is None else tl.load(rows + token * K + j).to(tl.int64)
        total += (
            tl.load(results + row * WIDTH + columns, (columns < WIDTH) & (weight != 0), 0.0).to(tl.float32) * weight
        )
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def weighted_sum(results: Tensor, shared: Tensor | None, rows: Tensor | None, weights: Tensor, tile: int) -> Tensor:
    (tokens, k), width = weights.shape, results.shape[1]
    out = results.new_empty((tokens, width))
    grid = tokens, cdiv(width, 1024)
    launch(_sum, grid, results, shared, rows, weights.contiguous(), out, K=k, WIDTH=width, TILE=tile, BLOCK=1024)
    return out


def _order(*weights: Weight) -> str:
    """The FORMAT in which a stage reads its weights."""
    first, last = weights[0].data, weights[-1].data
    if weights[0].format != PLAIN or first.stride(-1) == last.stride(-1) == 1:
        return weights[0].base
    alternate = first.stride() == last.stride() and first.stride(-2) == 2
    return "interleaved" if alternate and last.data_ptr() - first.data_ptr() == first.itemsize else "strided"


def _both(routed: Weight, shared: Weight | None, order: str) -> tuple[Any, ...]:
    args, strides = weight_args(routed), tuple(0 if t is None else t.stride(0) for t in routed[:3])
    if order in ("strided", "interleaved"):
        args = *args[:3], 1 if order == "interleaved" else args[3], routed.data.stride(-1)
    other = weight_args(shared)[: 3 if shared.columns == routed.columns else 5] if shared else ()
    return args, strides, (*other, *[None] * (5 - len(other)))


def moe(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
    *,
    finish: Callable[[Any, int], Tensor] | None = None,
    added: Tensor | None = None,
) -> Tensor:
    """`finish` takes the place of the last two kernels. It is given the hidden rows, and how many a tile has.

    `added` takes the place of a shared expert's results.
    """
    (tokens, k), count, like = experts.shape, len(routed.gate.data), rows_of(x)
    orders = [_order(routed.gate, routed.up)] * 2 + [_order(routed.down)]
    gate, up, down = map(_both, routed, shared or (None,) * 3, orders)
    *early, late = ((bias, *bias.stride()) for bias in biases) if biases else (None,) * 3
    inner, width, format = routed.gate.rows, routed.down.rows, routed.gate.base
    if narrow := inner <= NARROW_EXPERTS:
        first, second = expert_rules.narrow_experts(tokens, k / count, inner, width, format, abilities().hopper)
    else:
        in_rows = orders[0] == orders[2] == PLAIN
        first, second = (expert_rules.experts(tokens, stage, k / count, format, in_rows) for stage in ("up", "down"))
    if first.get("PAIRED") and any(w.data.data_ptr() % 16 for w in (*routed[:2], *(shared or ())[:2])):
        first |= {"PAIRED": 0, "BLOCK_N": 64, "num_stages": 4}
    is_fixed = tuning.is_invariant() and abilities().hopper and activation == SWIGLU
    tile = first["BLOCK_T"]
    groups = group(experts, weights, count, tile) if tokens > 1 else None
    layout = (groups.experts, groups.picks) if groups else (experts.contiguous(), weights.contiguous())
    tiles = layout[0].numel()
    all_tiles = tiles + (cdiv(tokens, tile) if shared else 0)
    capacity = all_tiles * tile
    hidden: Tensor | Activations = like.new_empty((capacity, inner), dtype=x.dtype)
    if isinstance(x, Activations) and not narrow:
        hidden = Activations.empty(like, capacity, inner, x.dtype)
    sizes, constants = (tokens, tiles, capacity), {"K": k, "EXPERTS": count}
    constants |= {"CUT": shared.gate.rows} if shared and shared.gate.rows < inner else {}
    launch(
        _up,
        (all_tiles * cdiv(inner, first["BLOCK_N"]),),
        *(activation_args(x), gate, up, *early, layout, activation_args(hidden), *sizes),
        ROWS=inner,
        COLUMNS=routed.gate.columns,
        FORMAT=orders[0],
        DTYPE=TYPES[x.dtype],
        ACTIVATION=_fixed_swiglu if is_fixed else triton_function(activation),
        STAGES=first["num_stages"],
        **constants | first,
    )
    if finish:
        return finish(hidden, tile)
    results = like.new_empty((capacity, width), dtype=x.dtype)
    launch(
        _down,
        (all_tiles * cdiv(width, second["BLOCK_N"] * second.get("STEPS", 1)),),
        *(activation_args(hidden), down, late, layout, results, *sizes),
        ROWS=width,
        COLUMNS=inner,
        FORMAT=orders[2],
        STAGES=second["num_stages"],
        **constants | second,
    )
    return weighted_sum(results, results[tiles * tile :] if shared else added, groups and groups.rows, weights, tile)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def _gather(
    x: tl.tuple,
    picks: tl.tensor,
    out: tl.tuple,
    tokens: tl.tensor,
    capacity: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    rows = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    pick = tl.load(picks + rows)
    real, token = pick >= 0, tl.maximum(pick, 0) // K
    if tl.max(pick, 0) >= 0:
        for block in range(tl.program_id(1), WIDTH // 128, tl.num_programs(1)):
            codes, scales = activation_block(x, token, real, tokens, block, WIDTH)
            tl.store(out[0] + rows[:, None] * WIDTH + block * 128 + tl.arange(0, 128)[None, :], codes, real[:, None])
            tl.store(out[1] + block * scale_stride(capacity) + rows, scales, real)


def gather_rows(x: Activations, picks: Tensor, k: int) -> Activations:
    """Each pick's token in its row, for a vendor's grouped GEMM. Padding rows are left as they are."""
    (tokens, width), capacity = x.codes.shape, len(picks)
    out = Activations.empty(x.codes, capacity, width, x.dtype)
    grid = capacity // 32, min(8, width // GROUP)
    launch(_gather, grid, activation_args(x), picks, activation_args(out), tokens, capacity, K=k, WIDTH=width)
    return out
