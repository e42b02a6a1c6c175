"""Load a Hugging Face folder. Every header is checked before any weight is read, and only safetensors are opened."""

import itertools
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import nn

from ...formats.arrangements import DATA
from ...formats.errors import DsaError
from ...formats.weights import PLAIN
from ..caches import is_drafters
from ..layers.rope_config import overridden
from ..parameters import format_of, is_linear
from . import build, calibration, convert, loading
from .entries import Place, WeightEntry
from .json_values import read_json, without_nulls
from .lora import Adapter
from .quantization import SMALL_BLOCKS, read_scheme
from .safetensors_file import Files
from .tensor_names import WeightNames, some
from .tensor_parts import Fields, Stored, add

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
MOST_MISSING = 10_000  # names that are listed before the search for more ends
COMPARED_ROWS = 4096  # at a time


class TiedWeightsDiffer(DsaError):
    """The model holds one weight where the files have two."""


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


def _equal(a: Stored, b: Stored) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if not a.shape:
        return a.read().equal(b.read())
    runs = (slice(start, start + COMPARED_ROWS) for start in range(0, a.shape[0], COMPARED_ROWS))
    return all(a.part(0, run).read().view(torch.uint8).equal(b.part(0, run).read().view(torch.uint8)) for run in runs)


def _merge_tied(weights: dict[str, Fields], names: WeightNames) -> None:
    """A weight with several names may be stored under any of them, or under several with the same values."""
    for name in list(weights) if names.tied else ():
        found = names.locate(name)
        if found is None or found.name == name:
            continue
        copy = weights.pop(name)
        kept = weights.setdefault(found.name, copy)
        if kept is not copy and not (kept.keys() == copy.keys() and all(_equal(kept[i], copy[i]) for i in kept)):
            raise TiedWeightsDiffer(f"the model ties {name} to {found.name}, but their stored values differ")


def _read_config(folder: Path) -> dict[str, Any]:
    """A model with vision keeps the language model's settings apart, as `text_config`."""
    raw = read_json(folder / "config.json")
    if isinstance(raw.get("text_config"), dict):
        raw = raw["text_config"] | without_nulls(raw)
    if (folder / "generation_config.json").exists():
        generation = read_json(folder / "generation_config.json")
        raw |= without_nulls({"eos_token_id": generation.get("eos_token_id")})
    return raw


def _enclosing(name: str) -> list[str]:
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


class Contents(NamedTuple):
    """What the headers say."""

    files: Files
    weights: dict[str, Fields]
    formats: dict[str, str]  # in which the weights that the model needs are stored


_CONTENTS: weakref.WeakKeyDictionary[nn.Module, Contents] = weakref.WeakKeyDictionary()  # from planning until loading


