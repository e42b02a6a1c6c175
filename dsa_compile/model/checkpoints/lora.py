"""Merge a LoRA adapter in PEFT's format into a checkpoint's tensors, as they are read.

A merged matrix is given as floats, and so is held unquantized. Most of a change is smaller than a step of FP8,
so quantizing again would round it away.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formats.arrangements import DATA, base_of
from ...formats.errors import DsaError
from ...formats.weights import PLAIN, Weight
from ..parameters import format_of
from . import convert
from .entries import WeightEntry
from .json_values import read_json
from .quantization import Scheme
from .safetensors_file import Files, Where
from .tensor_names import WeightNames
from .tensor_parts import Fields, Stored, add

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
# Keys that are read here, or that steer only training or the choice of modules. Any other must be unset.
KNOWN_KEYS = """peft_type r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights target_parameters
    target_modules exclude_modules modules_to_save layers_to_transform layers_pattern bias lora_dropout inference_mode
    task_type auto_mapping base_model_name_or_path revision peft_version megatron_core qalora_group_size eva_config
    runtime_config ensure_weight_tying""".split()  # noqa: SIM905
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the other ways to begin also change the base weights
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def _index(where: Where) -> tuple[int | slice, ...]:
    return tuple(slice(run.start, run.stop) if isinstance(run, range) else run for run in where)


def _fill(buffer: np.ndarray, values: Tensor) -> None:
    torch.from_numpy(buffer).view(torch.float32).copy_(values.flatten())


class LowRankProduct(NamedTuple):
    """`scale * left @ right`, as if it were stored. The factors of a stack of experts have one more axis in front."""

    left: Tensor
    right: Tensor
    scale: float
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> list[int]:
        return [*self.left.shape[:-1], self.right.shape[-1]]

    def read_into(self, buffer: np.ndarray, where: Where) -> None:
        *expert, rows, columns = _index(where)
        left, right = self.left[*expert, rows, :], self.right[*expert, :, columns]
        _fill(buffer, self.scale * left.float() @ right.float())


class Merged(NamedTuple):
    """A stored matrix with an adapter's change, as if it were stored so."""

    entry: WeightEntry
    base: Fields
    format: str
    change: Stored
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> list[int]:
        return list(self.entry.shape)

    def read_into(self, buffer: np.ndarray, where: Where) -> None:
        rows, columns = _index(where)
        terms = convert.values_of(self.entry, self.base, self.format), self.change
        base, change = (term.part(1, columns).part(0, rows).read() for term in terms)
        _fill(buffer, base.float() + change)


