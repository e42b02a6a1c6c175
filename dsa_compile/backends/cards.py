"""The target of each card, for the `target` option."""

import re

from .table import GPUS


def target_named(name: str) -> str:
    """The target that a card or a target is, as in `H100`, `NVIDIA H100 80GB HBM3` or `sm_90`. Other names stay."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    runs = {"".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop)}
    found = [target for target, record in GPUS.items() if not runs.isdisjoint((target, *record.cards))]
    return found[0] if len(found) == 1 else name
