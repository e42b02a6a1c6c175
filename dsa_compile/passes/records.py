"""What the rewrites leave on record for the report."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from ..graph.nodes import module_path, source_line


class Site(NamedTuple):
    """A place in the model, with what was done there or why nothing was."""

    where: str
    line: str
    text: str
    lossy: bool = False

    @staticmethod
    def at(nodes: Node | Sequence[Node], text: str, lossy: bool = False) -> "Site":
        """For several nodes, the place is the innermost module that holds them all."""
        nodes = [nodes] if isinstance(nodes, Node) else nodes
        levels = zip(*(module_path(node).split(".") for node in nodes))
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
        return Site(".".join(names[0] for names in shared), source_line(nodes[0]), text, lossy)


@dataclass
class RewriteRecord:
    name: str
    sites: list[Site] = field(default_factory=list)
    declined: list[Site] = field(default_factory=list)
    seconds: float = 0.0
    skipped: str | None = None  # why it did not run


class KernelRecord(NamedTuple):
    op: str
    where: str
    line: str
    provider: str
    rejected: tuple[tuple[str, str], ...]  # the providers passed over, each with the reason
    lossy: bool


class WeightRecord(NamedTuple):
    where: str
    stored: str
    runs_in: str
    why: str
