"""Load a Hugging Face folder. Every header is checked before any weight is read, and only safetensors are opened."""

import dataclasses
import itertools
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch

from ...formats.arrangements import DATA
from ...formats.errors import DsaError
from ...formats.weights import PLAIN
from ..families.deepseek.config import Config, parse_config
from ..families.deepseek.transformer import CausalLM
from ..layers.rope_config import overridden
from . import build, calibration, convert, loading
from .json_values import read_json
from .quantization import read_scheme
from .safetensors_file import Files
from .tensor_names import Fields, Stored, add, is_spare, some, sort_out

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _shards(folder: Path) -> tuple[list[str], dict[str, str]]:
    """The files that hold the model, and the file that the index gives for each tensor."""
    single = (folder / SINGLE).exists()
    if not (folder / INDEX).exists():
        if names := [SINGLE] if single else sorted(path.name for path in folder.glob("[!.]*.safetensors")):
            return names, {}
        raise DsaError(f"{folder} has no safetensors file; pickled weights are never loaded")
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise DsaError(f"{folder / INDEX} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        # The name is judged, not its target: a hub cache is made of symbolic links that leave the folder.
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or re.search(r"[\\:]", name):
            raise DsaError(f"{INDEX} points outside its folder: {name}")
    if single and SINGLE not in names:
        if not any((folder / name).exists() for name in names):  # saving again in one file leaves the index behind
            return [SINGLE], {}
        raise DsaError(f"{folder} holds two models, {SINGLE} and the shards in {INDEX}: remove the stale one")
    return names, weight_map


def _equal(first: Fields, second: Fields) -> bool:
    a, b = first[DATA], second[DATA]
    if len(first) > 1 or len(second) > 1 or (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype not in convert.FLOATS:
        return False
    runs = (slice(start, start + 4096) for start in range(0, a.shape[0], 4096))
    return len(a.shape) == 2 and all(a.part(0, run).read().equal(b.part(0, run).read()) for run in runs)


class Contents(NamedTuple):
    """What the headers say."""

    files: Files
    weights: dict[str, Fields]
    formats: dict[str, str]  # in which the weights that the model needs are stored


_CONTENTS: weakref.WeakKeyDictionary[CausalLM, Contents] = weakref.WeakKeyDictionary()  # from a plan until it is loaded


class Checkpoint:
    def __init__(self, folder: Path, overrides: Mapping[str, Any] | None = None) -> None:
        self.folder = folder
        raw = read_json(folder / "config.json")
        if (folder / "generation_config.json").exists():
            generation = read_json(folder / "generation_config.json")
            raw |= {key: generation[key] for key in ("eos_token_id",) if generation.get(key) is not None}
        self.raw_config = overridden(raw, overrides or {})
        self.config = parse_config(self.raw_config)
        self.scheme = read_scheme(folder, self.raw_config)
        self.regroups = False

    @property
    def can_regroup(self) -> bool:
        return convert.REGROUPED[0] in self.scheme.formats

    def held(self, format: str) -> str:
        """The format in which the model holds a matrix that is stored in this one."""
        return convert.REGROUPED[1] if self.regroups and format == convert.REGROUPED[0] else format

    @property
    def dtype(self) -> torch.dtype:
        name = str(self.raw_config.get("dtype") or self.raw_config.get("torch_dtype")).removeprefix("torch.")
        return {"float32": torch.float32, "float16": torch.float16}.get(name, torch.bfloat16)

    def tensors(self, files: Files) -> Iterator[Stored]:
        """Every tensor, from the headers alone. The index chooses among copies."""
        shards, chosen = _shards(self.folder)
        copies: dict[str, dict[str, Stored]] = {}
        for shard in shards:
            if not (self.folder / shard).is_file():
                raise DsaError(f"shard {shard} is missing from {self.folder}")
            for name, tensor in files.tensors(self.folder / shard):
                copies.setdefault(name, {})[shard] = Stored.of(name, tensor)
        for name, found in copies.items():
            first, *others = found
            if others and str(chosen.get(name)) not in found:
                raise DsaError(f"{name} is in both {first} and {others[0]}, and no {INDEX} chooses between them")
            yield found[chosen[name] if others else first]

    def _weights(self, files: Files) -> dict[str, Fields]:
        weights: dict[str, Fields] = {}
        for tensor in self.tensors(files):
            for name, field, part in sort_out(tensor, self.config.n_routed_experts):
                add(weights.setdefault(name, {}), name, field, part)
        if self.config.tie_word_embeddings and DATA in weights.get(HEAD, {}):
            weights.setdefault(EMBEDDING, weights[HEAD])
        return weights

    def _format(self, entry: build.Entry, given: Fields) -> str:
        return convert.format_of(entry, given, self.scheme.candidates(entry.name.removesuffix(".weight")))

    def _check_unused(self, weights: dict[str, Fields], used: set[str], model: CausalLM) -> None:
        """A stray tensor in our modules or layers, such as an adapter or one more norm, may change the result."""
        unused = [name for name in weights if name not in used and name != HEAD and not is_spare(name, model)]
        unused = list(dict.fromkeys(part.name for name in unused for part in weights[name].values()))
        modules = {name.rpartition(".")[0] for name in used}
        modules |= {layer[0] for name in modules if (layer := re.match(r"model\.layers\.\d+", name))}
        inside = [n for n in unused if not modules.isdisjoint(itertools.accumulate(n.split("."), "{}.{}".format))]
        if not model.config.is_sparse:  # a sparse checkpoint may be run with dense attention on purpose
            inside = [name for name in inside if ".self_attn.indexer." not in name]
        if inside:
            raise DsaError(f"nothing in the model consumes {some(inside)}, which may change what its module computes")
        if unused:
            warnings.warn(f"{self.folder}: the architecture does not use {some(unused)}", stacklevel=2)

    def _check_counts(self, weights: dict[str, Fields], config: Config) -> None:
        """A config that claims more layers or experts than the files have is refused before any is built."""
        layers = range(config.num_hidden_layers)
        last = [f"model.layers.{i}.input_layernorm.weight" for i in layers]
        expert = f"mlp.experts.{config.n_routed_experts - 1}.down_proj.weight"
        last += [f"model.layers.{i}.{expert}" for i in layers if config.has_experts(i)]
        if missing := [name for name in last if name not in weights]:
            raise DsaError(f"{self.folder} is missing {some(missing)}")

    def plan(self, dtype: torch.dtype, layers: int | None = None, mtp: bool = False) -> CausalLM:
        """The model on the meta device, once it is known that the files hold what it needs."""
        files = Files()
        weights, config, depth = self._weights(files), self.config, self.config.num_hidden_layers
        if mtp and not config.hc_mult and f"model.layers.{depth}.eh_proj.weight" not in weights:
            raise DsaError(f"--mtp needs a multi-token prediction layer, but {self.folder} has no model.layers.{depth}")
        if config.tie_word_embeddings and all(DATA in weights.get(name, {}) for name in (HEAD, EMBEDDING)):
            config = dataclasses.replace(config, tie_word_embeddings=_equal(weights[HEAD], weights[EMBEDDING]))
        self._check_counts(weights, config.first_layers(layers))
        model = build.skeleton(config, mtp, layers)
        entries = list(build.entries(model, depth))
        if missing := [entry.name for entry in entries if DATA not in weights.get(entry.name, {})]:
            raise DsaError(f"{self.folder} is missing {some(missing)}")
        stored = {entry.name: self._format(entry, weights[entry.name]) for entry in entries}
        formats = {name: self.held(format) for name, format in stored.items()}
        self._check_unused(weights, set(formats), model)
        build.choose_storage(
            model, dtype, formats.__getitem__, lambda n: weights[n][DATA].dtype == torch.float32, depth
        )
        calibration.declare(dict(build.modules(model, depth)), weights)
        if wider := [e.name for e in build.entries(model, depth) if e.weight.format == PLAIN != formats[e.name]]:
            reason = "embeddings, routers and a layer's routed experts in mixed formats are held unquantized"
            warnings.warn(f"dequantizing {some(wider)} to {dtype}: {reason}", stacklevel=2)
        _CONTENTS[model] = Contents(files, weights, stored)
        return model

    def load(self, model: CausalLM, device: torch.device, progress: loading.Progress = iter) -> None:
        """Allocate a model from `plan` and fill it. A rank reads only its share."""
        files, weights, formats = _CONTENTS.pop(model)
        files.check_unchanged()
        build.allocate(model, device)
        entries = build.entries(model, self.config.num_hidden_layers)
        loading.fill(((entry, weights[entry.name], formats[entry.name]) for entry in entries), device, progress)
        scales = calibration.Calibration(dict(build.modules(model, self.config.num_hidden_layers)))
        for part in (part for given in weights.values() for part in given.values()):
            scales.note(part)
        scales.write(replace=True)
        files.check_unchanged()
