"""Race vLLM on its own model against vLLM with the dsa plugin, on one GPU and on checkpoints of random weights."""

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

from ...model.checkpoints.build import weight_bytes
from . import checkpoint, engine, gemms, on_cpu, results, tables
from .processes import Race, Task
from .setups import MODELS, Case, Job, Setup, jobs_for, select

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine runs in the process that times it
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # the rehearsal builds the kernels that the cases need
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # all sampling is greedy
    "OMP_NUM_THREADS": "1",  # as vLLM has it while serving; here also while the engines load side by side
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
BESIDE_WEIGHTS = 14e9  # the most that an engine holds beside them: its cache, graphs and activations


def parse() -> argparse.Namespace:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for results.json, results.md and log.txt; later runs add to them")
    add("--model", type=names, default=MODELS[0], help=f"one or more of {', '.join(MODELS)}; tiny needs no GPU")
    add("--layers", type=int, help="default: 24")
    add("--tp", type=int, help="take the widths of one of this many ranks; default: 8")
    add(
        "--engines",
        type=names,
        default="vllm-auto,vllm-fp8,dsa-fp8",
        help="default: %(default)s; also dsa-auto, dsa-fp8-mxfp8",
    )
    add("--cases", type=names, help="kinds or names, such as prefill,loaded,decode-128x2048; default: all")
    add("--profile", type=names, default=[], help="cases whose kernels to list as well")
    add("--checkpoints", type=Path, help="keep the checkpoint under this folder, or use the one that is there")
    add("--at-once", type=int, help="engines on the GPU together; default: as many as its memory allows")
    add("--time-limit", type=float, default=300, help="seconds for which one engine may be timed; default: 300")
    return parser.parse_args()


def choose(args: argparse.Namespace, model: str) -> tuple[Setup, list[Job], tuple[Case, ...]]:
    if model not in MODELS:
        raise ValueError(f"unknown model {model!r}; known: {', '.join(MODELS)}")
    layers, tp = (2, 1) if model == "tiny" else (24, 8)
    setup = Setup(model, layers if args.layers is None else args.layers, tp if args.tp is None else args.tp)
    known = setup.sizes.cases
    jobs = jobs_for(args.engines, select(known, args.cases + args.profile) if args.cases else known)
    profiled = select(known, args.profile)
    if any(case.kind in ("loaded", "logprobs") for case in profiled):
        raise ValueError("--profile takes prefill, decode and speculative cases")
    if args.at_once is not None and args.at_once < 1:
        raise ValueError(f"--at-once must be positive, got {args.at_once}")
    if not torch.cuda.is_available() and (setup.model != "tiny" or not all(job.ours for job in jobs)):
        raise ValueError("there is no GPU; without one, only `--model tiny --engines dsa-auto,dsa-fp8` runs")
    if importlib.util.find_spec("vllm") is None:
        raise ValueError("vLLM is not installed: pip install '.[vllm]'")
    if any(job.ours for job in jobs) and not importlib.metadata.entry_points(group="vllm.general_plugins", name="dsa"):
        raise ValueError("vLLM cannot find the plugin, since dsa_compile is not installed: pip install .")
    return setup, jobs, profiled


def title_of(setup: Setup) -> str:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    return f"{setup.model}, {setup.layers} layers, one rank of tp {setup.tp}, on {card}"


def engines_that_fit(setups: list[Setup]) -> int:
    if not torch.cuda.is_available():
        return 1
    weights = max(weight_bytes(checkpoint.plan(setup.config)) for setup in setups)
    return max(1, int(torch.cuda.get_device_properties(0).total_memory // (weights + BESIDE_WEIGHTS)))


def race(args: argparse.Namespace, checkpoints: Path) -> bool:
    """Whether everything ran."""
    chosen, gpu = [choose(args, model) for model in dict.fromkeys(args.model)], torch.cuda.is_available()
    built = os.environ.get("DG_JIT_CACHE_DIR", str(Path.home() / ".cache/vllm/deep_gemm"))
    shared = ENVIRONMENT | {"DG_JIT_CACHE_DIR": built} | ({} if gpu else on_cpu.ENVIRONMENT)
    helpers, engines, matrices, by_name = [], [], [], {}
    for setup, jobs, profiled in chosen:
        folder, writer = checkpoints / setup.name, f"{setup.model} checkpoint"
        if not checkpoint.is_written(folder, setup.config):
            helpers.append(Task(writer, checkpoint.write, (folder, setup.config)))
        for job in jobs:
            name, environment = f"{setup.model} {job.name}", shared | {"VLLM_PLUGINS": "dsa" * job.ours}
            engines.append(Task(name, engine.run, (folder, setup, job, profiled), environment, True, after=writer))
            by_name[name] = setup, job
            matrices += gemms.shapes(setup.config, job.ours)
    engines.sort(key=lambda task: by_name[task.name][1].speculative)  # most cases need no drafter, so those come first
    if gpu:
        helpers.append(Task("DeepGEMM", gemms.build, (list(dict.fromkeys(matrices)),), shared | {"VLLM_PLUGINS": ""}))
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
