"""Measure tile sizes on this GPU, and write the best into a copy of dsa_compile/backends/tuned.json.

    python -m dsa_compile.benchmarks.tune tuned.json --model deepseek-v3.2 --tp 8

Each kernel is timed in a CUDA graph, over enough copies of its arguments that L2 holds none. Every candidate is
compiled first, on all cores.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ..backends import cross_compile, tuning
from ..backends.checks.check import contracted
from ..backends.checks.samples import Samples
from ..backends.launches import load
from ..backends.targets import default_device, target_of
from ..model.families.deepseek.config import PRESETS, Config
from ..ops.linear import random_gemm
from . import timing
from .blocks import rank_of

GAIN = 0.985  # a smaller one is noise
COLD_BYTES, MOST_COPIES = 120 << 20, 8
Knobs = Mapping[str, Sequence[int]]


class Sweep(NamedTuple):
    """`stages` are swept one after another, each as the product of its knobs."""

    kernel: str  # the first word of its key
    provider: str
    case: str | tuple[int, int]  # a sample's name, or a GEMM's rows and columns
    tokens: int
    stages: Sequence[Knobs]


def _gemms(config: Config, tokens: int) -> Iterator[Sweep]:
    heights = [tuning.power_of_two(tokens, 16)] if tokens <= 64 else [64, 128]
    shapes: list[Knobs] = [{"BLOCK_T": heights, "BLOCK_N": (32, 64, 128), "num_stages": (4, 8)}]
    if tokens > 64:
        shapes = [{"BLOCK_T": heights, "BLOCK_N": (64, 128), "num_warps": (4, 8), "num_stages": (3, 5)}]
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    cases: list[str | tuple[int, int]] = ["first GEMM", "query GEMM", "output GEMM", "router GEMM"]
    cases += [(2 * inner, width), (width, inner)]
    if config.q_lora_rank and not config.has_indexer(3):
        cases.append((queries, config.q_lora_rank))
    return (Sweep("linear", "triton", case, tokens, shapes) for case in cases)


def _experts(config: Config, tokens: int) -> Iterator[Sweep]:
    if tokens <= 32:
        by_pick = [
            {"GROUPED": [0], "AT_ONCE": (0, 1), "UP_DEPTH": (2, 3, 4)},
            {"GROUPED": [0], "DOWN_DEPTH": (2, 4), "DOWN_TILES": (1, 2, 4)},
        ]
    if tokens > 1 and config.moe_intermediate_size <= 512:
        share = tokens * config.num_experts_per_tok / config.n_routed_experts
        heights = [n for n in (16, 32, 64, 128) if share / 2 <= n <= max(16, 4 * share)]
        warps = (4, 8) if share >= 32 else (4,)
        up = {"BLOCK_T": heights, "up_BLOCK_N": (32, 64, 128)[share >= 32 :], "up_num_warps": warps}
        down = {"BLOCK_T": heights, "down_BLOCK_N": (64, 128), "down_num_warps": warps, "down_STEPS": (4, 14)}
        yield Sweep(
            "narrow_experts",
            "triton",
            "experts",
            tokens,
            [up | {"up_num_stages": (3, 5)}, down | {"down_num_stages": (2, 4)}],
        )
    if tokens <= 32:
        yield Sweep("cuda_experts", "cuda", "experts", tokens, [*by_pick, {"GROUPED": (0, 1)}])


def _attention(config: Config, tokens: int) -> Iterator[Sweep]:
    splits = [
        n for n in (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64) if min(tokens * 16, 100) <= tokens * n <= max(800, tokens)
    ]
    stages: list[Knobs] = [{"ROWS": (16, 32), "STAGES": (2, 3, 4)}, {"splits": splits}]
    yield Sweep("cuda_attention", "cuda", "attention > values" if tokens <= 256 else "attention", tokens, stages)
    clusters = [n for n in (1, 2, 4, 8) if n == 1 or tokens * n <= 128]
    yield Sweep("topk", "cuda", "top-k", tokens, [{"cluster": clusters, "THREADS": (256, 512, 1024)}])
    if tokens <= 256:
        each = [n for n in (1, 2, 4, 8, 16, 32) if tokens // 32 <= n <= tokens]
        yield Sweep("cuda_project", "cuda", "attention > values", tokens, [{"TOKENS": each}])
        knobs: Knobs = {"BLOCK_S": (128, 256), "num_warps": (4, 8), "programs": (264, 528, 1056)}
        yield Sweep("scores", "triton", "indexer", tokens, [knobs])
        knobs = {"WARPGROUPS": (2, 4), "blocks": (132, 264, 528), "STAGES": (2, 3)}
        yield Sweep("cuda_scores", "cuda", "indexer", tokens, [knobs])
    else:
        heights = [rows // config.index_n_heads for rows in (128, 256)]
        knobs = {"BLOCK_T": heights, "BLOCK_S": (64, 128), "num_warps": (4, 8), "programs": (1188, 4224)}
        yield Sweep("scores", "triton", "indexer", tokens, [knobs])


def jobs(args: argparse.Namespace) -> tuple[Config, list[Sweep]]:
    config = rank_of(args.model, args.tp)
    found = [job for n in args.tokens for kind in (_attention, _experts, _gemms) for job in kind(config, n)]
    found = [job for job in found if job.kernel != "linear" or job.tokens <= 256]
    return config, [job for job in found if not args.kernels or job.kernel in args.kernels]


class Workbench:
    """Runs one job's kernel under any settings."""

    weights: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, job: Sweep, config: Config, context: int, target: str, device: torch.device) -> None:
        self.job = job
        requests = job.tokens if job.tokens <= 256 else 1
        self.calls: list[timing.Call] = []
        size = 0
        while not self.calls or (device.type != "meta" and size < COLD_BYTES and len(self.calls) < MOST_COPIES):
            samples: Any = Samples(config, job.tokens, max(context, job.tokens), device, requests, target=target)
            samples.weight = functools.partial(self._weight, samples, itertools.count())
            launch, args = samples.launch(job.case if isinstance(job.case, str) else "output GEMM", job.provider)
            args = args if isinstance(job.case, str) else random_gemm(samples, *job.case)
            run = (
                functools.partial(load(launch.kernel), select=lambda *_: ()) if launch.kernel.selects else launch.bind()
            )
            self.calls.append(functools.partial(run, *contracted(launch.kernel, args)))
            moved = sum(t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor))
            size += min(moved, job.tokens * COLD_BYTES // 8)  # a token reads few of the experts and cached rows
        self.calls *= max(1, 4 // len(self.calls)) if job.tokens <= 256 else 1
        tuning.used.clear()
        self.calls[0]()
        self.key, self.start = next(item for item in tuning.used.items() if item[0].split()[0] == job.kernel)

    def _weight(self, samples: Samples, order: Iterator[int], *shape: int, **format: Any) -> Any:
        """Weights take long to make, so jobs share them, and copies share the stacks of experts."""
        key = shape, *format.values(), next(order), len(self.calls) * (len(shape) == 2)
        if key not in self.weights:
            self.weights[key] = Samples.weight(samples, *shape, **format)
        return self.weights[key]

    def use(self, settings: tuning.Settings) -> None:
        tuning.measured()[self.key] = settings


def candidates(knobs: Knobs) -> list[tuning.Settings]:
    return [dict(zip(knobs, values)) for values in itertools.product(*knobs.values())]


def _compile(args: argparse.Namespace, target: str, index: int) -> None:
    config, todo = jobs(args)
    with cross_compile.compiling_for(target):
        bench = Workbench(todo[index], config, args.context, target, torch.device("meta"))
        changes = [change for knobs in bench.job.stages for change in candidates(knobs)]
        random.shuffle(changes)  # jobs that share candidates then seldom compile the same one at once
        for change in changes:
            bench.use(bench.start | change)
            with contextlib.suppress(Exception):  # it fails again when it is timed, and is reported then
                bench.calls[0]()


def compile_all(args: argparse.Namespace, target: str) -> None:
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        pool.map(functools.partial(_compile, args, target), range(len(jobs(args)[1])), chunksize=1)


def sweep(bench: Workbench) -> tuning.Settings:
    best, least = bench.start, timing.microseconds(bench.calls)
    print(f"{bench.key}: {least:.1f} us at {best}")
    for knobs in bench.job.stages:
        times = []
        for change in candidates(knobs):
            bench.use(best | change)
            try:
                times.append((timing.microseconds(bench.calls, replays=7), best | change))
            except Exception as error:  # such as too much shared memory
                print(f"  {change}: {str(error)[:60]}")
        shown = (f"{','.join(str(settings[knob]) for knob in knobs)}:{us:.1f}" for us, settings in times)
        print(f"  {','.join(knobs)}", *shown, flush=True)
        us, settings = min(times, key=lambda pair: pair[0], default=(least, best))
        if us < GAIN * least or "GROUPED" in knobs:
            best, least = settings, us
    bench.use(best)
    return best


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", choices=PRESETS, default="deepseek-v3.2")
    parser.add_argument("--tp", type=int, default=1, help="tune the widths that one of so many ranks holds")
    parser.add_argument("--tokens", type=int, nargs="+", default=tuning.BUCKETS)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--kernels", nargs="+", help="the first words of the keys to tune; default: all")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes that compile")
    args, device = parser.parse_args(), default_device()
    if args.workers:
        compile_all(args, target_of(device))
    (config, todo), done = jobs(args), dict(tuning.measured())
    for job in todo:
        bench = Workbench(job, config, args.context, target_of(device), device)
        best = sweep(bench)
        if changed := {knob: value for knob, value in best.items() if value != bench.start[knob]}:
            done[bench.key] = done.get(bench.key, {}) | changed
        content = json.dumps(
            {"version": 1, "device": torch.cuda.get_device_name(), "settings": dict(sorted(done.items()))}
        )
        args.file.write_text(content.replace('}, "', '},\n  "').replace('gs": {', 'gs": {\n  ') + "\n")


if __name__ == "__main__":
    main()
