"""Turn the engines' jobs into processes, with what they need: checkpoints, built kernels, and room on the GPU."""

import functools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...model.checkpoints.build import weight_bytes
from . import checkpoint, engine, prebuild, results, tables
from .engines import ENGINES
from .processes import Race, Task
from .setups import GivenCheckpoint, Job, RaceCase, Setup

WITH_EVERY_GRAPH = 3e9  # more bytes for an engine that captures all of its default sizes


class Entry(NamedTuple):
    """One engine on one model."""

    setup: Setup | GivenCheckpoint
    job: Job
    profiled: tuple[RaceCase, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.setup.model} {self.job.name}"

    @property
    def title(self) -> str:
        return f"{self.setup.description}, on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'a CPU'}"

    @property
    def gpu_bytes(self) -> float:
        setup, job = self.setup, self.job
        if isinstance(setup, GivenCheckpoint):
            weights = sum(file.stat().st_size for file in setup.folder.glob("*.safetensors"))
        else:
            weights = weight_bytes(checkpoint.plan(setup.config, setup.format, job.speculative))
        if isinstance(setup, Setup) and not job.ours:  # vLLM pads the experts to whole blocks of 128
            weights += weights * (-(inner := setup.config.moe_intermediate_size) % 128) // inner
        graphs = WITH_EVERY_GRAPH if job.graph_requests is None else 0
        return weights + setup.cache_bytes(job) + setup.family.working_bytes + graphs


class Limits(NamedTuple):
    gpu_bytes: float | None = None  # by default, all that the card has
    at_once: int | None = None  # engines; by default, one for each core
    timed_seconds: float = 300  # for one case


def _writer(setup: Setup, folder: Path, is_kept: bool) -> Task | None:
    if checkpoint.is_written(folder, setup.config, setup.format):
        return None
    arguments = folder, setup.config, setup.format
    checkpoint.write_config(*arguments)
    clean_up = None if is_kept else functools.partial(shutil.rmtree, folder)
    return Task(f"{setup.name} checkpoint", checkpoint.write_weights, arguments, clean_up=clean_up)


def _tasks(entries: list[Entry], checkpoints: Path, are_kept: bool) -> tuple[list[Task], list[Task]]:
    """The helpers and the engines."""
    shared = {"DG_JIT_CACHE_DIR": os.environ.get("DG_JIT_CACHE_DIR", str(Path.home() / ".cache/vllm/deep_gemm"))}
    presets = dict.fromkeys(entry.setup for entry in entries if isinstance(entry.setup, Setup))
    writers = {setup: _writer(setup, checkpoints / setup.name, are_kept) for setup in presets}
    engines = []
    for entry in entries:
        setup = entry.setup
        folder, writer = (
            (checkpoints / setup.name, writers[setup]) if isinstance(setup, Setup) else (setup.folder, None)
        )
        environment = shared | ENGINES[entry.job.engine].environment
        engines.append(Task(entry.name, engine.run, (folder, *entry), environment, True, entry.gpu_bytes, writer))
    in_vllm = (entry for entry in entries if ENGINES[entry.job.engine].server.package == "vllm")
    jobs = [(setup, job) for setup, job, _ in in_vllm if isinstance(setup, Setup) and not setup.is_tiny]
    environment, gpu_bytes = shared | ENGINES["vllm-auto"].environment, prebuild.WORKERS * prebuild.WORKER_GPU_BYTES
    return [Task("kernels", prebuild.build, (jobs,), environment, False, gpu_bytes)] if jobs else [], engines


def run(entries: list[Entry], out: Path, checkpoints: Path | None, limits: Limits) -> bool:
    """Run the entries, in this order as far as they fit. Returns whether everything ran."""
    by_name, failures, start = {entry.name: entry for entry in entries}, [], time.monotonic()

    def record(process: str, name: str, result: dict[str, Any]) -> None:
        figures = (f"{key} {value:.1f}" for key, value in result.items() if isinstance(value, float))
        print(f"[{time.monotonic() - start:4.0f} s, {process}] {name}:", result.get("error", ", ".join(figures)))
        sys.stdout.flush()
        if entry := by_name.get(process):
            name = "start with drafts" if name == "start" and entry.job.speculative else name
            results.add(out, entry.title, entry.job.engine, name, result | {"torch": torch.__version__})
            failures.extend([name] * ("error" in result))

    gpu = torch.cuda.is_available()
    gpu_bytes = limits.gpu_bytes or (torch.cuda.get_device_properties(0).total_memory if gpu else 0)
    at_once = limits.at_once or len(os.sched_getaffinity(0))
    out.mkdir(parents=True, exist_ok=True)
    results.read(out)
    with tempfile.TemporaryDirectory() as scratch, (out / "log.txt").open("a", buffering=1) as log:
        helpers, engines = _tasks(entries, checkpoints or Path(scratch), are_kept=checkpoints is not None)
        Race(log, record).run(helpers, engines, gpu_bytes, at_once, limits.timed_seconds)
    print(tables.markdown(results.read(out)["races"], profiles=False))
    return not failures
