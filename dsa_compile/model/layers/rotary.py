"""Rotations: RoPE, with YaRN, and the Hadamard matrix."""

import functools
import math

import torch
from torch import Tensor

from .matrices import FixedDtypes
from .rope_config import Yarn

Angles = tuple[Tensor, Tensor]  # cos and sin, float32 [tokens, rope width / 2]


def rope(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """Rotate pairs (2i, 2i + 1) of the last axis, or pairs (i, i + half)."""
    cos, sin = (t if x.ndim == 2 else t[:, None] for t in angles)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return (torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)).to(x.dtype)


@functools.cache
def hadamard(width: int) -> Tensor:
    """An orthogonal matrix that spreads each channel evenly over a block, the largest power of two in `width`."""
    block = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while width % (2 * len(block)) == 0:
        block = torch.cat([torch.cat([block, block], 1), torch.cat([block, -block], 1)])
    return torch.block_diag(*[block * len(block) ** -0.5] * (width // len(block)))


def _unstretched(pairs: Tensor, theta: float, yarn: Yarn) -> Tensor:
    """How much of each pair's own frequency YaRN keeps: all of a fast one, and none of a slow one."""
    width = 2 * len(pairs)

    def pair_that_makes(turns: float) -> float:
        """Over the original context."""
        return width * math.log(yarn.original_max_position_embeddings / (turns * 2 * math.pi)) / (2 * math.log(theta))

    low, high = pair_that_makes(yarn.beta_fast), pair_that_makes(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return 1 - ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)


class Rotary(FixedDtypes):
    """From positions to the angles by which `rope` turns `width` columns."""

    frequencies: Tensor

    def __init__(self, width: int, theta: float = 1e4, yarn: Yarn | None = None) -> None:
        super().__init__()
        pairs = torch.arange(width // 2, dtype=torch.float32, device="cpu")
        periods = theta ** (2 * pairs / width)
        frequencies, self.gain = 1 / periods, 1.0
        if yarn:
            kept = _unstretched(pairs, theta, yarn)
            frequencies = 1 / (yarn.factor * periods) * (1 - kept) + frequencies * kept
            self.gain = yarn.gain
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor) -> Angles:
        angles = positions[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)
