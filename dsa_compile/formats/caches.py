"""How a paged cache [pages, page size, ...] holds one row for each token.

| kind | a token's row |
|---|---|
| `plain` | `width` values in the tensor's own dtype |
| `fp8_latent` | FP8 latent, a float32 scale per 128 values, then `tail` RoPE values in bf16: 656 bytes for 512 + 64 |
| `fp8_keys` | a page holds all its tokens' FP8 keys, then one float32 scale a token: `data[page, t]` is not token t |
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import DsaError
from .fp8 import FP8, FP8_MAX, GROUP, cdiv, in_groups, power_of_two_above, quantize_vectors, saturate, scale_groups

KINDS = ("plain", "fp8_latent", "fp8_keys")


class CacheLayout(NamedTuple):
    kind: str
    width: int
    page_size: int
    tail: int = 0

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @property
    def coded(self) -> int:
        """How many of a row's values are FP8."""
        return 0 if self.kind == "plain" else self.width - self.tail

    @property
    def groups(self) -> int:
        return 1 if self.kind == "fp8_keys" else cdiv(self.coded, GROUP)

    @property
    def row_size(self) -> int:
        """The tensor's last dimension."""
        return self.width if self.kind == "plain" else self.coded + 4 * self.groups + 2 * self.tail

    def check(self, data: Tensor | None = None) -> None:
        if self.kind not in KINDS:
            raise DsaError(f"unknown cache layout {self.kind!r}; known: {', '.join(KINDS)}")
        if self.page_size < 1:
            raise DsaError(f"the page size must be at least 1, got {self.page_size}")
        if self.kind != "plain" and (self.coded % 4 or self.tail % 2):
            raise DsaError(f"layout {self} needs a multiple of 4 FP8 values and an even tail")
        if data is None:
            return
        if data.ndim != 3 or data.shape[1:] != (self.page_size, self.row_size) or not data.is_contiguous():
            raise DsaError(
                f"layout {self} needs a contiguous [pages, {self.page_size}, {self.row_size}] tensor, "
                f"got {list(data.shape)} with strides {list(data.stride())}"
            )
        if (data.dtype == torch.uint8) == (self.kind == "plain"):
            raise DsaError(f"layout {self} cannot be held in a {data.dtype} tensor")

    def fields(self, data: Tensor) -> list[Tensor]:
        """Views [pages, page size, n] of each part of a row."""
        if self.kind == "plain":
            return [data]
        if self.kind == "fp8_latent":
            return list(data.split([self.coded, 4 * self.groups, 2 * self.tail], -1))
        parts = data.flatten(1).split([self.page_size * self.width, self.page_size * 4], -1)
        return [part.unflatten(1, (self.page_size, -1)) for part in parts]

    def encode(self, values: Tensor) -> list[Tensor]:
        """[..., width] -> the contents of each field."""
        if self.kind == "plain":
            return [values]
        parts: tuple[Tensor, ...]
        if self.kind == "fp8_keys":
            parts = quantize_vectors(values)
        else:
            groups = in_groups(values[..., : self.coded], GROUP)
            # Powers of two only: FlashMLA on Blackwell drops the mantissa of these scales.
            scales = power_of_two_above((groups.abs().amax(-1) / FP8_MAX).clamp_min(1e-4))
            codes = saturate(groups / scales[..., None]).flatten(-2)[..., : self.coded]
            parts = codes, scales, values[..., self.coded :].bfloat16()
        return [part.contiguous().view(torch.uint8) for part in parts]

    def decode(self, fields: list[Tensor], dtype: torch.dtype) -> Tensor:
        if self.kind == "plain":
            return fields[0].to(dtype)
        codes, scales = fields[0].view(FP8), fields[1].view(torch.float32)
        if self.kind == "fp8_keys":
            return (codes.float() * scales).to(dtype)
        latent = scale_groups(codes, scales, GROUP).to(dtype)
        return torch.cat([latent, fields[2].view(torch.bfloat16).to(dtype)], -1) if self.tail else latent


@functools.cache
def parse_layout(text: str) -> CacheLayout:
    kind, *sizes = text.split(":")
    return CacheLayout(kind, *map(int, sizes))


class Pages(NamedTuple):
    """A cache as kernels see it. A token's slot is page * page size + offset; slot -1 names no token."""

    data: Tensor
    layout: CacheLayout

    def read(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        """Rows [*slots.shape, width], zeros for slot -1."""
        size, safe = self.layout.page_size, slots.clamp_min(0).long()
        rows = self.layout.decode([field[safe // size, safe % size] for field in self.layout.fields(self.data)], dtype)
        return rows.masked_fill(slots[..., None] < 0, 0)

    def write(self, slots: Tensor, values: Tensor) -> None:
        if slots.numel() == 0:
            return
        # Dropping padded rows would synchronise with the host. They repeat a real row's write instead,
        # or put back what slot 0 holds when there is no real row.
        real = slots >= 0
        source = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
        size, target = self.layout.page_size, slots[source].clamp_min(0).long()
        for field, new in zip(self.layout.fields(self.data), self.layout.encode(values[source])):
            field[target // size, target % size] = torch.where(real.any(), new.to(field.dtype), field[0, 0])


def locate(block_table: Tensor, requests: Tensor, positions: Tensor | None, page_size: int) -> Tensor:
    """Slots of `positions` [tokens, n] in each token's request, keeping -1; of its whole context for None."""
    pages = block_table[requests]
    if positions is None:
        offsets = torch.arange(page_size, device=pages.device, dtype=pages.dtype)
        return (pages[:, :, None] * page_size + offsets).flatten(1).int()
    safe = positions.clamp_min(0).long()
    return (pages.gather(1, safe // page_size) * page_size + safe % page_size).masked_fill(positions < 0, -1).int()
