"""Manifold-constrained hyper-connections: several residual streams, which each block reads, adds to and mixes.

The streams travel beside the last block's result, so that each update sits next to the gates that read it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .matrices import FixedDtypes, frozen


class MixedStreams(NamedTuple):
    """The streams as the last block found them, and how its result is to join them."""

    values: Tensor  # [tokens, streams, width]
    gates: Tensor  # float32 [tokens, 2, streams]: how much that block read from each stream, and writes to it
    mixing: Tensor  # float32 [tokens, old stream, new stream]

    @staticmethod
    def start(values: Tensor) -> tuple[Tensor, "MixedStreams"]:
        """A result and streams that come to `values`."""
        tokens, count, width = values.shape
        identity = torch.eye(count, dtype=torch.float32, device=values.device).repeat(tokens, 1, 1)
        return values.new_zeros(tokens, width), MixedStreams(values, identity.new_zeros(tokens, 2, count), identity)

    def joined_by(self, result: Tensor) -> Tensor:
        """The new streams."""
        total = 2 * self.gates[:, 1, :, None] * result[:, None]
        for old in range(self.values.shape[1]):
            total = total + self.mixing[:, old, :, None] * self.values[:, old, None]
        return total.to(result.dtype)


class StreamReader(FixedDtypes):
    """Sums the streams, each under a gate that depends on all of them. `kinds` of logits are made for each stream."""

    def __init__(self, streams: int, width: int, eps: float, norm_eps: float, kinds: int = 1) -> None:
        super().__init__()
        self.streams, self.eps, self.norm_eps = streams, eps, norm_eps
        self.fn = frozen(kinds * streams, streams * width, dtype=torch.float32)
        self.base = frozen(kinds * streams, dtype=torch.float32)
        self.scale = frozen(min(kinds, 3), dtype=torch.float32)

    def project(self, values: Tensor) -> Tensor:
        """The normed streams' projection, [tokens, kinds, streams]."""
        flat = values.flatten(1).float()
        mixes = F.linear(flat, self.fn.float()) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + self.norm_eps)
        return mixes.unflatten(1, (-1, self.streams))

    def gates(self, mixes: Tensor) -> Tensor:
        """From the first two kinds, or the only one."""
        return (mixes[:, :2] * self.scale[:2, None] + self.base.view(-1, self.streams)[:2]).sigmoid()

    def read(self, values: Tensor, gates: Tensor) -> Tensor:
        first, *others = ((gates[:, 0, i, None] + self.eps) * values[:, i] for i in range(self.streams))
        return sum(others, first).to(values.dtype)

    def forward(self, side_by_side: Tensor) -> Tensor:
        """From [tokens, streams * width]."""
        values = side_by_side.unflatten(1, (self.streams, -1))
        return self.read(values, self.gates(self.project(values)))


class SinkhornConnection(StreamReader):
    """What stands before a block. Sinkhorn's iterations make the rows and the columns of its mixing sum to about 1."""

    def __init__(self, streams: int, width: int, eps: float, norm_eps: float, iterations: int) -> None:
        super().__init__(streams, width, eps, norm_eps, kinds=2 + streams)
        self.iterations = iterations

    def mixing(self, mixes: Tensor) -> Tensor:
        matrix = (mixes[:, 2:] * self.scale[2] + self.base.view(-1, self.streams)[2:]).softmax(-1) + self.eps
        for axis in [-2, *[-1, -2] * (self.iterations - 1)]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + self.eps)
        return matrix

    def forward(self, result: Tensor, streams: MixedStreams) -> tuple[Tensor, MixedStreams]:  # type: ignore[override]
        """From the last block's result, the next block's input."""
        values = streams.joined_by(result)
        mixes = self.project(values)
        gates, mixing = self.gates(mixes), self.mixing(mixes)
        return self.read(values, gates), MixedStreams(values, gates, mixing)
