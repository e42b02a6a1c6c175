"""Make a model's parameters: choose each matrix's format, allocate, and list them under checkpoint names."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn

from ...formats.arrangements import traits_of
from ...formats.errors import DsaError
from ...formats.weights import PLAIN, Weight
from ..families.deepseek.attention import Attention
from ..families.deepseek.config import Config
from ..families.deepseek.transformer import CausalLM, Embedding
from ..layers import Experts, FixedDtypes, Linear, Router, frozen
from ..layers.matrices import Cut, tensor_names

# Where in the stack each projection of an expert goes: (stacked matrix, part, number of parts).
PROJECTIONS = {"gate_proj": ("gate_up_proj", 0, 2), "up_proj": ("gate_up_proj", 1, 2), "down_proj": ("down_proj", 0, 1)}
NEVER_QUANTIZED = ("weights_proj.weight", "linear_gate.weight", "eh_proj.weight", "lm_head.weight")


class Entry(NamedTuple):
    """One checkpoint tensor with its scales, as views of the parameters that hold it."""

    name: str
    weight: Weight
    cut: Cut | None = None
    stack: Weight | None = None  # an expert's gate and up, if they are arranged together

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        names = tensor_names(self.name, self.weight.format)
        return ((name, tensor) for name, tensor in zip(names, self.weight[:3]) if isinstance(tensor, Tensor))

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Of the values that this rank holds."""
        weight = self.weight
        return (weight.rows, weight.columns) if weight.data.ndim == 2 else tuple(weight.data.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values, before any cut."""
        return self.cut.whole if self.cut else self.own_shape


def store(target: Tensor, value: Tensor) -> None:
    """A rank's share of the vocabulary may run past its end. Those rows are zeros."""
    if target.ndim == 2 and len(value) < len(target):
        target.zero_()
        target = target[: len(value)]
    target.copy_(value.reshape(target.shape))


def modules(root: nn.Module, mtp_layer: int) -> Iterator[tuple[str, nn.Module]]:
    """Each module, after the prefix of its tensors in a checkpoint."""
    for path, module in root.named_modules():
        stored = f"model.layers.{mtp_layer}{path[3:]}" if path.split(".")[0] == "mtp" else path
        yield (f"{stored}." if stored else ""), module


def _unstacked(stack: Weight) -> list[Weight]:
    """Each expert's matrix."""
    fields = [
        [None] * len(stack.data) if t is None else t.unbind() for t in (stack.data, stack.scale, stack.tensor_scale)
    ]
    return [Weight(data, scale, tensor_scale, stack.format) for data, scale, tensor_scale in zip(*fields)]


def _expert_entries(prefix: str, module: Experts) -> Iterator[Entry]:
    experts = [f"{prefix}{e}" for e in module.held]
    experts += [prefix.removesuffix("experts.") + "shared_experts"] * module.holds_shared
    for projection, (name, part, parts) in PROJECTIONS.items():
        own = stack = module.stored(name)
        if parts > 1:
            scales = (None if t is None else t[:, part] for t in stack[1:3])
            own = Weight(stack.data.chunk(parts, 1)[part], *scales, stack.format)  # type: ignore
        together = _unstacked(stack) if parts > 1 and traits_of(stack.format) else [None] * len(experts)
        for expert, weight, both in zip(experts, _unstacked(own), together):
            yield Entry(f"{expert}.{projection}.weight", weight, module.cuts.get(name), both)


def own_entries(prefix: str, module: nn.Module) -> Iterator[Entry]:
    if isinstance(module, Experts):
        yield from _expert_entries(prefix, module)
    elif isinstance(module, Linear | Embedding):
        yield Entry(f"{prefix}weight", module.stored("weight"), module.cuts.get("weight"))
        if isinstance(module, Linear) and module.bias is not None:
            yield Entry(f"{prefix}bias", Weight(module.bias))
    else:
        cuts = module.cuts if isinstance(module, Attention) else {}
        yield from (Entry(prefix + n, Weight(p), cuts.get(n)) for n, p in module.named_parameters(recurse=False))


def entries(root: nn.Module, mtp_layer: int = 0) -> Iterator[Entry]:
    for prefix, module in modules(root, mtp_layer):
        yield from own_entries(prefix, module)


def _declare_experts(module: Experts, prefix: str, format_of: Callable[[str], str]) -> None:
    """A stack has one format, and kernels want both stacks in the same, so experts that differ make all plain."""
    found: dict[tuple[str, int], set[str]] = {}
    for projection, (stack, _, parts) in PROJECTIONS.items():
        names = (f"{prefix}{e}.{projection}.weight" for e in range(module.shapes[stack][0]))
        found.setdefault((stack, parts), set()).update(map(format_of, names))
    mixed = any(len(formats) > 1 for formats in found.values())
    for (stack, parts), formats in found.items():
        module.declare(stack, module.shapes[stack], PLAIN if mixed else formats.pop(), parts)


def choose_storage(
    root: nn.Module,
    dtype: torch.dtype,
    format_of: Callable[[str], str],
    is_float32: Callable[[str], bool] = lambda name: False,
    mtp_layer: int = 0,
) -> None:
    """Give each parameter of a module on the meta device its format and dtype."""
    for prefix, module in modules(root, mtp_layer):
        with torch.device("meta"):
            if isinstance(module, Linear):
                module.declare("weight", module.shapes["weight"], format_of(f"{prefix}weight"))
            elif isinstance(module, Experts):
                _declare_experts(module, prefix, format_of)
            for name, parameter in list(module.named_parameters(recurse=False)):
                if isinstance(module, Router):
                    narrow = name == "weight" and not is_float32(prefix + name)
                else:
                    narrow = not isinstance(module, FixedDtypes) or module.has_model_dtype(name)
                if narrow:
                    module.register_parameter(name, frozen(*parameter.shape, dtype=dtype))


def skeleton(config: Config, mtp: bool = False, layers: int | None = None) -> CausalLM:
    if mtp and config.hc_mult:
        raise DsaError(f"--mtp cannot run the multi-token prediction layer of {config.model_type}")
    with torch.device("meta"):
        model = CausalLM(config.first_layers(layers), mtp)
    model.stored_layers = config.num_hidden_layers
    return model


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


def allocate(root: nn.Module, device: torch.device) -> None:
    require_memory({"weights": weight_bytes(root)}, device)
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, nn.Parameter(torch.empty_like(parameter, device=device), False))
    root.to(device)