class Adapter:
    def __init__(self, folder: Path) -> None:
        if not is_adapter(folder) or not (folder / TENSORS).is_file():
            raise DsaError(f"a LoRA adapter needs {CONFIG} and {TENSORS}, but {folder} does not have both")
        self.folder, self.config = folder, read_json(folder / CONFIG)
        if (kind := self.config.get("peft_type")) != "LORA":
            raise DsaError(f"{folder} holds an adapter of the type {kind}, and only LORA can be merged")
        unknown = [key for key, value in self.config.items() if value and key not in KNOWN_KEYS]
        if self.config.get("init_lora_weights", True) not in PLAIN_STARTS:
            unknown.append("init_lora_weights")
        if unknown:
            raise DsaError(f"{folder} cannot be merged, since it sets {unknown[0]} to {self.config[unknown[0]]!r}")

    def _setting(self, key: str, patterns_key: str, module: str, parameter: str) -> Any:
        """A pattern that matches the end of a module's name overrides the adapter's own value."""
        value, patterns = self.config.get(key), self.config.get(patterns_key) or {}
        try:
            for pattern in patterns:
                if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in (module, f"{module}.{parameter}")):
                    value = patterns[pattern]
                    break
        except (re.error, TypeError) as error:
            raise DsaError(f"{patterns_key} in {self.folder / CONFIG} is not a table of patterns: {error}") from None
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < float("inf"):
            raise DsaError(f"{self.folder / CONFIG} needs a number as {key}, got {value!r}")
        return value

    def _product(self, module: str, parameter: str, factors: Mapping[str, Tensor]) -> Stored | None:
        """What the factors add to this parameter of the module. None if they do not have its rank."""
        rank = self._setting("r", "rank_pattern", module, parameter)
        a, b = factors["A"], factors["B"]
        count = len(a) // rank if isinstance(rank, int) and rank and a.ndim == b.ndim == 2 else 0
        if not count or not len(a) == b.shape[1] == count * rank or (count > 1 and parameter == "weight"):
            return None
        scale = self._setting("lora_alpha", "alpha_pattern", module, parameter)
        scale /= rank**0.5 if self.config.get("use_rslora") else rank
        if parameter != "weight":  # A lists one expert's ranks after another, and B one rank's experts after another
            a, b = a.unflatten(0, (count, rank)), b.unflatten(1, (rank, count)).permute(2, 0, 1)
        return Stored.of(f"{module}.{parameter}", LowRankProduct(b, a, scale))

    def _read(self, files: Files) -> tuple[dict[str, dict[str, Tensor]], list[Stored]]:
        """Each wrapped module's two factors, and the tensors that the adapter replaces whole."""
        factors: dict[str, dict[str, Tensor]] = {}
        whole = []
        for key, tensor in files.tensors(self.folder / TENSORS):
            name = key.removeprefix("base_model.model.")
            if not (factor := _FACTOR.fullmatch(name)):
                whole.append(Stored.of(name.replace(".base_layer", ""), tensor))
                continue
            values = Stored.of(key, tensor).read()
            if values.dtype not in convert.FLOATS or not values.isfinite().all():
                raise DsaError(f"{key} in {self.folder} must hold finite floats")
            if factor[2]:  # an embedding's change is the transpose of a linear layer's
                factors.setdefault(factor[1], {})["B" if factor[3] == "A" else "A"] = values.t()
            else:
                factors.setdefault(factor[1], {})[factor[3]] = values
        return factors, whole

    def _changes(
        self, wrapped: str, factors: Mapping[str, Tensor], names: WeightNames, fits: Callable[[str, Stored], bool]
    ) -> dict[str, Stored]:
        """By the weight's name. The file does not say which of a module's stacks a pair is for, but its shapes do."""
        if len(factors) < 2:
            raise DsaError(f"{self.folder} has only one of lora_A and lora_B for {wrapped}")
        module = wrapped.replace(".base_layer", "")
        stacks = [str(name).rpartition(".")[2] for name in self.config.get("target_parameters") or ()]
        found = []
        for parameter in dict.fromkeys(["weight", *stacks]):
            if (product := self._product(module, parameter, factors)) is None:
                continue
            try:
                changes = {name: part for name, _, part in names.sort_out(product)}
            except DsaError:  # at this stack's rank, the factors would be for another number of experts
                continue
            if all(fits(name, part) for name, part in changes.items()):
                found.append(changes)
        if len(found) != 1:
            shapes = [list(factors[letter].shape) for letter in "AB"]
            how_many = "several of the checkpoint's weights" if found else "none of the checkpoint's weights"
            raise DsaError(f"the factors {shapes} that {self.folder} has for {module} fit {how_many} at its rank")
        return found[0]

    def merged(
        self, tensors: Iterable[Stored], files: Files, names: WeightNames, scheme: Scheme, holds: Callable[[str], bool]
    ) -> Iterator[Stored]:
        """`tensors` with the adapter in them. `holds` is False for the names to pass over."""
        factors, whole = self._read(files)
        sorted_out = [(tensor, list(names.sort_out(tensor))) for tensor in tensors if holds(tensor.name)]
        weights: dict[str, Fields] = {}
        for name, field, part in (each for _, parts in sorted_out for each in parts):
            add(weights.setdefault(name, {}), name, field, part)
        replaced = {name: part for t in whole if holds(t.name) for name, _, part in names.sort_out(t)}
        for name, part in replaced.items():
            if name not in weights:
                raise DsaError(
                    f"{self.folder} has {part.name}, which is no LoRA factor and no weight of the checkpoint"
                )
            weights[name] = {DATA: part}

        def stored_as(name: str, shape: Sequence[int]) -> tuple[WeightEntry, Fields, str]:
            entry = WeightEntry(name, Weight(torch.empty(shape, device="meta")))
            return (
                entry,
                weights[name],
                convert.format_of(entry, weights[name], scheme.candidates(name.rpartition(".")[0])),
            )

        def fits(name: str, change: Stored) -> bool:
            _check_is_untied(name, names)
            try:
                return DATA in weights.get(name, {}) and len(change.shape) == 2 and bool(stored_as(name, change.shape))
            except DsaError:
                return False

        changes: dict[str, Stored] = {}
        for wrapped, pair in factors.items():
            changes |= self._changes(wrapped, pair, names, fits) if holds(f"{wrapped}.weight") else {}
        for name in (*changes, *replaced):
            _check_is_untied(name, names)
            _check_is_unquantized(name, names)
        for tensor, parts in sorted_out:
            is_changed = [name in changes or name in replaced for name, *_ in parts]
            if not any(is_changed):
                yield tensor
            elif not all(is_changed):
                raise DsaError(
                    f"{self.folder} changes only some of the experts that are stored together as {tensor.name}"
                )
        for name, part in replaced.items():
            if name not in changes:
                yield part._replace(name=name)
        for name, change in changes.items():
            yield Stored.of(name, Merged(*stored_as(name, change.shape), change))


def _check_is_untied(name: str, names: WeightNames) -> None:
    if (found := names.locate(name)) and found.place.path in names.tied:
        raise DsaError(f"the adapter changes {name}, which the model ties to another weight, so it cannot be merged")


def _check_is_unquantized(name: str, names: WeightNames) -> None:
    if (found := names.locate(name)) and (
        held := base_of(format_of(found.place.module, found.place.attribute))
    ) != PLAIN:
        raise DsaError(
            f"the model holds {name} as {held}, which would round the adapter's change away. "
            "Load the model with an adapter for the same modules, so that it holds them unquantized"
        )
