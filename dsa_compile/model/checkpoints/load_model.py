"""What MODEL means on the command line: a preset, a folder, or a name on the Hugging Face hub."""

import dataclasses
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...formats.errors import DsaError
from ...formats.weights import FORMATS, PLAIN
from ..families.deepseek.config import PRESETS, Config
from ..families.deepseek.transformer import CausalLM
from ..ranks import Ranks
from ..sharding import shard
from . import build
from .checkpoint import Checkpoint
from .convert import FLOATS, REGROUPED
from .loading import Progress

METADATA = ["*.json", "*.jinja", "*.txt", "*.model"]


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub client's errors share no base class with its HTTP library's
        raise DsaError(f"{name} is no folder, and the hub did not supply it: {str(error).splitlines()[0]}") from None


def _start_triton() -> None:
    """Before Triton can look up any kernel, it hashes its own library of 400 MB and loads its driver."""
    from triton.runtime import cache, driver

    cache.triton_key()
    _ = driver.active


@dataclass
class Source:
    """A model whose config is known and whose weights are not yet read."""

    name: str
    config: Config
    checkpoint: Checkpoint | None
    preset_format: str = "fp8_block"
    random: bool = False  # seeded random weights stand in for the files

    @staticmethod
    def open(name: str | Path, weights: str | None = None, overrides: Mapping[str, Any] | None = None) -> "Source":
        """`overrides` replace keys of config.json."""
        name = str(name)
        if name in PRESETS:
            if overrides:
                raise DsaError(f"overrides replace keys of config.json, and the preset {name} has none")
            if weights not in (None, "bf16", *FORMATS):
                raise DsaError(f"unknown weight format {weights!r}; known: bf16, {', '.join(FORMATS)}")
            return Source(
                name, PRESETS[name], None, weights or ("mxfp8" if name == "hy4" else "fp8_block"), random=True
            )
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if folder.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
                raise DsaError(f"{name} is neither a folder, a hub name nor a preset ({', '.join(PRESETS)})")
            folder = _download(name, METADATA)
        checkpoint = Checkpoint(folder, overrides)
        checkpoint.regroups = weights == REGROUPED[1]
        if weights and not (weights in REGROUPED and checkpoint.can_regroup):
            raise DsaError("--weights sets a preset's format; a checkpoint brings its own, but MXFP8 may be fp8_block")
        return Source(name, checkpoint.config, checkpoint)

    def with_random_weights(self) -> "Source":
        """The same model in the formats that its config declares. It needs no weight files, and opens none."""
        return dataclasses.replace(self, random=True)

    def _declared(self, name: str) -> str:
        if self.checkpoint is None:
            return build.preset_format(self.preset_format)(name)
        declared = self.checkpoint.scheme.declared(name.rpartition(".")[0])
        return PLAIN if name.endswith(build.NEVER_QUANTIZED) else self.checkpoint.held(declared)

    def plan(self, dtype: torch.dtype | None = None, layers: int | None = None, mtp: bool = False) -> CausalLM:
        """The model on the meta device."""
        dtype = dtype or (self.checkpoint.dtype if self.checkpoint else torch.bfloat16)
        if self.checkpoint is None or self.random:
            model = build.skeleton(self.config, mtp, layers)
            build.choose_storage(model, dtype, self._declared, mtp_layer=self.config.num_hidden_layers)
            return model
        if not Path(self.name).expanduser().is_dir():
            _download(self.name, ["*.safetensors"])
        return self.checkpoint.plan(dtype, layers, mtp)

    def outline(self, dtype: torch.dtype | None = None, layers: int | None = None) -> CausalLM:
        """`plan`, but from the config alone where the weight files are not at hand."""
        at_hand = self.checkpoint is not None and any(self.checkpoint.folder.glob("*.safetensors"))
        return (self if at_hand else self.with_random_weights()).plan(dtype, layers)

    def load(self, model: CausalLM, device: torch.device, progress: Progress = iter) -> CausalLM:
        if device.type == "meta":
            return model.to(device)
        with ThreadPoolExecutor(1) as pool:
            if device.type == "cuda":
                pool.submit(_start_triton)  # if that fails, so will the first kernel, which says why
            if self.checkpoint is None or self.random:
                build.allocate(model, device)
                for entry in progress(list(build.entries(model, self.config.num_hidden_layers))):
                    build.fill_random(entry, seed=0)
            else:
                self.checkpoint.load(model, device, progress)
        return model


def load_model(
    name: str | Path,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    layers: int | None = None,
    weights: str | None = None,
    mtp: bool = False,
    parallel: str | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> CausalLM:
    """Load a checkpoint folder, a hub model, or a preset with seeded random weights stored as `weights`.

    With `parallel` ("tensor", "expert" or "data"), load this rank's share in `group` or in the default group.
    """
    if dtype not in (None, *FLOATS):
        raise DsaError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise DsaError(f"device must be one of torch's, such as 'cpu' or 'cuda:0', got {device!r}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DsaError(f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs")
    source = Source.open(name, weights)
    model = source.plan(dtype, layers, mtp)
    if parallel or group:
        shard(model, parallel or "tensor", Ranks.of(group, device.type))
    return source.load(model, device)
