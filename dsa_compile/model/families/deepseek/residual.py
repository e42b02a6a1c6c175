"""How a block's result joins the residual, and what the next block reads of that.

The residual travels beside the last block's result, so that each sum sits next to the norm that reads it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import FixedDtypes, frozen
from .config import Config


class Streams(NamedTuple):
    values: Tensor  # [tokens, streams, width]
    gates: Tensor  # float32 [tokens, 2, streams]: how much the last block read from each stream, and writes to it


Residual = Tensor | Streams


class Sum(nn.Module):
    """One stream, which every block reads and adds to."""

    def spread(self, embedded: Tensor) -> Tensor:
        return embedded

    def start(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """A result and a residual that add up to `total`."""
        return total, torch.zeros_like(total)

    def add(self, hidden: Tensor, residual: Tensor) -> Tensor:
        return hidden + residual

    def forward(self, hidden: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The next block's input, and the new residual."""
        total = self.add(hidden, residual)
        return total, total


class HyperConnection(FixedDtypes):
    """Hy4's several streams. Gates that depend on all of them say how much a block reads from and writes to each."""

    def __init__(self, config: Config, writes: bool) -> None:
        super().__init__()
        self.streams, self.magnitude = config.hc_mult, config.hc_magnitude
        self.eps, self.norm_eps = config.hc_eps, config.rms_norm_eps
        self.fn = frozen((1 + writes) * self.streams, self.streams * config.hidden_size, dtype=torch.float32)
        self.base, self.scale = frozen(len(self.fn), dtype=torch.float32), frozen(1 + writes, dtype=torch.float32)

    def spread(self, embedded: Tensor) -> Tensor:
        return embedded[:, None].repeat(1, self.streams, 1)

    def start(self, total: Tensor) -> tuple[Tensor, Streams]:
        tokens, streams, width = total.shape
        return total.new_zeros(tokens, width), Streams(total, total.new_zeros(tokens, 2, streams, dtype=torch.float32))

    def add(self, hidden: Tensor, residual: Streams) -> Tensor:
        shares = residual.gates[:, 1] * self.magnitude + self.eps
        return (shares[..., None] * hidden[:, None] + residual.values).to(hidden.dtype)

    def forward(self, hidden: Tensor, residual: Streams) -> tuple[Tensor, Streams]:
        total = self.add(hidden, residual)
        flat = total.flatten(1).float()
        mixes = F.linear(flat, self.fn.float()) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + self.norm_eps)
        logits = mixes.unflatten(1, (-1, self.streams)) * self.scale[:, None] + self.base.view(-1, self.streams)
        gates = logits.sigmoid()
        first, *others = ((gates[:, 0, i, None] + self.eps) * total[:, i] for i in range(self.streams))
        return sum(others, first).to(hidden.dtype), Streams(total, gates)


def connection(config: Config, writes: bool = True) -> Sum | HyperConnection:
    """What comes before a block, or before the head, which `writes` nothing."""
    return HyperConnection(config, writes) if config.hc_mult else Sum()
