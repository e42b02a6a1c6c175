"""A group of processes, and the collectives that the model calls on it."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.errors import DsaError

# Functional collectives by group name: they are traced into the graph, on meta tensors too, with no group started.
_ops = torch.ops._c10d_functional


class Ranks(NamedTuple):
    """Which of `size` processes this is. Alone, no method adds anything to a graph."""

    rank: int = 0
    size: int = 1
    group: str = ""

    @staticmethod
    def of(group: "dist.ProcessGroup | None" = None) -> "Ranks":
        """A started process group; the default one for None."""
        if not dist.is_initialized():
            raise DsaError("a parallel model needs a process group: call torch.distributed.init_process_group first")
        group = group or dist.group.WORLD
        assert group is not None
        return Ranks(group.rank(), group.size(), group.group_name)

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _ops.wait_tensor(_ops.all_reduce(x, "sum", self.group))

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's rows, in rank order. All must bring the same number."""
        return x if self.size == 1 else _ops.wait_tensor(_ops.all_gather_into_tensor(x, self.size, self.group))

    def gather_text(self, text: str, device: torch.device) -> list[str]:
        """Every rank's text, in rank order. It waits for the host."""
        own = torch.tensor(list(text.encode()), dtype=torch.uint8, device=device)
        longest = int(self.gather(torch.tensor([len(own)], device=device)).max())
        rows = self.gather(torch.nn.functional.pad(own, (0, longest - len(own)))[None])
        return [bytes(row).rstrip(b"\0").decode() for row in rows.tolist()]

    def sum_own(self, x: Tensor) -> Tensor:
        """The sum over ranks of the rows that this one brought to `gather`."""
        return x if self.size == 1 else _ops.wait_tensor(_ops.reduce_scatter_tensor(x, "sum", self.size, self.group))


ALONE = Ranks()
