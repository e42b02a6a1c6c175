"""Modules that hold matrices, plain or quantized."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...formats.arrangements import base_of
from ...formats.errors import DsaError
from ...formats.weights import PLAIN, Weight, describe
from ...ops.storage import dequantize

CONVERTS = "load_state_dict cannot convert weights, but dsa_compile.update_weights(model, named_tensors) does"


def frozen(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def tensor_names(name: str, format: str) -> tuple[str, str, str]:
    """What checkpoints call the values, the scales and the tensor scale of the matrix `name`."""
    return name, name + ("_scale_inv" if format.startswith("fp8") else "_scale"), f"{name}_scale_2"


def refuse_other_formats(root: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Before `load_state_dict` writes anything: it would cast values and codes into each other, and skip scales."""
    owners = {path: m for path, m in root.named_modules(prefix=prefix[:-1]) if isinstance(m, Matrices)}
    for key, given in state.items():
        path, _dot, name = re.sub(r"(?<=experts\.)\d+\.\w+\.", "", key).rpartition(".")
        if path not in owners or not name.startswith(("weight", *owners[path].formats)):
            continue
        if (held := (owners[path]._parameters | owners[path]._buffers).get(name)) is None:
            raise DsaError(f"the model holds {key} under another name or in another format: {CONVERTS}")
        if isinstance(given, Tensor) and given.dtype != held.dtype and 1 in (given.itemsize, held.itemsize):
            raise DsaError(f"{key} is held as {held.dtype} and given as {given.dtype}: {CONVERTS}")


class FixedDtypes(nn.Module):
    """A module with tensors that `to(dtype)`, `half()` and their like move, but never cast."""

    def has_model_dtype(self, name: str) -> bool:
        """Whether a tensor of this module's own is cast after all."""
        return False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own = (*self.named_parameters(recurse=False), *self.named_buffers(recurse=False))
        fixed = {id(tensor) for name, tensor in own if not self.has_model_dtype(name)}

        def without_cast(tensor: Tensor) -> Tensor:
            if id(tensor) in fixed and (sample := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        return super()._apply(without_cast, recurse)


class Matrices(FixedDtypes):
    """A module whose matrices may be stored quantized."""

    def __init__(self) -> None:
        super().__init__()
        self.formats: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.register_load_state_dict_pre_hook(refuse_other_formats)

    def declare(
        self, name: str, shape: tuple[int, ...], format: str = PLAIN, parts: int = 1, dtype: torch.dtype | None = None
    ) -> None:
        """Make empty parameters for a matrix whose rows stack `parts` projections. `dtype` is for plain ones."""
        self.formats[name], self.shapes[name] = format, shape
        if format == PLAIN:
            self.register_parameter(name, frozen(*shape, dtype=dtype))
            return
        spec, (*lead, rows, columns) = describe(format), shape
        data_name, scale_name, tensor_scale_name = self.parameter_names(name)
        self.register_parameter(data_name, frozen(*lead, *spec.data_shape(rows, columns), dtype=spec.data_dtype))
        lead += [parts] if parts > 1 else []
        scale = frozen(*lead, *spec.scale_shape(rows // parts, columns), dtype=spec.scale_dtype)
        self.register_parameter(scale_name, scale)
        if spec.has_tensor_scale:
            self.register_parameter(tensor_scale_name, frozen(*lead, dtype=torch.float32))

    def has_model_dtype(self, name: str) -> bool:
        return name == "bias" or base_of(self.formats.get(name, "")) == PLAIN

    def parameter_names(self, name: str) -> tuple[str, str, str]:
        """Of a matrix's values, its scales and its tensor scale. It may lack the last two."""
        return tensor_names(name, self.formats[name])

    def stored(self, name: str) -> Weight:
        data, scale, tensor_scale = self.parameter_names(name)
        scales = getattr(self, scale, None), getattr(self, tensor_scale, None)
        return Weight(getattr(self, data), *scales, self.formats[name], getattr(self, f"{name}_input_scale", None))

    def matrix(self, name: str, dtype: torch.dtype, index: Tensor | None = None) -> Tensor:
        """The values of a matrix, or of the experts that `index` picks."""
        *tensors, format, input_scale = self.stored(name)
        if index is not None:
            tensors = [t if t is None else t[index] for t in tensors]
        return tensors[0] if format == PLAIN else dequantize(*tensors, format, dtype, input_scale)  # type: ignore[return-value]


class Linear(Matrices):
    def __init__(self, columns: int, rows: int, bias: bool = False) -> None:
        super().__init__()
        self.declare("weight", (rows, columns))
        self.bias = frozen(rows) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.matrix("weight", x.dtype), self.bias)


class LookupTable(Matrices):
    """An embedding that stays quantized. Only the rows that are asked for are dequantized."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.declare("weight", (rows, width))

    def declare(
        self, name: str, shape: tuple[int, ...], format: str = PLAIN, parts: int = 1, dtype: torch.dtype | None = None
    ) -> None:
        """A row must have scales of its own."""
        shares_scales = format != PLAIN and (describe(format).block_rows > 1 or describe(format).has_tensor_scale)
        super().declare(name, shape, "mxfp8" if shares_scales else format, parts, dtype)

    @property
    def num_embeddings(self) -> int:
        return self.shapes["weight"][0]

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return self.matrix("weight", dtype, rows)


def logits_of(hidden: Tensor, weight: Tensor, head_dtype: str) -> Tensor:
    """The head's product, in the dtype that `head_dtype` names."""
    dtype = hidden.dtype if head_dtype == "model" else getattr(torch, head_dtype)
    if dtype == hidden.dtype:
        return F.linear(hidden, weight)
    is_training = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    if dtype == torch.float32 and hidden.is_cuda and hidden.itemsize == 2 and not is_training:
        # This needs no float32 copy of the weight, but autograd cannot follow it.
        logits = torch.mm(hidden.reshape(-1, hidden.shape[-1]), weight.T, out_dtype=dtype)
        return logits.view(*hidden.shape[:-1], len(weight))
    return F.linear(hidden.to(dtype), weight.to(dtype))


class Head(Linear):
    """From hidden states to logits. `head_dtype` names their dtype, or is "model"."""

    def __init__(self, width: int, vocab_size: int, head_dtype: str = "model") -> None:
        super().__init__(width, vocab_size)
        self.head_dtype = head_dtype

    def forward(self, x: Tensor) -> Tensor:
        return logits_of(x, self.matrix("weight", x.dtype), self.head_dtype)
