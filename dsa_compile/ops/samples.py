"""Random tensors, weights and caches at a model's sizes, from which each op's record makes its sample arguments."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..formats.arrangements import DATA, SCALE, base_of, rearranged, traits_of, unstacked, without
from ..formats.caches import CacheLayout, Pages
from ..formats.fp4 import FP4_MAX
from ..formats.fp8 import FP8_MAX, cdiv
from ..formats.weights import PLAIN, Weight, describe
from .op import chunks


def fill(cache: Pages) -> None:
    """Unit normal rows in every slot."""
    for pages in chunks(len(cache.data), cache.layout.page_size * cache.layout.width):
        part = cache.data[pages]
        values = torch.randn(*part.shape[:2], cache.layout.width, device=part.device)
        for field, content in zip(cache.layout.fields(part), cache.layout.encode(values)):
            field.copy_(content.reshape(field.shape))


def random_weight(shape: Sequence[int], format: str, dtype: torch.dtype, device: torch.device) -> Weight:
    *lead, count, columns = shape
    if lead and device.type == "meta":
        one = random_weight(shape[-2:], format, dtype, device)
        return Weight(*(None if t is None else t.new_empty((*lead, *t.shape)) for t in one[:3]), format)  # type: ignore
    if lead == [2] and "interleaved" in traits_of(format):  # gate and up, whose rows are mixed
        data, scale, tensor_scale, *_ = random_weight(shape, base_of(format), dtype, device)
        data = rearranged(format, DATA, data.flatten(0, 1)).view(data.shape)
        return Weight(data, None if scale is None else rearranged(format, SCALE, scale), tensor_scale, format)
    if lead:
        parts = zip(*(random_weight(shape[1:], format, dtype, device)[:3] for _ in range(lead[0])))
        return Weight(*(None if part[0] is None else torch.stack(part) for part in parts), format)  # type: ignore
    values = torch.randn(count, columns, dtype=dtype, device=device) * columns**-0.5
    if base_of(format) != PLAIN:  # blocks of different size show up a misplaced scale
        spec = describe(format)
        gains = 0.5 + torch.rand(spec.scale_shape(count, columns), device=device)
        gains = gains.repeat_interleave(spec.block_rows, 0)[:count]
        values = values * gains.repeat_interleave(spec.block_columns, 1)[:, :columns]
    return Weight.encode(values, without("interleaved", format))


def calibrated(weight: Weight) -> Weight:
    """With an activation scale that covers values of 32 to 128, which samples stay below."""
    largest = FP8_MAX * (FP4_MAX if weight.base == "nvfp4" else 1)
    return weight._replace(input_scale=(32 + 96 * torch.rand((), device=weight.data.device)) / largest)


def gate_and_up(both: Weight, up_first: bool) -> tuple[Weight, Weight]:
    """The halves of a weight [experts, 2, rows, columns]."""
    if "one_scale" in traits_of(both.format) and both.tensor_scale is not None:
        both.tensor_scale[:, 1] = both.tensor_scale[:, 0]
    a, b = (Weight._make([*(t if t is None else t[:, i] for t in both[:3]), *both[3:]]) for i in (0, 1))
    return (b, a) if up_first else (a, b)


@dataclass
class Maker:
    """`sizes` is a model's config. The tokens are the last ones of `requests` contexts of `context` positions."""

    sizes: Any
    tokens: int
    context: int
    device: torch.device
    requests: int = 1
    format: str = "fp8_block"
    fp8_cache: bool = True
    page_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    fp4_keys: bool = False

    def layouts(self) -> tuple[CacheLayout, CacheLayout]:
        """Of the FP8 latent cache and keys, which depend on the target."""
        raise NotImplementedError

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def weight(self, *shape: int, format: str | None = None) -> Weight:
        format = without("up_first", format or self.format) if len(shape) == 4 else unstacked(format or self.format)
        weight = random_weight(shape, format, self.dtype, self.device)
        return calibrated(weight) if "per_tensor" in weight.format or weight.format.startswith("nvfp4+") else weight

    @functools.cached_property
    def where(self) -> tuple[Tensor, Tensor, Tensor]:
        """The block table, and each token's request and position."""
        pages, each = cdiv(self.context, self.page_size), cdiv(self.tokens, self.requests)
        table = torch.randperm(self.requests * pages, device=self.device).int().view(self.requests, pages)
        index = torch.arange(self.tokens, device=self.device)
        return table, index // each, (self.context - each + index % each).clamp_min(0)

    def _cache(self, layout: CacheLayout) -> Pages:
        layout = layout if self.fp8_cache else layout.unquantized()
        dtype = torch.uint8 if self.fp8_cache else self.dtype
        shape = self.where[0].numel(), self.page_size, layout.row_size
        cache = Pages(torch.empty(shape, dtype=dtype, device=self.device), layout)
        fill(cache)
        return cache

    def latent_cache(self) -> Pages:
        return self._cache(self.layouts()[0])

    def key_cache(self) -> Pages:
        layout = self.layouts()[1]
        return self._cache(layout._replace(kind="fp4_keys", fnuz=False) if self.fp4_keys else layout)
