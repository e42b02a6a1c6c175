"""What a parallel model calls beside torch's collectives: the experts' all-to-all, and a note of what ranks repeat."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Up to here a collective costs its latency and not its bytes, so waiting for the host would lose more than it saves.
FEW_TOKENS = 256
LIBRARY = torch.library.Library("dsa", "FRAGMENT")
c10d = torch.ops._c10d_functional
# For each group, the way back for rows that a vendor's kernel has dispatched in an order of its own.
PENDING: dict[str, Callable[[Tensor], Tensor]] = {}


class Deal(NamedTuple):
    """Rank r of a group holds experts `r * held` to `(r + 1) * held`. All bring the same number of tokens."""

    held: int
    rank: int
    size: int
    group: str

    def _gathered(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        parts = c10d.all_gather_into_tensor_coalesced(list(map(_as_bytes, tensors)), self.size, self.group)
        return [c10d.wait_tensor(part).view(t.dtype) for part, t in zip(parts, tensors)]

    def _routes(self, experts: Tensor) -> tuple[Tensor, Tensor, list[int], list[int]]:
        """From every rank's picks: the tokens that leave, the rows that arrive, and how many go to and from each."""
        ranks = torch.arange(self.size, device=experts.device)[:, None, None]
        wanted = (experts // self.held == ranks).any(2).unflatten(1, (self.size, -1))  # [to, from, token]
        leaving, arriving = wanted[:, self.rank], wanted[self.rank]
        sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
        return leaving.nonzero()[:, 1], arriving.flatten().nonzero()[:, 0], sent, received

    def _moved(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return c10d.wait_tensor(c10d.all_to_all_single(rows, received, sent, self.group))

    def dispatch(self, rows: Sequence[Tensor], weights: Tensor, experts: Tensor) -> list[Tensor]:
        """Each of `rows`, `weights` and `experts` for all ranks' tokens. A row that no expert here wants may be 0."""
        if _sends_all(experts, len(experts)):
            return self._gathered([*rows, weights, experts])
        weights, experts = self._gathered([weights, experts])
        leaving, arriving, sent, received = self._routes(experts)
        moved = (self._moved(_as_bytes(t)[leaving], sent, received) for t in rows)
        placed = (t.new_zeros(len(experts), t.shape[1]).index_put_((arriving,), t) for t in moved)
        return [*(t.view(like.dtype) for t, like in zip(placed, rows)), weights, experts]

    def combine(self, results: Tensor, experts: Tensor) -> Tensor:
        """The sum of all ranks' results for this one's tokens. `experts` are those that `dispatch` gave."""
        if way_back := PENDING.pop(self.group, None):
            return way_back(results)
        tokens = len(results) // self.size
        if _sends_all(results, tokens):
            return c10d.wait_tensor(c10d.reduce_scatter_tensor(results.contiguous(), "sum", self.size, self.group))
        leaving, arriving, sent, received = self._routes(experts)
        total = results.new_zeros(tokens, results.shape[1], dtype=torch.promote_types(results.dtype, torch.float32))
        back = self._moved(results[arriving], received, sent)
        for owners, part in zip(leaving.split(sent), back.split(sent)):  # rank by rank, so every run adds alike
            total.index_add_(0, owners, part.to(total.dtype))
        return total.to(results.dtype)


def _as_bytes(rows: Tensor) -> Tensor:
    """gloo has no FP8, and takes one dtype at a time. A single column may have any stride and count as contiguous."""
    return rows.contiguous().as_strided(rows.shape, (rows.shape[1], 1)).view(torch.uint8)


def _sends_all(like: Tensor, tokens: int) -> bool:
    """NCCL takes a message's size from the host, which a CUDA graph cannot ask."""
    return not tokens or (like.is_cuda and (tokens <= FEW_TOKENS or torch.cuda.is_current_stream_capturing()))


def for_all(x: Tensor, size: int) -> Tensor:
    return x.new_empty(size * x.shape[0], x.shape[1])


_DEAL = "int held, int rank, int size, str group"
LIBRARY.define(f"dispatch(Tensor x, Tensor weights, Tensor experts, {_DEAL}) -> (Tensor, Tensor, Tensor)")
LIBRARY.define(f"combine(Tensor results, Tensor experts, {_DEAL}) -> Tensor")
LIBRARY.define("replicated(Tensor x, int rank, int size, str group) -> ()")
LIBRARY.impl("dispatch", lambda x, w, e, *deal: tuple(Deal(*deal).dispatch([x], w, e)), "CompositeExplicitAutograd")
LIBRARY.impl("combine", lambda x, experts, *deal: Deal(*deal).combine(x, experts), "CompositeExplicitAutograd")
LIBRARY.impl("replicated", lambda *_: None, "CompositeImplicitAutograd")  # our passes see it, other compilers nothing
torch.library.register_fake("dsa::dispatch", lambda *args: tuple(for_all(x, args[5]) for x in args[:3]), lib=LIBRARY)
torch.library.register_fake(
    "dsa::combine", lambda x, _, held, rank, size, group: x.new_empty(x.shape[0] // size, x.shape[1]), lib=LIBRARY
)

dispatch = torch.ops.dsa.dispatch.default
combine = torch.ops.dsa.combine.default
replicated = torch.ops.dsa.replicated.default
