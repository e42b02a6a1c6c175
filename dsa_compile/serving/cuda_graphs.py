"""Capture a step in a CUDA graph."""

import functools
from collections.abc import Callable

import torch

from ..compiler import progress
from ..formats.copies import manual_refresh


def empty_cache_above(size: int) -> None:
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > size:
        torch.cuda.empty_cache()


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _captured(step: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would always empty the allocator's cache, which is slow once weights have been packed."""
    torch.cuda.synchronize()
    empty_cache_above(torch.cuda.mem_get_info()[0])  # a graph's pool cannot take cached blocks
    graph = torch.cuda.CUDAGraph()
    # No weight changes during a `generate`, so the graph need not quantize any again.
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())), manual_refresh():
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog thread polls events
        try:
            step()
        finally:
            graph.capture_end()
    return graph


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    """A step on fixed buffers. Its first call runs it and so compiles it; later calls replay a CUDA graph."""
    graphs: list[torch.cuda.CUDAGraph] = []

    def run() -> None:
        if graphs:
            graphs[0].replay()
            return
        with progress.step("running a decode step"):
            step()
        with progress.step("capturing a decode step"):
            graphs.append(_captured(step))

    return run
