"""The life of one engine's process: start, rehearse, wait for a quiet machine, and be timed."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .cases import TIMED
from .engines import ENGINES
from .kernels import kernels
from .logprobs import logprobs
from .processes import Link
from .setups import GivenCheckpoint, Job, RaceCase, Setup


def run(link: Link, folder: Path, setup: Setup | GivenCheckpoint, job: Job, profiled: tuple[RaceCase, ...]) -> None:
    driver_class = ENGINES[job.engine].server.driver_class()  # imports the server, which takes a while

    def attempt(name: str | None, work: Callable[..., dict[str, Any]], *args: Any) -> None:
        """A failure is a result too. A rehearsal has no name, and its failure shows when the case is timed."""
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
        if name:
            link.report(name, result)

    link.wait_for_room()
    driver = driver_class(folder, setup, job)
    link.started(driver.facts())
    timed = [case for case in job.cases if case.kind in TIMED]
    for case in job.cases:
        print(f"Rehearsing {case.name}")
        attempt(None, TIMED[case.kind], case, True) if case in timed else attempt(case.name, logprobs, case)
    link.wait_for_turn()
    for case in timed:
        attempt(case.name, TIMED[case.kind], case, False)
    for case in timed:  # last, since launches stay slower once the profiler has run
        if case in profiled:
            attempt(f"kernels of {case.name}", kernels, case)
