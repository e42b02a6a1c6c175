"""Work on one token's row at a time: norms, RoPE, activation quantization and cache writes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.caches import Pages
from ..formats.fp8 import Activations
from .op import Op, op


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm when `centered`."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centered: bool = False

    def apply(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.centered:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias


class Rotation(NamedTuple):
    """RoPE on columns `start` to `start + width`. `cos` and `sin` are [tokens, width / 2], or one for each column."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    start: int
    width: int

    def apply(self, x: Tensor) -> Tensor:
        """Rotate [tokens, ..., columns] in float32."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        before, inside, after = x.split([self.start, self.width, x.shape[-1] - self.start - self.width], -1)
        axis, pairs = (-1, (self.width // 2, 2)) if self.interleaved else (-2, (2, self.width // 2))

        def table(t: Tensor) -> Tensor:
            t = t[(slice(None), *[None] * (x.ndim - 2))]
            return t.unflatten(-1, pairs) if t.shape[-1] == self.width else t.unsqueeze(axis)

        inside = inside.unflatten(-1, pairs)
        a, b = inside.unbind(axis)
        inside = (inside * table(self.cos) + torch.stack([-b, a], axis) * table(self.sin)).flatten(-2)
        return inside if inside.shape[-1] == x.shape[-1] else torch.cat([before, inside, after], -1)


@op()
def norm(x: Tensor, how: Norm, dtype: torch.dtype) -> Tensor:
    """Normalise the rows of [tokens, width]."""
    return how.apply(x).to(dtype)


@op()
def rope(x: Tensor, rotation: Rotation, dtype: torch.dtype) -> Tensor:
    """Rotate [tokens, heads, width]."""
    return rotation.apply(x).to(dtype)


@op(shapes=lambda x, gate: Activations.empty(x, x.shape[0], x.shape[1], x.dtype))
def quantize_activations(x: Tensor, gate: Tensor | None) -> Activations:
    """`x`, or silu(`gate`) * `x`, in FP8."""
    return Activations.encode(x if gate is None else (F.silu(gate.float()) * x).to(x.dtype))


class Row(NamedTuple):
    """rotation(cat(norm(x + residual), tail)), and where it goes.

    `x` and `tail` are [tokens, n], or the partial sums [splits, tokens, n] of a split GEMM. `emits` names the results:
    "sum" (x + residual), "value" and "fp8". With `cache`, the value is also written to `slots`.
    """

    x: Tensor
    dtype: torch.dtype
    residual: Tensor | None = None
    norm: Norm | None = None
    tail: Tensor | None = None
    rotation: Rotation | None = None
    cache: Pages | None = None
    slots: Tensor | None = None
    emits: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        return self.x.shape[-2]

    @property
    def width(self) -> int:
        return self.x.shape[-1] + (0 if self.tail is None else self.tail.shape[-1])

    def empty_results(self) -> list[Tensor | Activations]:
        return [
            Activations.empty(self.x, self.tokens, self.width, self.dtype)
            if name == "fp8"
            else self.x.new_empty((self.tokens, self.width), dtype=self.dtype)
            for name in self.emits
        ]

    def run(self) -> list[Tensor | Activations]:
        def summed(x: Tensor) -> Tensor:
            return x.sum(0).to(self.dtype) if x.ndim == 3 else x

        total = value = summed(self.x) if self.residual is None else summed(self.x).to(self.dtype) + self.residual
        if self.norm:
            value = self.norm.apply(value).to(self.dtype)
        if self.tail is not None:
            value = torch.cat([value, summed(self.tail)], -1)
        value = (self.rotation.apply(value) if self.rotation else value).to(self.dtype)
        if self.cache and self.slots is not None:
            self.cache.write(self.slots, value)
        return [
            Activations.encode(value) if name == "fp8" else (total if name == "sum" else value).clone()
            for name in self.emits
        ]


def _row_op(name: str, doc: str) -> Op:
    def formula(*rows: Row) -> list[Tensor | Activations]:
        return [result for row in rows for result in row.run()]

    formula.__name__, formula.__doc__ = name, doc
    return Op(
        formula,
        shapes=lambda *rows: [result for row in rows for result in row.empty_results()],
        writes=lambda *rows: [row.cache.data for row in rows if row.cache],
    )


cache_write = _row_op("cache_write", "Compute a row for each token and store it in the cache's layout.")
fused_norm = _row_op("fused_norm", "Residual add, norm and activation quantization in one launch.")
row_group = _row_op("row_group", "Several independent rows, side by side in one launch.")


class Window(NamedTuple):
    """A view of a contiguous tensor's bytes, in elements of `dtype`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@op(shapes=lambda *_: [], writes=lambda base, *_: [base])
def indexed_write(base: Tensor, window: Window | None, indices: tuple[Tensor | None, ...], values: Tensor) -> list:
    """`view[indices] = values`, stated on the view's base so that no compiler has a reason to copy it."""
    view = base
    if window:
        flat = base.view(-1).view(window.dtype)
        view = flat.as_strided(window.shape, window.strides, flat.storage_offset() + window.offset)
    torch.ops.aten.index_put_(view, list(indices), values)
    return []


@op(shapes=torch.empty_like)
def snapshot(x: Tensor) -> Tensor:
    """A copy that Inductor cannot delay past a later write to what `x` was read from."""
    return x.clone()
