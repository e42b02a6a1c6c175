"""FP4 (e2m1) values, two to a byte with the even element in the low nibble."""

import torch
from torch import Tensor

from .fp8 import in_groups, power_of_two_above, scale_groups

FP4_MAX = 6.0
MX_GROUP = 32


def pack(x: Tensor) -> Tensor:
    """Round to 0, 0.5, 1, 1.5, 2, 3, 4 or 6, ties to the even code, and pack."""
    size = x.abs().clamp_max(FP4_MAX)
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    nibbles = code.to(torch.uint8) | (x.signbit().to(torch.uint8) << 3)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack(data: Tensor) -> Tensor:
    nibbles = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    code = (nibbles & 7).float()
    size = torch.where(code < 4, code / 2, torch.where(code < 6, code - 2, code * 2 - 8))
    return torch.where(nibbles > 7, -size, size)


def e8m0_to_float(exponents: Tensor) -> Tensor:
    """2 ** (byte - 127). Byte 0 is a float32 subnormal and byte 255 is NaN."""
    bits = exponents.int() << 23
    return torch.where((exponents == 0) | (exponents == 255), bits | 0x400000, bits).view(torch.float32)


def quantize_vectors(x: Tensor) -> tuple[Tensor, Tensor]:
    """The indexer's MXFP4: packed codes, and for each 32 values the exponent of a scale under which none saturates."""
    groups = in_groups(x, MX_GROUP)
    scales = power_of_two_above(groups.abs().amax(-1).clamp_min(1e-4) / FP4_MAX)
    return pack((groups / scales[..., None]).flatten(-2)), (scales.view(torch.int32) >> 23).to(torch.uint8)


def decode_vectors(codes: Tensor, exponents: Tensor) -> Tensor:
    values = unpack(codes)
    return scale_groups(values, e8m0_to_float(exponents[..., : values.shape[-1] // MX_GROUP]), MX_GROUP)


def e8m0_for(amax: Tensor) -> Tensor:
    """Quark's "even" rule: floor(log2 amax) - 2, one more when amax's mantissa is 1.75 or above."""
    exponent = (amax.view(torch.int32) + 0x200000) >> 23
    return (exponent - 2).clamp(0, 254).to(torch.uint8)
