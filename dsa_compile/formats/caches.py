"""How a paged cache [pages, page size, ...] holds one row for each token.

| kind | a token's row |
|---|---|
| `plain` | `width` values in the tensor's own dtype |
| `fp8_plain` | `width` FP8 values, unscaled |
| `fp8_latent` | FP8 latent, a float32 scale per 128 values, then `tail` RoPE values in bf16: 656 bytes for 512 + 64 |
| `fp8_scaled` | a page holds its tokens' FP8 values and bf16 `tail`s, then their exponents, one for each 64 values |
| `fp8_keys` | a page holds all its tokens' FP8 keys, then one float32 scale a token: `data[page, t]` is not token t |
| `fp8_keys_shuffled` | the same, with the keys in tiles of 16 tokens x 16 columns |
| `fp8_keys_mx` | as `fp8_keys`, but a scale's four bytes each hold its exponent |
| `fp4_keys` | a page holds all its tokens' packed FP4 keys, then four exponents a token, one for each 32 values |

With `fnuz`, the values are e4m3fnuz, as on AMD's gfx942.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from . import fp4, fp8
from .errors import DsaError
from .fp8 import FNUZ, FP8, FP8_MAX, GROUP, cdiv

KINDS = ("plain", "fp8_plain", "fp8_latent", "fp8_keys", "fp8_keys_shuffled", "fp8_keys_mx", "fp4_keys", "fp8_scaled")
TILE = 16
SCALED_GROUP = 64  # the values that share an exponent in `fp8_scaled`


class CacheLayout(NamedTuple):
    kind: str
    width: int
    page_size: int
    tail: int = 0
    fnuz: bool = False

    def __str__(self) -> str:
        return ":".join(map(str, self[:4])) + ":fnuz" * self.fnuz

    def unquantized(self) -> "CacheLayout":
        return CacheLayout("plain", self.width, self.page_size)

    @property
    def holds_keys(self) -> bool:
        return "_keys" in self.kind

    @property
    def shuffled(self) -> bool:
        return self.kind == "fp8_keys_shuffled"

    @property
    def coded(self) -> int:
        """How many of a row's values are FP8 or FP4."""
        return 0 if self.kind == "plain" else self.width - self.tail

    @property
    def groups(self) -> int:
        """How many scales a row has."""
        if self.kind == "fp8_scaled":
            return cdiv(self.coded, SCALED_GROUP)
        return cdiv(self.coded, GROUP) if self.kind == "fp8_latent" else int(self.holds_keys)

    @property
    def scale_bytes(self) -> int:
        """Of a row. Exponents take a byte each, and fill whole words."""
        return 4 * (cdiv(self.groups, 4) if self.kind == "fp8_scaled" else self.groups)

    @property
    def row_size(self) -> int:
        """The tensor's last dimension."""
        if self.kind == "fp4_keys":
            return self.width // 2 + 4
        return self.width if self.kind == "plain" else self.coded + self.scale_bytes + 2 * self.tail

    def check(self, data: Tensor | None = None) -> None:
        if self.kind not in KINDS:
            raise DsaError(f"unknown cache layout {self.kind!r}; known: {', '.join(KINDS)}")
        if self.page_size < 1:
            raise DsaError(f"the page size must be at least 1, got {self.page_size}")
        if self.kind != "plain" and (self.coded % 4 or self.tail % 2):
            raise DsaError(f"layout {self} needs a multiple of 4 FP8 values and an even tail")
        if self.tail and self.kind not in ("fp8_latent", "fp8_scaled"):
            raise DsaError(f"layout {self} has no tail; only fp8_latent and fp8_scaled do")
        if self.kind == "fp4_keys" and self.width not in (32, 64, 96, 128):
            raise DsaError(f"layout {self} needs a width of 32, 64, 96 or 128")
        if self.fnuz and self.kind in ("plain", "fp8_latent", "fp8_scaled", "fp8_keys_mx", "fp4_keys"):
            raise DsaError(f"layout {self.kind} has no fnuz form")
        if self.shuffled and (self.page_size % TILE or self.width % TILE):
            raise DsaError(f"layout {self} needs a page size and a width that are multiples of {TILE}")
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
        """Views [pages, page size, n] of each part of a row. Shuffled keys are [pages, tiles, 16, tiles, 16]."""
        if self.kind in ("plain", "fp8_plain"):
            return [data]
        if self.kind == "fp8_latent":
            return list(data.split([self.coded, 4 * self.groups, 2 * self.tail], -1))
        if self.kind == "fp8_scaled":
            sizes = [self.page_size * (self.coded + 2 * self.tail), self.page_size * self.scale_bytes]
            rows, exponents = (part.unflatten(1, (self.page_size, -1)) for part in data.flatten(1).split(sizes, -1))
            return [rows[..., : self.coded], exponents[..., : self.groups], rows[..., self.coded :]]
        keys, scales = data.flatten(1).split([self.page_size * (self.row_size - 4), self.page_size * 4], -1)
        if self.shuffled:
            keys = keys.unflatten(1, (-1, self.width // TILE, TILE, TILE)).transpose(2, 3)
        return [keys if self.shuffled else keys.unflatten(1, (self.page_size, -1)), scales.unflatten(1, (-1, 4))]

    def place(self, field: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        """The index of these slots in one of the `fields`."""
        pages, offsets = slots // self.page_size, slots % self.page_size
        return (pages, offsets) if field.ndim == 3 else (pages, offsets // TILE, offsets % TILE)

    def encode(self, values: Tensor) -> list[Tensor]:
        """[..., width] -> the contents [..., n] of each field."""
        if self.kind == "plain":
            return [values]
        if self.kind == "fp4_keys":  # exponents past a narrow key's end stand for 1
            codes, exponents = fp4.quantize_vectors(values)
            return [codes, torch.nn.functional.pad(exponents, (0, 4 - exponents.shape[-1]), value=127)]
        gain = 2 if self.fnuz else 1  # the same byte is worth half as much there
        if self.kind == "fp8_plain":
            parts = [fp8.saturate(values.float() * gain)]
        elif self.holds_keys:
            codes, scales = fp8.quantize_vectors(values)
            exponents = (scales.view(torch.int32) >> 23).to(torch.uint8).expand(*scales.shape[:-1], 4)
            parts = [codes, exponents if self.kind == "fp8_keys_mx" else scales * gain]
        elif self.kind == "fp8_scaled":
            groups = fp8.in_groups(values[..., : self.coded], SCALED_GROUP)
            scales = fp8.power_of_two_above(groups.abs().amax(-1).clamp_min(1e-4) / FP8_MAX)
            codes = fp8.saturate(groups / scales[..., None]).flatten(-2)[..., : self.coded]
            exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
            parts = [codes, exponents, values[..., self.coded :].bfloat16()]
        else:
            groups = fp8.in_groups(values[..., : self.coded], GROUP)
            # Powers of two only: FlashMLA on Blackwell drops the mantissa of these scales.
            scales = fp8.power_of_two_above((groups.abs().amax(-1) / FP8_MAX).clamp_min(1e-4))
            codes = fp8.saturate(groups / scales[..., None]).flatten(-2)[..., : self.coded]
            parts = [codes, scales, values[..., self.coded :].bfloat16()]
        parts[0] = fp8.halved_to_fnuz(parts[0]) if self.fnuz else parts[0]
        return [part.contiguous().view(torch.uint8) for part in parts]

    def decode(self, fields: list[Tensor], dtype: torch.dtype) -> Tensor:
        if self.kind == "plain":
            return fields[0].to(dtype)
        if self.kind == "fp4_keys":
            return fp4.decode_vectors(*fields).to(dtype)
        codes = fp8.from_fnuz(fields[0].view(FNUZ)) if self.fnuz else fields[0].view(FP8).float()
        if self.kind == "fp8_plain":
            return codes.to(dtype)
        as_exponents = self.kind in ("fp8_keys_mx", "fp8_scaled")
        scales = (fields[1][..., : self.groups].int() << 23 if as_exponents else fields[1]).view(torch.float32)
        if self.holds_keys:
            return (codes * scales).to(dtype)
        latent = fp8.scale_groups(codes, scales, SCALED_GROUP if self.kind == "fp8_scaled" else GROUP).to(dtype)
        return torch.cat([latent, fields[2].view(torch.bfloat16).to(dtype)], -1) if self.tail else latent


@functools.cache
def parse_layout(text: str) -> CacheLayout:
    kind, width, page_size, tail, *fnuz = text.split(":")
    return CacheLayout(kind, int(width), int(page_size), int(tail), bool(fnuz))


class Pages(NamedTuple):
    """A cache as kernels see it. A token's slot is page * page size + offset; slot -1 names no token."""

    data: Tensor
    layout: CacheLayout

    def read(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        """Rows [*slots.shape, width], zeros for slot -1."""
        layout, safe = self.layout, slots.clamp_min(0).long()
        parts = [field[layout.place(field, safe)].flatten(slots.ndim) for field in layout.fields(self.data)]
        return layout.decode(parts, dtype).masked_fill(slots[..., None] < 0, 0)

    def write(self, slots: Tensor, values: Tensor) -> None:
        if slots.numel() == 0:
            return
        # Dropping padded rows would synchronise with the host. They repeat a real row's write instead,
        # or put back what slot 0 holds when there is no real row.
        real = slots >= 0
        source = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
        target = slots[source].clamp_min(0).long()
        rows = torch.where(real[:, None], values, values[source].detach())  # a repeat must not add to the gradient
        for field, new in zip(self.layout.fields(self.data), self.layout.encode(rows)):
            place = self.layout.place(field, target)
            old = field[place]
            field[place] = torch.where(real.any(), new.to(field.dtype).reshape(old.shape), old)


def locate(block_table: Tensor, requests: Tensor, positions: Tensor | None, page_size: int) -> Tensor:
    """Slots of `positions` [tokens, n] in each token's request, keeping -1; of its whole context for None."""
    pages = block_table[requests]
    if positions is None:
        offsets = torch.arange(page_size, device=pages.device, dtype=pages.dtype)
        return (pages[:, :, None] * page_size + offsets).flatten(1).int()
    safe = positions.clamp_min(0).long()
    return (pages.gather(1, safe // page_size) * page_size + safe % page_size).masked_fill(positions < 0, -1).int()
