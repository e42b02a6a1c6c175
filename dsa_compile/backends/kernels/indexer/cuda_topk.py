"""The launcher of topk.cu."""

from ctypes import c_longlong
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops.indexer import Context
from ... import tuning
from ...tuning import indexer_rules
from ..cuda.launch import build, launch

HELD_KEYS = 32  # the most that a thread keeps in its registers


def _select(
    scores: Tensor, where: tuple[Tensor | None, ...], page_size: int, picks: Tensor, slots: Tensor, index: str = "int"
) -> None:
    (tokens, length), table = scores.shape, where[0]
    if scores.stride(1) != 1 or scores.stride(0) % 4 or scores.stride(0) < length or scores.data_ptr() % 16:
        scores = F.pad(scores, (0, 4 - length % 4)).contiguous()  # rows are read 16 bytes at a time
    settings = indexer_rules.topk(tokens)
    cluster, usual = settings["cluster"], settings["THREADS"]
    fewer = settings.get("SHORT_ROW_THREADS", usual)
    threads = fewer if length <= HELD_KEYS * fewer else usual
    defines: dict[str, Any] = {"CLUSTER": cluster, "PAGE": page_size, "INDEX": index}
    defines["ASCENDING"] = int(tuning.is_invariant())
    # Both are built now, so that no later step waits for the other.
    kernels = {n: build("topk.cu", "select_top_k", scores.device, THREADS=n, **defines) for n in {usual, fewer}}
    strides = scores.stride(0), 0 if table is None else table.stride(0)
    sizes = *map(c_longlong, strides), length, picks.shape[1]
    launch(kernels[threads], (tokens * cluster, 1), threads, scores, *where, picks, slots, *sizes, cluster=cluster)


def topk(scores: Tensor, context: Context, page_size: int, k: int) -> tuple[Tensor, Tensor]:
    table, requests, positions = context.block_table.int().contiguous(), *(t.contiguous() for t in context[1:])
    picks, slots = (scores.new_empty((len(scores), k), dtype=torch.int32) for _ in range(2))
    where, index = (table, requests.to(positions.dtype), positions), "i64" if positions.dtype == torch.int64 else "int"
    _select(scores, where, page_size, picks, slots, index)
    return picks, slots


def dense_topk(scores: Tensor, k: int) -> Tensor:
    picks = scores.new_empty((len(scores), k), dtype=torch.int32)
    _select(scores, (None, None, None), 0, picks, picks)
    return picks
