"""The activation scales that a checkpoint was calibrated to, for the vendors' kernels that need one.

A stack of experts keeps one: the largest, under which no expert's input saturates. The plain model never applies it.
"""

import math
import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ...formats.errors import DsaError
from ...formats.weights import PLAIN
from ..parameters import weight_of
from .tensor_names import WeightNames
from .tensor_parts import Stored

_INPUT_SCALE = re.compile(r"(.*)[._]input_(global_)?scale")


def _holder(names: WeightNames, name: str) -> tuple[nn.Module, str] | None:
    """The module that keeps this tensor's scale, and the name of its buffer."""
    if "input_" not in name:  # most names, for which this is much quicker than the pattern
        return None
    found = _INPUT_SCALE.fullmatch(name)
    stack = names.stack_of(found[1]) if found else None
    if stack is None or weight_of(stack.module, stack.attribute).base == PLAIN:
        return None
    return stack.module, f"{stack.attribute}_input_scale"


def declare(names: WeightNames, given: Iterable[str]) -> None:
    """Buffers outside `state_dict`, whose keys must not depend on how a checkpoint was calibrated."""
    for module, key in {holder for name in given if (holder := _holder(names, name))}:
        module.register_buffer(key, torch.ones((), dtype=torch.float32, device="cpu"), persistent=False)


class Calibration:
    """Gathers a model's activation scales from among other tensors, and writes them when all have come."""

    def __init__(self, names: WeightNames) -> None:
        self.names = names
        self.largest: dict[Tensor, float] = {}

    def note(self, tensor: Stored) -> None:
        holder = _holder(self.names, tensor.name)
        if holder is None or (held := getattr(*holder, None)) is None:
            return
        values = tensor.read().float()
        values = 1 / values if tensor.name.endswith("global_scale") else values
        # An expert that no token reached during calibration may have a scale of 0, or an infinite one.
        seen = [value for value in values.flatten().tolist() if value != math.inf]
        if not all(value >= 0 for value in seen):
            raise DsaError(f"{tensor.name} holds a NaN or a negative scale")
        self.largest[held] = max([self.largest.get(held, 0.0), *seen])

    def write(self, replace: bool) -> None:
        """An update may bring only some experts' scales, so without `replace` a scale only grows."""
        for held, scale in self.largest.items():
            if scale and replace:
                held.fill_(scale)
            elif scale:
                held.clamp_(min=scale)
