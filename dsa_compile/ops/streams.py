"""The gates of a hyper-connection, which depend on all of a token's residual streams."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .formula import Formula, Steps
from .op import op
from .rows import Row
from .samples import Maker


class Gating(NamedTuple):
    """`weight` is [kinds, gates, streams * width], `scale` [kinds] and `bias` [kinds, gates]. `eps` is the norm's.

    The weight may have further kinds, which make no gates.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor
    eps: float

    @property
    def has_further_kinds(self) -> bool:
        return self.weight.shape[0] > self.bias.shape[0]


def _shapes(row: Row, gating: Gating) -> list[Tensor]:
    shapes = [gating.bias.shape, *[gating.weight.shape[:2]] * gating.has_further_kinds]
    small = [row.x.new_empty((row.x.shape[0], *shape), dtype=torch.float32) for shape in shapes]
    return [*small, *(row.x.new_empty(row.x.shape, dtype=row.dtype) for _ in row.emits)]


@op(shapes=_shapes)
def stream_gates(row: Row, gating: Gating) -> list[Tensor]:
    """Float32 sigmoid(linear(norm(streams)) * scale + bias), where the norm is over all streams and has no weight.

    If the weight has further kinds, the whole product [tokens, kinds, gates] is the next result. The streams
    [tokens, streams, width] are the value of `row`, which is pointwise, and the last result if it `emits`.
    """
    (streams,), (weight, scale, bias, eps) = row._replace(emits=("value",)).run(), gating
    assert isinstance(streams, Tensor)
    flat = streams.flatten(1).float()
    mixes = F.linear(flat, weight.flatten(0, 1).float()) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    mixes = mixes.unflatten(1, weight.shape[:2])
    gates = (mixes[:, : len(bias)] * scale[:, None] + bias).sigmoid()
    return [gates, *[mixes] * gating.has_further_kinds, *[streams] * len(row.emits)]


@stream_gates.sample("stream gates")
def _sample(make: Maker, kinds: int = 2) -> tuple[Any, ...]:
    tokens, width, steps = make.tokens, make.sizes.hidden_size, Steps()
    total = steps("add", "x0", steps("mul", "x1", "x2"))
    others = make.normal(tokens, 2, 4, dtype=torch.float32)[:, 1, :, None], make.normal(tokens, 1, width)
    row = Row(make.normal(tokens, 4, width), make.dtype, others, Formula(tuple(steps), (total,)), emits=("value",))
    weight, scale, bias = (make.normal(*shape, dtype=torch.float32) for shape in ((kinds, 4, 4 * width), (2,), (2, 4)))
    return row, Gating(weight * (4 * width) ** -0.5, scale, bias, 1e-5)


stream_gates.sample("stream gates and mixing")(lambda make: _sample(make, kinds=6))
