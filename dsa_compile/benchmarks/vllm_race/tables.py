"""The results as Markdown."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .engines import ENGINES

Race = dict[str, dict[str, dict[str, Any]]]  # by engine, then by case
# The figures that are compared, with their headings and whether more is better.
FIGURES = {
    "graph_us": ("CUDA graphs, us", False),
    "step_us": ("whole step, us", False),
    "first_token_ms": ("first token, ms", False),
    "tokens_a_second": ("new tokens a second", True),
    "p99_between_tokens_ms": ("p99 between tokens, ms", False),
}
MODEL_KINDS = ("stock", "family", "class")
KINDS = ("prefill", "loaded", "decode", "speculative")


def _table(heading: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows)) if rows else ""


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def _timed_cases(race: Race) -> list[str]:
    """By kind, and then by size."""
    names = {name for results in race.values() for name in results if name.startswith(KINDS)}
    return sorted(names, key=lambda name: (KINDS.index(name.split("-")[0]), *map(int, re.findall(r"\d+", name))))


def _speeds(race: Race, engines: list[str]) -> str:
    """A ratio above 1 is in the plugin's favour, against the server's own model with whichever cache is better for it.

    In a race without that model, a user's class is compared with the plugin's own.
    """
    stock, family, custom = ([e for e in engines if ENGINES[e].model == kind] for kind in MODEL_KINDS)
    theirs, ours = (family, custom) if custom and not stock else (stock, family + custom)
    rows = []
    for (figure, (heading, more_is_better)), case in itertools.product(FIGURES.items(), _timed_cases(race)):
        values = {engine: race[engine].get(case, {}).get(figure) for engine in theirs + ours}
        if any(values.values()):
            best = (max if more_is_better else min)(filter(None, map(values.get, theirs)), default=None)
            ratios = [best and values[e] and (values[e] / best) ** (1 if more_is_better else -1) for e in ours]
            rows.append([case, heading, *map(_number, values.values()), *(f"{r:.2f}x" if r else "" for r in ratios)])
    for case, (figure, heading) in itertools.product(
        _timed_cases(race), [("tokens_a_step", "tokens a request and step")]
    ):
        values = {engine: race[engine].get(case, {}).get(figure) for engine in theirs + ours}
        if case.startswith("speculative") and any(values.values()):
            rows.append([case, heading, *map(_number, values.values()), *[""] * len(ours)])
    return _table(["case", "figure", *theirs, *ours, *(f"ratio, {engine}" for engine in ours)], rows)


def gaps(got: dict[str, Any], want: dict[str, Any]) -> list[float | None]:
    """Mean absolute differences: while the indexer keeps all keys, after that, and while the answers agree."""
    prompt, first = [abs(a - b) for a, b in zip(got["prompt"], want["prompt"], strict=True)], want["index_topk"]
    same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(got["tokens"], want["tokens"])))
    answer = [abs(a - b) for a, b in zip(got["answer"][:same], want["answer"])]
    return [statistics.fmean(part) if part else None for part in (prompt[:first], prompt[first:], answer)]


def _logprobs(race: Race) -> str:
    order = sorted(race, key=lambda engine: (MODEL_KINDS.index(ENGINES[engine].model), engine))
    scored = {engine: found for engine in order if "prompt" in (found := race[engine].get("logprobs", {}))}
    if not scored:
        return ""
    reference, want = next(iter(scored.items()))
    runs = {engine: found for engine, found in scored.items() if engine != reference}
    runs |= {f"{e}, with {name}": run for e, found in scored.items() for name, run in found["faults"].items()}
    rows = [
        [
            name,
            *("" if gap is None else f"{gap:.4f}" for gap in gaps(run, want)),
            f"{sum(a == b for a, b in zip(run['tokens'], want['tokens']))} of {len(want['tokens'])}",
        ]
        for name, run in runs.items()
    ]
    parts = f"prompt, to {want['index_topk']}", "prompt, past it", "answer", "same tokens"
    return _table([f"log-probability gap to {reference}", *parts], rows)


def _kernels(race: Race) -> Iterator[str]:
    for engine, results in race.items():
        for name, found in results.items():
            if rows := found.get("step"):
                layer, totals = rows[slice(*found["layer"])], Counter[str]()
                for kernel, added, _ in rows:
                    totals[kernel] += added
                counts = Counter(kernel for kernel, *_ in rows)
                yield f"### {engine}, {name}\n"
                yield _table(
                    [f"one layer, {sum(row[1] for row in layer):.0f} us", "us after the one before", "own span, us"],
                    [[f"`{kernel}`", str(added), str(span)] for kernel, added, span in layer],
                )
                yield _table(
                    [f"whole step, {totals.total():.0f} us in {len(rows)} launches", "launches", "us"],
                    [[f"`{kernel}`", str(counts[kernel]), f"{time:.0f}"] for kernel, time in totals.most_common(20)],
                )
                host = [[f"`{function}`", str(us)] for function, us in found.get("host", ())]
                yield _table(["on the host, under cProfile", "us a step"], host)


def _backends(race: Race) -> Iterator[str]:
    for engine, results in race.items():
        for name, found in results.items():
            if backends := found.get("backends"):
                yield f"- {engine}, {name}, chose: {'; '.join(backends)}\n"


def _failures(race: Race) -> Iterator[str]:
    for engine, results in race.items():
        for name, found in results.items():
            if "error" in found:
                yield f"- {engine}, {name}, failed: {found['error'].strip().splitlines()[-1]}\n"


def markdown(races: dict[str, Race], profiles: bool = True) -> str:
    parts = []
    for title, race in races.items():
        parts.append(f"## {title}\n")
        for server in dict.fromkeys(engine.server for engine in ENGINES.values()):
            parts.append(_speeds(race, [name for name in ENGINES if name in race and ENGINES[name].server == server]))
        parts += [_logprobs(race), "".join((*_backends(race), *_failures(race)))]
        parts += _kernels(race) if profiles else ()
    return "\n".join(filter(None, parts))
