"""The activation scales that a checkpoint was calibrated to, for the vendors' kernels that need one.

A stack of experts keeps one: the largest, under which no expert's input saturates. The plain model never applies it.
"""

import math
import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ...formats.errors import DsaError
from ...formats.weights import PLAIN
from ..layers import Experts
from .tensor_names import Stored

_NAME = re.compile(
    r"(.*\.)(?:shared_experts\.|experts\.(?:\d+\.)?)(gate_up|gate|up|down)_proj[._]input_(global_)?scale"
)
Modules = Mapping[str, nn.Module]  # by the prefix of their tensors in a checkpoint


def _place(modules: Modules, name: str) -> tuple[Experts, str] | None:
    if "input_" not in name:  # most names, for which this is much quicker than the pattern
        return None
    if (found := _NAME.fullmatch(name)) and isinstance(module := modules.get(f"{found[1]}experts."), Experts):
        if ".shared_experts." in name and not module.holds_shared:
            return None
        stack = "down_proj" if found[2] == "down" else "gate_up_proj"
        return None if module.stored(stack).base == PLAIN else (module, f"{stack}_input_scale")
    return None


def declare(modules: Modules, names: Iterable[str]) -> None:
    """Buffers outside `state_dict`, whose keys must not depend on how a checkpoint was calibrated."""
    for module, key in {place for name in names if (place := _place(modules, name))}:
        module.register_buffer(key, torch.ones((), dtype=torch.float32, device="cpu"), persistent=False)


class Calibration:
    """Gathers a model's activation scales from among other tensors, and writes them when all have come."""

    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self.largest: dict[Tensor, float] = {}

    def note(self, tensor: Stored) -> None:
        place = _place(self.modules, tensor.name)
        if place is None or (held := getattr(*place, None)) is None:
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
            if scale:
                held.fill_(scale) if replace else held.clamp_(min=scale)
