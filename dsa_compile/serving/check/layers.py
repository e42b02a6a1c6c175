"""Keep one layer's weights in memory, beside those that belong to no layer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...model.checkpoints.build import replace_parameters
from ...model.checkpoints.load_model import Source
from ..arrange import arrange_weights
from ..blocks import find_blocks


def _layer_of_each_parameter(model: nn.Module, layers: set[str]) -> dict[str, str]:
    """By name. A parameter that layers share is left out, and so is the first, which tells the model's device."""
    users: dict[nn.Parameter, set[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        users.setdefault(parameter, set()).add(next((path for path in layers if name.startswith(f"{path}.")), ""))
    named = list(model.named_parameters())[1:]
    return {name: min(users[p]) for name, p in named if len(users[p]) == 1 and "" not in users[p]}


class LayerByLayer:
    """For planned models. Each reads the files itself, so nothing that the compiler does reaches `plain`."""

    def __init__(
        self,
        source: Source,
        device: torch.device,
        plain: nn.Module,
        served: nn.Module | None,
        options: Mapping[str, Any],
    ) -> None:
        self.source, self.device, self.served, self.options = source, device, served, options
        self.models = [plain] if served is None else [plain, served]
        paths = {module: path for path, module in plain.named_modules()}
        self.layers = {paths[module] for module, _ in find_blocks(plain, with_small_ones=False)} - {""}
        self.layer_of = _layer_of_each_parameter(plain, self.layers)
        self.loaded: str | None = None
        self._load(lambda name: name not in self.layer_of)

    def _load(self, only: Callable[[str], bool]) -> None:
        for model in self.models:
            self.source.load(model, self.device, only=only)

    def _as_unloaded(self, parameter: nn.Parameter, name: str) -> torch.Tensor | None:
        is_loaded = self.loaded is not None and self.layer_of.get(name) == self.loaded
        return torch.empty_like(parameter, device="meta") if is_loaded else None

    def enter(self, path: str) -> bool:
        """If `path` is another layer than the loaded one, load it in that one's place, and say so."""
        if path == self.loaded or path not in self.layers:
            return False
        for model in self.models:
            replace_parameters(model, self._as_unloaded)
        self.loaded = path
        self._load(lambda name: self.layer_of.get(name) == path)
        if self.served is not None:
            arrange_weights(self.served, self.options)
        return True
