"""What follows an indexer's scores when it works in two levels: a top-k of blocks of rows, and a top-k within those."""

import torch
from torch import Tensor

from ..engine.pattern import Template


def _best_blocks(scores: Tensor, newest: Tensor, count: int) -> Tensor:
    peaks = scores.amax(-1)
    return peaks.masked_fill(torch.arange(peaks.shape[1]) == newest[:, None], torch.inf).topk(count).indices


def _best_within(scores: Tensor, blocks: Tensor, last: Tensor, k: int) -> Tensor:
    is_kept = torch.zeros(scores.shape[:2], dtype=torch.bool).scatter(1, blocks, True)
    best = scores.masked_fill(~is_kept[..., None], -torch.inf).flatten(1).topk(k).indices
    return best.masked_fill(best > last[:, None], -1)


BEST_BLOCKS = Template(_best_blocks, {"scores": "t b r", "newest": "int: t"})
BEST_WITHIN = Template(_best_within, {"scores": "t b r", "blocks": "int: t c", "last": "int: t"})
