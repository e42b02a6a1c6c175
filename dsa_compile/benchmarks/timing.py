"""Measure on a GPU: medians of CUDA-graph replays, kernel by kernel if asked."""

import functools
import importlib
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..backends.targets import missing

Call = Callable[[], Any]
# Heavy work runs about 10% faster until the card's power limit lowers its clock, so prefill is timed for longer.
REPLAYS, SUSTAINED = 15, 61


_FIRST: list[tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = []  # it keeps the memory pool that all graphs share


def capture(calls: Sequence[Call], keep: bool = False) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would empty the allocator's cache each time, which takes longer than most measurements."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph(keep)
    stream, pool = (_FIRST[0][0], _FIRST[0][1].pool()) if _FIRST else (torch.cuda.Stream(), None)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool)
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    if not _FIRST:
        _FIRST.append((stream, graph))
    return graph


def replay_us(graph: torch.cuda.CUDAGraph, replays: int = REPLAYS) -> float:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(replays)]
    for start, end in events:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
    return statistics.median(start.elapsed_time(end) * 1e3 for start, end in events)


def microseconds(calls: Sequence[Call], replays: int = REPLAYS) -> float:
    """For one call. Pass calls on different buffers, enough of them that L2 holds none from its last turn."""
    return replay_us(capture(calls), replays) / len(calls)


def launch_count(calls: Sequence[Call]) -> int:
    """For one call."""
    if missing("cuda"):
        return len(launches(calls))
    driver, graph = importlib.import_module("cuda.bindings.driver"), capture(calls[:1], keep=True)
    return int(driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))[-1])


class ProfiledKernel(NamedTuple):
    name: str
    us: float  # from the end of the kernel before it to its own end, since launches overlap


def launches(calls: Sequence[Call], replays: int = REPLAYS) -> list[ProfiledKernel]:
    """The kernels of the last of several like calls in one graph, each with its median over the replays.

    Once the profiler has run, every launch in this process takes about half a microsecond longer.
    """
    graph = capture(calls)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        replay_us(graph, replays)
    events = sorted((e for e in profile.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.end)
    ends = [events[0].time_range.start, *(event.time_range.end for event in events)]
    times, count = [b - a for a, b in itertools.pairwise(ends)], round(len(events) / len(calls) / replays)
    return [
        ProfiledKernel(
            events[i].name.removeprefix("void ")[:60], round(statistics.median(times[i :: -count * len(calls)]), 1)
        )
        for i in range(-count, 0)
    ]


@functools.cache
def bandwidth() -> float:
    """Bytes read and written in a microsecond by an elementwise kernel."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / microseconds([lambda: torch.neg(source, out=target)] * 2)


def beside_floor(us: float, floor_us: float) -> str:
    return f"{us:.1f} us, floor {floor_us:.1f} ({us / floor_us:.2f}x)"
