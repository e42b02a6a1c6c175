"""Run a model class's `__init__` without paying for its weights: parameters end on the meta device, buffers on the CPU.

Under `torch.device("meta")` the buffers would lose their values too. So here only large blank tensors are made there.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...formats.errors import DsaError
from .. import protocol
from ..layers.matrices import refuse_other_formats
from .build import replace_parameters
from .model_class import described

LARGE = 1 << 14  # values
UNDEFINED = (torch.empty, torch.rand, torch.randn)  # nobody relies on the values that these give
CONSTANT = (torch.zeros, torch.ones, torch.full)


class _LargeTensorsOnMeta(TorchFunctionMode):
    """It also notes the tensors that were asked for in float32, and those that are computed from them."""

    def __init__(self, factories: Collection[Callable[..., Tensor]]) -> None:
        super().__init__()
        self.factories = factories
        self.float32: dict[int, torch.UntypedStorage] = {}  # held, so that their ids stay theirs

    def asked_for_float32(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and not tensor.is_sparse and id(tensor.untyped_storage()) in self.float32

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if function in self.factories and kwargs.get("device") is None:
            result = function(*args, **kwargs | {"device": "meta"})
        if result is None or result.numel() < LARGE:
            result = function(*args, **kwargs)
        is_float32 = isinstance(result, Tensor) and result.dtype == torch.float32 and not result.is_sparse
        if is_float32 and (kwargs.get("dtype") == torch.float32 or any(map(self.asked_for_float32, args))):
            storage = result.untyped_storage()
            self.float32[id(storage)] = storage
        return result


def _construct(make: Callable[[], nn.Module], factories: Collection[Callable[..., Tensor]]) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _LargeTensorsOnMeta(factories) as mode:
        model = make()
    asked_for_float32 = {path for path, parameter in model.named_parameters() if mode.asked_for_float32(parameter)}
    replace_parameters(model, lambda old, path: torch.empty(old.shape, dtype=old.dtype, device="meta"))
    for path, parameter in model.named_parameters():
        vars(parameter)["keeps_dtype"] = path in asked_for_float32
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor):  # as a buffer it moves to the device
                delattr(module, name)
                module.register_buffer(name, value, persistent=False)
    if lost := [path for path, buffer in model.named_buffers() if buffer.is_meta]:
        raise DsaError(
            f"the buffer {lost[0]} has no values: it comes from a parameter, or from a large torch.empty, rand or "
            "randn. Start it from torch.zeros, or compute it in forward"
        )
    return model


def _built(model_class: type[nn.Module], config: Any, mtp: bool) -> nn.Module:
    takes_mtp = "mtp" in inspect.signature(model_class.__init__).parameters

    def make() -> nn.Module:
        return model_class(config, mtp=mtp) if takes_mtp else model_class(config)

    try:
        return _construct(make, UNDEFINED + CONSTANT)
    except Exception:  # it may need the values of a large constant, such as a mask. Any other error comes again
        pass
    try:
        return _construct(make, UNDEFINED)
    except DsaError:
        raise
    except Exception as error:
        raise DsaError(f"{model_class.__name__}(config) failed: {described(error)}") from error


def with_settings(config: Any, **settings: Any) -> Any:
    """A copy of a config."""
    if dataclasses.is_dataclass(config) and settings.keys() <= {field.name for field in dataclasses.fields(config)}:
        return dataclasses.replace(config, **settings)  # type: ignore[type-var]
    config = copy.copy(config)
    vars(config).update(settings)
    return config


def _outermost_lists(module: nn.Module, prefix: str = "") -> dict[str, nn.ModuleList]:
    found = {}
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            found[prefix + name] = child
        elif prefix + name != "mtp":
            found |= _outermost_lists(child, f"{prefix}{name}.")
    return found


def _keep_first_layers(model: Any, count: int) -> None:
    """The others stay known as `dropped_layers`, so that their tensors in a checkpoint are not taken for strays."""
    lists = _outermost_lists(model)
    if len(lists) != 1:
        raise DsaError(f"--layers needs the layers in one nn.ModuleList, but the model has {len(lists)} such lists")
    ((path, layers),) = lists.items()
    if not (isinstance(count, Integral) and 1 <= count <= len(layers)):
        raise DsaError(f"--layers must be between 1 and {len(layers)}, got {count!r}")
    model.dropped_layers = {f"{path}.{i}": layers[i] for i in range(count, len(layers))}
    del layers[count:]
    if hasattr(model.config, "num_hidden_layers"):
        model.config = with_settings(model.config, num_hidden_layers=int(count))


def skeleton(model_class: type[nn.Module], config: Any, mtp: bool = False, layers: int | None = None) -> nn.Module:
    """A model that is known to follow the protocol. With `mtp` it has a drafter."""
    model = _built(model_class, config, mtp).eval()
    protocol.check(model)
    if mtp and not protocol.has_drafter(model):
        raise DsaError(f"--mtp needs a drafter, but {model_class.__name__} has no submodule mtp")
    if layers is not None:
        _keep_first_layers(model, layers)
    model.register_load_state_dict_pre_hook(refuse_other_formats)
    return model
