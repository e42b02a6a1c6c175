"""Score whole sequences with the plain module, so that a trainer can take gradients."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats.errors import DsaError
from ..model import protocol
from ..model.caches import declared, is_drafters
from ..model.picks import replay_picks
from .caches import PAGE_SIZE, allocate_caches
from .paging import Paging
from .settings import checked_prompts


def token_logprobs(
    model: protocol.Model,
    sequences: Sequence[Sequence[int] | Tensor] | Tensor,
    picks: Sequence[Mapping[str, Any]] | None = None,
) -> list[Tensor]:
    """For each sequence, the float32 log-probability of every token after the first, from one plain forward pass.

    With the `picks` that `generate` returned for these sequences, the pass takes the rollout's path.
    """
    protocol.check(model)
    if protocol.ranks_of(model).size * protocol.peers_of(model).size > 1:
        raise DsaError("token_logprobs takes a whole model: no gradient passes between the ranks of a parallel one")
    ids, device = checked_prompts(sequences, model.config), protocol.device_of(model)
    lengths = [len(sequence) - 1 for sequence in ids]  # the last token is only predicted
    if 0 in lengths:
        raise DsaError(f"sequence {lengths.index(0) + 1} has one token, so there is none to score")
    if isinstance(picks, Sequence) and len(picks) != len(ids):
        raise DsaError(f"picks has {len(picks)} entries, but there are {len(ids)} sequences")

    paging = Paging(model, PAGE_SIZE, chunk=max(lengths), drafts=0)
    tables, pages = paging.tables_in_order(lengths, device)
    caches = allocate_caches(model, pages, target="cpu")  # the target on which no cache is quantized
    caches = [cache for path, cache in zip(declared(model), caches) if not is_drafters(path)]
    with torch.device(device):
        tokens = torch.tensor([token for sequence in ids for token in sequence[:-1]])
        following = torch.tensor([token for sequence in ids for token in sequence[1:]])
        positions = torch.cat([torch.arange(length) for length in lengths])
        requests = torch.arange(len(ids)).repeat_interleave(torch.tensor(lengths))
    batch = paging.batch(tables, positions, requests, None)
    with contextlib.nullcontext() if picks is None else replay_picks(model, picks, batch):
        if protocol.has_forward(model):
            logits = model(tokens, batch, caches)
        else:
            logits = model.logits(model.hidden_states(tokens, batch, caches))
    return list(logits.float().log_softmax(-1).gather(1, following[:, None])[:, 0].split(lengths))
