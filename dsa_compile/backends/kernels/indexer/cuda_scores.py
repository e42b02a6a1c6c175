"""The launcher of scores.cu."""

import ctypes
from ctypes import c_float, c_longlong

import torch
from torch import Tensor

from ....formats.caches import Pages
from ....formats.fp8 import cdiv
from ....ops.indexer import Context, Queries, Select
from ...tuning import indexer_rules
from ..common import dense_rows
from ..cuda.launch import aligned, build, in_words, launch
from .scores import in_chunks

TILE = 64  # the keys that a warpgroup scores at a time


def write_scores(queries: Queries, cache: Pages, context: Context, k: int, out: Tensor) -> None:
    """Only the rows of tokens that see more than `k` keys are written."""
    (tokens, heads, width), rotation, length = queries.q.shape, queries.rotation, out.shape[1]
    q, weights = in_words(queries.q), dense_rows(queries.weights)
    table, positions = dense_rows(context.block_table.int()), context.positions.contiguous()
    requests = context.requests.to(positions.dtype).contiguous()
    angles = [aligned(rotation.cos), aligned(rotation.sin)] if rotation else []

    settings = indexer_rules.cuda_scores(tokens, heads)
    splits = max(1, min(settings["blocks"] // tokens, cdiv(length, TILE * settings["WARPGROUPS"])))
    kernel = build(
        "scores.cu",
        "scores",
        q.device,
        settings["RUN"] * heads * (width + 4)
        + settings["STAGES"] * settings["WARPGROUPS"] * TILE * width,  # sizeof(Shared)
        HEADS=heads,
        PAGE=cache.layout.page_size,
        INDEX="i64" if positions.dtype == torch.int64 else "int",
        WEIGHT="float" if weights.dtype == torch.float32 else "u16",
        ROPE_START=rotation.start if rotation else 0,
        ROPE_WIDTH=rotation.width if rotation else 0,
        INTERLEAVED=int(bool(rotation and rotation.interleaved)),
        **{name: settings[name] for name in ("WARPGROUPS", "STAGES", "RUN")},
    )
    pointers = [q.data_ptr(), weights.data_ptr(), *([t.data_ptr() for t in angles] or [0, 0])]
    given = (ctypes.c_int64 * 7)(*pointers, *q.stride()[:2], weights.stride(0))
    tensors = aligned(cache.data), table, requests, positions, out
    strides = c_longlong(out.stride(0)), c_longlong(table.stride(0))
    sizes = length, k, splits * settings["keys_for_a_run"]
    threads = 128 * settings["WARPGROUPS"]
    launch(kernel, (tokens, splits), threads, given, *tensors, *strides, *sizes, c_float(queries.scale))


def indexer(queries: Queries, cache: Pages, context: Context, k: int, *, select: Select) -> tuple[Tensor, Tensor]:
    length = context.block_table.shape[1] * cache.layout.page_size

    def score(rows: slice, part: Context) -> Tensor:
        out = queries.q.new_empty((len(part.requests), length), dtype=torch.float32)
        write_scores(queries.rows(rows), cache, part, k, out)
        return out

    return in_chunks(score, context, cache.layout.page_size, k, select)
