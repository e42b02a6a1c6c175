"""The life of one engine's process: wait for room on the GPU, start, and run its cases."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .cases import TIMED
from .engines import ENGINES
from .kernels import kernels
from .logprobs import logprobs
from .processes import Link
from .setups import GivenCheckpoint, Job, RaceCase, Setup

QUIET_SECONDS, SLOW_LAUNCH_SECONDS, PATIENCE_SECONDS = 0.03, 0.001, 0.6


def _wait_for_idle_gpu() -> None:
    """Paused processes may have queued kernels. While those run, a tiny kernel waits for its turn on the GPU."""
    if not torch.cuda.is_available():
        return
    probe = torch.zeros(1, device="cuda")
    start = last_slow = now = time.perf_counter()
    while now - last_slow < QUIET_SECONDS and now - start < PATIENCE_SECONDS:
        probe.zero_()
        torch.cuda.synchronize()
        before, now = now, time.perf_counter()
        if now - before > SLOW_LAUNCH_SECONDS:
            last_slow = now


def run(link: Link, folder: Path, setup: Setup | GivenCheckpoint, job: Job, profiled: tuple[RaceCase, ...]) -> None:
    driver_class = ENGINES[job.engine].server.driver_class()  # imports the server, which takes a while
    driver_class.prepare(folder, setup, job)
    link.wait_for_room()
    driver = driver_class(folder, setup, job)
    link.started(driver.facts())

    @contextlib.contextmanager
    def quiet() -> Iterator[None]:
        with link.alone():
            _wait_for_idle_gpu()
            yield

    def attempt(name: str, work: Callable[..., dict[str, Any]], *args: Any) -> None:
        """A failure is a result too."""
        print(f"Running {name}")
        try:
            result = work(driver, *args)
            driver.abort_all()
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
            try:
                driver.abort_all()
            except Exception:
                traceback.print_exc()
        link.report(name, result)

    for case in job.cases:
        if case.kind == "logprobs":
            attempt(case.name, logprobs, case)
        else:
            attempt(case.name, TIMED[case.kind], case, quiet)
    for case in job.cases:  # last, since launches stay slower once the profiler has run
        if case in profiled:
            attempt(f"kernels of {case.name}", kernels, case, quiet)
    if torch.cuda.is_available():
        print(f"At its peak, torch held {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")
