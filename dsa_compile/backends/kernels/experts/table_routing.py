"""Look each token's experts up in a table, and weigh them by the router's scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.experts import ExpertTable, Routing
from ....ops.formula import SIGMOID
from ...codegen import triton_function
from ...launches import Partial
from ...tuning import power_of_two
from ..common import dense_rows, launch, pdl_wait


@triton.jit
def _route_by_table(
    logits: tl.tuple,
    table: tl.tuple,
    keys: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    SCORING: tl.constexpr,
    SPLITS: tl.constexpr,
    COUNT: tl.constexpr,
    K: tl.constexpr,
    SCALE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`logits` has its strides by split and by token, and `table` its row stride and its number of rows."""
    pdl_wait(PDL)
    token, picks, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_E)[None, :]
    key = tl.load(keys + token).to(tl.int64)
    key = tl.where(key < 0, key + table[2], key)
    chosen = tl.load(table[0] + key * table[1] + picks, (picks < K) & (key >= 0) & (key < table[2]), -1)
    total = tl.zeros((1, BLOCK_E), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(logits[0] + split * logits[1] + token * logits[2] + index, index < COUNT, 0.0)
    scores = tl.sum(tl.where(index == chosen[:, None], SCORING((total,), index < COUNT)[0], 0.0), 1)
    if NORMALIZE:
        scores /= tl.sum(scores) + EPS
    tl.store(weights + token * K + picks, scores * SCALE, picks < K)
    tl.store(experts + token * K + picks, chosen, picks < K)


def route_by_table(given: Tensor | Partial, lookup: ExpertTable, routing: Routing) -> tuple[Tensor, Tensor]:
    logits, table = dense_rows(given.parts if isinstance(given, Partial) else given[None]), dense_rows(lookup.table)
    (splits, tokens, count), k = logits.shape, routing.k
    weights, experts = logits.new_empty((tokens, k)), logits.new_empty((tokens, k), dtype=torch.int64)
    launch(
        _route_by_table,
        (tokens,),
        (logits, *logits.stride()[:2]),
        (table, table.stride(0), len(table)),
        lookup.keys.contiguous(),
        weights,
        experts,
        SCORING=triton_function(routing.scoring or SIGMOID),
        SPLITS=splits,
        COUNT=count,
        K=k,
        SCALE=routing.scale,
        NORMALIZE=routing.normalize,
        EPS=routing.eps,
        BLOCK_K=power_of_two(k),
        BLOCK_E=power_of_two(count),
        num_warps=power_of_two(count // 128, 1, 8),
    )
    return weights, experts
