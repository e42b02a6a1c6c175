"""Time the decode attention block at every step size, and show where one more token costs the most.

python -m dsa_compile.benchmarks.sweep --model deepseek-v3.2 --tp 8 --context 8192 --most 512

It needs a GPU. With DeepGEMM and FlashMLA installed, their hand-made chain is timed at each power of two.
"""

import functools
import itertools
from typing import Any

import torch

from ..backends.targets import missing
from ..serving.compiled import compiled, mark_arguments
from . import blocks, command, timing
from .blocks import AttentionBlock, Case

COPIES, REPLAYS = 4, 7


def first_tokens(count: int, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    hidden, residual, _, angles, batch, cache = inputs
    hidden, residual, *angles = (tensor[:count].clone() for tensor in (hidden, residual, *angles))
    batch = batch.map_tokens(lambda tensor, _: tensor[:count].clone())
    mark_arguments(hidden, residual, *angles, batch)
    return hidden, residual, None, tuple(angles), batch, cache


def beside_the_vendors(steps: list[tuple[AttentionBlock, tuple[Any, ...]]]) -> str:
    if missing("deep_gemm") or missing("flash_mla"):
        return ""
    from . import vendor_chain

    calls = [functools.partial(vendor_chain.attention(block), *inputs) for block, inputs in steps]
    return f", vendor_chain {timing.microseconds(calls, REPLAYS):.1f}"


def print_steepest(times: dict[int, float]) -> None:
    steps = sorted(itertools.pairwise(times), key=lambda pair: times[pair[0]] / times[pair[1]])
    for before, after in steps[:8]:
        cost = times[after] / times[before] - 1
        print(f"{before} to {after} tokens: {times[before]:.1f} to {times[after]:.1f} us, {cost:+.1%}")


@torch.no_grad()
def main() -> None:
    parser = command.parser(__doc__)
    for name, default in (("--tp", 8), ("--context", 8192), ("--most", 512)):
        parser.add_argument(name, type=int, default=default)
    asked, device = command.on_a_gpu(parser)
    case = Case(asked.model, asked.tp, asked.most, asked.context, asked.most)
    make, forward = functools.partial(AttentionBlock, case.config), compiled(AttentionBlock.forward, "dsa")
    copies = [
        (blocks.random_block(make, "fp8_block", device, seed), blocks.attention_inputs(case, device, fp8=True))
        for seed in range(COPIES)
    ]
    times = {}
    for tokens in range(1, asked.most + 1):
        steps = [(block, first_tokens(tokens, inputs)) for block, inputs in copies]
        calls = [functools.partial(forward, block, *inputs) for block, inputs in steps]
        times[tokens] = timing.microseconds(calls, REPLAYS)
        if tokens.bit_count() == 1:
            block, (*_, cache) = steps[0]
            size = blocks.attention_bytes(case._replace(batch=tokens, requests=tokens), block, cache)
            time = timing.beside_floor(times[tokens], size / timing.bandwidth())
            print(f"{tokens} tokens: {time}{beside_the_vendors(steps)}", flush=True)
    print_steepest(times)


if __name__ == "__main__":
    main()
