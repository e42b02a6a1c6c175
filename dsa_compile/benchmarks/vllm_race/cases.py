"""The timed cases. Each first builds its kernels and fills the cache, and then times on a `quiet` machine."""

import contextlib
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from .driver import Driver, Prompt
from .setups import RaceCase

Quiet = Callable[[], contextlib.AbstractContextManager[None]]  # inside it, the race's other processes are paused
SEEDS = itertools.count(1000)  # of prompts that the prefix cache must not hold
ARRIVAL = 0.8  # on a loaded server, the chance that a request arrives before a step


def first_token(driver: Driver, case: RaceCase, quiet: Quiet) -> dict[str, Any]:
    def seconds() -> float:
        prompt, start = driver.prompt(next(SEEDS), case.tokens), time.perf_counter()
        driver.generate([prompt], 1)
        return time.perf_counter() - start

    seconds()
    with quiet():
        return {"first_token_ms": min(seconds() for _ in range(4 if case.tokens <= 8192 else 2)) * 1e3}


def start_decoding(driver: Driver, case: RaceCase, steps: int) -> None:
    """Bring the requests to where each of the next `steps` steps decodes all of them."""
    prompts = [driver.prompt(seed, case.tokens) for seed in range(case.requests)]
    tokens_a_step = 1 + driver.setup.family.drafts * (case.kind == "speculative")
    # The first request decodes while the others' prompts are computed, in steps that may be only half full.
    starting = 2 * case.requests * case.tokens // max(1, driver.step_tokens - case.requests * tokens_a_step)
    room = driver.setup.sizes.max_model_len - case.tokens
    driver.start_all(prompts, min(room, (steps + 16 + starting) * tokens_a_step))
    for _ in range(5):
        driver.step()


@contextlib.contextmanager
def _timed_replays() -> Iterator[list[tuple[Any, Any]]]:
    """Events around each replay of a CUDA graph."""
    replay, events = torch.cuda.CUDAGraph.replay, []

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        replay(graph)
        after.record()
        events.append((before, after))

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        yield events


def decode(driver: Driver, case: RaceCase, quiet: Quiet) -> dict[str, Any]:
    """`step_us` is a step on the wall clock, and `graph_us` the CUDA graphs in it, timed in other steps."""
    steps = driver.setup.sizes.steps
    start_decoding(driver, case, 3 * steps)
    tokens, times, replays = list[int](), [], []

    def step() -> None:
        got = driver.step()
        if len(got) != case.requests:
            raise RuntimeError(f"a step decoded {len(got)} of {case.requests} requests")
        tokens.extend(got.values())

    with quiet():
        for _ in range(2 * steps):
            start = time.perf_counter()
            step()
            times.append(round((time.perf_counter() - start) * 1e6))
        for _ in range(steps):
            with _timed_replays() as events:
                step()
            replays.append(events)
    best = min(map(statistics.fmean, (times[:steps], times[steps:])))
    result: dict[str, Any] = {"step_us": best, "steps_us": times, "tokens_a_step": statistics.mean(tokens)}
    if all(replays):
        torch.cuda.synchronize()
        totals = (sum(before.elapsed_time(after) for before, after in events) for events in replays)
        result |= {"graph_us": statistics.median(totals) * 1e3, "graphs_a_step": len(replays[-1])}
    return result


def _serve(driver: Driver, case: RaceCase) -> dict[str, Any]:
    """Requests arrive by the count of steps, not by the clock, so every engine runs the same steps in every run."""
    draw, scale = random.Random(0), driver.setup.sizes.steps
    arrivals: list[tuple[Prompt, int] | None] = []  # before each step: a prompt and its answer's length
    for _ in range(case.requests):
        while draw.random() > ARRIVAL:
            arrivals.append(None)
        length = round(math.exp(draw.uniform(math.log(case.tokens / 128), math.log(case.tokens))))
        arrivals.append((driver.prompt(next(SEEDS), length), draw.randint(2 * scale // 3, 16 * scale // 3)))
    queue, gaps = arrivals[::-1], []
    latest: dict[str, float] = {}  # when each request last got a token
    produced = steps = mixed = 0
    start = time.perf_counter()
    while queue or driver.busy:
        if queue and (request := queue.pop()):
            driver.add(*request)
        got, now = driver.step(), time.perf_counter()
        continuing = [now - latest[name] for name in got if name in latest]
        latest |= dict.fromkeys(got, now)
        gaps += continuing
        produced, steps, mixed = produced + sum(got.values()), steps + 1, mixed + (0 < len(continuing) < len(got))
    seconds, percentiles = time.perf_counter() - start, statistics.quantiles(gaps, n=100, method="inclusive")
    return {
        "tokens_a_second": produced / seconds,
        "p50_between_tokens_ms": percentiles[49] * 1e3,
        "p99_between_tokens_ms": percentiles[98] * 1e3,
        "prompt_tokens": sum(len(request[0]) for request in arrivals if request),
        "new_tokens": produced,
        "steps": steps,
        "mixed_steps": mixed,
    }


def loaded(driver: Driver, case: RaceCase, quiet: Quiet) -> dict[str, Any]:
    _serve(driver, case)
    with quiet():
        return _serve(driver, case)


TIMED = {"prefill": first_token, "decode": decode, "speculative": decode, "loaded": loaded}
