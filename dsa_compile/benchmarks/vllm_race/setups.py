"""What is raced: a preset at one rank's widths or a given checkpoint, the engines, and the cases."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...model.registry import PRESETS
from .engines import ENGINES
from .families import FAMILIES, Family

ANSWER = 256  # no case's answers are longer
GIVEN_CACHE_BYTES = 8 << 30  # for a checkpoint of any architecture


class RaceCase(NamedTuple):
    kind: str
    requests: int
    tokens: int  # in each prompt; in the longest, for a loaded server

    @property
    def name(self) -> str:
        if self.decodes:
            return f"{self.kind}-{self.requests}x{self.tokens}"
        return f"{self.kind}-{self.tokens}" if self.kind == "prefill" else self.kind

    @property
    def decodes(self) -> bool:
        """Whether it times steps in which all its requests decode."""
        return self.kind in ("decode", "speculative")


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
    + _cases("speculative", (1, 8192), (4, 8192), (16, 8192)),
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
    family = Family(engines=("vllm-auto", "dsa-auto"), drafts=0, faults={})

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
        cases = tuple(case for case in FOLDER_CASES if case.tokens + ANSWER <= context)
        return FULL._replace(cases=cases, max_model_len=context)

    def cache_bytes(self, job: "Job") -> int:
        return GIVEN_CACHE_BYTES if self.sizes.max_model_len >= 2048 else 64 << 20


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
    def family(self) -> Family:
        return FAMILIES[self.model]

    @property
    def format(self) -> str:
        return PRESETS[self.model].format

    @property
    def is_tiny(self) -> bool:
        return self.model.startswith("tiny")

    @functools.cached_property
    def config(self) -> Any:
        return self.family.share(PRESETS[self.model].config, self.layers, self.tp)

    @property
    def sizes(self) -> Sizes:
        """In a model with a short context, the long cases take half of it."""
        sizes = TINY if self.is_tiny else FULL
        context = min(sizes.max_model_len, self.config.max_position_embeddings)
        cases = (case for case in sizes.cases if self.family.drafts or case.kind != "speculative")
        cases = (case._replace(tokens=min(case.tokens, context // 2)) for case in cases)
        return sizes._replace(cases=tuple(dict.fromkeys(cases)), max_model_len=context)

    def cache_bytes(self, job: "Job") -> int:
        """Room for the largest case, and for one request of `max_model_len`, as vLLM demands."""
        family, sizes = self.family, self.sizes
        if self.is_tiny:
            return 64 << 20
        step = job.step_tokens or sizes.max_num_batched_tokens
        loads = [(case.requests, case.requests * (case.tokens + ANSWER)) for case in job.cases if case.decodes]
        loads += [(case.requests // 4, 2 * sizes.max_model_len) for case in job.cases if case.kind == "loaded"]
        loads += [(1, sizes.max_model_len)]
        in_flight = 2 * step // ANSWER  # the windows of two steps' tokens take about as much as so many requests
        request_bytes = family.request_bytes * (1 + family.drafts * (job.speculative and family.keeps_states))
        in_a_layer = max(
            (requests + in_flight) * request_bytes + (tokens + 2 * step) * family.token_bytes
            for requests, tokens in loads
        )
        is_halved = ENGINES[job.engine].cache == "fp8" and not family.request_bytes
        return int(in_a_layer * (self.layers + job.speculative) * (0.62 if is_halved else 1))


class Job(NamedTuple):
    """One engine's process. Speculative decoding is a setting of the engine, so those cases get another."""

    engine: str
    cases: tuple[RaceCase, ...]
    model_class: str | None = None
    step_tokens: int | None = None  # in place of the sizes' `max_num_batched_tokens`
    stock_settings: Mapping[str, Any] = {}  # more arguments for a server that runs its own model

    @property
    def ours(self) -> bool:
        return ENGINES[self.engine].ours

    @property
    def speculative(self) -> bool:
        return self.cases[0].kind == "speculative"

    @property
    def name(self) -> str:
        return self.engine + "+mtp" * self.speculative

    @property
    def graph_requests(self) -> list[int] | None:
        """The request counts whose CUDA graphs the cases replay, or None if steps of any size occur."""
        if any(case.kind == "loaded" for case in self.cases):
            return None
        return sorted({case.requests for case in self.cases})


def select(cases: tuple[RaceCase, ...], names: list[str]) -> tuple[RaceCase, ...]:
    """The cases that have one of these names or kinds."""
    known = {word for case in cases for word in (case.name, case.kind)}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown case {unknown[0]!r}; known: {', '.join(sorted(known))}")
    return tuple(case for case in cases if case.name in names or case.kind in names)


def jobs_for(
    engines: Sequence[str], cases: tuple[RaceCase, ...], model_class: str | None = None, **settings: Any
) -> list[Job]:
    if unknown := [name for name in engines if name not in ENGINES]:
        raise ValueError(f"unknown engine {unknown[0]!r}; known: {', '.join(ENGINES)}")
    classes = {engine: model_class for engine in engines if ENGINES[engine].model == "class"}
    if bool(classes) != bool(model_class):
        raise ValueError("--model-class and the engines class-auto and class-fp8 need each other")
    groups = (tuple(c for c in cases if (c.kind == "speculative") == drafting) for drafting in (False, True))
    chosen = [engine for engine in ENGINES if engine in engines]
    return [Job(engine, group, classes.get(engine), **settings) for group in groups if group for engine in chosen]
