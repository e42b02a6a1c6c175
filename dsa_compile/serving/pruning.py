"""Run a model's last layers only on the tokens of a prompt that can change a result.

A token *matters* if its hidden state is read, or if a later request may go on from its windows. Where the remaining
layers see other tokens only through windows, a token acts on those at most so many positions after it: their *reach*.
An engine gives each token's distance to the next one that matters, and the model asks `Batch.within(reach)` for the
tokens to go on with.

It gets the nearest ones, in a count that the host knows, so nothing waits for the device. That count is rounded up.
The extra tokens, like those at the far end of the reach, read stale rows, and nothing reads their results.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..compiler.hooks import has_hooks
from ..formats.errors import DsaError
from ..model import protocol
from ..model.picks import picks_of
from ..ops.batch import Pruning

GRAIN = 256  # tokens: leaving out fewer would save less than copying the rest costs
Integers = NDArray[np.int64]


def usable_reach(model: nn.Module) -> int | None:
    """The model's `max_reach`, unless something needs every token in every layer.

    Hooks and recorded picks would lack rows, a `forward` may read any, and peers need equal counts of tokens.
    """
    if not (reach := protocol.max_reach(model)):
        return None
    uses_picks = any(picks.is_recording or picks.given is not None for picks in picks_of(model).values())
    is_watched = uses_picks or has_hooks(model) or not protocol.forward_adds_nothing(model)
    return None if is_watched or protocol.peers_of(model).size > 1 else reach


def check_distances(distances: Tensor, tokens: Tensor) -> None:
    is_whole = distances.dtype in (torch.int32, torch.int64)
    if distances.shape != tokens.shape or not is_whole or not distances.is_cpu or (distances < 0).any():
        found = f"{distances.dtype} {list(distances.shape)} on {distances.device}"
        raise DsaError(f"distances must be {len(tokens)} integers on the CPU, none negative, got {found}")


def rounded(counts: Integers) -> Integers:
    return np.maximum(1, -(-counts // GRAIN)) * GRAIN


def counts_within(distances: Integers, max_reach: int) -> Integers:
    """How many tokens to keep at each reach from 0 to `max_reach`."""
    at_each = np.bincount(np.minimum(distances, max_reach + 1), minlength=max_reach + 2)
    return rounded(at_each.cumsum()[:-1])


def ranks_of(distances: Integers) -> Integers:
    """Each token's place if the nearest come first."""
    ranks = np.empty(len(distances), np.int64)
    ranks[distances.argsort(kind="stable")] = np.arange(len(distances))
    return ranks


def plan(distances: Integers, max_reach: int, device: torch.device) -> Pruning | None:
    """None if no token can be left out."""
    counts = counts_within(distances, max_reach)
    if counts[0] >= len(distances):
        return None
    ranks = torch.from_numpy(ranks_of(distances)).to(device, non_blocking=True)
    return Pruning(ranks, counts.tolist(), len(distances))
