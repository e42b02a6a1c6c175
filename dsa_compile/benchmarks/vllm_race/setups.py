"""What is raced: a preset at one rank's widths or a given checkpoint, the engines, and the cases."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...model.families.deepseek.config import PRESETS, Config
from .engines import ENGINES

MODELS = ("deepseek-v3.2", "glm-5.2", "deepseek-v3", "hy4", "tiny")
DRAFTS = 3


class RaceCase(NamedTuple):
    kind: str
    requests: int
    tokens: int  # in each prompt; in the longest, for a loaded server

    @property
    def name(self) -> str:
        if self.kind in ("decode", "speculative"):
            return f"{self.kind}-{self.requests}x{self.tokens}"
        return f"{self.kind}-{self.tokens}" if self.kind == "prefill" else self.kind


class Sizes(NamedTuple):
    cases: tuple[RaceCase, ...]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    steps: int  # decode steps in one timing; also the scale of answers' lengths


def _cases(kind: str, *sizes: tuple[int, int]) -> tuple[RaceCase, ...]:
    return tuple(RaceCase(kind, *size) for size in sizes)


# Each decode case finds many of its prompts' beginnings in the prefix cache, left there by the case before.
FULL = Sizes(
    _cases("logprobs", (1, 4096))
    + _cases("prefill", (1, 128), (1, 1024), (1, 3072), (1, 8192), (1, 32768))
    + _cases("loaded", (256, 8192))
    + _cases("decode", (1, 1024), (1, 32768), (8, 8192), (32, 8192), (64, 4096), (128, 2048), (256, 1024))
    + _cases("speculative", (1, 8192), (16, 8192)),
    max_model_len=163840,
    max_num_seqs=256,
    max_num_batched_tokens=8192,
    steps=24,
)
TINY = Sizes(
    _cases("logprobs", (1, 48))
    + _cases("prefill", (1, 70))
    + _cases("loaded", (6, 128))
    + _cases("decode", (1, 70), (3, 70))
    + _cases("speculative", (2, 70)),
    max_model_len=256,
    max_num_seqs=4,
    max_num_batched_tokens=48,
    steps=3,
)


FOLDER_CASES = _cases("logprobs", (1, 1024)) + _cases("prefill", (1, 128), (1, 1024), (1, 3072))
FOLDER_CASES += _cases("decode", (1, 1024), (8, 1024), (64, 1024), (256, 1024))


@dataclass(frozen=True)
class GivenCheckpoint:
    """A user's folder. If it holds only a config, every engine makes up weights."""

    folder: Path

    @property
    def model(self) -> str:
        return self.folder.name

    @property
    def raw_config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise ValueError(f"{self.folder} has no config.json")
        return json.loads((self.folder / "config.json").read_text())

    @property
    def vocab_size(self) -> int:
        return self.raw_config["vocab_size"]

    @property
    def layers(self) -> int:
        return self.raw_config["num_hidden_layers"]

    @property
    def has_weights(self) -> bool:
        return any(self.folder.glob("*.safetensors"))

    @property
    def description(self) -> str:
        return self.model + ("" if self.has_weights else " with dummy weights")

    @property
    def sizes(self) -> Sizes:
        """The cases that fit into the model's context, with their answers."""
        context = min(8192, self.raw_config.get("max_position_embeddings", 8192))
        if context < 2048:
            return TINY._replace(cases=tuple(case for case in TINY.cases if case.kind != "speculative"))
        cases = tuple(case for case in FOLDER_CASES if case.tokens + 256 <= context)
        return FULL._replace(cases=cases, max_model_len=context)


@dataclass(frozen=True)
class Setup:
    """A preset, for which the race writes a checkpoint."""

    model: str
    layers: int
    tp: int

    @property
    def name(self) -> str:
        return f"{self.model}-layers{self.layers}-tp{self.tp}"

    @property
    def description(self) -> str:
        return f"{self.model}, {self.layers} layers, one rank of tp {self.tp}"

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def sizes(self) -> Sizes:
        if PRESETS[self.model].hc_mult:  # the plugin does not run Hy4's drafter
            return FULL._replace(cases=tuple(case for case in FULL.cases if case.kind != "speculative"))
        return TINY if self.model == "tiny" else FULL

    @property
    def config(self) -> Config:
        """One dense layer, then expert layers. Shared indexers follow the pattern of the model's middle."""
        whole = PRESETS[self.model]
        cut = "num_attention_heads", "intermediate_size", "moe_intermediate_size", "vocab_size"
        if self.tp < 1 or whole.moe_intermediate_size % (128 * self.tp):
            raise ValueError(f"--tp {self.tp} does not cut the experts of {self.model} into whole blocks of 128")
        if self.layers < 2:
            raise ValueError(f"--layers must be at least 2, for a dense and an expert layer; got {self.layers}")
        return dataclasses.replace(
            whole,
            **{name: getattr(whole, name) // self.tp for name in cut},
            num_hidden_layers=self.layers,
            first_k_dense_replace=1,
            index_skip_topk_offset=1,
        )


class Job(NamedTuple):
    """One engine's process. Speculative decoding is a setting of the engine, so those cases get another."""

    engine: str
    cases: tuple[RaceCase, ...]
    model_class: str | None = None
    step_tokens: int | None = None  # in place of the sizes' `max_num_batched_tokens`

    @property
    def ours(self) -> bool:
        return ENGINES[self.engine].ours

    @property
    def speculative(self) -> bool:
        return self.cases[0].kind == "speculative"

    @property
    def name(self) -> str:
        return self.engine + "+mtp" * self.speculative


def select(cases: tuple[RaceCase, ...], names: list[str]) -> tuple[RaceCase, ...]:
    """The cases that have one of these names or kinds."""
    known = {word for case in cases for word in (case.name, case.kind)}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown case {unknown[0]!r}; known: {', '.join(sorted(known))}")
    return tuple(case for case in cases if case.name in names or case.kind in names)


def jobs_for(
    engines: list[str], cases: tuple[RaceCase, ...], model_class: str | None = None, step_tokens: int | None = None
) -> list[Job]:
    if unknown := [name for name in engines if name not in ENGINES]:
        raise ValueError(f"unknown engine {unknown[0]!r}; known: {', '.join(ENGINES)}")
    classes = {engine: model_class for engine in engines if ENGINES[engine].model == "class"}
    if bool(classes) != bool(model_class):
        raise ValueError("--model-class and the engines class-auto and class-fp8 need each other")
    groups = (tuple(c for c in cases if (c.kind == "speculative") == drafting) for drafting in (False, True))
    chosen = [engine for engine in ENGINES if engine in engines]
    return [Job(engine, group, classes.get(engine), step_tokens) for group in groups if group for engine in chosen]
