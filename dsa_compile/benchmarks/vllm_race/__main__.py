"""Race vLLM on its own model against vLLM with the dsa plugin, on one GPU, on random weights or a checkpoint."""

import argparse
import importlib.metadata
import importlib.util
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from ...backends.table import DECODE_TOKENS
from ...model.checkpoints.build import weight_bytes
from . import checkpoint, engine, gemms, results, tables
from .engines import ENGINES
from .processes import Race, Task
from .setups import MODELS, GivenCheckpoint, Job, RaceCase, Setup, jobs_for, select

BESIDE_WEIGHTS = 14e9  # the most that an engine holds beside them: its cache, graphs and activations


def parse() -> argparse.Namespace:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for results.json, results.md and log.txt; later runs add to them")
    add("--model", type=names, default=MODELS[0], help=f"one or more of {', '.join(MODELS)}; tiny needs no GPU")
    add("--folder", type=Path, help="race on this checkpoint instead; without safetensors, on dummy weights")
    add("--model-class", help="FILE.py:Class or module:Class, which the engines class-auto and class-fp8 serve")
    add("--layers", type=int, help="default: 24")
    add("--tp", type=int, help="take the widths of one of this many ranks; default: 8")
    add(
        "--engines",
        type=names,
        default="vllm-auto,vllm-fp8,dsa-fp8",
        help=f"one or more of {', '.join(ENGINES)}; default: %(default)s",
    )
    add("--cases", type=names, help="kinds or names, such as prefill,loaded,decode-128x2048; default: all")
    add("--profile", type=names, default=[], help="cases whose kernels to list as well")
    add("--checkpoints", type=Path, help="keep the checkpoint under this folder, or use the one that is there")
    add("--step-tokens", type=int, help="the most tokens in a step; default: 8192. With 256, engines start sooner")
    add("--at-once", type=int, help="engines on the GPU together; default: as many as its memory allows")
    add("--time-limit", type=float, default=300, help="seconds for which one engine may be timed; default: 300")
    return parser.parse_args()


def preset(args: argparse.Namespace, model: str) -> Setup:
    if model not in MODELS:
        raise ValueError(f"unknown model {model!r}; known: {', '.join(MODELS)}")
    layers, tp = (2, 1) if model == "tiny" else (24, 8)
    return Setup(model, layers if args.layers is None else args.layers, tp if args.tp is None else args.tp)


def setups_of(args: argparse.Namespace) -> list[Setup | GivenCheckpoint]:
    if args.folder is None:
        return [preset(args, model) for model in dict.fromkeys(args.model)]
    if args.layers is not None or args.tp is not None:
        raise ValueError("--layers and --tp size a preset, and --folder brings its own sizes")
    return [GivenCheckpoint(args.folder.absolute())]


def choose(args: argparse.Namespace, setup: Setup | GivenCheckpoint) -> tuple[list[Job], tuple[RaceCase, ...]]:
    """The engines' jobs, and the cases to profile."""
    known = setup.sizes.cases
    cases = select(known, args.cases + args.profile) if args.cases else known
    jobs = jobs_for(args.engines, cases, args.model_class, args.step_tokens)
    if args.step_tokens is not None and args.step_tokens < (needed := 2 * max(case.requests for case in cases)):
        raise ValueError(f"--step-tokens must be at least {needed}, twice the most requests of a case")
    profiled = select(known, args.profile)
    if any(case.kind in ("loaded", "logprobs") for case in profiled):
        raise ValueError("--profile takes prefill, decode and speculative cases")
    if args.at_once is not None and args.at_once < 1:
        raise ValueError(f"--at-once must be positive, got {args.at_once}")
    is_large = isinstance(setup, Setup) and setup.model != "tiny"
    if not torch.cuda.is_available() and (is_large or not all(job.ours for job in jobs)):
        raise ValueError("there is no GPU; without one, only the plugin's engines run, on --model tiny or a --folder")
    for job in jobs:
        server = ENGINES[job.engine].server
        if importlib.util.find_spec(server.package) is None:
            raise ValueError(f"{server.title} is not installed: pip install '.[{server.package}]'")
        if job.ours and not importlib.metadata.entry_points(group=server.plugin_group, name="dsa"):
            raise ValueError(
                f"{server.title} cannot find the plugin, since dsa_compile is not installed: pip install ."
            )
    return jobs, profiled


