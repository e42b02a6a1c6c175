"""Run one block over the whole text in several ways, and compare the results."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ...model.picks import Picks, following, made_by, picks_of, recording
from ...ops.storage import PagedCache
from ..runner import Runner
from . import measures
from .measures import Gap, Measure
from .pausing import Pause
from .report import Agreement, BlockResult
from .rounding import Rounding
from .steps import CheckedSteps, is_batch, runs_of

PLAIN_BYTES = {"cpu": 256 << 20, "cuda": 2 << 30}  # of values that the plain code may make in one step


class Outcome(NamedTuple):
    result: Any
    picks: dict[str, Tensor]  # the block's own, also where it followed others


class _Allocations(TorchFunctionMode):
    """Adds up the sizes of the tensors that are made inside."""

    total = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.total += result.nbytes if isinstance(result, Tensor) and result._base is None else 0
        return result


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].ndim else parts[0]


def _floats(result: Any, tokens: int) -> list[Tensor]:
    tensors = (x for x in tree_leaves(result) if isinstance(x, Tensor))
    return [x for x in tensors if x.is_floating_point() and x.shape[:1] == (tokens,) and x.numel()]


def with_own_caches(call: Pause) -> Pause:
    """The same call on copies of its caches, as they are now."""
    args, kwargs = tree_map(
        lambda x: x.on(x.data.clone()) if isinstance(x, PagedCache) else x, call.arguments, is_leaf=is_batch
    )
    return call._replace(args=args, kwargs=kwargs)


class BlockComparer:
    def __init__(self, plain: nn.Module, runner: Runner, steps: CheckedSteps, rounding: Rounding) -> None:
        self.plain, self.runner, self.steps, self.rounding = plain, runner, steps, rounding
        self.plain_points, self.compiled_points = picks_of(plain), picks_of(runner.model)
        self.blocks_with_unmarked_choices: list[str] = []

    def _run(
        self,
        function: Callable[..., Any],
        call: Pause,
        steps: Sequence[slice],
        points: Mapping[str, Picks],
        given: Mapping[str, Tensor],
    ) -> Outcome:
        points = {name: point for name, point in points.items() if name.startswith(call.path)}
        outcomes = []
        for step in steps:
            args, kwargs = self.steps.cut(call.arguments, step)
            with recording(points.values()), following({points[name]: picks[step] for name, picks in given.items()}):
                result = function(*args, **kwargs)
                picks = {name: made_by(name, point) for name, point in points.items() if point.made is not None}
            outcomes.append(Outcome(result, picks))
        return tree_map(_joined, *outcomes)

    def plain_method(self, call: Pause) -> Callable[..., Any]:
        return getattr(self.plain.get_submodule(call.path), call.method)

    def plain_steps(self, call: Pause) -> list[slice]:
        """The plain code gathers keys and experts for each token, so it takes only as many tokens as fit."""
        totals = []
        for count in (2, 3):
            args, kwargs = self.steps.cut(with_own_caches(call).arguments, slice(0, count))
            with _Allocations() as allocations:
                self.plain_method(call)(*args, **kwargs)
            totals.append(allocations.total)
        size = PLAIN_BYTES[self.steps.device.type] // max(1, totals[1] - totals[0])
        return runs_of(slice(0, self.steps.count), max(1, size))

    def run_plain(
        self, call: Pause, steps: Sequence[slice], given: Mapping[str, Tensor] | None = None, rounded: bool = False
    ) -> Outcome:
        with self.rounding if rounded else contextlib.nullcontext():
            return self._run(self.plain_method(call), call, steps, self.plain_points, given or {})

    def run_compiled(self, call: Pause) -> Outcome:
        with self.runner._compiling():
            method = getattr(self.runner.model.get_submodule(call.path), call.method)
            return self._run(method, call, self.steps.deployed, self.compiled_points, {})

    def _picks_measures(self, want: Outcome, got: Outcome, rounded: Outcome) -> tuple[list[Measure], list[Agreement]]:
        found, agreements = list[Measure](), []
        for name, picks in want.picks.items():
            point = self.plain_points[name]
            changed, explained = (measures.changed_picks(other.picks[name], picks) for other in (got, rounded))
            found += measures.picks_measures(point, changed, explained, self.steps.groups)
            if point.fault(got.picks[name]) and not point.fault(picks):
                found.append(Measure(f"invalid {point.kind} picks", "all", math.inf, 0, 0))
            contested = max(1, int(measures.contested_picks(point, len(picks)).sum()))
            shares = (max(0.0, 1 - int(count.sum()) / contested) for count in (changed, explained))
            agreements.append(Agreement(name, point.kind, *shares))
        return found, agreements

    def _gaps(self, got: Outcome, want: Outcome) -> list[Gap]:
        pairs = zip(*(_floats(outcome.result, self.steps.count) for outcome in (got, want)), strict=True)
        return [Gap.between(*pair) for pair in pairs]

    def _result_measures(self, gaps: list[Gap], rounded: list[Gap], has_outliers: bool) -> Iterator[Measure]:
        for gap, explained in zip(gaps, rounded):
            yield from measures.result_measures(gap, explained, self.steps.groups, self.rounding.least, has_outliers)

    def _drift(self, got: Outcome, want: Outcome) -> float:
        return max((float(gap.errors.mean()) for gap in self._gaps(got, want)), default=0.0)

    def compare(self, calls: Sequence[Pause]) -> tuple[BlockResult, list[Any]]:
        """Takes the block's call in the plain, the compiled and the rounded run. Also gives each call's result.

        For the block's own error, every form of it gets the plain run's input. One changed expert changes a token's
        result wholly, so results are compared on equal picks, and the picks are judged apart.
        """
        call, compiled_call, rounded_call = calls
        steps, before = self.plain_steps(call), with_own_caches(call)
        want = self.run_plain(call, steps)
        got = self.run_compiled(with_own_caches(before))
        choices = self.rounding.choices
        rounded = self.run_plain(with_own_caches(before), steps, want.picks, rounded=True)
        has_unmarked_choices = self.rounding.choices > choices and not want.picks
        self.blocks_with_unmarked_choices += [call.name] * has_unmarked_choices

        valid = {name: picks for name, picks in got.picks.items() if not self.plain_points[name].fault(picks)}
        is_same_path = not any(measures.changed_picks(picks, want.picks[name]).any() for name, picks in valid.items())
        want_on_its_path = want if is_same_path else self.run_plain(before, steps, valid)
        found, agreements = self._picks_measures(want, got, rounded)
        gaps = self._gaps(got, want_on_its_path), self._gaps(rounded, want)
        found += self._result_measures(*gaps, has_unmarked_choices)

        onward = want, self.run_compiled(compiled_call), self.run_plain(rounded_call, steps, rounded=True)
        drifts = (self._drift(outcome, want) for outcome in onward[1:])
        result = BlockResult(call.name, call.path or call.name, measures.worst(found), agreements, *drifts)
        return result, [outcome.result for outcome in onward]
