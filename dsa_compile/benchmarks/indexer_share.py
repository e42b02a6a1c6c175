"""Time the prefill indexer's scores and top-k on all tokens, and on the share that `deal_indexer` leaves one rank.

python -m dsa_compile.benchmarks.indexer_share --tp 8 --tokens 4096 --context 32768

It needs one GPU. The gather of the picks is not timed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.targets import target_of
from ..formats.caches import locate
from ..model.families.deepseek.config import PRESETS
from ..passes.collectives import share_of
from . import command, timing


def on_share(run: Callable[..., Any], args: tuple[Any, ...], rank: int, size: int) -> Any:
    """It includes copying the rank's queries."""
    queries, cache, where, k = args
    own = share_of(queries.q, rank, size)
    return run(queries.rows(own), cache, where.rows(own), k)


def main() -> None:
    parser = command.parser(__doc__)
    for name, default in (("tp", 8), ("tokens", 4096), ("context", 32768)):
        parser.add_argument(f"--{name}", type=int, default=default)
    asked, device = command.on_a_gpu(parser)
    target = target_of(device)
    op, args = Samples(PRESETS[asked.model], asked.tokens, asked.context, device, 1, target=target).case("indexer")
    launch = Chooser.of(target).choose(op, args)
    run, where, page_size = launch.bind(), args[2], args[1].layout.page_size

    def timed(function: Callable[..., Any], *args: Any) -> float:
        return timing.microseconds([functools.partial(function, *args)], timing.SUSTAINED)

    whole, picks = timed(run, *args), run(*args)[0]
    floor = (args[0].q.nbytes + args[1].data.nbytes + 2 * picks.nbytes) / timing.bandwidth()  # picks and their slots
    print(f"{asked.tokens} tokens at {asked.context}, {launch}: {timing.beside_floor(whole, floor)}")
    for rank in (0, asked.tp - 1):
        own, share = on_share(run, args, rank, asked.tp)[0], timed(on_share, run, args, rank, asked.tp)
        same = own.sort().values == picks[share_of(picks, rank, asked.tp)].sort().values
        print(f"rank {rank}: {share:.0f} us, {share / whole:.3f} of it; {same.all(1).float().mean():.1%} of rows alike")
    slots = timed(torch.compile(locate), where.block_table, where.requests, picks, page_size)
    print(f"finding all picks' slots, which the whole indexer does in its top-k: {slots:.0f} us")


if __name__ == "__main__":
    main()
