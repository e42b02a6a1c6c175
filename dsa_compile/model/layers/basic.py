"""Building blocks: stored matrices, RMSNorm and RoPE."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...formats.arrangements import base_of
from ...formats.errors import DsaError
from ...formats.weights import PLAIN, Weight, describe
from ...ops.storage import dequantize
from ..families.deepseek.config import Config

Angles = tuple[Tensor, Tensor]  # cos and sin, float32 [tokens, rope width / 2]
ROWS, COLUMNS = -2, -1
CONVERTS = "load_state_dict cannot convert weights, but dsa_compile.update_weights(model, named_tensors) does"


def frozen(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def tensor_names(name: str, format: str) -> tuple[str, str, str]:
    """What checkpoints call the values, the scales and the tensor scale of the matrix `name`."""
    return name, name + ("_scale_inv" if format.startswith("fp8") else "_scale"), f"{name}_scale_2"


class Cut(NamedTuple):
    """A rank holds only run number `piece` of the rows or columns of a tensor of shape `whole`."""

    axis: int
    piece: int
    whole: tuple[int, ...]

    def run(self, shape: Sequence[int]) -> slice:
        """Where on the axis a share of this shape lies. Scales are cut like the values that they cover."""
        return slice(self.piece * shape[self.axis], (self.piece + 1) * shape[self.axis])


def refuse_other_formats(root: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Before `load_state_dict` writes anything: it would cast values and codes into each other, and skip scales."""
    owners = {path: m for path, m in root.named_modules(prefix=prefix[:-1]) if isinstance(m, Matrices)}
    for key, given in state.items():
        path, _dot, name = re.sub(r"(?<=experts\.)\d+\.\w+\.", "", key).rpartition(".")
        if path not in owners or not name.startswith(("weight", *owners[path].formats)):
            continue
        if (held := getattr(owners[path], name, None)) is None:
            raise DsaError(f"the model holds {key} under another name or in another format: {CONVERTS}")
        if isinstance(given, Tensor) and given.dtype != held.dtype and 1 in (given.itemsize, held.itemsize):
            raise DsaError(f"{key} is held as {held.dtype} and given as {given.dtype}: {CONVERTS}")