def title_of(setup: Setup | GivenCheckpoint) -> str:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    return f"{setup.description}, on {card}"


def bytes_of_weights(setup: Setup | GivenCheckpoint) -> int:
    if isinstance(setup, GivenCheckpoint):
        return sum(file.stat().st_size for file in setup.folder.glob("*.safetensors"))
    return weight_bytes(checkpoint.plan(setup.config))


def engines_that_fit(setups: list[Setup | GivenCheckpoint]) -> int:
    if not torch.cuda.is_available():
        return 1
    weights = max(map(bytes_of_weights, setups))
    return max(1, int(torch.cuda.get_device_properties(0).total_memory // (weights + BESIDE_WEIGHTS)))


def race(args: argparse.Namespace, checkpoints: Path) -> bool:
    """Whether everything ran."""
    chosen, gpu = [(setup, *choose(args, setup)) for setup in setups_of(args)], torch.cuda.is_available()
    built = os.environ.get("DG_JIT_CACHE_DIR", str(Path.home() / ".cache/vllm/deep_gemm"))
    shared = {"DG_JIT_CACHE_DIR": built}
    helpers, engines, matrices, by_name = [], [], [], {}
    for setup, jobs, profiled in chosen:
        writer = f"{setup.model} checkpoint"
        if isinstance(setup, GivenCheckpoint):
            folder = setup.folder
        else:
            folder = checkpoints / setup.name
            matrices += [shape for job in jobs for shape in gemms.shapes(setup.config, job.ours)]
            if not checkpoint.is_written(folder, setup.config):
                helpers.append(Task(writer, checkpoint.write, (folder, setup.config)))
        for job in jobs:
            name, environment = f"{setup.model} {job.name}", shared | ENGINES[job.engine].environment
            engines.append(Task(name, engine.run, (folder, setup, job, profiled), environment, True, after=writer))
            by_name[name] = setup, job
    engines.sort(key=lambda task: by_name[task.name][1].speculative)  # most cases need no drafter, so those come first
    if gpu and matrices and (args.step_tokens or DECODE_TOKENS + 1) > DECODE_TOKENS:  # else few are needed
        helpers.append(Task("DeepGEMM", gemms.build, (list(dict.fromkeys(matrices)),), shared))
    args.out.mkdir(parents=True, exist_ok=True)
    results.read(args.out)
    failures, start = [], time.monotonic()

    def record(process: str, name: str, result: dict[str, Any]) -> None:
        figures = (f"{key} {value:.1f}" for key, value in result.items() if isinstance(value, float))
        print(f"[{time.monotonic() - start:4.0f} s, {process}] {name}:", result.get("error", ", ".join(figures)))
        sys.stdout.flush()
        if process in by_name:
            setup, job = by_name[process]
            name = "start with drafts" if name == "start" and job.speculative else name
            results.add(args.out, title_of(setup), job.engine, name, result | {"torch": torch.__version__})
            failures.extend([name] * ("error" in result))

    at_once = args.at_once or engines_that_fit([setup for setup, *_ in chosen])
    with (args.out / "log.txt").open("a", buffering=1) as log:
        Race(log, record).run(helpers, engines, at_once, args.time_limit)
    print(tables.markdown(results.read(args.out)["races"], profiles=False))
    return not failures


def main() -> None:
    args = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the engines are ended too
    try:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(0 if race(args, args.checkpoints or Path(scratch)) else 1)
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
