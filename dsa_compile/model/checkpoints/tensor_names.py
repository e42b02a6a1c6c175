"""Match a checkpoint's tensors to a model's weights, by name.

A weight has the name of its parameter, unless the model has one of these attributes:

- `checkpoint_names`: regular expressions with their replacements, from the model's names to the checkpoint's.
- `checkpoint_aliases`: the same, from other spellings that files may have to the checkpoint's usual names.
- `ignored_weights`: regular expressions for tensors that the model has no use for.
- `unexpected_weights`: the same for tensors that it can do without, but whose presence deserves a warning.

A quantized matrix comes as up to three tensors:

| exporter | values | scales | tensor scale |
|---|---|---|---|
| DeepSeek, transformers | `weight` | `weight_scale_inv` | |
| Quark, ModelOpt | `weight` | `weight_scale` | `weight_scale_2` |
| compressed-tensors | `weight`, or `weight_packed` in FP4 | `weight_scale` | `weight_global_scale`, which divides |
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from ...formats.arrangements import DATA, SCALE, TENSOR_SCALE
from ...formats.errors import DsaError
from ..layers.feed_forward import ExpertShare
from ..parameters import data_name, is_stack, projections_of, weight_names
from .entries import Place, StoredProjection, WeightEntry
from .tensor_parts import Stored

FIELDS = {"_packed": DATA, "_scale_inv": SCALE, "_scale_2": TENSOR_SCALE, "_global_scale": TENSOR_SCALE}
FIELDS |= {"_scale": SCALE}  # last, since another suffix ends with it
HEAD = "lm_head.weight"  # which `tie_word_embeddings` makes a name of the embedding
_NUMBER = re.compile(r"0|[1-9]\d*")
_UNNEEDED = re.compile(
    r"[._](input|output|activation|[kvq]|kv|prob_output)(_global)?_(scale|zero_point)(_2)?$"  # but see calibration.py
    r"|\.(q|[kv]_cache)\.scale$"
    r"|\.weight_(zero_point(_2)?|shape)$"  # asymmetric schemes are refused by their config
    r"|\.(inv_freq|cos_cached|sin_cached)$"
)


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


def _pattern(text: str, attribute: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, TypeError) as error:
        raise DsaError(f"{attribute} has {text!r}, which is no regular expression: {error}") from None


def _patterns(model: nn.Module, attribute: str) -> list[re.Pattern[str]]:
    texts = getattr(model, attribute, ())
    return [_pattern(text, attribute) for text in ([texts] if isinstance(texts, str) else texts)]


def _renaming(model: nn.Module, attribute: str) -> Callable[[str], str]:
    table = getattr(model, attribute, {})
    if not isinstance(table, Mapping):
        raise DsaError(f"{attribute} must be a dict from regular expressions to their replacements, got {table!r}")
    rules = [(_pattern(text, attribute), replacement) for text, replacement in table.items()]

    def renamed(name: str) -> str:
        for pattern, replacement in rules:
            try:
                name = pattern.sub(replacement, name)
            except (re.error, TypeError, IndexError) as error:
                raise DsaError(f"{attribute} cannot replace {pattern.pattern!r} by {replacement!r}: {error}") from None
        return name

    return renamed


class Located(NamedTuple):
    """The weight that a name stands for."""

    place: Place
    name: str  # of its entry, which differs if the weight is tied
    partner: str | None = None  # the entry of the same expert in the other half of the stack


class WeightNames:
    """The names of one model's weights. It holds no view of a parameter, and lists no experts, so it is cheap."""

    def __init__(self, model: nn.Module) -> None:
        self.in_checkpoint = _renaming(model, "checkpoint_names")
        self._usual = _renaming(model, "checkpoint_aliases")
        self._ignored = [_UNNEEDED, *_patterns(model, "ignored_weights")]
        self._unexpected = _patterns(model, "unexpected_weights")
        self.places: list[Place] = []  # each parameter and buffer once
        self.tied: set[str] = set()  # the paths of those that have several names
        self._tensors: dict[str, Located] = {}
        self._stacks: dict[str, tuple[Place, tuple[StoredProjection, ...]]] = {}  # also by the name of each half
        self._experts: dict[tuple[str, str], tuple[Place, int]] = {}  # by what stands around the expert's number
        self._first: dict[int, Place] = {}
        self._add_module(model, "", self.places)
        self._dropped: list[Place] = []
        for path, layer in getattr(model, "dropped_layers", {}).items():
            self._add_module(layer, path, self._dropped)
        self._dropped_paths = {place.path for place in self._dropped}
        self._tie_head(model)

    def _add_module(self, root: nn.Module, root_path: str, places: list[Place]) -> None:
        for path, module in root.named_modules(prefix=root_path, remove_duplicate=False):
            prefix = f"{path}." if path else ""
            for attribute in weight_names(module):
                place = self._place(module, prefix, attribute)
                first = self._first.setdefault(id(getattr(module, data_name(module, attribute))), place)
                if first is place:
                    places.append(place)
                else:
                    self.tied.add(first.path)
                self._add_names(place, prefix, first)

    def _place(self, module: nn.Module, prefix: str, attribute: str) -> Place:
        names = projections_of(attribute) if is_stack(module, attribute) else ()
        projections = tuple(self._projection(module, prefix, name) for name in names)
        path = prefix + data_name(module, attribute)
        return Place(module, attribute, path, self.in_checkpoint(prefix + attribute), projections)

    def _projection(self, module: nn.Module, prefix: str, name: str) -> StoredProjection:
        """The renaming may move an expert's number anywhere, so two experts' names are compared to find it."""
        first, second = (self.in_checkpoint(f"{prefix}{expert}.{name}.weight") for expert in (0, 1))
        at = next((i for i, (a, b) in enumerate(zip(first, second)) if a != b), None)
        if at is None:
            raise DsaError(f"checkpoint_names gives every expert of {prefix}{name} the name {first}")
        shared = None
        if isinstance(module, ExpertShare) and module.holds_shared:
            shared = self.in_checkpoint(f"{prefix.removesuffix('experts.')}shared_experts.{name}.weight")
        return StoredProjection(first[:at], first[at + 1 :], shared)

    def _add_names(self, named: Place, prefix: str, place: Place) -> None:
        """`named` is `place`, or is tied to it."""
        if taken := self._tensors.get(named.name) or self._stacks.get(named.name):
            raise DsaError(f"checkpoint_names gives both {taken[0].path} and {named.path} the name {named.name}")
        if not named.projections:
            self._tensors[named.name] = Located(place, place.name)
            return
        self._stacks[named.name] = place, named.projections
        shared = [projection.shared for projection in named.projections]
        for part, (name, projection) in enumerate(zip(projections_of(named.attribute), named.projections)):
            self._stacks.setdefault(self.in_checkpoint(prefix + name), (place, (projection,)))
            self._experts[projection.before_number, projection.after_number] = place, part
            if projection.shared:
                partner = shared[1 - part] if len(shared) > 1 else None
                self._tensors[projection.shared] = Located(place, projection.shared, partner)

    def _tie_head(self, model: nn.Module) -> None:
        head, config = self.in_checkpoint(HEAD), getattr(model, "config", None)
        if not getattr(config, "tie_word_embeddings", False) or head in self._tensors:
            return
        if embedding := next((place for place in self.places if isinstance(place.module, nn.Embedding)), None):
            self._tensors[head] = Located(embedding, embedding.name)
            self.tied.add(embedding.path)

    def _locate(self, name: str) -> Located | None:
        if found := self._tensors.get(name):
            return found
        for number in reversed(list(_NUMBER.finditer(name))):
            if stack := self._experts.get((name[: number.start()], name[number.end() :])):
                (place, part), expert = stack, int(number[0][:20])
                if expert >= place.expert_count:
                    return None
                names = [projection.name(expert) for projection in place.projections]
                return Located(place, names[part], names[1 - part] if len(names) > 1 else None)
        return None

    def locate(self, name: str) -> Located | None:
        """For a name that `sort_out` gave. Another rank's expert is found too."""
        found = self._locate(name)
        return None if found is None or found.place.path in self._dropped_paths else found

    def is_spare(self, name: str) -> bool:
        """Whether checkpoints may well hold this weight, which `locate` does not find."""
        spellings = name, self.in_checkpoint(name)
        return bool(self._locate(name)) or any(rule.search(text) for rule in self._ignored for text in spellings)

    def is_skipped_with_a_warning(self, name: str) -> bool:
        return any(rule.search(name) for rule in self._unexpected)

    def _without_suffix(self, name: str) -> tuple[str, int]:
        """The weight or the stack that a tensor belongs to, and which field of it that is."""
        if name in self._tensors or name in self._stacks:
            return name, DATA
        suffix = next((suffix for suffix in FIELDS if name.endswith(suffix)), "")
        base, field = name.removesuffix(suffix), FIELDS.get(suffix, DATA)
        if base.endswith((".weight", "_weight")) and (stack := base[: -len(".weight")]) in self._stacks:
            return stack, field
        is_weight = base.endswith(".weight") or base in self._tensors or base in self._stacks or self._locate(base)
        return (base, field) if is_weight else (name, DATA)

    def _resolved(self, given: str) -> tuple[str, int]:
        """The checkpoint's names come first. The model's own serve too, so that its `state_dict` loads."""
        usual = self._usual(given)
        name, field = self._without_suffix(usual)
        if (renamed := self.in_checkpoint(usual)) == usual or name in self._stacks or self._locate(name):
            return name, field
        other, other_field = self._without_suffix(renamed)
        return (other, other_field) if other in self._stacks or self._locate(other) else (name, field)

    def stack_of(self, module: str) -> Place | None:
        """The stack that holds what a checkpoint has as this module: a projection of one expert, or of all."""
        name, _ = self._resolved(f"{module}.weight")
        found = self._stacks.get(name) or self._locate(name)
        return found[0] if found and found[0].projections and found[0].path not in self._dropped_paths else None

    def sort_out(self, tensor: Stored) -> Iterator[tuple[str, int, Stored]]:
        """Each weight that a tensor holds something of: its name, which field that is, and the part."""
        (name, field), shape = self._resolved(tensor.name), tensor.shape
        if name not in self._stacks:
            if field == SCALE and len(shape) == 4 and shape[1::2] == [1, 1]:  # ModelOpt's FP8 block scales
                tensor = tensor.part(3, 0).part(1, 0)
            yield name, field, tensor
            return
        place, projections = self._stacks[name]
        count = place.expert_count
        if (field == DATA and len(shape) != 3) or shape[:1] not in ([], [count]):
            raise DsaError(f"{tensor.name} has shape {shape}, but the config implies a stack of {count} experts")
        for expert in range(count):
            own = tensor.part(0, expert) if shape else tensor
            for projection, part in zip(projections, _halves(own, field) if len(projections) > 1 else [own]):
                yield projection.name(expert), field, part


def entries(model: nn.Module) -> Iterator[WeightEntry]:
    """All that a model holds, under a checkpoint's names."""
    for place in WeightNames(model).places:
        yield from place.entries()
