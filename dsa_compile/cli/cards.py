"""The target of each card, for `--target`."""

import re

CARDS = {
    "sm80": ("a100", "a800", "a30", "a10", "a40", "l4", "l40", "l40s", "rtx3090", "rtx4090"),
    "sm90": ("h100", "h200", "h800", "h20", "gh200"),
    "sm100": ("b100", "b200", "b300", "gb200", "gb300"),
    "sm120": ("rtx5090", "rtxpro6000", "gb10"),
    "gfx942": ("mi300a", "mi300x", "mi308x", "mi325x"),
    "gfx950": ("mi350x", "mi355x"),
}


def target_named(name: str) -> str:
    """The target that a card or a target is, as in `H100`, `NVIDIA H100 80GB HBM3` or `sm_90`. Other names stay."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    runs = {"".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop)}
    found = [target for target, cards in CARDS.items() if not runs.isdisjoint((target, *cards))]
    return found[0] if len(found) == 1 else name
