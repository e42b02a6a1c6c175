"""Quantized copies of unquantized weights. A copy lives as long as its weight, and is renewed in place."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .errors import DsaError
from .weights import Weight, describe

_COPIES: WeakIdKeyDictionary = WeakIdKeyDictionary()


class HeadPart(NamedTuple):
    """Rows `start` to `start + size` of each head's share of a matrix, or each head's transpose of them."""

    heads: int
    start: int
    size: int
    transposed: bool

    def of(self, weight: Tensor) -> Tensor:
        rows = weight.unflatten(0, (self.heads, -1)).narrow(1, self.start, self.size)
        return (rows.mT if self.transposed else rows).flatten(0, 1)


def empty_copy(weight: Tensor, format: str, device: torch.device | str) -> tuple[Tensor, Tensor]:
    spec, (*lead, rows, columns) = describe(format), weight.shape
    data = torch.empty(*lead, *spec.data_shape(rows, columns), dtype=spec.data_dtype, device=device)
    return data, torch.empty(*lead, *spec.scale_shape(rows, columns), dtype=spec.scale_dtype, device=device)


def _state(weight: Tensor) -> tuple[int, int]:
    """Changes with most updates. Writes through `.data` leave no trace, which is why `refresh` exists."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class Copy:
    def __init__(self, weight: Tensor, format: str, part: HeadPart | None) -> None:
        self.format, self.part, self.shape, self.state = format, part, weight.shape, (0, -1)
        with torch.inference_mode(False):
            self.tensors = empty_copy(self._source(weight), format, weight.device)

    def _source(self, weight: Tensor) -> Tensor:
        return self.part.of(weight.detach()) if self.part else weight

    def renew(self, weight: Tensor) -> None:
        block = describe(self.format).block_rows
        with torch.no_grad():
            for source, data, scale in zip(
                *(t.unsqueeze(0).flatten(0, -3) for t in (self._source(weight), *self.tensors))
            ):
                step = max(1, (1 << 24) // (block * source.shape[1]))  # which bounds the scratch memory
                for start in range(0, len(scale), step):
                    part, rows = slice(start, start + step), slice(start * block, (start + step) * block)
                    data[rows], scale[part] = Weight.encode(source[rows], self.format)[:2]
        self.state = _state(weight)


def copy_of(format: str, weight: Tensor, part: HeadPart | None = None) -> tuple[Tensor, Tensor]:
    copies = _COPIES.setdefault(weight, {})
    copy = copies.get((format, part))
    if copy is None or copy.state != _state(weight):
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            raise DsaError(
                "weights cannot be quantized during CUDA graph capture: call the model once before capturing"
            )
        if copy is None or copy.shape != weight.shape or copy.tensors[0].device != weight.device:
            copy = copies[format, part] = Copy(weight, format, part)
        copy.renew(weight)
    return copy.tensors


def refresh(model: nn.Module) -> None:
    """Quantize the model's weights again, into the copies that the `quantize` option made.

    The copies keep their addresses, so captured CUDA graphs stay valid.
    """
    if not isinstance(model, nn.Module):
        raise DsaError(f"refresh takes the module that owns the weights, got {type(model).__name__}")
    for weight in (*model.parameters(), *model.buffers()):
        for (format, part), copy in list(_COPIES.get(weight, {}).items()):
            copy.state = (0, -1)
            copy_of(format, weight, part)
