"""Tensors as exporters name and stack them, sorted into one matrix's values, scales and tensor scale.

| exporter | values | scales | tensor scale |
|---|---|---|---|
| DeepSeek, transformers | `weight` | `weight_scale_inv` | |
| Quark, ModelOpt | `weight` | `weight_scale` | `weight_scale_2` |
| compressed-tensors | `weight`, or `weight_packed` in FP4 | `weight_scale` | `weight_global_scale`, which divides |
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formats.arrangements import DATA, SCALE, TENSOR_SCALE
from ...formats.errors import DsaError
from ..families.deepseek.transformer import CausalLM
from .safetensors_file import FileTensor

FIELDS = {"": DATA, "_packed": DATA, "_scale": SCALE, "_scale_inv": SCALE}
FIELDS |= {"_scale_2": TENSOR_SCALE, "_global_scale": TENSOR_SCALE}
_SUFFIX = f"({'|'.join(FIELDS)})"
_MATRIX = re.compile(rf"(.*\.weight){_SUFFIX}")
_STACK = re.compile(rf"(.*\.mlp\.experts)\.(gate_up|gate|up|down)_proj(?:[._]weight)?{_SUFFIX}")
_UNNEEDED = re.compile(
    r"[._](input|output|activation|[kvq]|kv|prob_output)(_global)?_(scale|zero_point)(_2)?$"  # but see calibration.py
    r"|\.(q|[kv]_cache)\.scale$"
    r"|\.weight_(zero_point(_2)?|shape)$"  # asymmetric schemes are refused by their config
    r"|\.(inv_freq|cos_cached|sin_cached)$"
    r"|layers\.\d+\.(embed_tokens|shared_head\.head)\."  # the drafter's copies
    r"|^model\.mtp_layers\."  # Hy4's drafter
)
# Hy4's names, and ours for them. transformers has others in its modules, and yet others in the files that it saves.
PUBLISHED = {
    ".hc_attn_layer.hc_pre.hc_": ".attn_hc.",
    ".hc_mlp_layer.hc_pre.hc_": ".ffn_hc.",
    ".hc_head.hc_head_": ".hc_head.",
    ".learnable_sink_param": ".sinks",
}
RENAMED = PUBLISHED | {
    ".hc_head.hc_": ".hc_head.",
    ".self_attn.gate_proj.": ".self_attn.linear_gate.",
    ".hc_pre.hc_attn_layer.hc_": ".attn_hc.",
    ".hc_pre.hc_mlp_layer.hc_": ".ffn_hc.",
    ".hc_pre.hc_head.hc_head_": ".hc_head.",
    ".mlp.linear_gate.": ".mlp.gate_proj.",
    ".shared_experts.linear_gate.": ".shared_experts.gate_proj.",
}
_RENAMED = re.compile("|".join(map(re.escape, RENAMED)))


class Stored(NamedTuple):
    """A part of a tensor. Nothing is read before `read`, and then no more than the part."""

    name: str
    source: Tensor | FileTensor
    where: tuple[int | range, ...]
    halved: bool = False  # these are the first or the last rows of one grid of scales for gate and up

    @staticmethod
    def of(name: str, tensor: Tensor | FileTensor) -> "Stored":
        return Stored(name, tensor, tuple(map(range, tensor.shape)))

    @property
    def dtype(self) -> torch.dtype | str:
        return self.source.dtype

    @property
    def itemsize(self) -> int:
        dtype = self.source.dtype
        assert isinstance(dtype, torch.dtype)
        return dtype.itemsize

    @property
    def shape(self) -> list[int]:
        return [len(run) for run in self.where if isinstance(run, range)]

    def part(self, axis: int, which: int | slice) -> "Stored":
        where: list[Any] = list(self.where)
        at = [i for i, run in enumerate(where) if isinstance(run, range)][axis]
        where[at] = where[at][which]
        return Stored(self.name, self.source, tuple(where), self.halved)

    def read(self, buffer: Tensor | None = None) -> Tensor:
        """A view, if the tensor is in memory. From a file it goes into the `buffer` of bytes, if it fits."""
        if isinstance(self.source, Tensor):
            index = tuple(slice(run.start, run.stop) if isinstance(run, range) else run for run in self.where)
            return self.source[index]
        if not isinstance(self.dtype, torch.dtype):
            raise DsaError(f"{self.name} has dtype {self.dtype}, which belongs to no known quantization")
        size = math.prod(self.shape) * self.itemsize
        if not size:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.read_into(buffer[:size].numpy())
        return buffer[:size].view(self.dtype).view(self.shape)

    def read_into(self, buffer: np.ndarray) -> None:
        """Fill a flat array of bytes."""
        if isinstance(self.source, Tensor):
            torch.from_numpy(buffer).view(self.source.dtype).view(self.shape).copy_(self.read())
        else:
            self.source.read_into(buffer, self.where)


Fields = dict[int, Stored]  # by DATA, SCALE and TENSOR_SCALE


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _halves(both: Stored, field: int) -> tuple[Stored, Stored]:
    """One expert's gate and up."""
    shape = both.shape
    if field != DATA and (not shape or shape[0] == 1):
        return both, both
    if field != DATA and len(shape) in (1, 3) and shape[0] == 2:
        return both.part(0, 0), both.part(0, 1)
    half, both = shape[0] // 2, both._replace(halved=field == SCALE)
    return both.part(0, slice(half)), both.part(0, slice(half, None))


def sort_out(tensor: Stored, experts: int) -> Iterator[tuple[str, int, Stored]]:
    """Each weight that a tensor holds something of: its usual name, which field that is, and the part."""
    name = _RENAMED.sub(lambda found: RENAMED[found[0]], tensor.name)
    if stack := _STACK.fullmatch(name):
        prefix, projections, field = stack[1], stack[2].split("_"), FIELDS[stack[3]]
        shape = tensor.shape
        if (field == DATA and len(shape) != 3) or shape[:1] not in ([], [experts]):
            raise DsaError(f"{tensor.name} has shape {shape}, but the config implies a stack of {experts} experts")
        for expert in range(experts):
            own = tensor.part(0, expert) if shape else tensor
            for projection, part in zip(projections, _halves(own, field) if projections[1:] else [own]):
                yield f"{prefix}.{expert}.{projection}_proj.weight", field, part
    elif matrix := _MATRIX.fullmatch(name):
        if len(tensor.shape) == 4 and tensor.shape[1::2] == [1, 1]:  # ModelOpt's FP8 block scales
            tensor = tensor.part(3, 0).part(1, 0)
        yield matrix[1], FIELDS[matrix[2]], tensor
    else:
        yield name, DATA, tensor


def add(fields: Fields, name: str, field: int, part: Stored) -> None:
    if field in fields:
        raise DsaError(f"{name} is given twice, in {fields[field].name} and in {part.name}")
    fields[field] = part


def is_spare(name: str, model: CausalLM) -> bool:
    """Whether checkpoints of this architecture may well hold such a tensor, though the model has no use for it."""
    if _UNNEEDED.search(name):
        return True
    if not (found := re.match(r"model\.layers\.(\d+)\.(self_attn\.indexer\.)?", name)):
        return False
    config, layer = model.config, int(found[1])
    if layer < config.num_hidden_layers:
        return bool(found[2]) and config.is_sparse and not config.has_indexer(layer)
    drafters = range(
        model.stored_layers + bool(model.mtp), model.stored_layers + max(1, config.num_nextn_predict_layers)
    )
    return layer < model.stored_layers or layer in drafters
