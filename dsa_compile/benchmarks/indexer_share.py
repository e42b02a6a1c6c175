"""Time the prefill indexer's scores and top-k on all tokens, and on the share that `deal_indexer` leaves one rank.

python -m dsa_compile.benchmarks.indexer_share --tp 8 --tokens 4096 --context 32768

It needs one GPU. The gather of the picks is not timed.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.targets import default_device, target_of
from ..formats.caches import locate
from ..model.families.deepseek.config import PRESETS
from ..passes.collectives import share_of
from . import timing


def on_share(run: Callable[..., Any], args: tuple[Any, ...], rank: int, size: int) -> Any:
    """It includes copying the rank's queries."""
    queries, cache, where, k = args
    own = share_of(queries.q, rank, size)
    return run(queries.rows(own), cache, where.rows(own), k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="deepseek-v3.2", choices=list(PRESETS))
    for name, default in (("tp", 8), ("tokens", 4096), ("context", 32768)):
        parser.add_argument(f"--{name}", type=int, default=default)
    asked, device = parser.parse_args(), default_device()
    if device.type != "cuda":
        parser.error("it needs a GPU")
    target = target_of(device)
    op, args = Samples(PRESETS[asked.model], asked.tokens, asked.context, device, 1, target=target).case("indexer")
    launch = Chooser.of(target).choose(op, args)
    run, where, page_size = launch.bind(), args[2], args[1].layout.page_size

    def timed(*call: Any) -> float:
        return timing.microseconds([functools.partial(*call)], timing.SUSTAINED)

    whole, picks = timed(run, *args), run(*args)[0]
    print(f"{asked.tokens} tokens at {asked.context} on {torch.cuda.get_device_name()}, {launch}: {whole:.0f} us")
    for rank in (0, asked.tp - 1):
        own, share = on_share(run, args, rank, asked.tp)[0], timed(on_share, run, args, rank, asked.tp)
        same = own.sort().values == picks[share_of(picks, rank, asked.tp)].sort().values
        print(f"rank {rank}: {share:.0f} us, {share / whole:.3f} of it; {same.all(1).float().mean():.1%} of rows alike")
    slots = timed(torch.compile(locate), where.block_table, where.requests, picks, page_size)
    print(f"finding all picks' slots, which the whole indexer does in its top-k: {slots:.0f} us")


if __name__ == "__main__":
    main()
