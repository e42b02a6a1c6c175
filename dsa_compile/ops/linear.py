"""Matrix products against stored weights."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.fp8 import GROUP, Activations, rows_of, values_of
from ..formats.weights import Weight
from .formula import Formula
from .op import op
from .rows import Rotation, random_rotation
from .samples import Maker


def _linear_shapes(x: Tensor | Activations, weight: Weight, bias: Tensor | None) -> Tensor:
    return rows_of(x).new_empty((rows_of(x).shape[0], weight.rows), dtype=x.dtype)


@op(shapes=_linear_shapes)
def quantized_linear(x: Tensor | Activations, weight: Weight, bias: Tensor | None) -> Tensor:
    """[tokens, columns] times a quantized weight, transposed."""
    values = values_of(x)
    return F.linear(values, weight.decode(values.dtype), None if bias is None else bias.to(values.dtype)).to(x.dtype)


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
def absorb_query(q: Tensor, rows: HeadRows, tail: Tensor | None, rotation: Rotation | None) -> Tensor:
    """Take queries [tokens, heads, size] into the latent space, then append the rotated `tail`."""
    latent = torch.einsum("thn,hnc->thc", q, rows.decode(q.dtype))
    if tail is None:
        return latent
    return torch.cat([latent, rotation.apply(tail).to(q.dtype) if rotation else tail], -1)


class Projection(NamedTuple):
    """From the latent space to each head's values: [tokens, heads * size], in FP8 when `quantize` is set.

    Before that, the `epilogue` is applied to the values and `others` of their shape, as an output gate is.
    """

    rows: HeadRows
    quantize: bool = False
    epilogue: Formula | None = None
    others: tuple[Tensor, ...] = ()

    def empty(self, latent: Tensor) -> Tensor | Activations:
        shape = latent.shape[0], self.rows.heads * self.rows.size
        return Activations.empty(latent, *shape, latent.dtype) if self.quantize else latent.new_empty(shape)

    def apply(self, latent: Tensor) -> Tensor | Activations:
        values = torch.einsum("thc,hvc->thv", latent, self.rows.decode(latent.dtype)).flatten(1)
        values = self.epilogue.apply(values, *self.others)[0].to(values.dtype) if self.epilogue else values
        return Activations.encode(values) if self.quantize else values


@op(shapes=lambda latent, projection: projection.empty(latent))
def project_values(latent: Tensor, projection: Projection) -> Tensor | Activations:
    """Take attention's result [tokens, heads, latent] out of the latent space."""
    return projection.apply(latent)


def random_gemm(make: Maker, rows: int, columns: int) -> tuple[Any, ...]:
    return make.normal(make.tokens, columns), make.weight(rows, columns), None


@quantized_linear.sample("query GEMM")
def _query_gemm(make: Maker) -> tuple[Any, ...]:
    s = make.sizes
    rows = s.num_attention_heads * (s.qk_nope_head_dim + s.qk_rope_head_dim) + s.index_n_heads * s.index_head_dim
    return random_gemm(make, rows, s.q_lora_rank)


@quantized_linear.sample("output GEMM")
def _output_gemm(make: Maker) -> tuple[Any, ...]:
    return random_gemm(make, make.sizes.hidden_size, make.sizes.num_attention_heads * make.sizes.v_head_dim)


def _head_rows(make: Maker, values: bool) -> HeadRows:
    heads, nope, value = make.sizes.num_attention_heads, make.sizes.qk_nope_head_dim, make.sizes.v_head_dim
    weight = make.weight(heads * (nope + value), make.sizes.kv_lora_rank)
    return HeadRows(weight, heads, nope if values else 0, value if values else nope)


@absorb_query.sample("absorb")
def _absorb(make: Maker) -> tuple[Any, ...]:
    widths = [make.sizes.qk_nope_head_dim, make.sizes.qk_rope_head_dim]
    nope, rope = make.normal(make.tokens, make.sizes.num_attention_heads, sum(widths)).split(widths, -1)
    return nope, _head_rows(make, False), rope, random_rotation(make, 0, True)


@project_values.sample("values")
def _values(make: Maker) -> tuple[Any, ...]:
    """It gives FP8 where the next GEMM would take that."""
    rows = _head_rows(make, True)
    projection = Projection(rows, rows.weight.base == "fp8_block" and rows.size % GROUP == 0)
    return make.normal(make.tokens, rows.heads, rows.weight.columns), projection
