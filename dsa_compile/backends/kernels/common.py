"""Launching, and the device functions that several kernels share."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.caches import KINDS
from ...formats.fp8 import FP8, Activations
from ...formats.weights import Weight
from ...ops.rows import Rotation
from ..symbols import current_symbol
from ..tuning import is_invariant

PORTABLE = {"num_stages": 2, "STAGES": 2, "UNROLL": 1, "num_warps": 8}
# Cache layouts go by their number, since Triton cannot nest a string in a tuple.
FP8_PLAIN, FP8_LATENT, FP8_SCALED, SHUFFLED_KEYS, MX_KEYS, FP4_KEYS = (
    tl.constexpr(KINDS.index(kind))
    for kind in ("fp8_plain", "fp8_latent", "fp8_scaled", "fp8_keys_shuffled", "fp8_keys_mx", "fp4_keys")
)
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
# Triton compares a launch's constants with the last one's in Python, unless they are the same objects.
constant = functools.lru_cache(None, typed=True)(tl.constexpr)


class Abilities(NamedTuple):
    hopper: bool = False  # the tuned pipelines fit its shared memory, and it has programmatic dependent launch (PDL)
    fp8: bool = True


@functools.cache
def abilities() -> Abilities:
    if triton.knobs.runtime.interpret:
        return Abilities()
    target = triton.runtime.driver.active.get_current_target()
    if target.backend != "cuda":
        return Abilities()
    return Abilities(target.arch == 90, target.arch >= 89)


def _as_bytes(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return getattr(type(arg), "_make", tuple)(map(_as_bytes, arg))
    return arg.view(torch.uint8) if isinstance(arg, Tensor) and arg.dtype == FP8 else arg


class _Renamed(triton.JITFunction):
    """A kernel under another symbol. Triton's disk cache would not tell the two apart."""

    def __init__(self, kernel: triton.JITFunction, symbol: str) -> None:
        super().__init__(kernel.fn, do_not_specialize=kernel.do_not_specialize, repr=lambda _: symbol)

    @property
    def cache_key(self) -> str:
        return super().cache_key + self.repr(None)


_RENAMED: dict[tuple[Any, str], _Renamed] = {}


def _named_for_its_launch(kernel: Any) -> Any:
    if not isinstance(kernel, triton.JITFunction):  # the interpreter runs it
        return kernel
    symbol = current_symbol(kernel.fn.__name__)
    if (kernel.fn, symbol) not in _RENAMED:
        _RENAMED[kernel.fn, symbol] = _Renamed(kernel, symbol)
    return _RENAMED[kernel.fn, symbol]


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Where there is no FP8 type, kernels get its bytes, and convert them in `widened` and `narrowed`."""
    can = abilities()
    if not can.hopper:
        constants |= {name: min(constants[name], most) for name, most in PORTABLE.items() if name in constants}
    if not (can.hopper and constants.get("maxnreg")):
        constants.pop("maxnreg", None)
    if can.hopper:  # ROCm's Triton rejects this keyword even when it is False
        constants["launch_pdl"] = True
    _named_for_its_launch(kernel)[grid](*(args if can.fp8 else _as_bytes(args)), **constants, PDL=can.hopper)


def separate_roundings() -> dict[str, bool]:
    """For an invariant launch: which products fuse with the sum after them may depend on a build's tiles."""
    return {"enable_fp_fusion": False} if is_invariant() else {}


