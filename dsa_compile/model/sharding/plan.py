"""Read `tp_plan`: a dict from names to the words that say how each is shared out. docs/ranks.md lists the words.

Any module may have one, with names relative to itself, where "" is the module and `*` stands for one name. Of two
plans that name the same thing, the outer one wins.
"""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from ...formats.errors import DsaError
from ..parameters import weight_names

SUMS = ("experts", "mlp", "all_reduce", "manual")  # these answer for the sum over ranks of all that is inside them
WORDS = ("colwise", "packed_colwise", "rowwise", "embedding_rowwise", "colwise_gather_output", *SUMS, "whole")
# transformers' other words, which differ from ours only in training.
SYNONYMS = {"moe_tp_experts": "experts", "replicated_with_grad_allreduce": "whole", "mla_kv_a_proj": "whole"}


class Step(NamedTuple):
    """One thing that a plan names: a module, or the attribute of one."""

    path: str
    module: nn.Module
    attribute: str | None
    word: str
    parts: int = 1  # of `packed_colwise`

    @property
    def where(self) -> str:
        return self.path or type(self.module).__name__


Plan = dict[str, Step]  # by path


def joined_path(*names: str) -> str:
    return ".".join(filter(None, names))


def parents(path: str) -> list[str]:
    """The paths of the modules around this one, from the model inwards."""
    return ["", *itertools.accumulate(path.split(".")[:-1], joined_path)] if path else []


def _named(module: nn.Module, names: list[str], path: str) -> Iterator[tuple[str, nn.Module, str | None] | None]:
    """What a key names. An attribute that is None gives None: the plan knows of it, and this model has none."""
    if not names:
        yield path, module, None
        return
    weights = dict.fromkeys(weight_names(module), True)  # a quantized one is no parameter
    own = {**vars(module), **module._parameters, **module._buffers, **weights, **module._modules}
    if names[0] == "*":
        own = {**module._modules, **(weights if len(names) == 1 else {})}
    for name in fnmatch.filter(own, names[0]):
        if own[name] is None:
            yield None
        elif isinstance(own[name], nn.Module):
            yield from _named(own[name], names[1:], joined_path(path, name))
        elif len(names) == 1:
            yield joined_path(path, name), module, name


def _parsed(word: Any, key: str) -> tuple[str, int]:
    if packed := re.fullmatch(r"packed_colwise(?::([1-9]\d?))?", str(word)):
        return "colwise", int(packed[1] or 2)
    if SYNONYMS.get(str(word), word) not in WORDS:
        raise DsaError(f"tp_plan has the unknown word {word!r} for {key!r}; known: {', '.join(WORDS)}")
    return SYNONYMS.get(word, word), 1


def _own_steps(module: Any, path: str, may_name_nothing: bool) -> Iterator[Step]:
    owner = type(module).__name__
    if not isinstance(module.tp_plan, Mapping) or not all(isinstance(key, str) for key in module.tp_plan):
        raise DsaError(f"the tp_plan of {owner} must be a dict from names to words, got {module.tp_plan!r}")
    for key, word in module.tp_plan.items():
        style = _parsed(word, key)
        found = list(_named(module, key.split(".") if key else [], path))
        if not found and not may_name_nothing:
            raise DsaError(f"the tp_plan of {owner} has {key!r}, which names nothing in it")
        yield from (Step(*target, *style) for target in found if target)


def read_plan(model: nn.Module) -> Plan:
    """The steps of all the plans in a model, the outer ones first. A module that is used twice has one."""
    plan: Plan = {}
    seen: set[tuple[nn.Module, str | None]] = set()
    lacks_layers = bool(getattr(model, "dropped_layers", None))
    for path, module in model.named_modules():
        if getattr(module, "tp_plan", None) is None or word_around(plan, joined_path(path, "tp_plan"), "whole"):
            continue
        for step in _own_steps(module, path, may_name_nothing=lacks_layers):
            if (step.module, step.attribute) not in seen:
                seen.add((step.module, step.attribute))
                plan[step.path] = step
    return plan


def word_around(plan: Plan, path: str, *words: str) -> Step | None:
    """The outermost module around `path` that has one of these words."""
    return next((plan[parent] for parent in parents(path) if parent in plan and plan[parent].word in words), None)
