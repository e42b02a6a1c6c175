"""A model's discrete choices, such as each token's experts: record them, or make the model follow given ones.

A module holds an `ExpertPicks` or an `IndexPicks` as an attribute, and passes its choice through it once a step.
"""

import contextlib
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.errors import DsaError
from ..ops.batch import Batch
from .caches import is_drafters

KINDS = ("experts", "index")
FREE = -2  # in given picks: the model chooses for this token by itself
OTHER_BATCH = "the picks to replay are for another batch than this step's: give replay_picks the step's batch"
RequestPicks = dict[str, Tensor]  # for each choice's name, [the request's tokens, k]


class Picks:
    """One place where a model picks `k` things for each token. Unless it records or follows, it does nothing.

    Recorded picks are one more result of a compiled block, and given picks one more input. So neither needs a buffer,
    and neither changes the graph from step to step.
    """

    kind: str
    dtype: torch.dtype

    def __init__(self, k: int) -> None:
        self.k = k
        self.is_recording = False
        self.made: Tensor | None = None  # the model's own choice in the latest step that was recorded
        self.given: Tensor | None = None  # for the tokens of the coming step
        self.has_free_tokens = False

    def __call__(self, picks: Tensor) -> Tensor:
        """The picks [tokens, k] to go on with."""
        if self.is_recording:
            self.made = picks
        if self.given is None:
            return picks
        if self.given.shape != picks.shape:
            raise DsaError(OTHER_BATCH)
        given = self.given.to(picks.dtype)
        return torch.where(given == FREE, picks, given) if self.has_free_tokens else given

    def bounds(self, positions: Tensor) -> tuple[int, Tensor]:
        """The lowest valid pick, and the highest for a token at each position."""
        raise NotImplementedError

    def fault(self, picks: Tensor) -> str | None:
        """What is wrong with a request's picks [tokens, k], which start at position 0."""
        lowest, highest = self.bounds(torch.arange(len(picks), device=picks.device))
        outside = (picks < lowest) | (picks > highest[:, None])
        if outside.any():
            token, column = outside.nonzero()[0].tolist()
            return f"token {token} picks {int(picks[token, column])}, outside {lowest} to {int(highest[token])}"
        ordered = picks.sort().values
        repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        if repeated.any():
            token, column = repeated.nonzero()[0].tolist()
            return f"token {token} picks {int(ordered[token, column])} twice"
        return None


class ExpertPicks(Picks):
    """A router's choice of `k` among `experts`."""

    kind, dtype = "experts", torch.int64

    def __init__(self, k: int, experts: int) -> None:
        super().__init__(k)
        self.experts = experts

    def bounds(self, positions: Tensor) -> tuple[int, Tensor]:
        return 0, torch.full_like(positions, self.experts - 1)


class IndexPicks(Picks):
    """An indexer's choice of up to `k` rows of a token's context, with -1 for none. A row holds `ratio` tokens."""

    kind, dtype = "index", torch.int32

    def __init__(self, k: int, ratio: int = 1) -> None:
        super().__init__(k)
        self.ratio = ratio

    def bounds(self, positions: Tensor) -> tuple[int, Tensor]:
        return -1, (positions + 1) // self.ratio - 1


def picks_of(model: nn.Module, kind: str | None = None) -> dict[str, Picks]:
    """A model's choices by name, all or of one kind. The drafter's are left out, since no result depends on them."""
    if kind not in (None, *KINDS):
        raise DsaError(f"unknown kind of picks {kind!r}; known: {', '.join(KINDS)}")
    return {
        f"{path}.{attribute}".removeprefix("."): value
        for path, module in model.named_modules()
        if not is_drafters(path)
        for attribute, value in vars(module).items()
        if isinstance(value, Picks) and kind in (None, value.kind)
    }


def require_picks(model: nn.Module, kind: str | None = None) -> dict[str, Picks]:
    if not (points := picks_of(model, kind)):
        wanted = {None: "ExpertPicks or IndexPicks", "experts": "ExpertPicks", "index": "IndexPicks"}[kind]
        raise DsaError(f"{type(model).__name__} has no picks to record or replay: none of its modules holds {wanted}")
    return points


def layer_of(name: str) -> int:
    """The first number in a choice's name."""
    numbers = [part for part in name.split(".") if part.isdigit()]
    if not numbers:
        raise DsaError(f"{name} is in no numbered layer")
    return int(numbers[0])


@contextlib.contextmanager
def recording(points: Iterable[Picks]) -> Iterator[None]:
    idle = [point for point in points if not point.is_recording]
    for point in idle:
        point.is_recording = True
    try:
        yield
    finally:
        for point in idle:
            point.is_recording, point.made = False, None


