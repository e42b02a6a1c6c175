"""The launcher of route.cu."""

from ctypes import c_float, c_longlong

import torch
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.experts import Routing
from ....ops.formula import SIGMOID
from ...codegen import cuda_body
from ...launches import Partial
from ..common import dense_rows
from ..cuda.launch import build, launch


def route(given: Tensor | Partial, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = dense_rows(given.parts if isinstance(given, Partial) else given[None])
    (splits, tokens, count), k = logits.shape, routing.k
    weights, experts = logits.new_empty((tokens, k)), logits.new_empty((tokens, k), dtype=torch.int64)
    warps = cdiv(count, 32)
    kernel = build(
        "route.cu",
        "route",
        logits.device,
        EXPERTS=count,
        TOP_K=k,
        SPLITS=splits,
        NORMALIZE=int(routing.normalize),
        SCORING=cuda_body(routing.scoring or SIGMOID),
        KEPT=routing.kept_groups if routing.kept_groups < routing.groups else warps,
        RANKED_BY=routing.ranked_by,
    )
    tensors = logits, None if bias is None else bias.contiguous(), weights, experts
    strides = map(c_longlong, logits.stride()[:2])
    launch(kernel, (tokens, 1), 32 * warps, *tensors, *strides, c_float(routing.scale), c_float(routing.eps))
    return weights, experts
