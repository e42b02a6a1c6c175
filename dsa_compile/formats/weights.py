"""How a weight matrix [..., rows, columns] is stored."""

import functools
import re
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import fp4, int4
from .arrangements import DATA, SCALE, TRAITS, base_of, rearranged, tiled, traits_of
from .errors import DsaError
from .fp8 import FP8, FP8_MAX, cdiv, in_groups, power_of_two_above, saturate, scale_groups

PLAIN = "plain"


class Format(NamedTuple):
    """One scale covers `block_rows` x `block_columns` values."""

    data_dtype: torch.dtype
    values_per_byte: int
    scale_dtype: torch.dtype
    block_rows: int
    block_columns: int
    has_tensor_scale: bool = False

    def data_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns // self.values_per_byte

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return cdiv(rows, self.block_rows), cdiv(columns, self.block_columns)


FORMATS = {
    "fp8_block": Format(FP8, 1, torch.float32, 128, 128),
    "mxfp8": Format(FP8, 1, torch.uint8, 1, 32),
    "mxfp4": Format(torch.uint8, 2, torch.uint8, 1, 32),
    "nvfp4": Format(torch.uint8, 2, FP8, 1, 16, has_tensor_scale=True),
    "int4": Format(torch.uint8, 2, torch.bfloat16, 1, 32),
}


def fp8_format_name(rows: int, columns: int) -> str:
    return "fp8_block" if (rows, columns) == (128, 128) else f"fp8_block_{rows}x{columns}"


@functools.cache
def describe(name: str) -> Format:
    if unknown := set(traits_of(name)) - set(TRAITS):
        raise DsaError(f"unknown weight trait {min(unknown)!r} in {name!r}; known: {', '.join(TRAITS)}")
    name = base_of(name)
    if block := re.fullmatch(r"fp8_block_(\d+)x(\d+)", name):
        return FORMATS["fp8_block"]._replace(block_rows=int(block[1]), block_columns=int(block[2]))
    if name not in FORMATS:
        raise DsaError(f"unknown weight format {name!r}; known: {', '.join(FORMATS)}")
    return FORMATS[name]


def _codes_of(name: str) -> ModuleType:
    """What packs and unpacks the values of a 4-bit format."""
    return int4 if base_of(name) == "int4" else fp4


class Weight(NamedTuple):
    """A stored weight. Leading axes (experts) are shared by the first three tensors.

    `input_scale` is no part of its value: it is the one scale to which the activations that meet it were calibrated.
    """

    data: Tensor
    scale: Tensor | None = None
    tensor_scale: Tensor | None = None
    format: str = PLAIN
    input_scale: Tensor | None = None

    @property
    def base(self) -> str:
        """The format without its traits."""
        return base_of(self.format)

    @property
    def is_4_bit(self) -> bool:
        return self.base != PLAIN and describe(self.format).values_per_byte == 2

    @property
    def rows(self) -> int:
        return self.data.shape[-2]

    @property
    def columns(self) -> int:
        return self.data.shape[-1] * (1 if self.base == PLAIN else describe(self.format).values_per_byte)

    def expert(self, index: int) -> "Weight":
        data, scale, tensor_scale = (None if t is None else t[index] for t in self[:3])
        assert data is not None
        return self._replace(data=data, scale=scale, tensor_scale=tensor_scale)

    def followed_by(self, other: "Weight") -> "Weight":
        """The stack [experts, 2 * rows, columns] whose halves these are. Only scales may have to be copied."""

        def joined(ahead: Any, behind: Any) -> Tensor:
            count, rows, columns = ahead.shape
            adjacent = behind.data_ptr() - ahead.data_ptr() == ahead[0].nbytes
            if adjacent and ahead.stride() == (2 * rows * columns, columns, 1):
                return ahead.as_strided((count, 2 * rows, columns), ahead.stride())
            return torch.cat([ahead, behind], 1)

        scale = None if self.scale is None else joined(self.scale, other.scale)
        return self._replace(data=joined(self.data, other.data), scale=scale)

    def decode(self, dtype: torch.dtype) -> Tensor:
        if self.scale is None:
            return tiled(self.format, DATA, self.data, undo=True).to(dtype)
        spec = describe(self.format)
        data, scale = tiled(self.format, DATA, self.data, undo=True), tiled(self.format, SCALE, self.scale, undo=True)
        values = _codes_of(self.format).unpack(data) if self.is_4_bit else data
        scale = fp4.e8m0_to_float(scale) if spec.scale_dtype == torch.uint8 else scale.float()
        if self.tensor_scale is not None:
            scale = scale * self.tensor_scale[..., None, None]
        if spec.block_rows > 1:
            scale = scale.repeat_interleave(spec.block_rows, -2)[..., : self.rows, :]
        return scale_groups(values, scale, spec.block_columns).to(dtype).contiguous()

    @staticmethod
    def encode(values: Tensor, name: str, peak: Tensor | None = None) -> "Weight":
        """`peak` is the largest magnitude that a tensor scale must cover, if not that of `values`."""
        if name == PLAIN:
            return Weight(values)
        spec = describe(name)
        rows, columns = values.shape[-2:]
        if columns % spec.values_per_byte:
            raise DsaError(f"{name} packs two values to a byte, but the weight has {columns} columns")
        groups = in_groups(values, spec.block_columns)
        amax = groups.abs().amax(-1)
        tensor_scale = None
        if (spec.data_dtype, spec.scale_dtype) == (FP8, torch.uint8):
            step = power_of_two_above(amax.clamp_min(1e-30) / FP8_MAX)
            scale = (step.view(torch.int32) >> 23).to(torch.uint8)
        elif spec.data_dtype == FP8:
            amax = F.pad(amax, (0, 0, 0, -rows % spec.block_rows)).unflatten(-2, (-1, spec.block_rows)).amax(-2)
            amax = amax.amax((-2, -1), keepdim=True).expand_as(amax) if "per_tensor" in traits_of(name) else amax
            scale = amax.clamp_min(1e-10) / FP8_MAX
            scale = power_of_two_above(scale) if "pow2" in traits_of(name) else scale
            step = scale.repeat_interleave(spec.block_rows, -2)[..., :rows, :]
        elif base_of(name) == "int4":
            scale = (amax / int4.HALF_RANGE).clamp_min(1e-10).to(spec.scale_dtype)
            step = scale.float()
        elif spec.has_tensor_scale:
            peak = amax.amax((-2, -1)) if peak is None else peak.to(amax)
            tensor_scale = peak.clamp_min(1e-10) / (fp4.FP4_MAX * FP8_MAX)
            scale = saturate((amax / fp4.FP4_MAX / tensor_scale[..., None, None]).clamp_min(2**-9))
            step = scale.float() * tensor_scale[..., None, None]
        else:
            scale = fp4.e8m0_for(amax)
            step = fp4.e8m0_to_float(scale)
        scaled = (groups / step[..., None]).flatten(-2)[..., :columns]
        data = saturate(scaled) if spec.data_dtype == FP8 else _codes_of(name).pack(scaled)
        return Weight(rearranged(name, DATA, data.contiguous()), rearranged(name, SCALE, scale), tensor_scale, name)
