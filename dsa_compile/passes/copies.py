"""Quantized copies of unquantized weights. A copy lives as long as its weight, and is renewed in place."""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..formats.errors import DsaError
from ..formats.weights import Weight, describe
from ..ops.op import chunks

_COPIES: WeakIdKeyDictionary = WeakIdKeyDictionary()


def empty_copy(weight: Tensor, format: str, device: torch.device | str) -> tuple[Tensor, Tensor]:
    spec, (*lead, rows, columns) = describe(format), weight.shape
    data = torch.empty(*lead, *spec.data_shape(rows, columns), dtype=spec.data_dtype, device=device)
    return data, torch.empty(*lead, *spec.scale_shape(rows, columns), dtype=spec.scale_dtype, device=device)


def _state(weight: Tensor) -> tuple[int, int]:
    """Changes with most updates. Writes through `.data` leave no trace, which is why `refresh` exists."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class Copy:
    def __init__(self, weight: Tensor, format: str) -> None:
        with torch.inference_mode(False):
            self.tensors = empty_copy(weight, format, weight.device)
        self.format, self.shape, self.state = format, weight.shape, (0, -1)

    def renew(self, weight: Tensor) -> None:
        block = describe(self.format).block_rows
        with torch.no_grad():
            for source, data, scale in zip(*(t.unsqueeze(0).flatten(0, -3) for t in (weight, *self.tensors))):
                for part in chunks(len(scale), block * source.shape[1], 1 << 24):
                    rows = slice(part.start * block, part.stop * block)
                    data[rows], scale[part] = Weight.encode(source[rows], self.format)[:2]
        self.state = _state(weight)


def copy_of(format: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    copies = _COPIES.setdefault(weight, {})
    copy = copies.get(format)
    if copy is None or copy.state != _state(weight):
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            raise DsaError(
                "weights cannot be quantized during CUDA graph capture: call the model once before capturing"
            )
        if copy is None or copy.shape != weight.shape or copy.tensors[0].device != weight.device:
            copy = copies[format] = Copy(weight, format)
        copy.renew(weight)
    return copy.tensors


def refresh(model: nn.Module) -> None:
    """Quantize the model's weights again, into the copies that the `quantize` option made.

    The copies keep their addresses, so captured CUDA graphs stay valid.
    """
    if not isinstance(model, nn.Module):
        raise DsaError(f"refresh takes the module that owns the weights, got {type(model).__name__}")
    for weight in (*model.parameters(), *model.buffers()):
        for format, copy in list(_COPIES.get(weight, {}).items()):
            copy.state = (0, -1)
            copy_of(format, weight)
