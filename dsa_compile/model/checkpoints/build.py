"""Make a model's parameters: choose the format and the dtype of each, and allocate them."""

import collections
from collections.abc import Callable, Sequence

import psutil
import torch
from torch import nn

from ...formats.errors import DsaError
from ...formats.weights import PLAIN
from ..layers.matrices import FixedDtypes, Matrices
from ..parameters import is_linear
from .dequantizing import hold_quantized
from .entries import Place
from .tensor_names import WeightNames

Selection = Callable[[str], bool]  # of parameters, by their names in the model


def everything(path: str) -> bool:
    return True


def replace_parameters(root: nn.Module, make: Callable[[nn.Parameter, str], torch.Tensor | None]) -> None:
    """`make` is given each parameter and its path, and returns a new tensor, or None to keep it. Ties stay."""
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for prefix, module in root.named_modules():
        for name, old in module._parameters.items():
            if old is None:
                continue
            if old not in replaced:
                new = make(old, f"{prefix}.{name}" if prefix else name)
                replaced[old] = old if new is None else nn.Parameter(new, requires_grad=False)
            module._parameters[name] = replaced[old]


def _declare(module: nn.Module, places: Sequence[Place], format_of: Callable[[str], str], dtype: torch.dtype) -> None:
    """A stack has one format, and kernels want a module's stacks alike, so experts that differ make all plain."""
    found = {place.attribute: set(map(format_of, place.entry_names())) for place in places}
    if any(len(formats) > 1 for formats in found.values()):
        return
    formats = {name: format for name, (format,) in found.items() if format != PLAIN}
    if not isinstance(module, Matrices):
        if formats:
            hold_quantized(module, formats, dtype)
        return
    for place in (place for place in places if place.attribute in formats):
        name = place.attribute
        module.declare(name, module.shapes[name], formats[name], max(1, len(place.projections)))


def quantizable(root: nn.Module, names: WeightNames) -> dict[nn.Module, list[Place]]:
    """The linear layers and the stacks of experts. A matrix that two modules share stays plain."""
    holders = collections.Counter(id(p) for module in root.modules() for p in module.parameters(recurse=False))
    found = collections.defaultdict(list)
    for place in names.places:
        module, attribute = place.module, place.attribute
        is_matrix = bool(place.projections) or (attribute == "weight" and is_linear(module))
        if isinstance(module, Matrices):
            is_matrix = attribute in module.formats
        if is_matrix and holders[id(module._parameters.get(attribute))] == 1:
            found[module].append(place)
    return found


def choose_storage(
    root: nn.Module,
    dtype: torch.dtype,
    format_of: Callable[[str], str],
    is_float32: Callable[[str], bool] = lambda name: False,
) -> None:
    """Give each parameter of a module on the meta device its format and dtype. The functions take checkpoint names."""
    names = WeightNames(root)

    def cast(parameter: nn.Parameter, path: str) -> torch.Tensor | None:
        prefix, _, name = path.rpartition(".")
        module = root.get_submodule(prefix)
        if name in getattr(module, "float32_if_stored_so", ()):
            is_kept = is_float32(names.in_checkpoint(path))
        elif isinstance(module, FixedDtypes):
            is_kept = not module.has_model_dtype(name)
        else:
            is_kept = getattr(parameter, "keeps_dtype", False) or not parameter.is_floating_point()
        return None if is_kept else torch.empty(parameter.shape, dtype=dtype, device="meta")

    replace_parameters(root, cast)
    with torch.device("meta"):
        for module, places in quantizable(root, names).items():
            _declare(module, places, format_of, dtype)


def weight_bytes(module: nn.Module) -> int:
    return sum(p.nbytes for p in module.parameters())


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def require_memory(needs: dict[str, int], device: torch.device) -> None:
    """Refuse up front what cannot fit."""
    free = free_memory(device)
    if device.type != "meta" and sum(needs.values()) > free:
        sizes = " and ".join(f"{size / 1e9:.1f} GB of {what}" for what, size in needs.items())
        raise DsaError(f"{sizes} will not fit in the {free / 1e9:.1f} GB free on {device}")


def move_buffers(root: nn.Module, device: torch.device) -> None:
    """A persistent one is copied, since a checkpoint may be written into it and `__init__` may have shared it."""
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module in root.modules():
        for name, buffer in module._buffers.items():
            if buffer is None or buffer.is_meta:
                continue
            if buffer not in moved:
                is_persistent = name not in module._non_persistent_buffers_set
                moved[buffer] = buffer.to(device, copy=is_persistent).contiguous()
            module._buffers[name] = moved[buffer]


def allocate(root: nn.Module, device: torch.device, only: Selection = everything) -> None:
    """Give a planned model memory on a device. The parameters' values are left to the caller."""
    require_memory({"weights": sum(p.nbytes for path, p in root.named_parameters() if only(path))}, device)

    def empty(like: nn.Parameter, path: str) -> torch.Tensor | None:
        return torch.empty(like.shape, dtype=like.dtype, device=device) if only(path) else None

    replace_parameters(root, empty)
    move_buffers(root, device)
