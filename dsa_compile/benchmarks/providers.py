"""Time each installed provider's kernel for one rank's routed experts, on the same weights and picks.

python -m dsa_compile.benchmarks.providers --experts 32 --tokens 1 64 1024

It needs a GPU. A kernel that takes FP8 activations is given them, as the norm before it would.
"""

import argparse
import dataclasses
import functools
from collections.abc import Iterator

import torch

from ..backends.checks.check import contracted, row_error
from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.launches import Launch
from ..backends.targets import default_device, target_of
from ..backends.vendors.flashinfer.contracts import BLOCKS, PER_TENSOR
from ..model.families.deepseek.config import PRESETS
from . import timing


def timed(samples: Samples) -> Iterator[str]:
    op, args = samples.case("routed experts")
    want = op.reference(*args)
    for kernel in Chooser.of(samples.target).installed(op.name):
        if not kernel.refuses(*args):
            call = functools.partial(Launch(op, kernel).bind(), *contracted(kernel, args))
            yield f"{kernel.provider} {timing.microseconds([call] * 2):.0f} us, error {row_error(call(), want):.3f}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="deepseek-v3.2", choices=list(PRESETS))
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 64, 1024])
    asked, device = parser.parse_args(), default_device()
    if device.type != "cuda":
        parser.error("it needs a GPU")
    sizes = dataclasses.replace(PRESETS[asked.model], n_routed_experts=asked.experts)
    for format in (BLOCKS, PER_TENSOR):
        for tokens in asked.tokens:
            samples = Samples(sizes, tokens, 64, device, format=format, target=target_of(device))
            print(f"{format}, {tokens} tokens:", "; ".join(timed(samples)), flush=True)


if __name__ == "__main__":
    main()