def dense_rows(x: Tensor) -> Tensor:
    """Kernels take any strides but the last."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def rotation_args(rotation: Rotation | None) -> tuple[Any, ...] | None:
    if rotation is None:
        return None
    cos, sin = dense_rows(rotation.cos), dense_rows(rotation.sin)
    constants = rotation.interleaved, rotation.start, rotation.width, cos.shape[-1] == rotation.width
    return cos, sin, cos.stride(0), sin.stride(0), *map(constant, constants)


def weight_args(weight: Weight) -> tuple[Any, ...]:
    """(data, scale, tensor scale, the row strides of the first two)."""
    return *weight[:3], weight.data.stride(-2), 0 if weight.scale is None else weight.scale.stride(-2)


def activation_args(x: Tensor | Activations) -> tuple[Any, ...]:
    """(values, scales or None, row stride)."""
    values, scales = x[:2] if isinstance(x, Activations) else (dense_rows(x), None)
    return values, scales, values.stride(0)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the kernel ahead, and only then let the next one start: so all earlier ones have ended when it does.

    This must precede every store, and every load of anything that the kernel ahead may write.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr) -> None:
    """Ask for BYTES at each pointer to be brought into L2. This reads nothing, so it may precede the wait."""
    aligned = pointers.to(tl.int64, bitcast=True) & -16
    size = tl.where(wanted, BYTES // 16 * 16, tl.zeros(aligned.shape, tl.int32))
    # Triton gives a short vector to several threads each, so only the first copy asks.
    asm: tl.constexpr = """{ .reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3; setp.ne.and.u32 p, $2, 0, p;
        @p cp.async.bulk.prefetch.L2.global [$1], $2; }"""
    tl.inline_asm_elementwise(asm, "=&r,l,r,r", [aligned, size, aligned.numel], dtype=tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def _halvings(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def pairwise_sum(x: tl.tensor) -> tl.tensor:
    """Neighbours are added, then neighbouring sums. The order of `tl.sum` depends on which threads hold the values."""
    for _ in tl.static_range(_halvings(x.shape[0])):
        x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2)), 1)
    return tl.sum(x)


@triton.jit
def scale_stride(tokens: tl.tensor) -> tl.tensor:
    """Of `Activations.scales`."""
    return (tokens + 3) // 4 * 4


@triton.jit
def widened(codes: tl.tensor) -> tl.tensor:
    """FP8 in a type that this GPU computes with. Its bits at the top of a float16 are its value times 2 ** -8."""
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.int32)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256).to(tl.float16)
    else:
        return codes


@triton.jit
def narrowed(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Float32 within FP8's range, rounded to FP8, as the pointer `like` holds it."""
    if like.dtype.element_ty == tl.uint8:
        bits = (tl.minimum(tl.abs(x), 448.0)).to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        small = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum rounds to steps of 2 ** -9
        code = tl.where(x != x, 0x7F, tl.where(tl.abs(x) < 0.015625, small, normal))
        return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    else:
        return x.to(tl.float8e4nv)


@triton.jit
def to_fp8(x: tl.tensor, AXIS: tl.constexpr, like: tl.tensor, POWER_OF_TWO: tl.constexpr = False) -> tl.tuple:
    """Codes and scales, as `Activations.encode` makes them, of groups that lie along AXIS."""
    scales = tl.maximum(tl.max(tl.abs(x), AXIS), 1e-10) * (1 / 448)
    if POWER_OF_TWO:
        scales = power_of_two_above(scales)
    return narrowed(x * tl.expand_dims(1 / scales, AXIS), like), scales


