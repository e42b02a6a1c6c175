"""Work on one token's row at a time: norms, RoPE, activation quantization and cache writes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.caches import Pages, locate
from ..formats.fp8 import Activations
from .formula import SWIGLU, Formula, Steps
from .op import op
from .samples import Maker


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

    def row(self, x: Tensor, dtype: torch.dtype, residual: Tensor | None = None, **rest: Any) -> "Row":
        """This norm of `x`. With a `residual` it is that of their sum, which is a result too."""
        steps, others = Steps(), tuple(t for t in (residual, self.weight, self.bias) if t is not None)
        names = (f"x{i + 1}" for i in range(len(others)))
        total = "x0" if residual is None else steps.rounded(steps("add", "x0", next(names)), dtype)
        weight, bias = (None if t is None else next(names) for t in (self.weight, self.bias))
        results = steps.norm(total, x.shape[-1], self.eps, self.centered, weight, bias), *[total] * (total != "x0")
        return Row(x, dtype, others, Formula(tuple(steps), results), (dtype,) * (len(results) - 1), **rest)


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


class Row(NamedTuple):
    """rotation(cat(formula(x, *others), tail)) for each token, and where it goes.

    `x` is [tokens, width] or [tokens, heads, width], and `others` broadcast against it. `emits` names the forms in
    which the value is a result: "value", and "fp8" with a row for each head or "flat_fp8" with one for each token. The
    formula's further results follow those, in the dtypes `kept`. With `cache`, the value is also written to `slots`,
    with a token's heads side by side.
    """

    x: Tensor
    dtype: torch.dtype
    others: tuple[Tensor, ...] = ()
    formula: Formula | None = None
    kept: tuple[torch.dtype, ...] = ()
    tail: "Row | None" = None
    rotation: Rotation | None = None
    cache: Pages | None = None
    slots: Tensor | None = None
    emits: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def width(self) -> int:
        return self.x.shape[-1] + (0 if self.tail is None else self.tail.width)

    @property
    def is_pointwise(self) -> bool:
        """Whether runs of its columns can be computed apart."""
        return not (self.tail or self.rotation or self.cache or (self.formula and self.formula.reduces))

    def _matrix(self, form: str) -> tuple[int, int]:
        return (self.tokens, self.width) if form == "fp8" else (self.x.shape[0], self.x.shape[1] * self.width)

    def empty_results(self) -> list[Tensor | Activations]:
        like, shape = self.x, (*self.x.shape[:-1], self.width)
        emitted = [
            like.new_empty(shape, dtype=self.dtype)
            if name == "value"
            else Activations.empty(like, *self._matrix(name), self.dtype)
            for name in self.emits
        ]
        kept = [like.new_empty(shape, dtype=dtype) for dtype in self.kept]
        return [*emitted, *kept]

    def _values(self) -> list[Tensor]:
        inputs = self.x, *self.others
        results = self.formula.apply(*inputs) if self.formula else inputs[:1]
        dtypes = self.dtype, *self.kept
        return [x.expand(self.x.shape).to(dtype, copy=True) for x, dtype in zip(results, dtypes, strict=True)]

    def run(self) -> list[Tensor | Activations]:
        value, *kept = self._values()
        if self.tail:
            value = torch.cat([value, self.tail._values()[0]], -1)
        value = (self.rotation.apply(value) if self.rotation else value).to(self.dtype)
        if self.cache and self.slots is not None:
            self.cache.write(self.slots, value.flatten(1))
        forms = (
            value if name == "value" else Activations.encode(value.reshape(self._matrix(name))) for name in self.emits
        )
        return [*forms, *kept]


def _row_shapes(row: Row) -> list[Tensor | Activations]:
    return row.empty_results()


def _row_writes(row: Row) -> list[Tensor]:
    return [row.cache.data] if row.cache else []


# A target may give each of these three jobs to another kernel, so each is an op.


@op(shapes=_row_shapes, writes=_row_writes)
def cache_write(row: Row) -> list[Tensor | Activations]:
    """Compute a row for each token and store it in the cache's layout."""
    return row.run()


@op(shapes=_row_shapes, writes=_row_writes)
def quantize_activations(row: Row) -> list[Tensor | Activations]:
    """Rows in FP8, and the pointwise work that makes them."""
    return row.run()


@op(shapes=_row_shapes, writes=_row_writes)
def fused_norm(row: Row) -> list[Tensor | Activations]:
    """A norm with the row-wise work around it, such as a residual add and quantization."""
    return row.run()


def in_fp8(x: Tensor) -> Activations:
    return quantize_activations(Row(x, x.dtype, emits=("fp8",)))[0]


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


def random_rotation(make: Maker, start: int, interleaved: bool) -> Rotation:
    angles = make.normal(make.tokens, make.sizes.qk_rope_head_dim // 2, dtype=torch.float32) * 3
    return Rotation(angles.cos(), angles.sin(), interleaved, start, make.sizes.qk_rope_head_dim)


def _random_norm(make: Maker, width: int, centered: bool = False) -> Norm:
    return Norm(1 + make.normal(width) / 4, make.normal(width) / 4 if centered else None, 1e-6, centered)


def row_jobs(make: Maker, inputs: Callable[[list[int]], Sequence[Tensor]] | None = None) -> list[Row]:
    """What follows a layer's first GEMM: the query's norm, and both cache writes. `inputs` takes their widths."""
    s, dtype, (table, requests, positions) = make.sizes, make.dtype, make.where
    widths = [s.q_lora_rank, s.kv_lora_rank, s.qk_rope_head_dim, s.index_head_dim]
    q, latent, tail, key = inputs(widths) if inputs else make.normal(make.tokens, sum(widths)).split(widths, -1)
    slots = locate(table, requests, positions[:, None], make.page_size)[:, 0].long()
    slots[2::3] = -1
    turns = random_rotation(make, widths[1], True), random_rotation(make, 0, s.indexer_rope_interleave)
    latent_write: Any = {"tail": Row(tail, dtype), "rotation": turns[0], "cache": make.latent_cache()}
    return [
        _random_norm(make, widths[0]).row(q, dtype, emits=("fp8",)),
        _random_norm(make, widths[1]).row(latent, dtype, slots=slots, **latent_write),
        _random_norm(make, widths[3], True).row(key, dtype, slots=slots, rotation=turns[1], cache=make.key_cache()),
    ]


cache_write.sample("latent write")(lambda make: (row_jobs(make)[1],))
cache_write.sample("key write")(lambda make: (row_jobs(make)[2],))


@fused_norm.sample("add + norm")
def _add_and_norm(make: Maker) -> tuple[Row]:
    x, residual = make.normal(2, make.tokens, make.sizes.hidden_size)
    return (_random_norm(make, x.shape[1]).row(x, make.dtype, residual, emits=("value", "fp8")),)


@quantize_activations.sample("SiLU-mul")
def _silu_mul(make: Maker) -> tuple[Row]:
    gate, up = make.normal(make.tokens, 2 * make.sizes.intermediate_size).chunk(2, 1)
    return (Row(gate, make.dtype, (up,), SWIGLU, emits=("fp8",)),)
