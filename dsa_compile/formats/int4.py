"""Signed 4-bit integers, two to a byte with the even element in the low nibble. A nibble holds its value plus 8.

These are the bytes of the little-endian int32 words in which compressed-tensors packs them.
"""

import torch
from torch import Tensor

OFFSET = 8
HALF_RANGE = 7.5  # a group's largest magnitude is this many steps, as in compressed-tensors


def pack(x: Tensor) -> Tensor:
    """Round to an integer from -8 to 7, and pack."""
    nibbles = (x.round() + OFFSET).clamp(0, 15).to(torch.uint8)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2).float() - OFFSET