@contextlib.contextmanager
def following(given: Mapping[Picks, Tensor], has_free_tokens: bool = False) -> Iterator[None]:
    """Each tensor has a row for each token of the step. Nothing is checked."""
    before = {point: (point.given, point.has_free_tokens) for point in given}
    for point, picks in given.items():
        point.given = picks.to(point.dtype, copy=True, memory_format=torch.contiguous_format)
        point.has_free_tokens = has_free_tokens
        if len(picks) > 1:
            torch._dynamo.maybe_mark_dynamic(point.given, 0)
    try:
        yield
    finally:
        for point, state in before.items():
            point.given, point.has_free_tokens = state


def made_by(name: str, point: Picks) -> Tensor:
    """What the latest step recorded."""
    if point.made is None:
        raise DsaError(f"{name} has recorded nothing: a step must pass its choice through it")
    if point.made.shape[1:] != (point.k,):
        raise DsaError(f"{name} is declared for [tokens, {point.k}], but was given {list(point.made.shape)}")
    return point.made


def _checked_tensor(where: str, point: Picks, given: Any) -> Tensor:
    try:
        picks = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise DsaError(f"{where} must be a tensor of integers, got {reprlib.repr(given)}") from None
    if picks.is_floating_point() or picks.is_complex() or picks.dtype == torch.bool:
        raise DsaError(f"{where} must hold integers, got {picks.dtype}")
    if picks.shape[1:] != (point.k,):
        raise DsaError(f"{where} must have the shape [tokens, {point.k}], got {list(picks.shape)}")
    picks = picks if picks.dtype == torch.int32 else picks.long()
    if fault := point.fault(picks):
        raise DsaError(f"{where}: {fault}")
    return picks.to("cpu", torch.int32)


def checked_picks(model: nn.Module, picks: Any) -> list[RequestPicks]:
    """A caller's picks for each request, as tensors on the CPU. They may name just some of the model's choices."""
    points = require_picks(model)
    if not (isinstance(picks, Sequence) and picks and all(isinstance(each, Mapping) and each for each in picks)):
        raise DsaError(f"picks must be a list with a dict of tensors for each request, got {reprlib.repr(picks)}")
    checked = []
    for number, given in enumerate(picks):
        if unknown := [name for name in given if name not in points]:
            raise DsaError(f"the model has no choice named {unknown[0]!r}; its first is {next(iter(points))!r}")
        if given.keys() != picks[0].keys():
            raise DsaError(f"picks[{number}] and picks[0] differ in {min(given.keys() ^ picks[0].keys())}")
        tensors = {name: _checked_tensor(f"picks[{number}][{name!r}]", points[name], given[name]) for name in picks[0]}
        if len(lengths := sorted({len(tensor) for tensor in tensors.values()})) > 1:
            raise DsaError(f"the tensors of picks[{number}] must have the same number of tokens, got {lengths}")
        checked.append(tensors)
    return checked


def check_given_fit(points: Iterable[Picks], tokens: int) -> None:
    """Before a compiled step, in which Dynamo would bury the same refusal in an error of its own."""
    if any(point.given is not None and len(point.given) != tokens for point in points):
        raise DsaError(OTHER_BATCH)


def tokens_in(picks: RequestPicks) -> int:
    return len(next(iter(picks.values())))


@contextlib.contextmanager
def record_picks(model: nn.Module, kind: str | None = None) -> Iterator[Callable[[], dict[str, Tensor]]]:
    """Inside, steps record their picks. Gives a function that returns the latest step's, each as [tokens, k]."""
    points = require_picks(model, kind)
    with recording(points.values()):
        yield lambda: {name: made_by(name, point) for name, point in points.items()}


@contextlib.contextmanager
def replay_picks(model: nn.Module, picks: Sequence[Mapping[str, Any]], batch: Batch) -> Iterator[None]:
    """Inside, a step on `batch` takes the given path. `picks[r]` is for request r, as `generate` returns it."""
    checked, points = checked_picks(model, picks), picks_of(model)
    lengths = torch.tensor([tokens_in(each) for each in checked])
    is_padding = batch.slots.cpu() < 0
    requests, positions = (t.cpu().long().masked_fill(is_padding, 0) for t in (batch.requests, batch.positions))
    if (unknown := (requests < 0) | (requests >= len(checked))).any():
        raise DsaError(f"the batch has request {int(requests[unknown][0])}, but there are picks for {len(checked)}")
    if (beyond := (positions < 0) | (positions >= lengths[requests])).any():
        request, position = int(requests[beyond][0]), int(positions[beyond][0])
        raise DsaError(f"picks[{request}] has {int(lengths[request])} tokens, but the batch has position {position}")
    rows = (lengths.cumsum(0) - lengths)[requests] + positions
    device = batch.positions.device
    with following({points[name]: torch.cat([each[name] for each in checked])[rows].to(device) for name in checked[0]}):
        yield
