"""Time a linear attention layer between its large GEMMs, beside the time that its bytes take.

python -m dsa_compile.benchmarks.linear_attention --heads 8 --steps 1x1 1x4 64x1 256x1 1x8192

A step is requests x tokens for each. It keeps the states after each request's last four tokens, as with three drafts.
"""

import argparse
import dataclasses
import functools
from typing import Any

import torch

from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.targets import target_of
from ..formats.fp8 import cdiv
from ..ops.delta_layer import delta_layer, random_layer
from ..ops.recurrences import CarriedStates
from . import command, timing

KEPT, COLD_BYTES, MOST_COPIES = 4, 150 << 20, 16


def step_of(requests: int, each: int, heads: int, device: torch.device) -> tuple[tuple[Any, ...], int]:
    """The op's arguments, and the bytes of the states and activations that it must move."""
    tokens, kept = requests * each, min(each, KEPT)
    *convolved, decay, rate, norm, output, states = random_layer(Samples(None, tokens, each, device, requests), heads)
    index = torch.arange(tokens, device=device)
    to_end = each - 1 - index % each
    slots = (index // each * kept + to_end).masked_fill(to_end >= kept, -1)

    def cache(like: torch.Tensor) -> torch.Tensor:
        return like.new_empty(requests * kept, *like.shape[1:]).normal_()

    states = CarriedStates(
        cache(states.data), torch.arange(requests, device=device) * kept, index // each, slots, index
    )
    convolved = [inputs._replace(data=cache(inputs.data)) for inputs in convolved]
    moved = requests * (1 + kept) * states.data[0].nbytes + 4 * convolved[0].x.nbytes
    return (*convolved, decay, rate, norm, output, states), moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--steps", nargs="+", default=["1x1", "1x4", "64x1", "64x4", "256x1", "1x128", "1x8192"])
    asked, device = command.on_a_gpu(parser)
    for step in asked.steps:
        requests, each = map(int, step.split("x"))
        args, moved = step_of(requests, each, asked.heads, device)
        launch = dataclasses.replace(Chooser.of(target_of(device)).choose(delta_layer, args), preload=True)
        if launch.kernel is None:
            parser.error("this GPU has no kernel for the fused layer")
        copies = max(2, min(MOST_COPIES, cdiv(COLD_BYTES, moved)))
        calls = [
            functools.partial(launch.bind(), *step_of(requests, each, asked.heads, device)[0]) for _ in range(copies)
        ]
        print(f"{step}: {timing.beside_floor(timing.microseconds(calls), moved / timing.bandwidth())}", flush=True)


if __name__ == "__main__":
    main()