@triton.jit
def power_of_two_above(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def vector_scale(amax: tl.tensor) -> tl.tensor:
    """The indexer's scale, as in `quantize_vectors`."""
    return power_of_two_above(tl.div_rn(tl.maximum(amax, 1e-4), 448.0))


@triton.jit
def key_places(offsets: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Where these tokens' columns lie within a page of keys."""
    if KIND == SHUFFLED_KEYS:
        return offsets // 16 * (16 * WIDTH) + offsets % 16 * 16 + (columns // 16 * 256 + columns % 16)
    else:
        return offsets * WIDTH + columns


@triton.jit
def partner(columns: tl.tensor, rotation: tl.tuple) -> tl.tensor:
    """The column that RoPE mixes each column with; itself outside the rotated range."""
    START: tl.constexpr = rotation[5]
    WIDTH: tl.constexpr = rotation[6]
    local = columns - START
    other = local ^ 1 if rotation[4] else tl.where(local < WIDTH // 2, local + WIDTH // 2, local - WIDTH // 2)
    return tl.where((local >= 0) & (local < WIDTH), other + START, columns)


@triton.jit
def rotate(x: tl.tensor, other: tl.tensor, tokens: tl.tensor, columns: tl.tensor, rotation: tl.tuple) -> tl.tensor:
    """RoPE in float32, given each column's value and its partner's."""
    WIDTH: tl.constexpr = rotation[6]
    local = columns - rotation[5]
    inside = (local >= 0) & (local < WIDTH)
    pair = local // 2 if rotation[4] else local % (WIDTH // 2)
    leads = local % 2 == 0 if rotation[4] else local < WIDTH // 2
    at = local if rotation[7] else pair
    cos = tl.load(rotation[0] + tokens * rotation[2] + at, inside, 1.0).to(tl.float32)
    sin = tl.load(rotation[1] + tokens * rotation[3] + at, inside, 0.0).to(tl.float32)
    return tl.where(inside, x * cos + other * tl.where(leads, -sin, sin), x)


@triton.jit
def load_rotated(
    rows: tl.tensor, tokens: tl.tensor, rotation: tl.tuple, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """COUNT columns at each of the pointers `rows` [n, 1], after RoPE. `tokens` is [n, 1] or [1, 1]."""
    columns = tl.arange(0, BLOCK)[None, :]
    x = load_columns(rows, columns, COUNT, COUNT == BLOCK)
    if rotation is not None:
        if rotation[4] and rotation[6] == BLOCK and not rotation[7]:  # whole rows of pairs: every load is contiguous
            pairs = tl.arange(0, BLOCK // 2)[None, :]
            cos = tl.load(rotation[0] + tokens * rotation[2] + pairs).to(tl.float32)
            sin = tl.load(rotation[1] + tokens * rotation[3] + pairs).to(tl.float32)
            a, b = tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], BLOCK // 2, 2)))
            x = tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), x.shape).to(x.dtype)
        else:
            if rotation[4] and rotation[5] % 2 == 0:
                even, odd = tl.split(tl.reshape(x, (x.shape[0], BLOCK // 2, 2)))
                other = tl.reshape(tl.join(odd, even), x.shape)
            else:
                at = partner(columns, rotation)
                if not rotation[4] and rotation[5] % 8 == 0 and rotation[6] % 16 == 0:  # allows loads of 16 bytes
                    at = tl.max_contiguous(tl.multiple_of(at, (1, 8)), (1, 8))
                other = load_columns(rows, at, COUNT, COUNT == BLOCK)
            x = rotate(x.to(tl.float32), other.to(tl.float32), tokens, columns, rotation).to(x.dtype)
    return x


@triton.jit
def _spread(scales: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """[rows, groups] -> [rows, groups * SIZE]."""
    wide = tl.broadcast_to(scales[:, :, None], (scales.shape[0], scales.shape[1], SIZE))
    return tl.reshape(wide, (scales.shape[0], scales.shape[1] * SIZE))


@triton.jit
def _fp4_value(nibbles: tl.tensor) -> tl.tensor:
    """The code's bits, put at the bottom of a float16's exponent, are its value times 2 ** -14."""
    bits = ((nibbles & 7) << 9) | ((nibbles & 8) << 12)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _from_e8m0(exponents: tl.tensor) -> tl.tensor:
    return tl.maximum(exponents.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True)


@triton.constexpr_function
def _block_size(format: str, axis: int) -> int:
    """Read from the name, since Triton lets a kernel reach no ordinary function."""
    return int(("1x32" if format == "mxfp8" else format.rpartition("_")[2]).split("x")[axis])


@triton.jit
def load_columns(pointers: tl.tensor, columns: tl.tensor, LIMIT: tl.constexpr, EVEN: tl.constexpr) -> tl.tensor:
    """A tile with zeros from column LIMIT on. EVEN promises that there are no such columns."""
    if EVEN:
        return tl.load(pointers + columns)
    else:
        zeros = tl.zeros((1, 1), tl.float32).to(pointers.dtype.element_ty)
        return tl.load(pointers + columns, columns < LIMIT, zeros)


@triton.jit
def weight_tile(
    weight: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """The values in `rows` and BLOCK columns from `start`, a multiple of BLOCK: float32, or as stored if plain."""
    data, scale, tensor_scale, stride, scale_row = weight
    EVEN: tl.constexpr = COLUMNS % BLOCK == 0
    base = data + rows.to(tl.int64)[:, None] * stride
    if FORMAT == "plain":
        return load_columns(base, start + tl.arange(0, BLOCK)[None, :], COLUMNS, EVEN)
    elif FORMAT == "fp8_block":
        values = widened(load_columns(base, start + tl.arange(0, BLOCK)[None, :], COLUMNS, EVEN)).to(tl.float32)
        if BLOCK <= 128:
            return values * tl.load(scale + rows // 128 * scale_row + start // 128).to(tl.float32)[:, None]
        else:
            groups = start // 128 + tl.arange(0, BLOCK // 128)[None, :]
            scales = load_columns(scale + (rows // 128 * scale_row)[:, None], groups, (COLUMNS + 127) // 128, EVEN)
            return values * _spread(scales.to(tl.float32), 128)
    elif FORMAT == "int4":
        pairs = load_columns(base, start // 2 + tl.arange(0, BLOCK // 2)[None, :], COLUMNS // 2, EVEN).to(tl.int32)
        groups = start // 32 + tl.arange(0, BLOCK // 32)[None, :]
        scales = load_columns(scale + rows.to(tl.int64)[:, None] * scale_row, groups, COLUMNS // 32, EVEN)
        return (tl.interleave(pairs & 15, pairs >> 4) - 8).to(tl.float32) * _spread(scales.to(tl.float32), 32)
    elif FORMAT != "mxfp4" and FORMAT != "nvfp4":  # FP8 in other blocks, whose scales meet 16-bit activations
        SPAN: tl.constexpr = min(_block_size(FORMAT, 1), BLOCK)
        values = widened(load_columns(base, start + tl.arange(0, BLOCK)[None, :], COLUMNS, EVEN)).to(tl.float32)
        groups = start // _block_size(FORMAT, 1) + tl.arange(0, BLOCK // SPAN)[None, :]
        own = scale + (rows // _block_size(FORMAT, 0)).to(tl.int64)[:, None] * scale_row
        scales = load_columns(own, groups, (COLUMNS - 1) // _block_size(FORMAT, 1) + 1, EVEN)
        return values * _spread(_from_e8m0(scales) if FORMAT == "mxfp8" else scales.to(tl.float32), SPAN)
    else:
        SIZE: tl.constexpr = 32 if FORMAT == "mxfp4" else 16
        pairs = load_columns(base, start // 2 + tl.arange(0, BLOCK // 2)[None, :], COLUMNS // 2, EVEN).to(tl.int32)
        groups = start // SIZE + tl.arange(0, BLOCK // SIZE)[None, :]
        scales = load_columns(scale + rows.to(tl.int64)[:, None] * scale_row, groups, COLUMNS // SIZE, EVEN)
        scales = _from_e8m0(scales) if FORMAT == "mxfp4" else widened(scales).to(tl.float32) * tl.load(tensor_scale)
        return tl.interleave(_fp4_value(pairs), _fp4_value(pairs >> 4)) * _spread(scales, SIZE)


@triton.jit
def multiply_block(
    total: tl.tensor,
    weight: tl.tuple,
    rows: tl.tensor,
    first_row: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    block: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    FLIPPED: tl.constexpr = False,
    SIZE: tl.constexpr = 128,
) -> tl.tensor:
    """total [rows, tokens] + weight[rows, block] @ x.T, for one block of SIZE columns, which are 128 in FP8.

    The weight is the left operand because Hopper's tensor cores want 64 rows there, but only 8 on the right.
    FLIPPED, for FP8 weights and tiles of 64 tokens or more, transposes it all, so a thread needs fewer tokens' scales.
    """
    if FORMAT == "fp8_block":
        base = weight[0] + rows.to(tl.int64)[:, None] * weight[3]
        codes = load_columns(base, block * 128 + tl.arange(0, 128)[None, :], COLUMNS, COLUMNS % 128 == 0)
        scale = tl.load(weight[1] + first_row // 128 * weight[4] + block).to(tl.float32)
        if FLIPPED:
            return total + tl.dot(widened(x), tl.trans(widened(codes))) * (x_scales * scale)[:, None]
        else:
            return total + tl.dot(widened(codes), tl.trans(widened(x))) * (x_scales * scale)[None, :]
    else:
        tile = weight_tile(weight, rows, block * SIZE, COLUMNS, SIZE, FORMAT)
        return tl.dot(tile.to(x.dtype), tl.trans(x), total)


@triton.jit
def load_rows(
    pointers: tl.tensor, real: tl.tensor, columns: tl.tensor, LIMIT: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """`load_columns` with zeros for rows that are not `real`. Repeating a real row would make a hot spot in L2."""
    zeros = tl.zeros((1, 1), tl.float32).to(pointers.dtype.element_ty)
    return tl.load(pointers + columns, real if EVEN else real & (columns < LIMIT), zeros)


@triton.jit
def activation_block(
    x: tl.tuple,
    tokens: tl.tensor,
    real: tl.tensor,
    count: tl.tensor,
    block: tl.tensor,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr = 128,
) -> tl.tuple:
    """One block of SIZE columns of the rows `tokens`, and their scales if they are FP8."""
    base, columns = x[0] + tokens.to(tl.int64)[:, None] * x[2], block * SIZE + tl.arange(0, SIZE)[None, :]
    values = load_rows(base, real[:, None], columns, COLUMNS, COLUMNS % SIZE == 0)
    if x[1] is None:
        return values, 1.0
    else:
        return values, tl.load(x[1] + block * scale_stride(count) + tokens, real, 0.0)
