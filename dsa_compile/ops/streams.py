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
    """`weight` is [kinds, gates, streams * width], `scale` [kinds] and `bias` [kinds, gates]. `eps` is the norm's."""

    weight: Tensor
    scale: Tensor
    bias: Tensor
    eps: float


def _shapes(row: Row, gating: Gating) -> list[Tensor]:
    gates = row.x.new_empty((row.x.shape[0], *gating.bias.shape), dtype=torch.float32)
    return [gates, *(row.x.new_empty(row.x.shape, dtype=row.dtype) for _ in row.emits)]


@op(shapes=_shapes)
def stream_gates(row: Row, gating: Gating) -> list[Tensor]:
    """Float32 sigmoid(linear(norm(streams)) * scale + bias), where the norm is over all streams and has no weight.

    The streams [tokens, streams, width] are the value of `row`, which is pointwise, and a second result if it `emits`.
    """
    (streams,), (weight, scale, bias, eps) = row._replace(emits=("value",)).run(), gating
    assert isinstance(streams, Tensor)
    flat = streams.flatten(1).float()
    mixes = F.linear(flat, weight.flatten(0, 1).float()) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    return [(mixes.unflatten(1, bias.shape) * scale[:, None] + bias).sigmoid(), *[streams] * len(row.emits)]


@stream_gates.sample("stream gates")
def _sample(make: Maker) -> tuple[Any, ...]:
    tokens, width, steps = make.tokens, make.sizes.hidden_size, Steps()
    total = steps("add", "x0", steps("mul", "x1", "x2"))
    others = make.normal(tokens, 2, 4, dtype=torch.float32)[:, 1, :, None], make.normal(tokens, 1, width)
    row = Row(make.normal(tokens, 4, width), make.dtype, others, Formula(tuple(steps), (total,)), emits=("value",))
    weight, scale, bias = (make.normal(*shape, dtype=torch.float32) for shape in ((2, 4, 4 * width), (2,), (2, 4)))
    return row, Gating(weight * (4 * width) ** -0.5, scale, bias, 1e-5)
