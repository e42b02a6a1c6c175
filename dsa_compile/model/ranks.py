"""A group of processes, and the collectives that the model calls on it."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.errors import DsaError
from ..ops import exchange

# Functional collectives by group name: they are traced into the graph, on meta tensors too, with no group started.
_ops = torch.ops._c10d_functional


class Ranks(NamedTuple):
    """Which of `size` processes this is. Alone, no method adds anything to a graph."""

    rank: int = 0
    size: int = 1
    group: str = ""

    @staticmethod
    def of(group: "dist.ProcessGroup | None" = None, device_type: str = "cpu") -> "Ranks":
        """A started process group, the default one for None, that can serve tensors on such a device."""
        if not dist.is_initialized():
            raise DsaError("a parallel model needs a process group: call torch.distributed.init_process_group first")
        group = group or dist.group.WORLD
        assert group is not None
        if device_type == "cuda" and group.size() > 1 and "cuda:gloo" in dist.get_backend_config(group):
            raise DsaError("gloo cannot gather tensors on a GPU: start the process group with the backend nccl")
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
        if not longest:
            return [""] * self.size
        rows = self.gather(torch.nn.functional.pad(own, (0, longest - len(own)))[None])
        return [bytes(row).rstrip(b"\0").decode() for row in rows.tolist()]

    def part(self, x: Tensor) -> Tensor:
        """This rank's term of a sum that comes to `x`."""
        return torch.zeros_like(x) if self.rank else x

    def all_compute(self, x: Tensor) -> None:
        """Promise that every rank computes `x` from the same inputs, so that a compiler may share the work out."""
        if self.size > 1:
            exchange.replicated(x, self.rank, self.size, self.group)

    def dispatch(self, x: Tensor, weights: Tensor, experts: Tensor, held: int) -> tuple[Tensor, Tensor, Tensor]:
        """Send tokens to the ranks of their experts, of which each holds `held`. Expert -1 is on no rank."""
        return exchange.dispatch(x, weights, experts, held, self.rank, self.size, self.group)

    def combine(self, results: Tensor, experts: Tensor, held: int) -> Tensor:
        """Send the results for what `dispatch` gave back to each token's rank, and add them up there."""
        return exchange.combine(results, experts, held, self.rank, self.size, self.group)


ALONE = Ranks()
