"""The launcher of topk.cu."""

from ctypes import c_longlong

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.indexer import Context
from .. import tuning
from .launch import launch, runtime


def topk(scores: Tensor, context: Context, page_size: int, k: int) -> tuple[Tensor, Tensor]:
    tokens, length = scores.shape
    if scores.stride(1) != 1 or scores.stride(0) % 4 or scores.stride(0) < length or scores.data_ptr() % 16:
        scores = F.pad(scores, (0, 4 - length % 4)).contiguous()  # rows are read 16 bytes at a time
    table, requests, positions = context.block_table.int().contiguous(), *(t.contiguous() for t in context[1:])
    requests = requests.to(positions.dtype)
    settings, index = tuning.topk(tokens), "i64" if positions.dtype == torch.int64 else "int"
    cluster, threads = settings["cluster"], settings["THREADS"]
    defines = {"CLUSTER": cluster, "THREADS": threads, "PAGE": page_size, "INDEX": index}
    kernel = runtime().function("topk.cu", "select_top_k", scores.device, **defines)
    picks, slots = (scores.new_empty((tokens, k), dtype=torch.int32) for _ in range(2))
    tensors, strides = (scores, table, requests, positions, picks, slots), (scores.stride(0), table.stride(0))
    sizes = *map(c_longlong, strides), length, k
    launch(kernel, (tokens * cluster, 1), threads, *tensors, *sizes, cluster=cluster)
    return picks, slots
