"""Small kernels that stand before or behind a vendor's. Unlike torch's, they keep a chain of PDL launches whole."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import GROUP, Activations, cdiv
from ..common import launch, pdl_wait


@triton.jit(do_not_specialize=["scale_stride"])
def _stage(
    given: tl.tuple,
    staged: tl.tuple,
    scale_stride: tl.tensor,
    wrap: tl.tensor,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Both tuples are (experts, weights, codes, scales)."""
    pdl_wait(PDL)
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    picks = token * K + lanes
    experts = tl.load(given[0] + picks, lanes < K).to(tl.int64)
    weights = tl.load(given[1] + picks, lanes < K).to(tl.float32)
    experts = tl.where(experts < 0, experts + wrap, experts)
    tl.store(staged[0] + picks, tl.where(weights == 0, -1, experts), lanes < K)
    tl.store(staged[1] + picks, weights, lanes < K)
    if GROUPS:
        groups = tl.arange(0, BLOCK_G)
        inside = groups < GROUPS
        words = (token * GROUPS + groups[:, None]) * 32 + lanes[None, :]  # of four codes each
        tl.store(staged[2] + words, tl.load(given[2] + words, inside[:, None]), inside[:, None])
        scales = tl.load(given[3] + groups * scale_stride + token, inside)
        tl.store(staged[3] + token * GROUPS + groups, scales, inside)


def stage(buffer: Any, x: Activations | None, experts: Tensor, weights: Tensor, wrap: int) -> None:
    """Fill a Mega MoE's buffer with the picks, and with FP8 rows and their scales.

    A pick of weight 0 becomes -1, which it skips. `wrap` is added to a negative expert.
    """
    given, staged = [experts.contiguous(), weights.contiguous()], [buffer.topk_idx, buffer.topk_weights]
    groups, stride = (0, 0) if x is None else (x.codes.shape[1] // GROUP, x.scales.stride(0))
    if x is not None:
        given += [x.codes.contiguous().view(torch.int32), x.scales]
        staged += [buffer.x.view(torch.int32), buffer.x_sf.view(torch.float32)]
    tokens, k = experts.shape
    sizes = {"K": k, "GROUPS": groups, "BLOCK_G": triton.next_power_of_2(max(groups, 1))}
    launch(_stage, (tokens,), tuple(given), tuple(staged), stride, wrap, **sizes)


@triton.jit(do_not_specialize=["tokens"])
def _widen(packed: tl.tensor, scales: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    pdl_wait(PDL)
    group, rows = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exponents = (tl.load(packed + group // 4 * tokens + rows, rows < tokens) >> (group % 4 * 8)) & 255
    tl.store(scales + group * tokens + rows, (exponents << 23).to(tl.float32, bitcast=True), rows < tokens)


def widen_scales(packed: Tensor, groups: int) -> Tensor:
    """Float32 scales [groups, tokens] from words [groups / 4, tokens] that each hold four groups' exponents."""
    tokens = packed.shape[1]
    scales = packed.new_empty((groups, tokens), dtype=torch.float32)
    launch(_widen, (groups, cdiv(tokens, 256)), packed, scales, tokens, BLOCK=256)
    return scales
