"""The weights of any module: their names, shapes and formats, and which part of each a rank holds."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats.errors import DsaError
from ..formats.weights import PLAIN, Weight
from .layers.matrices import Matrices

ROWS, COLUMNS = -2, -1
GATE_UP = "gate_up_proj"  # transformers' name for a stack that holds each expert's gate, and below it its up


class Cut(NamedTuple):
    """A rank holds only run number `piece` of the rows or columns of a tensor of shape `whole`.

    What lies past the tensor's end is held as zeros. With several `parts`, it holds that run of each.
    """

    axis: int
    piece: int
    whole: tuple[int, ...]
    parts: int = 1

    def runs(self, share: Sequence[int], whole: Sequence[int]) -> list[slice]:
        """Where a share of one shape lies in a tensor of the other. Scales are cut like the values that they cover."""
        length, part_length = share[self.axis] // self.parts, whole[self.axis] // self.parts
        starts = (part * part_length + self.piece * length for part in range(self.parts))
        return [slice(start, start + length) for start in starts]

    def take(self, whole: Tensor, share: Sequence[int]) -> Tensor:
        rows = whole.movedim(self.axis, 0)
        return torch.cat([rows[run] for run in self.runs(share, whole.shape)]).movedim(0, self.axis)


def cuts_of(module: nn.Module) -> dict[str, Cut]:
    """By the name of the weight. A stack's cut is that of each expert's matrix."""
    return vars(module).get("_weight_cuts", {})


def note_cut(module: nn.Module, name: str, cut: Cut) -> None:
    vars(module).setdefault("_weight_cuts", {})[name] = cut


def _has_format(module: nn.Module, name: str) -> bool:
    return isinstance(module, Matrices) and name in module.formats


def weight_names(module: nn.Module) -> Iterator[str]:
    """A module's own parameters and persistent buffers. A quantized matrix counts once, with its scales."""
    matrices = module.formats if isinstance(module, Matrices) else {}
    yield from matrices
    parts = {part for name in matrices for part in module.parameter_names(name)}  # type: ignore[operator]
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in parts and name not in module._non_persistent_buffers_set:
            yield name


def data_name(module: Any, name: str) -> str:
    """Of the parameter or buffer that holds a weight's values, or its codes."""
    return module.parameter_names(name)[0] if _has_format(module, name) else name


def weight_of(module: Any, name: str) -> Weight:
    return module.stored(name) if _has_format(module, name) else Weight(getattr(module, name))


def format_of(module: Any, name: str) -> str:
    return module.formats[name] if _has_format(module, name) else PLAIN


def shape_of(module: Any, name: str) -> tuple[int, ...]:
    """Of the values, however they are packed."""
    return module.shapes[name] if _has_format(module, name) else tuple(getattr(module, name).shape)


def is_stack(module: nn.Module, name: str) -> bool:
    """Whether a parameter holds a matrix for each expert. A convolution's has three axes too, and is called weight."""
    parameter = module._parameters.get(data_name(module, name))
    return parameter is not None and parameter.ndim == 3 and name != "weight"


def projections_of(stack: str) -> tuple[str, ...]:
    """The matrices that each expert has in a stack, by their names in a checkpoint that stores experts one by one."""
    return ("gate_proj", "up_proj") if stack == GATE_UP else (stack,)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _has_format(module, "weight")


@functools.cache
def _subclass(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {})


def add_mixin(module: nn.Module, mixin: type, **attributes: Any) -> None:
    """Change a module's class to one that inherits from `mixin` first, as torch's parametrizations do."""
    if taken := [name for name in attributes if hasattr(module, name)]:
        raise DsaError(f"{type(module).__name__} has an attribute {taken[0]}, but loading needs that name: rename it")
    kind: type = type(module)
    module.__class__ = _subclass(mixin, kind)
    vars(module).update(attributes)
