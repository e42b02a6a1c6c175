"""The kernels of one step, in the order in which they ran, and the host's slowest functions."""

import cProfile
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .cases import SEEDS, Quiet, start_decoding
from .driver import Driver
from .setups import RaceCase

STEPS = 3  # the last one is kept


def in_order(spans: list[tuple[float, float, str]]) -> list[tuple[str, float, float]]:
    """Each kernel's name, the time from the end of all kernels before it to its own end, and its own span.

    With programmatic dependent launch a span includes waiting, so only the first times add up to the step.
    """
    rows, latest = [], min(spans)[0] if spans else 0.0
    for start, end, name in sorted(spans):
        rows.append((name[:100], round(max(end - latest, 0), 1), round(end - start, 1)))
        latest = max(latest, end)
    return rows


def one_layer(names: list[str], layers: int) -> tuple[int, int]:
    """From one launch to the next of a kernel that each expert layer launches once, in the middle of the model."""
    counts = Counter(names)
    repeated = [name for name, count in counts.items() if count >= max(2, layers - 1)]
    if not repeated:
        return 0, len(names)
    marker = min(repeated, key=lambda name: (counts[name] != layers, counts[name]))
    places = [i for i, name in enumerate(names) if name == marker]
    middle = min(layers // 2, len(places) - 2)
    return places[middle], places[middle + 1]


def on_the_host(step: Callable[[], Any]) -> list[tuple[str, int]]:
    """Microseconds a step in each function, without those that it calls."""
    with cProfile.Profile() as profiler:
        for _ in range(STEPS):
            step()
    slowest = sorted(profiler.getstats(), key=lambda entry: -entry.inlinetime)[:15]
    return [(getattr(e.code, "co_qualname", str(e.code)), round(e.inlinetime / STEPS * 1e6)) for e in slowest]


def kernels(driver: Driver, case: RaceCase, quiet: Quiet) -> dict[str, Any]:
    gpu, prefill = torch.cuda.is_available(), case.kind == "prefill"

    def step() -> None:
        driver.generate([driver.prompt(next(SEEDS), case.tokens)], 1) if prefill else driver.step()

    if not prefill:
        start_decoding(driver, case, 2 * STEPS + 1)
    activities = [ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]
    with profile(activities=activities):  # the profiler takes seconds to start for the first time
        step()
    with quiet():
        host = on_the_host(step)
        torch.cuda.synchronize() if gpu else None
        with profile(activities=activities) as profiler:
            for _ in range(STEPS):
                step()
            torch.cuda.synchronize() if gpu else None
    device = torch.autograd.DeviceType.CUDA if gpu else torch.autograd.DeviceType.CPU
    events = (event for event in profiler.events() if event.device_type == device and event.cpu_parent is None)
    rows = in_order([(event.time_range.start, event.time_range.end, event.name) for event in events])
    rows = rows[len(rows) - len(rows) // STEPS :]
    return {"step": rows, "layer": one_layer([name for name, *_ in rows], driver.setup.layers), "host": host}
