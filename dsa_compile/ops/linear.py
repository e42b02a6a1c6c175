"""Matrix products against stored weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.fp8 import GROUP, Activations, cdiv, rows_of, values_of
from ..formats.weights import Weight
from .op import op
from .rows import Rotation


def _linear_shapes(x: Tensor | Activations, weight: Weight, bias: Tensor | None) -> Tensor:
    return rows_of(x).new_empty((rows_of(x).shape[0], weight.rows), dtype=x.dtype)


@op(shapes=_linear_shapes)
def quantized_linear(x: Tensor | Activations, weight: Weight, bias: Tensor | None) -> Tensor:
    """[tokens, columns] times a quantized weight, transposed."""
    values = values_of(x)
    return F.linear(values, weight.decode(values.dtype), None if bias is None else bias.to(values.dtype)).to(x.dtype)


class Side(NamedTuple):
    """A small unquantized GEMM that rides in another's launch."""

    x: Tensor
    weight: Tensor


def _split_shapes(x: Tensor | Activations, weight: Weight, side: Side | None, splits: int) -> Tensor:
    width = weight.rows + (side.weight.shape[0] if side else 0)
    return rows_of(x).new_empty((splits, rows_of(x).shape[0], width), dtype=torch.float32)


@op(shapes=_split_shapes)
def split_linear(x: Tensor | Activations, weight: Weight, side: Side | None, splits: int) -> Tensor:
    """Float32 partial sums [splits, tokens, rows] over runs of columns, with `side`'s rows after the weight's.

    A narrow GEMM fills the GPU only when it is split, and its consumer adds the parts up for free.
    """
    step = cdiv(cdiv(weight.columns, GROUP), splits) * GROUP
    pairs = [(values_of(x).float(), weight.decode(torch.float32))]
    pairs += [(side.x.float(), side.weight.float())] if side else []
    runs = [slice(i * step, (i + 1) * step) for i in range(splits)]
    return torch.stack([torch.cat([a[:, run] @ b[:, run].T for a, b in pairs], -1) for run in runs])


class HeadRows(NamedTuple):
    """Rows `start` to `start + size` of every head's share of a [heads * n, columns] weight."""

    weight: Weight
    heads: int
    start: int
    size: int

    def decode(self, dtype: torch.dtype) -> Tensor:
        return self.weight.decode(dtype).unflatten(0, (self.heads, -1)).narrow(1, self.start, self.size)


def _absorb_shapes(q: Tensor, rows: HeadRows, tail: Tensor | None, *_: object) -> Tensor:
    return q.new_empty((*q.shape[:2], rows.weight.columns + (0 if tail is None else tail.shape[-1])))


@op(shapes=_absorb_shapes)
def absorb_query(
    q: Tensor, rows: HeadRows, tail: Tensor | None, rotation: Rotation | None, beside: Tensor | None
) -> Tensor:
    """Take queries [tokens, heads, size] into the latent space, then append the rotated `tail`.

    `beside` is unread. It is a result of the op just ahead, and promises that the other arguments are older than that.
    """
    latent = torch.einsum("thn,hnc->thc", q, rows.decode(q.dtype))
    if tail is None:
        return latent
    return torch.cat([latent, rotation.apply(tail).to(q.dtype) if rotation else tail], -1)


class Projection(NamedTuple):
    """From the latent space to each head's values: [tokens, heads * size], in FP8 when `quantize` is set."""

    rows: HeadRows
    quantize: bool = False

    def empty(self, latent: Tensor) -> Tensor | Activations:
        shape = latent.shape[0], self.rows.heads * self.rows.size
        return Activations.empty(latent, *shape, latent.dtype) if self.quantize else latent.new_empty(shape)

    def apply(self, latent: Tensor) -> Tensor | Activations:
        values = torch.einsum("thc,hvc->thv", latent, self.rows.decode(latent.dtype)).flatten(1)
        return Activations.encode(values) if self.quantize else values


@op(shapes=lambda latent, projection: projection.empty(latent))
def project_values(latent: Tensor, projection: Projection) -> Tensor | Activations:
    """Take attention's result [tokens, heads, latent] out of the latent space."""
    return projection.apply(latent)
