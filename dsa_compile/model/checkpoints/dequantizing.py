"""Keep a plain module's matrices quantized, with no change to its code.

The parameter `weight` gives way to `weight_packed` and its scales. A property takes its name and gives the dequantized
values, so `F.linear(x, self.weight)` and `self.w1[experts]` mean what they did. The compiler folds that step into the
kernel, as it does for the package's own layers.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor, nn

from ...formats.errors import DsaError
from ..layers.matrices import Matrices, refuse_other_formats, tensor_names
from ..parameters import add_mixin, projections_of


class Dequantizing(Matrices):
    values_dtype: torch.dtype

    def parameter_names(self, name: str) -> tuple[str, str, str]:
        _, scale, tensor_scale = tensor_names(name, self.formats[name])
        return f"{name}_packed", scale, tensor_scale

    def has_model_dtype(self, name: str) -> bool:
        return not any(name in (*self.parameter_names(matrix), f"{matrix}_input_scale") for matrix in self.formats)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.values_dtype = fn(torch.empty(0, dtype=self.values_dtype)).dtype
        return super()._apply(fn, recurse)


def _values(name: str) -> property:
    def values(module: Dequantizing) -> Tensor:
        return module.matrix(name, module.values_dtype)

    return property(values)


@functools.cache
def _dequantizing(*names: str) -> type:
    return type("Dequantizing", (Dequantizing,), {name: _values(name) for name in names})


def hold_quantized(module: nn.Module, formats: Mapping[str, str], dtype: torch.dtype) -> None:
    """Give the named parameters of a module on the meta device these formats."""
    if taken := [name for name in ("declare", "stored", "matrix", "parameter_names") if hasattr(module, name)]:
        raise DsaError(f"{type(module).__name__} has an attribute {taken[0]}, but loading needs that name: rename it")
    shapes = {name: tuple(getattr(module, name).shape) for name in formats}
    for name in formats:
        delattr(module, name)
    add_mixin(module, _dequantizing(*formats), formats={}, shapes={}, values_dtype=dtype)
    assert isinstance(module, Dequantizing)
    for name, format in formats.items():
        module.declare(name, shapes[name], format, len(projections_of(name)), dtype)
    module.register_load_state_dict_pre_hook(refuse_other_formats)
