"""What the formats' rounding explains: the plain model, with noise of that size on an operand of every product."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakTensorKeyDictionary

from ...backends.table import GPUS
from ...formats.caches import parse_layout
from ...ops.storage import dequantize, read_rows

FP8, FP4 = 0.027, 0.12  # the root mean square of a rounded value's relative error
NATIVE_FP4 = ("sm100", "sm120", "gfx950")  # where kernels may round activations to FP4 too
QUANTIZED_AT_LOAD = {"fp8_block": FP8 * math.sqrt(2), "mxfp4": FP4 * math.sqrt(2)}  # weights and activations
PRODUCTS = {"linear", "einsum", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "tensordot", "_grouped_mm"}
ATTENTION = "scaled_dot_product_attention"
CHOICES = {"topk", "sort", "argsort", "argmax"}


def noise_of(dtype: torch.dtype) -> float:
    """The usual relative error of one rounding."""
    return torch.finfo(dtype).eps / 4


class Rounding(TorchFunctionMode):
    """Inside, a product's smallest operand is as inexact as a kernel may make it.

    That is the rounding of the model's dtype. On a GPU it is FP8's or FP4's, where 16-bit values meet a quantized
    weight or cache. The noise is seeded, so a check repeats.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, target: str, quantize: str | None) -> None:
        super().__init__()
        self.least, self.target, self.quantize = noise_of(dtype), target, quantize
        self.rounds_activations = target in GPUS and dtype.itemsize == 2
        self.generator = torch.Generator(device).manual_seed(0)
        self.noise_beside = WeakTensorKeyDictionary()  # for quantized values, the noise of a product with them
        self.choices = 0  # how many top-ks and their like have run

    def note_weights(self, parameters: Iterable[Tensor]) -> None:
        """With the `quantize` option, the compiled model rounds matrices that the plain one does not."""
        for parameter in parameters if self.quantize else ():
            if parameter.ndim >= 2:
                self.noise_beside[parameter] = QUANTIZED_AT_LOAD[str(self.quantize)]

    def _noise_beside_result(self, function: Callable[..., Any], args: Sequence[Any]) -> float:
        if function is dequantize and self.rounds_activations and args[1] is not None:
            return FP4 if "fp4" in args[3] and self.target in NATIVE_FP4 else FP8
        if function is read_rows and self.rounds_activations and (layout := parse_layout(args[2])).coded:
            return FP4 if layout.kind == "fp4_keys" else FP8
        is_derived = bool(args) and isinstance(args[0], Tensor)  # such as a view, a cast or a lookup
        return self.noise_beside.get(args[0], 0.0) if is_derived else 0.0

    def _with_noise(self, name: str, args: Sequence[Any]) -> Any:
        items, structure = tree_flatten(args)
        operands = [i for i, x in enumerate(items) if isinstance(x, Tensor) and x.is_floating_point() and x.ndim >= 2]
        if not operands:
            return args
        size = max(self.least, *(self.noise_beside.get(items[i], 0.0) for i in operands))
        chosen = operands[0] if name == ATTENTION else min(operands, key=lambda i: items[i].numel())
        x = items[chosen]
        noise = torch.randn(x.shape, generator=self.generator, device=x.device)
        items[chosen] = (x + x * noise * size).to(x.dtype)
        return tree_unflatten(items, structure)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in PRODUCTS or name == ATTENTION:
            return function(*self._with_noise(name, args), **kwargs or {})
        self.choices += name in CHOICES
        result = function(*args, **kwargs or {})
        if size := self._noise_beside_result(function, args):
            self.noise_beside.update({x: size for x in tree_leaves(result) if isinstance(x, Tensor)})
        return result
