"""How far the compiled model is from the plain one, beside how far rounding alone takes the plain one."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...model.picks import Picks

MARGIN = 2.5  # a limit is this many times what rounding explains
WORST_MARGIN = 4.0  # for the worst token, which varies more
FLOOR = 1e-4  # of relative errors: long float32 sums differ by their order
SPARE_NATS = 3.0  # over the whole text: what a few near ties may cost, if they fall the other way
Groups = Mapping[str, slice]  # the tokens that each size of step ran


class Measure(NamedTuple):
    quantity: str
    steps: str  # the size of step whose tokens it covers, or "all"
    value: float
    explained: float
    limit: float

    @property
    def ok(self) -> bool:
        return math.isfinite(self.value) and self.value <= self.limit

    @property
    def share_of_limit(self) -> float:
        return self.value / self.limit if math.isfinite(self.value) and self.limit > 0 else math.inf

    def __str__(self) -> str:
        steps = "" if self.steps == "all" else f" in {self.steps} steps"
        return (
            f"{self.quantity}{steps}: {self.value:.3g}, where rounding explains {self.explained:.3g} "
            f"and the limit is {self.limit:.3g}"
        )


def worst(measures: Iterable[Measure]) -> list[Measure]:
    """For each quantity and size of step, the measure that comes closest to its limit."""
    found: dict[tuple[str, str], Measure] = {}
    for measure in measures:
        key = measure.quantity, measure.steps
        found[key] = max(found.get(key, measure), measure, key=lambda each: each.share_of_limit)
    return list(found.values())


class Gap(NamedTuple):
    """For each token: the relative length of the difference, and its part along the wanted row, which is signed."""

    errors: Tensor
    slopes: Tensor

    @staticmethod
    def between(got: Tensor, want: Tensor) -> "Gap":
        got, want = (t.reshape(len(t), -1).float() for t in (got, want))
        difference, sizes = got - want, want.norm(dim=1)
        sizes = sizes.clamp_min(0.1 * float(sizes.median()) + 1e-15)  # a row that cancels is judged by the others
        errors, slopes = difference.norm(dim=1) / sizes, (difference * want).sum(1) / sizes.square()
        return Gap(*(t.nan_to_num(torch.inf, torch.inf, torch.inf).cpu() for t in (errors, slopes)))


def result_measures(got: Gap, rounded: Gap, groups: Groups, least: float, has_outliers: bool) -> Iterator[Measure]:
    """`least` is the result's own rounding. With `has_outliers`, some tokens may have made other choices."""

    def typical(values: Tensor) -> float:
        return float(values.median() if has_outliers else values.mean())

    for steps, tokens in groups.items():
        explained = math.hypot(max(typical(rounded.errors[tokens]), typical(rounded.errors)), least)
        yield Measure("error", steps, typical(got.errors[tokens]), explained, MARGIN * explained + FLOOR)
        # Noise averages out of the slope, so it shows a wrong scale that is smaller than the error's limit.
        slope = abs(typical(rounded.slopes[tokens]))
        chance = explained * (0.3 + 2 / math.sqrt(len(got.errors[tokens])))
        yield Measure("scale", steps, abs(typical(got.slopes[tokens])), slope, MARGIN * slope + chance + FLOOR)
    if not has_outliers:
        explained = math.hypot(float(rounded.errors.max()), least)
        yield Measure("worst token", "all", float(got.errors.max()), explained, WORST_MARGIN * explained + FLOOR)


def _absent_from(picks: Tensor, others: Tensor) -> Tensor:
    ordered = others.sort().values
    places = torch.searchsorted(ordered, picks.contiguous()).clamp_max(picks.shape[1] - 1)
    return ((ordered.gather(1, places) != picks) & (picks >= 0)).sum(1)


def changed_picks(got: Tensor, want: Tensor) -> Tensor:
    """For each token, how many picks differ. Their order does not count."""
    got, want = got.long(), want.long()
    return torch.maximum(_absent_from(got, want), _absent_from(want, got)).cpu()


def contested_picks(point: Picks, tokens: int) -> Tensor:
    """For each token: k, or 0 if it has no more than k things to choose from."""
    _, highest = point.bounds(torch.arange(tokens))
    return (highest >= point.k) * point.k


def _with_chance(count: float) -> float:
    """Near ties are rare events, so another run may well have so many where this one had `count`."""
    return count + 2 * math.sqrt(count) + 3


def picks_measures(point: Picks, changed: Tensor, rounded: Tensor, groups: Groups) -> Iterator[Measure]:
    """The share of picks that differ from the plain model's."""
    contested = contested_picks(point, len(changed))
    explained_count, total = int(rounded.sum()), max(1, int(contested.sum()))
    for steps, tokens in groups.items():
        count = max(1, int(contested[tokens].sum()))
        share = int(rounded[tokens].sum()) / count
        explained = max(share, explained_count / total)
        limit = _with_chance(MARGIN * max(share, _with_chance(explained_count) / total) * count) / count
        yield Measure(f"changed {point.kind} picks", steps, int(changed[tokens].sum()) / count, explained, limit)


class Predictions(NamedTuple):
    """For each token but the last: the next token's log-probability, and the KL divergence from the plain model."""

    logprobs: Tensor
    divergences: Tensor

    @staticmethod
    def of(logits: Tensor, plain_logits: Tensor, following: Tensor) -> "Predictions":
        own, plain = logits.float().log_softmax(-1), plain_logits.float().log_softmax(-1)
        divergences = (plain.exp() * (plain - own)).where(plain != -torch.inf, 0).sum(1).clamp_min(0)
        return Predictions(own.gather(1, following[:, None])[:, 0].double().cpu(), divergences.double().cpu())

    @staticmethod
    def joined(parts: Sequence["Predictions"]) -> "Predictions":
        return Predictions(*map(torch.cat, zip(*parts)))

    @property
    def perplexity(self) -> float:
        return float((-self.logprobs.mean()).exp())


def prediction_measures(plain: Predictions, compiled: Predictions, rounded: Predictions) -> list[Measure]:
    """A divergence grows as the square of an error. The means allow for a few tokens that took another path."""
    spare, found = SPARE_NATS / len(plain.logprobs) + FLOOR, []
    for quantity, average, floor in (
        ("KL divergence", torch.mean, spare),
        ("median KL divergence", torch.median, FLOOR),
    ):
        value, explained = (float(average(each.divergences)) for each in (compiled, rounded))
        found.append(Measure(quantity, "all", value, explained, MARGIN**2 * explained + floor))
    gaps = rounded.logprobs - plain.logprobs
    explained = abs(float(gaps.mean())) + 2 * float(gaps.std()) / math.sqrt(len(gaps))
    value = abs(float((compiled.logprobs - plain.logprobs).mean()))
    return [*found, Measure("gap in log perplexity", "all", value, explained, MARGIN * explained + spare)]
