"""`load_model`, in its steps: open a preset, a folder or a hub name; plan the model on the meta device; fill it."""

import dataclasses
import pickle
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...formats.errors import DsaError
from ...formats.weights import FORMATS, PLAIN
from ..protocol import Model
from ..ranks import Ranks
from ..registry import PRESETS, family_of
from ..sharding import shard
from . import build, random_weights
from .checkpoint import Checkpoint, TiedWeightsDiffer
from .convert import FLOATS, REGROUPED
from .loading import Progress
from .model_class import ModelClass, class_named, config_for
from .quantization import Scheme
from .skeleton import skeleton, with_settings

METADATA = ["*.json", "*.jinja", "*.txt", "*.model"]


def download(name: str, patterns: list[str], revision: str | None = None, cache_dir: str | None = None) -> Path:
    """The folder of a hub model, with those of its files that match the patterns."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=revision, cache_dir=cache_dir))
    except Exception as error:  # the hub client's errors share no base class with its HTTP library's
        raise DsaError(f"{name} is no folder, and the hub did not supply it: {str(error).splitlines()[0]}") from None


def _start_triton() -> None:
    """Before Triton can look up any kernel, it hashes its own library of 400 MB and loads its driver."""
    from triton.runtime import cache, driver

    cache.triton_key()
    _ = driver.active


def _folder(name: str, patterns: list[str] = METADATA) -> Path:
    """Of a hub model, only these files are fetched: by default, the small ones."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise DsaError(f"{name} is neither a folder, a hub name nor a preset ({', '.join(PRESETS)})")
    return download(name, patterns)


def _adapter_folder(name: str | Path | None) -> Path | None:
    return None if name is None else _folder(str(name), ["adapter_config.json", "adapter_model.safetensors"])


def open_checkpoint(name: str | Path, adapter: str | Path | None = None) -> Checkpoint:
    """A folder or a hub model, with its weights on this machine."""
    return Checkpoint(_folder(str(name), [*METADATA, "*.safetensors"]), adapter=_adapter_folder(adapter))


def _check_format(weights: str | None) -> None:
    if weights not in (None, "bf16", *FORMATS):
        raise DsaError(f"unknown weight format {weights!r}; known: bf16, {', '.join(FORMATS)}")