class FixedDtypes(nn.Module):
    """A module with tensors that `to(dtype)`, `half()` and their like move, but never cast."""

    def has_model_dtype(self, name: str) -> bool:
        """Whether a tensor of this module's own is cast after all."""
        return False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own = (*self.named_parameters(recurse=False), *self.named_buffers(recurse=False))
        fixed = {id(tensor) for name, tensor in own if not self.has_model_dtype(name)}

        def without_cast(tensor: Tensor) -> Tensor:
            if id(tensor) in fixed and (sample := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        return super()._apply(without_cast, recurse)


class Matrices(FixedDtypes):
    """A module whose matrices may be stored quantized."""

    def __init__(self) -> None:
        super().__init__()
        self.formats: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.cuts: dict[str, Cut] = {}
        self.register_load_state_dict_pre_hook(refuse_other_formats)

    def declare(
        self, name: str, shape: tuple[int, ...], format: str = PLAIN, parts: int = 1, dtype: torch.dtype | None = None
    ) -> None:
        """Make empty parameters for a matrix whose rows stack `parts` projections. `dtype` is for plain ones."""
        self.formats[name], self.shapes[name] = format, shape
        if format == PLAIN:
            self.register_parameter(name, frozen(*shape, dtype=dtype))
            return
        spec, (*lead, rows, columns) = describe(format), shape
        self.register_parameter(name, frozen(*lead, *spec.data_shape(rows, columns), dtype=spec.data_dtype))
        lead += [parts] if parts > 1 else []
        scale = frozen(*lead, *spec.scale_shape(rows // parts, columns), dtype=spec.scale_dtype)
        _, scale_name, tensor_scale_name = tensor_names(name, format)
        self.register_parameter(scale_name, scale)
        if spec.has_tensor_scale:
            self.register_parameter(tensor_scale_name, frozen(*lead, dtype=torch.float32))

    def has_model_dtype(self, name: str) -> bool:
        return name == "bias" or base_of(self.formats.get(name, "")) == PLAIN

    def stored(self, name: str) -> Weight:
        format = self.formats[name]
        _, scale, tensor_scale = tensor_names(name, format)
        scales = getattr(self, scale, None), getattr(self, tensor_scale, None)
        return Weight(getattr(self, name), *scales, format, getattr(self, f"{name}_input_scale", None))

    def matrix(self, name: str, dtype: torch.dtype, index: Tensor | None = None) -> Tensor:
        """The values of a matrix, or of the experts that `index` picks."""
        *tensors, format, input_scale = self.stored(name)
        if index is not None:
            tensors = [t if t is None else t[index] for t in tensors]
        return tensors[0] if format == PLAIN else dequantize(*tensors, format, dtype, input_scale)  # type: ignore[return-value]


class Linear(Matrices):
    def __init__(self, columns: int, rows: int, bias: bool = False) -> None:
        super().__init__()
        self.declare("weight", (rows, columns))
        self.bias = frozen(rows) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.matrix("weight", x.dtype), self.bias)


def logits_of(hidden: Tensor, weight: Tensor, head_dtype: str) -> Tensor:
    """The head's product, in the dtype that `Config.head_dtype` names."""
    dtype = hidden.dtype if head_dtype == "model" else getattr(torch, head_dtype)
    if dtype == hidden.dtype:
        return F.linear(hidden, weight)
    if dtype == torch.float32 and hidden.is_cuda and hidden.itemsize == 2:  # needs no float32 copy of the weight
        logits = torch.mm(hidden.reshape(-1, hidden.shape[-1]), weight.T, out_dtype=dtype)
        return logits.view(*hidden.shape[:-1], len(weight))
    return F.linear(hidden.to(dtype), weight.to(dtype))


class Head(Linear):
    def __init__(self, config: Config) -> None:
        super().__init__(config.hidden_size, config.vocab_size)
        self.head_dtype = config.head_dtype

    def forward(self, x: Tensor) -> Tensor:
        return logits_of(x, self.matrix("weight", x.dtype), self.head_dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = frozen(width), eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps) * self.weight).to(x.dtype)


class LayerNorm(FixedDtypes):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias = frozen(width, dtype=torch.float32), frozen(width, dtype=torch.float32)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps).to(x.dtype)


def rope(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """Rotate pairs (2i, 2i + 1) of the last axis, or pairs (i, i + half)."""
    cos, sin = (t if x.ndim == 2 else t[:, None] for t in angles)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return (torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)).to(x.dtype)


def hadamard(width: int) -> Tensor:
    """An orthogonal matrix that spreads each channel evenly over a block, the largest power of two in `width`."""
    block = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while width % (2 * len(block)) == 0:
        block = torch.cat([torch.cat([block, block], 1), torch.cat([block, -block], 1)])
    return torch.block_diag(*[block * len(block) ** -0.5] * (width // len(block)))


class Rotary(FixedDtypes):
    """Positions to angles, with YaRN's stretch of the slow frequencies when the config has it."""

    frequencies: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, yarn = config.qk_rope_head_dim, config.yarn
        pairs = torch.arange(width // 2, dtype=torch.float32, device="cpu")
        periods = config.rope_theta ** (2 * pairs / width)
        frequencies, self.gain = 1 / periods, 1.0
        if yarn:
            low, high = (
                width
                * math.log(yarn.original_max_position_embeddings / (turns * 2 * math.pi))
                / (2 * math.log(config.rope_theta))
                for turns in (yarn.beta_fast, yarn.beta_slow)
            )
            low, high = (math.floor(low), math.ceil(high)) if yarn.truncate else (low, high)
            low, high = max(low, 0), min(high, width - 1)
            kept = 1 - ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
            frequencies = 1 / (yarn.factor * periods) * (1 - kept) + frequencies * kept
            self.gain = yarn.gain
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor) -> Angles:
        angles = positions[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)
