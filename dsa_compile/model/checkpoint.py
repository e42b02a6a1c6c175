"""Load a Hugging Face folder. Every header is checked before any weight is read, and only safetensors are opened."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..formats.errors import DsaError
from . import build
from .config import parse_config, read_json
from .quantization import FLOATS, read_scheme, stored_format
from .transformer import CausalLM

INDEX = "model.safetensors.index.json"
BYTE_TYPES = {torch.float8_e4m3fn: ("F8_E4M3",), torch.uint8: ("U8", "F8_E8M0")}
# Activation and cache scales (ours are dynamic), RoPE tables, and the drafter's copies of the embedding and head.
UNNEEDED = re.compile(r"\.(input_scale|[kvq]_scale|inv_freq)$|layers\.\d+\.(embed_tokens|shared_head\.head)\.")
Progress = Callable[[Sequence[Any]], Iterable[Any]]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        if (folder / "model.safetensors").exists():
            return ["model.safetensors"]
        raise DsaError(f"{folder} has neither model.safetensors nor {INDEX}; pickled weights are never loaded")
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise DsaError(f"{folder / INDEX} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        # The name is judged, not its target: a hub cache is made of symbolic links that leave the folder.
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or re.search(r"[\\:]", name):
            raise DsaError(f"{INDEX} points outside its folder: {name}")
    return names


class Checkpoint:
    def __init__(self, folder: Path, overrides: Mapping[str, Any] | None = None) -> None:
        self.folder = folder
        self.raw_config = read_json(folder / "config.json")
        if (folder / "generation_config.json").exists():
            generation = read_json(folder / "generation_config.json")
            self.raw_config |= {key: generation[key] for key in ("eos_token_id",) if key in generation}
        self.raw_config = {k: v for k, v in {**self.raw_config, **(overrides or {})}.items() if v is not None}
        self.config = parse_config(self.raw_config)
        self.scheme = read_scheme(folder, self.raw_config)
        self.files: dict[str, Path] = {}
        self.dtypes: dict[str, str] = {}
        self.shapes: dict[str, list[int]] = {}

    @property
    def dtype(self) -> torch.dtype:
        name = str(self.raw_config.get("dtype") or self.raw_config.get("torch_dtype")).removeprefix("torch.")
        return {"float32": torch.float32, "float16": torch.float16}.get(name, torch.bfloat16)

    def _read_headers(self) -> None:
        self.files = {}
        for shard in _shard_names(self.folder):
            path = self.folder / shard
            if not path.is_file():
                raise DsaError(f"shard {shard} is missing from {self.folder}")
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        if name in self.files:
                            raise DsaError(f"{name} is in both {self.files[name].name} and {shard}")
                        header = file.get_slice(name)
                        self.files[name] = path
                        self.dtypes[name], self.shapes[name] = header.get_dtype(), header.get_shape()
            except (SafetensorError, OSError) as error:
                raise DsaError(f"{path} is truncated or damaged: {error}") from None

    def _targets(self, model: CausalLM) -> dict[str, tuple[build.Entry, Tensor]]:
        entries = build.entries(model, self.config.num_hidden_layers)
        return {name: (entry, tensor) for entry in entries for name, tensor in entry.tensors()}

    def plan(self, dtype: torch.dtype, layers: int | None = None, mtp: bool = False) -> CausalLM:
        """The model on the meta device, once it is known that the files hold exactly what it needs."""
        self._read_headers()
        depth = self.config.num_hidden_layers
        if mtp and f"model.layers.{depth}.eh_proj.weight" not in self.files:
            raise DsaError(f"--mtp needs a multi-token prediction layer, but {self.folder} has no model.layers.{depth}")
        model = build.skeleton(self.config.first_layers(layers), mtp)
        build.choose_storage(
            model,
            dtype,
            lambda name: stored_format(name, self.dtypes, self.scheme),
            lambda name: self.dtypes.get(name) == "F32",
            depth,
        )
        targets = self._targets(model)
        if missing := [name for name in targets if name not in self.files]:
            raise DsaError(f"{self.folder} is missing {_some(missing)}")
        for name, (_, target) in targets.items():
            if self.shapes[name] != list(target.shape) and not (target.ndim == 0 and self.shapes[name] == [1]):
                raise DsaError(f"{name} has shape {self.shapes[name]}, but the config implies {list(target.shape)}")
            if self.dtypes[name] not in (wanted := BYTE_TYPES.get(target.dtype, FLOATS)):
                raise DsaError(f"{name} has dtype {self.dtypes[name]}, expected {' or '.join(wanted)}")

        def left_on_purpose(name: str) -> bool:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            end = depth + (0 if mtp else max(1, self.config.num_nextn_predict_layers))
            cut = layer is not None and model.config.num_hidden_layers <= int(layer[1]) < end
            return cut or bool(UNNEEDED.search(name)) or (name == "lm_head.weight" and model.lm_head is None)

        if unused := [name for name in self.files if name not in targets and not left_on_purpose(name)]:
            raise DsaError(f"nothing in the model consumes {_some(unused)}")
        return model

    def load(self, model: CausalLM, device: torch.device, progress: Progress = iter) -> None:
        """Allocate a planned model and fill it one tensor at a time. A rank reads only its share."""
        build.allocate(model, device)
        targets = self._targets(model)
        path, file = None, None
        for name in progress(sorted(targets, key=self.files.__getitem__)):
            if self.files[name] != path:
                path = self.files[name]
                file = safe_open(path, "pt")
            assert file is not None
            entry, target = targets[name]
            value = entry.share(target, file.get_slice(name), self.shapes[name])
            value = value.view(torch.uint8) if target.dtype == torch.uint8 else value
            if re.search(r"_scale(_inv|_2)?$", name):
                bad = value == 255 if value.dtype == torch.uint8 else ~value.float().isfinite()
                if bad.any():
                    raise DsaError(f"{name} holds a NaN or infinite scale")
            build.store(target, value)
