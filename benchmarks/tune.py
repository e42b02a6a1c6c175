"""Measure tile sizes on this GPU and write the best to a copy of dsa_compile/backends/tuned.json.

    python benchmarks/tune.py tuned.json [KERNEL ...]

Worker processes compile every candidate first, so the GPU waits for none of them.
"""

import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from dsa_compile.backends import tuning
from dsa_compile.backends.check import contracted
from dsa_compile.backends.choose import load
from dsa_compile.backends.contracts import KERNELS
from dsa_compile.backends.samples import Samples
from dsa_compile.backends.triton.offline import compiling_for
from dsa_compile.cli.bench.blocks import Case
from dsa_compile.cli.bench.timing import microseconds
from dsa_compile.patterns.nodes import leaves

V32, GLM = "deepseek-v3.2", "glm-5"
CUDA = ("topk", "cuda_attention")
MODELS = ((V32, 1), (V32, 8), (GLM, 1))


class Sweep(NamedTuple):
    kernel: str
    sample: str
    model: str
    tp: int
    tokens: int
    candidates: tuple[tuning.Settings, ...]
    format: str = "fp8_block"
    fp8_cache: bool = True
    context: int = 32768


def grid(**choices: tuple[int, ...]) -> tuple[tuning.Settings, ...]:
    return tuple(dict(zip(choices, values)) for values in itertools.product(*choices.values()))


def attention_candidates(tokens: int, heads: int) -> Iterator[tuning.Settings]:
    for tiles, waves in itertools.product((1, 2, 4), (0.5, 1, 2)):
        splits = int(waves * 128) // (tokens * -(-heads // (16 * tiles)))
        if 16 * tiles <= heads and (1 <= splits <= 32 or waves == 1):
            yield {"TILES": tiles, "splits": max(1, min(32, splits))}


def sweeps() -> Iterator[Sweep]:
    for (model, tp), tokens in itertools.product(MODELS, (1, 16, 64)):
        at, heads = (model, tp, tokens), Case(model, tp, 1, 1, 1).config.num_attention_heads
        gemms = grid(BLOCK_N=(64,), num_stages=(3, 5, 8), UNROLL=(1, 2)) + grid(BLOCK_N=(128,), num_stages=(4, 6))
        for sample in ("first GEMM", "query GEMM", "output GEMM")[tp > 1 :]:
            yield Sweep("linear", sample, *at, gemms)
        yield Sweep("cuda_attention", "attention + values", *at, tuple(attention_candidates(tokens, heads)))
        if tokens > 1:
            yield Sweep("absorb", "absorb", *at, grid(BLOCK_C=(64, 128, 256), num_warps=(4, 8)))
        if tp == 1:
            programs = (132, 264) if tokens == 1 else (264, 396, 792)
            yield Sweep("scores", "indexer", *at, grid(num_stages=(5, 7), maxnreg=(80, 128), programs=programs))
    for tokens, context in ((1, 32768), (1, 131072), (16, 32768), (64, 32768)):
        yield Sweep("topk", "top-k", V32, 1, tokens, grid(cluster=(1, 2, 4, 8)), context=context)
    for tokens, stage in itertools.product((1, 64), ("up", "down")):
        rows = (128,) if stage == "up" else (64, 128)
        yield Sweep(
            f"experts_{stage}", "experts", V32, 1, tokens, grid(BLOCK_N=rows, num_warps=(4, 8), num_stages=(3, 4, 6))
        )
    for model in (V32, GLM):
        yield Sweep(
            "absorb",
            "absorb",
            model,
            1,
            4096,
            grid(BLOCK_T=(64, 128), ROUNDS=(8, 32), num_warps=(4, 8), BLOCK_C=(128, 256)),
        )
        yield Sweep("project", "values", model, 1, 4096, grid(BLOCK_T=(128, 256), num_warps=(4, 8), num_stages=(3, 4)))
    yield Sweep("scores", "indexer", V32, 1, 4096, grid(BLOCK_T=(2, 4), BLOCK_S=(64, 128), num_warps=(4, 8)))


def prepare(sweep: Sweep, device: str) -> tuple[Any, tuple[Any, ...]]:
    config = Case(sweep.model, sweep.tp, 1, 1, 1).config
    requests = sweep.tokens if sweep.tokens <= 64 else 1
    if sweep.sample == "experts":  # fewer experts, on tiles of the same size
        config = dataclasses.replace(config, n_routed_experts=32 if sweep.tokens == 1 else 80)
    samples = Samples(
        config, sweep.tokens, sweep.context, torch.device(device), requests, sweep.format, sweep.fp8_cache
    )
    op, args = samples.cases()[sweep.sample]()
    kernel = next(k for k in KERNELS if (k.op, k.provider) == (op.name, "cuda" if sweep.kernel in CUDA else "triton"))
    return functools.partial(load(kernel), **({"select": lambda *_: ()} if kernel.selects else {})), contracted(
        kernel, args
    )


def compile_all(sweep: Sweep, candidates: tuple[tuning.Settings, ...]) -> None:
    run, args = prepare(sweep, "meta")
    for candidate in candidates:
        with compiling_for("sm90"), tuning.trying(sweep.kernel, candidate):
            try:
                run(*args)
            except Exception as error:
                print(sweep.kernel, candidate, "does not build:", str(error)[-200:])


def measure(sweep: Sweep) -> tuple[str, tuning.Settings]:
    run, args = prepare(sweep, "cuda")
    size = sum(t.nbytes for t in leaves(args, torch.Tensor))
    cold = sweep.kernel != "topk"  # scores are in L2 when the top-k reads them
    copies = [args] + [
        map_aggregate(args, lambda t: t.clone() if isinstance(t, torch.Tensor) else t)
        for _ in range(min(15, 150_000_000 // size) * cold)
    ]
    calls = [functools.partial(run, *copy) for copy in copies]
    results, key = [], ""
    for candidate in sweep.candidates:
        with tuning.trying(sweep.kernel, candidate) as keys:
            try:
                results.append(
                    (microseconds(calls * max(1, (8 if sweep.tokens <= 64 else 1) // len(calls)), 7), candidate)
                )
            except Exception as error:  # out of shared memory
                print(sweep.kernel, candidate, str(error)[:80])
        key = keys[0]
    results.sort(key=lambda result: result[0])
    print(
        f"{key}: " + " | ".join(f"{us:.1f} {list(c.values())}" for us, c in results[:3]) + f" .. {results[-1][0]:.1f}",
        flush=True,
    )
    return key, results[0][1]


def main(target: str, *kernels: str) -> None:
    chosen = [sweep for sweep in sweeps() if not kernels or sweep.kernel in kernels]
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        builds = [
            [pool.submit(compile_all, sweep, sweep.candidates[i::3]) for i in range(3) if sweep.kernel not in CUDA]
            for sweep in chosen
        ]
        for sweep, futures in zip(chosen, builds):
            for future in futures:
                future.result()
            key, best = measure(sweep)
            tuning.measured()[key] = best
            content = {"version": 1, "device": torch.cuda.get_device_name(), "settings": tuning.measured()}
            Path(target).write_text(
                json.dumps(content).replace('}, "', '},\n  "').replace('"settings": {', '"settings": {\n  ') + "\n"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