@dataclass
class Source:
    """A model whose config is known and whose weights are not yet read."""

    name: str
    config: Any
    checkpoint: Checkpoint | None
    preset_format: str = "fp8_block"
    random: bool = False  # seeded random weights stand in for the files
    model_class: ModelClass | None = None  # as the user named it. None is the family of the config's `model_type`

    @staticmethod
    def open(
        name: str | Path,
        weights: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        model_class: ModelClass | None = None,
        random: bool = False,
        adapter: str | Path | None = None,
    ) -> "Source":
        """`overrides` replace keys of config.json."""
        name, named_class = str(name), None if model_class is None else class_named(model_class)
        _check_format(weights)
        if adapter is not None and (random or name in PRESETS):
            raise DsaError("an adapter is merged into a checkpoint's weights, and not into random ones")
        if name in PRESETS:
            config, format = PRESETS[name]
            if overrides:
                raise DsaError(f"overrides replace keys of config.json, and the preset {name} has none")
            if not isinstance(config, getattr(named_class, "config_class", None) or object):
                raise DsaError(f"the preset {name} is no config for {model_class}: give a folder with a config.json")
            return Source(name, config, None, weights or format, True, model_class)
        checkpoint = Checkpoint(_folder(name), overrides, _adapter_folder(adapter))
        found_class = named_class or family_of(checkpoint.raw_config.get("model_type"))
        checkpoint.assume(getattr(found_class, "config_defaults", {}))
        config = config_for(found_class, checkpoint.raw_config | {"_name_or_path": str(checkpoint.folder.absolute())})
        if weights in REGROUPED and checkpoint.can_regroup:
            checkpoint.regroups = weights == REGROUPED[1]
        elif weights and random:
            checkpoint.scheme = Scheme(PLAIN if weights == "bf16" else weights)
        elif weights:
            raise DsaError(
                "--weights sets the format of random weights; a checkpoint brings its own, but MXFP8 may be fp8_block"
            )
        return Source(name, config, checkpoint, random=random, model_class=model_class)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process must import the user's file before it can read a config whose class is there."""
        return _unpickled, (self.model_class, pickle.dumps(vars(self)))

    def with_random_weights(self) -> "Source":
        """The same model in the formats that its config declares. It needs no weight files, and opens none."""
        return dataclasses.replace(self, random=True)

    @property
    def has_weight_files(self) -> bool:
        """Whether they are on this machine."""
        return self.checkpoint is not None and any(self.checkpoint.folder.glob("*.safetensors"))

    def _random_formats(self, model: nn.Module) -> Callable[[str], str]:
        if self.checkpoint is None:
            return random_weights.preset_formats(model, self.preset_format)
        checkpoint, kept = self.checkpoint, random_weights.never_quantized(model)
        return lambda name: (
            PLAIN if name in kept else checkpoint.held(checkpoint.scheme.declared(name.rpartition(".")[0]))
        )

    def plan(self, dtype: torch.dtype | None = None, layers: int | None = None, mtp: bool = False) -> Model:
        """The model with its parameters on the meta device, in their final formats and dtypes."""
        dtype = dtype or (self.checkpoint.dtype if self.checkpoint else torch.bfloat16)
        raw = self.checkpoint.raw_config if self.checkpoint else vars(self.config)
        model_class = family_of(raw.get("model_type")) if self.model_class is None else class_named(self.model_class)
        model = skeleton(model_class, self.config, mtp, layers)
        if self.checkpoint is None or self.random:
            build.choose_storage(model, dtype, self._random_formats(model))
            return model
        if not Path(self.name).expanduser().is_dir():
            download(self.name, ["*.safetensors"])
        try:
            self.checkpoint.fit(model, dtype)
        except TiedWeightsDiffer as difference:  # as in transformers, a stored head wins over the config's flag
            if not getattr(self.config, "tie_word_embeddings", False):
                raise
            untied = skeleton(model_class, with_settings(self.config, tie_word_embeddings=False), mtp, layers)
            if len(list(untied.parameters())) == len(list(model.parameters())):
                raise difference
            self.checkpoint.fit(model := untied, dtype)
        return model

    def load(
        self, model: Model, device: torch.device, progress: Progress = iter, only: build.Selection = build.everything
    ) -> Model:
        """Allocate and fill a planned model. With `only`, just some parameters, and others may follow later."""
        if device.type == "meta":
            return model.to(device)
        with ThreadPoolExecutor(1) as pool:
            if device.type == "cuda":
                pool.submit(_start_triton)  # if that fails, so will the first kernel, which says why
            build.allocate(model, device, only)
            if self.checkpoint is None or self.random:
                random_weights.fill(model, progress=progress, only=only)
            else:
                self.checkpoint.fill(model, device, progress, only)
        return model


def _unpickled(model_class: ModelClass | None, fields: bytes) -> Source:
    if model_class is not None:
        class_named(model_class)
    return Source(**pickle.loads(fields))


def checked_device(device: torch.device | str) -> torch.device:
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise DsaError(f"device must be one of torch's, such as 'cpu' or 'cuda:0', got {device!r}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DsaError(f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs")
    return device


def load_model(
    name: str | Path,
    *,
    model_class: ModelClass | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    layers: int | None = None,
    weights: str | None = None,
    random_weights: bool = False,
    adapter: str | Path | None = None,
    mtp: bool = False,
    parallel: str | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Model:
    """Load a checkpoint folder, a hub model, or a preset.

    `model_class` is a class of your own, "FILE.py:Class" or "module:Class". By default `model_type` picks one of ours.
    A preset has seeded random weights, and so has a folder with `random_weights`. `weights` sets their format.
    `adapter` is a LoRA adapter in PEFT's format, which is merged into the weights.
    With `parallel` ("tensor", "expert" or "data"), load this rank's share in `group` or in the default group.
    """
    if dtype not in (None, *FLOATS):
        raise DsaError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
    device = checked_device(device)
    source = Source.open(name, weights, model_class=model_class, random=random_weights, adapter=adapter)
    model = source.plan(dtype, layers, mtp)
    if parallel or group:
        shard(model, parallel or "tensor", Ranks.of(group, device.type))
    return source.load(model, device)
