"""What a check found, as text and as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .measures import Measure
from .page import render

VERSION = 1  # of the JSON


class Agreement(NamedTuple):
    """The share of one choice's picks that are the plain model's."""

    name: str
    kind: str
    value: float
    explained: float


class Fault(NamedTuple):
    layer: str
    op: str
    reason: str


@dataclass
class BlockResult:
    """One compiled block, given the plain model's input. `drift` is its error on the compiled model's own input."""

    name: str
    layer: str
    measures: list[Measure]
    picks: list[Agreement]
    drift: float
    explained_drift: float

    @property
    def ok(self) -> bool:
        return all(measure.ok for measure in self.measures)

    @property
    def error(self) -> Measure:
        """In the size of step where it comes closest to its limit."""
        errors = [measure for measure in self.measures if measure.quantity == "error"]
        return max(errors, key=lambda measure: measure.share_of_limit, default=Measure("error", "all", 0, 0, 0))

    @property
    def closest(self) -> Measure:
        """The measure that comes closest to its limit, or goes furthest past it."""
        return max(self.measures, key=lambda measure: measure.share_of_limit, default=self.error)

    @property
    def picks_text(self) -> str:
        return ", ".join(f"{each.kind} {each.value:.2%} ({each.explained:.2%})" for each in self.picks)

    def __str__(self) -> str:
        error = self.error
        line = f"{self.name}: error {error.value:.2e} ({error.explained:.2e}), limit {error.limit:.2e}"
        line += f"; same picks: {self.picks_text}" if self.picks else ""
        return line if self.ok else f"{line}; FAILS on {self.closest}"


def _as_json(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, Measure):
        return _as_json(value._asdict() | {"ok": value.ok})
    if hasattr(value, "_asdict"):
        return _as_json(value._asdict())
    if isinstance(value, BlockResult):
        return _as_json(vars(value) | {"ok": value.ok})
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass
class CheckReport:
    """The result of `check_checkpoint`. `fault` is where the two models first part."""

    checkpoint: str
    target: str
    dtype: str
    kv_cache: str
    tokens: int
    top_k: int
    blocks: list[BlockResult] = field(default_factory=list)
    predictions: list[Measure] = field(default_factory=list)
    perplexity: dict[str, float] = field(default_factory=dict)  # of the plain, compiled and rounded model
    token_divergences: list[float] = field(default_factory=list)  # of the prediction after each token
    fault: Fault | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.fault is None

    @property
    def title(self) -> str:
        top_k = f", past a top-k of {self.top_k}" if self.top_k else ""
        return f"{self.checkpoint} on {self.target} in {self.dtype}, {self.kv_cache} cache: {self.tokens} tokens{top_k}"

    @property
    def verdict(self) -> str:
        if self.fault is None:
            return "PASS: the compiled model differs from the plain one by no more than rounding explains"
        return f"FAIL: the models first part in {self.fault.layer}, at {self.fault.op}: {self.fault.reason}"

    def summary(self) -> list[str]:
        """The lines on the model as a whole."""
        perplexities = ", ".join(f"{name} {value:.4f}" for name, value in self.perplexity.items())
        return [*map(str, self.predictions), f"perplexity: {perplexities}", *(f"note: {note}" for note in self.notes)]

    def __str__(self) -> str:
        legend = "Figures in brackets are what rounding explains."
        return "\n".join([self.title, legend, *map(str, self.blocks), *self.summary(), self.verdict])

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "ok": self.ok} | _as_json(vars(self))

    def to_html(self, words: list[str] | None = None) -> str:
        """`words` are the text's tokens as they are to be shown."""
        return render(self, words or [])