def fill_random(entry: Entry, seed: int) -> None:
    """Values that keep activations near unit size. They depend on the seed, the name and the kind of device alone."""
    target = entry.weight
    generator = torch.Generator(target.data.device).manual_seed(zlib.crc32(entry.name.encode(), seed))
    values = torch.randn(entry.shape, generator=generator, device=target.data.device)
    if values.ndim == 1:
        values = values * 0.1 + entry.name.endswith("weight")
    elif "embed_tokens" not in entry.name:
        values *= values.shape[1] ** -0.5
    for (_, tensor), value in zip(entry.tensors(), Weight.encode(values, target.format)):
        assert isinstance(value, Tensor)
        if entry.cut and tensor.ndim:
            value = value.movedim(entry.cut.axis, 0)[entry.cut.run(tensor.shape)].movedim(0, entry.cut.axis)
        store(tensor, value)


def preset_format(format: str) -> Callable[[str], str]:
    """Which matrices the published checkpoints of a format quantize. FP4 releases leave attention in bf16."""

    def format_of(name: str) -> str:
        kept = name.endswith(NEVER_QUANTIZED) or (format.endswith("fp4") and "self_attn" in name)
        return PLAIN if kept or format == "bf16" else format

    return format_of


def randomize(root: nn.Module, format: str, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
    """Turn any part of a model, built on the meta device, into one with seeded random weights."""
    choose_storage(root, dtype, preset_format(format))
    allocate(root, device)
    if device.type != "meta":
        for entry in entries(root, mtp_layer=-1):
            fill_random(entry, seed)