class Checkpoint:
    def __init__(self, folder: Path, overrides: Mapping[str, Any] | None = None, adapter: Path | None = None) -> None:
        self.folder, self.adapter = folder, None if adapter is None else Adapter(adapter)
        self.raw_config = overridden(_read_config(folder), overrides or {})
        self.scheme = read_scheme(folder, self.raw_config)
        self.regroups = False

    def assume(self, defaults: Mapping[str, Any]) -> None:
        """What a model class means where config.json is silent."""
        self.raw_config = {**defaults, **self.raw_config}
        self.scheme = read_scheme(self.folder, self.raw_config)

    @property
    def can_regroup(self) -> bool:
        return bool(self.scheme.regroupable)

    def held(self, format: str) -> str:
        """The format in which the model holds a matrix that is stored in this one."""
        return convert.REGROUPED[1] if self.regroups and format in self.scheme.regroupable else format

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

    def adapted_tensors(
        self, files: Files, names: WeightNames, holds: Callable[[str], bool] = lambda name: True
    ) -> Iterator[Stored]:
        """`tensors`, with the LoRA adapter merged in if there is one."""
        tensors = self.tensors(files)
        return tensors if self.adapter is None else self.adapter.merged(tensors, files, names, self.scheme, holds)

    def _weights(self, files: Files, names: WeightNames) -> dict[str, Fields]:
        weights: dict[str, Fields] = {}
        for tensor in self.adapted_tensors(files, names):
            for name, field, part in names.sort_out(tensor):
                add(weights.setdefault(name, {}), name, field, part)
        _merge_tied(weights, names)
        return weights

    def _format(self, entry: WeightEntry, given: Fields) -> str:
        return convert.format_of(entry, given, self.scheme.candidates(entry.name.removesuffix(".weight")))

    def _check_missing(self, weights: dict[str, Fields], names: WeightNames) -> None:
        def absent(places: Iterator[Place]) -> list[str]:
            wanted = (name for place in places for name in place.entry_names())
            return list(itertools.islice((n for n in wanted if DATA not in weights.get(n, {})), MOST_MISSING))

        parameters = [place for place in names.places if not place.is_buffer]
        if missing := absent(place for place in parameters if not is_drafters(place.path)):
            message = f"{self.folder} is missing {some(missing)}"
            if strays := [name for name in weights if not names.locate(name) and not names.is_spare(name)]:
                message += f". It has {some(strays)}, which the model lacks: its checkpoint_names can rename weights"
            raise DsaError(message)
        if missing := absent(place for place in parameters if is_drafters(place.path)):
            raise DsaError(f"--mtp needs a multi-token prediction layer, but {self.folder} is missing {some(missing)}")
        if missing := absent(place for place in names.places if place.is_buffer):
            warnings.warn(f"{self.folder} lacks the buffers {some(missing)}, which keep their values", stacklevel=2)

    def _check_unused(self, weights: dict[str, Fields], used: set[str], names: WeightNames) -> None:
        """A stray tensor in the model's modules or layers, such as an adapter or one more norm, may change results."""
        unused = [name for name in weights if name not in used and not names.is_spare(name)]
        unused = list(dict.fromkeys(part.name for name in unused for part in weights[name].values()))
        if not unused:
            return
        modules = {name.rpartition(".")[0] for name in used}
        modules |= {layer[0] for name in modules if (layer := re.match(r".*?\b\d+\b", name))}
        inside = [name for name in unused if not modules.isdisjoint(_enclosing(name))]
        if inside := [name for name in inside if not names.is_skipped_with_a_warning(name)]:
            raise DsaError(
                f"nothing in the model consumes {some(inside)}, which may change what its module computes. "
                "A model's ignored_weights can skip a tensor"
            )
        warnings.warn(f"{self.folder}: the architecture does not use {some(unused)}", stacklevel=2)

    def fit(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Check that the files hold what a model on the meta device needs, and give it their formats."""
        files, names = Files(), WeightNames(model)
        weights = self._weights(files, names)
        self._check_missing(weights, names)
        given = (entry for place in names.places for entry in place.entries() if DATA in weights.get(entry.name, {}))
        stored = {entry.name: self._format(entry, weights[entry.name]) for entry in given}
        formats = {name: self.held(format) for name, format in stored.items()}
        self._check_unused(weights, set(formats), names)
        build.choose_storage(model, dtype, formats.__getitem__, lambda name: weights[name][DATA].dtype == torch.float32)
        for place in (place for place in names.places if is_linear(place.module) and place.attribute == "weight"):
            if stored[place.name] == SMALL_BLOCKS != formats[place.name]:
                vars(place.module)["regrouped_from"] = SMALL_BLOCKS
        calibration.declare(names, weights)
        plain = (place for place in names.places if format_of(place.module, place.attribute) == PLAIN)
        if wider := [name for place in plain for name in place.entry_names() if formats.get(name, PLAIN) != PLAIN]:
            reason = "only linear layers, and stacks whose experts share a format, are held quantized"
            warnings.warn(f"dequantizing {some(wider)} to {dtype}: {reason}", stacklevel=2)
        _CONTENTS[model] = Contents(files, weights, stored)

    def fill(self, model: nn.Module, device: torch.device, progress: loading.Progress, only: build.Selection) -> None:
        """Read the allocated parameters of a model that was given to `fit`. A rank reads only its share."""
        (files, weights, formats), names = _CONTENTS[model], WeightNames(model)
        files.check_unchanged()
        places = (place for place in names.places if place.is_buffer or only(place.path))
        entries = (entry for place in places for entry in place.entries() if entry.name in formats)
        loading.fill(((entry, weights[entry.name], formats[entry.name]) for entry in entries), device, progress)
        scales = calibration.Calibration(names)
        for part in (part for given in weights.values() for part in given.values()):
            scales.note(part)
        scales.write(replace=True)
        files.check_unchanged()
        if only is build.everything:
            del _CONTENTS[model]
