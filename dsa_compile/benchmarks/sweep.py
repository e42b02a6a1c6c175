"""Time the decode attention block at every step size, and show where one more token costs the most.

python -m dsa_compile.benchmarks.sweep --model deepseek-v3.2 --tp 8 --context 8192 --most 512
"""

import argparse
import functools
import itertools
from collections.abc import Callable

import torch

from ..backends.targets import default_device
from ..ops.batch import Batch
from ..serving.compiled import compiled, mark_arguments
from . import blocks, timing

COPIES = 4


def first_tokens(count: int, block: blocks.AttentionBlock, inputs: tuple) -> tuple:
    hidden, residual, _, angles, batch, cache = inputs
    hidden, residual, *rest = (t[:count].clone() for t in (hidden, residual, *angles, *batch[:3]))
    angles, batch = tuple(rest[:2]), Batch(*rest[2:], batch.block_table)
    mark_arguments(hidden, residual, *angles, batch)
    return block, hidden, residual, None, angles, batch, cache


def calls_by_size(model: str, tp: int, context: int, most: int) -> Callable[[int], list[timing.Call]]:
    case, device = blocks.Case(model, tp, most, context, most), default_device()
    make, forward = (
        functools.partial(blocks.AttentionBlock, case.config),
        compiled(blocks.AttentionBlock.forward, "dsa"),
    )
    copies = [
        (blocks.random_block(make, "fp8_block", device, seed), blocks.attention_inputs(case, device, fp8=True))
        for seed in range(COPIES)
    ]
    return lambda n: [functools.partial(forward, *first_tokens(n, *copy)) for copy in copies]


def report(times: dict[int, float]) -> None:
    print(*(f"{n}: {us:.0f}" for n, us in times.items() if n.bit_count() == 1), sep=", ")
    steps = sorted(itertools.pairwise(times), key=lambda pair: times[pair[0]] / times[pair[1]])
    for before, after in steps[:8]:
        cost = times[after] / times[before] - 1
        print(f"{before} to {after} tokens: {times[before]:.1f} to {times[after]:.1f} us, {cost:+.1%}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="deepseek-v3.2")
    for name, default in (("--tp", 8), ("--context", 8192), ("--most", 512)):
        parser.add_argument(name, type=int, default=default)
    calls = calls_by_size(**vars(args := parser.parse_args()))
    report({n: timing.microseconds(calls(n), 7) for n in range(1, args.most + 1)})


if __name__ == "__main__":
    main()
