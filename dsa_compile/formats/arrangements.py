"""Traits that a kernel can ask of a weight, named after its format: `fp8_block+fnuz+shuffled`. None changes a value,
a shape or a dtype.

| trait | meaning |
|---|---|
| `pow2` | every scale is a power of two |
| `fnuz` | no byte is minus zero, so the bytes can be read as e4m3fnuz with doubled scales |
| `one_scale` | an expert's gate and up have the same tensor scale |
| `per_tensor` | all of a matrix's FP8 blocks have the same scale |
| `up_first` | a stack of gate and up holds up first |
| `shuffled` | values, and MXFP4 scales, lie in the tiles that AITER's expert kernels read |
| `swizzled` | NVFP4 scales lie in the tiles that Blackwell's tensor cores read |
| `utccp` | FP4 scales lie in words of four, rows innermost, in the order of Blackwell's copy to tensor memory |
| `transposed` | FP8 blocks' scales lie with their rows innermost |
| `lookup` | MXFP4 codes and scales are recoded for the lookup tables of Hopper's Mega MoE |
| `interleaved` | a stack of gate and up holds eight rows of each in turn, so neither half means anything alone |
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import DsaError

DATA, SCALE, TENSOR_SCALE = range(3)
# With `lookup`, a row has one base exponent, LOOKUP_BASE below its largest, and a table for each smaller exponent.
LOOKUP_SPAN, LOOKUP_BASE = 11, 6
PROMISES = {
    "pow2": "scales that are powers of two",
    "one_scale": "one tensor scale for gate and up",
    "per_tensor": "one scale for each matrix",
    "lookup": f"scales within a factor of 2 ** {LOOKUP_SPAN} along each row",
}
TILED = ("shuffled", "swizzled", "utccp", "transposed", "lookup", "interleaved")
TRAITS = tuple(dict.fromkeys((*PROMISES, "fnuz", "up_first", *TILED)))


class Tiling(NamedTuple):
    """Cut a matrix into [bands, *rows, tiles, *columns], and store those axes in this `order`."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    order: tuple[int, ...]

    def apply(self, matrix: Tensor, undo: bool) -> Tensor:
        axes = [-1, *self.rows, matrix.shape[-1] // torch.Size(self.columns).numel(), *self.columns]
        order = list(self.order)
        if undo:
            axes = [axes[i] for i in order]
            order = [order.index(i) for i in range(len(order))]
        return matrix.reshape(axes).permute(order).reshape(matrix.shape)


_TILINGS = {
    ("shuffled", DATA): Tiling((16,), (2, 16), (0, 2, 3, 1, 4)),
    ("shuffled", SCALE): Tiling((2, 16), (2, 4), (0, 3, 5, 2, 4, 1)),
    ("swizzled", SCALE): Tiling((4, 32), (4,), (0, 3, 2, 1, 4)),
}


def base_of(format: str) -> str:
    return format.partition("+")[0]


def traits_of(format: str) -> list[str]:
    return format.split("+")[1:]


def without(trait: str, format: str) -> str:
    return format.replace(f"+{trait}", "")


def unstacked(format: str) -> str:
    """For a matrix that is no stack of gate and up."""
    return without("interleaved", without("up_first", format))


def tiling_of(format: str, field: int, tensor: Tensor) -> Tiling | None:
    found = (_TILINGS.get((trait, field)) for trait in traits_of(format))
    return next(filter(None, found), None) if tensor.itemsize == 1 else None


def _for_utccp(scales: Tensor, undo: bool) -> Tensor:
    """Unlike a `Tiling`, this puts the columns outside the bands of rows."""
    rows, words = scales.shape[-2], scales.shape[-1] // 4
    axes = (words, rows // 128, 32, 4) if undo else (rows // 128, 4, 32, words)
    order = (0, 2, 4, 3, 1, 5) if undo else (0, 4, 1, 3, 2, 5)
    return scales.reshape(-1, *axes, 4).permute(order).reshape(scales.shape)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _packed(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _codes_for_lookup(data: Tensor, undo: bool) -> Tensor:
    """Of each 128 codes, a word holds four from each half of one group of 32.

    The first half's magnitudes come first. The signs alternate between the halves, starting with the second.
    """
    if undo:
        words = _nibbles(data).unflatten(-1, (-1, 4, 4, 8))  # [quarter, group, nibble]
        signs = (words & 8).unflatten(-1, (4, 2)).mT.flip(-2)
        codes = (words & 7).unflatten(-1, (2, 4)) | signs  # [quarter, group, half, code]
        return _packed(codes.movedim(-4, -2).flatten(-5))
    codes = _nibbles(data).unflatten(-1, (-1, 4, 2, 4, 4)).movedim(-2, -4)
    words = (codes & 7).flatten(-2) | (codes & 8).flip(-2).mT.flatten(-2)
    return _packed(words.flatten(-4))


def _scales_for_lookup(scales: Tensor, undo: bool) -> Tensor:
    """Four exponents become their row's base, a zero, and a nibble each that names a table."""
    words = scales.unflatten(-1, (-1, 4))
    if undo:
        return (_nibbles(words[..., 2:]) + words[..., :1] + LOOKUP_BASE - LOOKUP_SPAN).flatten(-2)
    largest = words.amax((-2, -1), keepdim=True)
    base = (largest - LOOKUP_BASE).expand_as(words[..., :1])
    tables = _packed(LOOKUP_SPAN - (largest - words))
    return torch.cat([base, torch.zeros_like(base), tables], -1).flatten(-2)


def _fits_lookup(scales: Tensor) -> bool:
    least, largest = scales.view(torch.uint8).aminmax(dim=-1)
    return bool(((largest - least <= LOOKUP_SPAN) & (largest > LOOKUP_BASE)).all())


def _transposed(scales: Tensor, undo: bool) -> Tensor:
    *lead, rows, columns = scales.shape
    return (scales.reshape(*lead, columns, rows) if undo else scales).mT.reshape(scales.shape)


def _interleaved(format: str, field: int, stack: Tensor, undo: bool) -> Tensor:
    """Scales are tiled across the whole stack, after its rows have moved."""
    rows, rest = stack.flatten(-3, -2) if field == SCALE else stack, without("interleaved", format)
    rows = tiled(rest, field, rows, undo) if undo else rows
    run = 1 if field == SCALE and base_of(format) == "fp8_block" else 8  # a block's scale covers 128 rows
    rows = rows.unflatten(-2, (-1, 2, run) if undo else (2, -1, run)).transpose(-4, -3).flatten(-4, -2)
    return (rows if undo else tiled(rest, field, rows)).reshape(stack.shape)


_STEPS: dict[tuple[str, int], Callable[[Tensor, bool], Tensor]] = {  # in the order in which they are applied
    ("lookup", DATA): _codes_for_lookup,
    ("lookup", SCALE): _scales_for_lookup,
    ("utccp", SCALE): _for_utccp,
    ("transposed", SCALE): _transposed,
}


def tiled(format: str, field: int, tensor: Tensor, undo: bool = False) -> Tensor:
    traits = traits_of(format)
    if "interleaved" in traits:
        raise DsaError(f"gate and up in {format} can only be decoded together")
    steps = [step for (trait, part), step in _STEPS.items() if trait in traits and part == field]
    if tiling := tiling_of(format, field, tensor):
        steps.append(tiling.apply)
    for step in reversed(steps) if undo else steps:
        tensor = step(tensor, undo)
    return tensor


def rearranged(format: str, field: int, tensor: Tensor, undo: bool = False) -> Tensor:
    """One of a weight's three tensors, from a checkpoint's order to this format's, or back."""
    traits, dtype = traits_of(format), tensor.dtype
    tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    if "fnuz" in traits and field == DATA and not undo:
        tensor = tensor.masked_fill(tensor == 0x80, 0)
    if "up_first" in traits:
        tensor = tensor.roll(tensor.shape[-2] // 2, -2) if field == DATA else tensor.flip(-3 if field == SCALE else -1)
    if "interleaved" in traits:
        return (tensor if field == TENSOR_SCALE else _interleaved(format, field, tensor, undo)).view(dtype)
    return tiled(format, field, tensor, undo).view(dtype)


def broken_promise(format: str, field: int, tensor: Tensor) -> str | None:
    """What the format promises and these values lack. Values that are not at hand count as keeping it."""
    traits = [] if tensor.is_meta else traits_of(format)
    if "pow2" in traits and field == SCALE and (tensor.float().view(torch.int32) & ~0x7F800000).any():
        return PROMISES["pow2"]
    if "one_scale" in traits and field == TENSOR_SCALE and tensor.ndim > 1 and (tensor != tensor[..., :1]).any():
        return PROMISES["one_scale"]
    if "per_tensor" in traits and field == SCALE and (tensor != tensor[..., :1, :1]).any():
        return PROMISES["per_tensor"]
    if "lookup" in traits and field == SCALE and not _fits_lookup(tensor):
        return PROMISES["lookup"]
    return None
