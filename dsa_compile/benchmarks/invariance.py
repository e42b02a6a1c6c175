"""Time one layer with and without `batch_invariant`, at the widths of one rank.

python -m dsa_compile.benchmarks.invariance --model deepseek-v3.2 --tp 8 --profile
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..backends.targets import default_device
from ..model.families.deepseek.config import Config
from ..model.families.deepseek.transformer import Layer
from ..serving.caches import PAGE_SIZE
from ..serving.compiled import compiled, mark_arguments
from . import blocks, timing

# Tokens, context and requests: decode steps, and then a prompt.
STEPS = (1, 1024, 1), (1, 32768, 1), (64, 4096, 64), (256, 1024, 256), (8192, 8192, 1)
COPIES = 3  # of the layer, so that L2 holds none from its last turn


@functools.cache
def _layers(config: Config) -> list[Any]:
    make = functools.partial(Layer, config, has_indexer=True, has_experts=True)
    return [blocks.random_block(make, "fp8_block", default_device(), seed) for seed in range(COPIES)]


def _inputs(case: blocks.Case) -> tuple[Any, ...]:
    """The block table must span the top-k, even where the context is shorter."""
    *rows, batch, cache = blocks.attention_inputs(case, default_device(), fp8=True)
    missing = max(0, case.config.index_topk // PAGE_SIZE - batch.block_table.shape[1])
    return *rows, batch._replace(block_table=F.pad(batch.block_table, (0, missing))), cache


def both_ways(case: blocks.Case) -> list[Sequence[timing.Call]]:
    """The same calls by default, and with the option."""
    inputs = [(layer, *_inputs(case)) for layer in _layers(case.config)]
    forwards = (compiled(Layer.forward, "dsa", {"batch_invariant": on}, mark_arguments) for on in (False, True))
    return [[functools.partial(forward, *args) for args in inputs] for forward in forwards]


def print_times(case: blocks.Case, ways: Sequence[Sequence[timing.Call]]) -> None:
    default, invariant = (timing.microseconds(calls) for calls in ways)
    step = f"{case.batch} tokens of {case.requests} requests at {case.context}"
    print(f"{step}: {default:.1f} us, invariant {invariant:.1f} us, {invariant / default - 1:+.1%}", flush=True)


def print_kernels(ways: Sequence[Sequence[timing.Call]]) -> None:
    for name, calls in zip(("default", "invariant"), ways):
        print(f"  {name}:", ", ".join(f"{kernel} {us}" for kernel, us in timing.launches(calls)), flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="deepseek-v3.2")
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--profile", action="store_true", help="also list each kernel's time")
    args = parser.parse_args()
    cases = [blocks.Case(args.model, args.tp, *step) for step in STEPS]
    for case in cases:
        print_times(case, both_ways(case))
    for case in cases if args.profile else ():  # afterwards, since the profiler slows every later launch
        print(case)
        print_kernels(both_ways(case))


if __name__ == "__main__":
    main()
