"""Time how fast one rank reads its share of a checkpoint, beside a loop that reads as vLLM does by default.

    python -m dsa_compile.benchmarks.loading FOLDER --ranks 8 --parallel tensor --cold

The loop maps each file, cuts one tensor at a time and copies it to the device. Its destinations are worked out
beforehand, so vLLM itself can only be slower. Our time includes reading the headers and allocating the model.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..backends.targets import default_device
from ..model.checkpoints import build, tensor_names
from ..model.checkpoints.entries import WeightEntry, store
from ..model.checkpoints.load_model import Source
from ..model.families.deepseek.transformer import CausalLM
from ..model.ranks import Ranks
from ..model.sharding import MODES, shard

Destinations = dict[str, tuple[torch.Tensor, WeightEntry]]


def drop_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def destinations(model: CausalLM) -> Destinations:
    entries = tensor_names.entries(model)
    return {name: (tensor, entry) for entry in entries for name, tensor in entry.tensors()}


def one_tensor_at_a_time(files: list[Path], wanted: Destinations) -> None:
    for path in files:
        with safe_open(path, "pt") as file:
            for name in filter(wanted.__contains__, file.keys()):
                (target, entry), values = wanted[name], file.get_tensor(name)
                if (cut := entry.cut) and target.ndim:
                    (run,) = cut.runs(target.shape, values.shape)
                    values = values.movedim(cut.axis, 0)[run].movedim(0, cut.axis)
                store(target, values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a checkpoint under DeepSeek's tensor names")
    parser.add_argument("--ranks", type=int, default=1, help="time the last of this many")
    parser.add_argument("--parallel", choices=MODES, default="tensor")
    parser.add_argument("--mtp", action="store_true", help="with the multi-token prediction layer")
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache before each run")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    source, device = Source.open(args.folder), default_device()
    files = sorted(args.folder.glob("*.safetensors"))

    def timed(function: Callable[..., Any], *arguments: Any) -> float:
        drop_page_cache(files if args.cold else [])
        start = time.perf_counter()
        function(*arguments)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    print(f"{'run':>3} {'share, GB':>10} {'tensors':>8} {'plan, s':>8} {'ours, s':>8} {'the loop, s':>12}")
    for run in range(args.runs):
        start = time.perf_counter()
        model = shard(source.plan(mtp=args.mtp), args.parallel, Ranks(args.ranks - 1, args.ranks))
        planning = time.perf_counter() - start
        ours = timed(source.load, model, device)
        wanted = destinations(model)
        theirs, size = timed(one_tensor_at_a_time, files, wanted), build.weight_bytes(model) / 1e9
        print(f"{run:3} {size:10.2f} {len(wanted):8} {planning:8.2f} {ours:8.2f} {theirs:12.2f}", flush=True)
        del model, wanted


if __name__ == "__main__":
    main()
