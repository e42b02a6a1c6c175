"""FP8 (e4m3) values with one scale per group of columns."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FP8_MAX = 448.0
GROUP = 128


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def saturate(x: Tensor) -> Tensor:
    """Cast to FP8. The clamp is needed because torch 2.11 turns overflow into NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def halved_to_fnuz(codes: Tensor) -> Tensor:
    """The same bytes read as e4m3fnuz are worth half, except that minus zero would be NaN."""
    raw = codes.view(torch.uint8)
    return raw.masked_fill(raw == 0x80, 0).view(FNUZ)


def from_fnuz(codes: Tensor) -> Tensor:
    """Float32 values. This goes through e4m3fn, since most compilers and GPUs have no fnuz type."""
    raw = codes.view(torch.uint8)
    largest = torch.where(raw > 0x7F, -240.0, 240.0)
    return torch.where(raw & 0x7F == 0x7F, largest, raw.view(FP8).float() / 2).masked_fill(raw == 0x80, torch.nan)


def power_of_two_above(x: Tensor) -> Tensor:
    """The smallest power of two that is at least `x`, computed on the bits so that every device agrees."""
    return ((x.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def in_groups(x: Tensor, size: int) -> Tensor:
    """[..., n] -> float32 [..., groups, size], with zeros filling the last group."""
    return F.pad(x.float(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))


def scale_groups(x: Tensor, scales: Tensor, size: int) -> Tensor:
    """Multiply each group of `size` columns by its scale, in float32."""
    return (in_groups(x, size) * scales[..., None]).flatten(-2)[..., : x.shape[-1]]


def quantize_vectors(x: Tensor) -> tuple[Tensor, Tensor]:
    """The indexer's format: one power-of-two scale for each vector. Returns codes and [..., 1] scales."""
    x = x.float()
    scales = power_of_two_above(x.abs().amax(-1, keepdim=True).clamp_min(1e-4) / FP8_MAX)
    return saturate(x / scales), scales


class Activations(NamedTuple):
    """Rows in FP8, ready for a block-scaled GEMM.

    `scales` is [groups, rows rounded up to 4]: transposed and padded as Hopper's tensor copy engine wants it.
    """

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype

    @staticmethod
    def empty(like: Tensor, rows: int, width: int, dtype: torch.dtype) -> "Activations":
        scales = like.new_empty((cdiv(width, GROUP), cdiv(rows, 4) * 4), dtype=torch.float32)
        return Activations(like.new_empty((rows, width), dtype=FP8), scales, dtype)

    @staticmethod
    def encode(x: Tensor, power_of_two: bool = False) -> "Activations":
        groups = in_groups(x, GROUP)
        scales = groups.abs().amax(-1).clamp_min(1e-10) / FP8_MAX
        scales = power_of_two_above(scales) if power_of_two else scales
        codes = saturate(groups / scales[..., None]).flatten(1)[:, : x.shape[1]]
        return Activations(codes.contiguous(), F.pad(scales.T, (0, -x.shape[0] % 4)).contiguous(), x.dtype)

    def decode(self) -> Tensor:
        """The float32 values."""
        return scale_groups(self.codes, self.scales.T[: self.codes.shape[0]], GROUP)


def values_of(x: Tensor | Activations) -> Tensor:
    return x.decode() if isinstance(x, Activations) else x


def rows_of(x: Tensor | Activations) -> Tensor:
    """The tensor that gives the rows' shape and device."""
    return x.codes if isinstance(x, Activations) else x
