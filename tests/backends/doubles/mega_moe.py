"""Mega MoE as vLLM's DeepGEMM 2.8.1 has it, on sm100 and in a group of one."""

import math

import torch

from . import BF16, F32, FP8, I32, U8, expect, from_mx, from_nvfp4, in_nvfp4, scaled


class SymmBuffer:
    def __init__(
        self, group, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden,
        num_shared_experts=0, mma_type="fp8xfp4",
    ):  # fmt: skip
        assert (group.size(), group.rank(), num_shared_experts) == (1, 0, 0) and num_experts <= 512 and num_topk <= 32
        assert hidden % 256 == intermediate_hidden % {"fp8xfp4": 128, "fp4xfp4": 256, "bf16xbf16": 128}[mma_type] == 0
        assert intermediate_hidden <= 4096 and (hidden <= 4096 or hidden % 512 == 0)
        group.barrier()
        tokens, packed = -(-num_max_tokens_per_rank // 1920) * 1920, mma_type == "fp4xfp4"
        self.sizes, self.mma_type = (num_experts, hidden, intermediate_hidden), mma_type
        self.x = torch.zeros(tokens, hidden // 2, dtype=U8) if packed else torch.zeros(tokens, hidden, dtype=FP8)
        self.x_sf = torch.zeros(tokens, hidden // (64 if packed else 128), dtype=I32)
        if mma_type == "bf16xbf16":
            self.x, self.x_sf = torch.zeros(tokens, hidden, dtype=BF16), None
        self.topk_idx, self.topk_weights = (torch.zeros(tokens, num_topk, dtype=t) for t in (torch.int64, F32))


def _weights(pair, decode, group, count, rows, columns):
    """Among each 128 rows of scales, row 4 j + i belongs to the weight's row 32 i + j."""
    words = expect(pair[1], I32, count, rows, columns // group // 4, contiguous=False)
    assert words.stride() == (words[0].numel(), 1, rows)
    row = torch.arange(rows)
    words = words[:, row // 128 * 128 + row % 32 * 4 + row % 128 // 32].contiguous()
    return decode(expect(pair[0], torch.int8, count, rows, columns // 2), words.view(U8))


def _experts(y, x, first, second, buffer, limit, alpha=1.0, beta=0.0, rounded=lambda hidden, e: hidden):
    """`first` has eight rows of gate, then eight of up, and so on."""
    ids, weights, out = buffer.topk_idx[: len(y)], buffer.topk_weights[: len(y)], torch.zeros(y.shape)
    limit = math.inf if limit is None else limit
    assert len(y) <= len(buffer.x) and ids.min() >= -1 and ids.max() < len(second) and limit >= 0
    for e in range(len(second)):
        gate, up = (half.flatten(1) for half in (x @ first[e].T).unflatten(1, (-1, 2, 8)).unbind(2))
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        hidden = rounded(gate * torch.sigmoid(alpha * gate) * (up + beta), e)
        out += hidden @ second[e].T * (weights * (ids == e)).sum(1, keepdim=True)
    expect(y, BF16, len(y), buffer.sizes[1]).copy_(out)


def fp8_fp4_mega_moe(
    y, l1_weights, l2_weights, sym_buffer, *, activation_clamp=None, activation_alpha=1.0, activation_beta=0.0
):
    (count, width, inner), tokens = sym_buffer.sizes, len(y)
    assert sym_buffer.mma_type == "fp8xfp4"
    first = _weights(l1_weights, from_mx, 32, count, 2 * inner, width)
    second = _weights(l2_weights, from_mx, 32, count, width, inner)
    x = scaled(sym_buffer.x[:tokens], 2.0 ** (sym_buffer.x_sf[:tokens].view(U8) - 127.0), 1, 32)
    _experts(y, x, first, second, sym_buffer, activation_clamp, activation_alpha, activation_beta)


def fp4_fp4_mega_moe(y, l1_weights, l2_weights, sym_buffer, *, activation_clamp=None, l1_alphas, l2_alphas, a2_scales):
    (count, width, inner), tokens = sym_buffer.sizes, len(y)
    assert sym_buffer.mma_type == "fp4xfp4"
    alphas = expect(l1_alphas, F32, count, 2).repeat_interleave(8, 1).repeat(1, inner // 8)
    first = _weights(l1_weights, from_nvfp4, 16, count, 2 * inner, width) * alphas[..., None]
    second = _weights(l2_weights, from_nvfp4, 16, count, width, inner) * expect(l2_alphas, F32, count)[:, None, None]
    x, steps = from_nvfp4(sym_buffer.x[:tokens], sym_buffer.x_sf[:tokens]), expect(a2_scales, F32, count)

    def rounded(hidden, e):
        return in_nvfp4(hidden / steps[e]) * steps[e]

    _experts(y, x, first, second, sym_buffer, activation_clamp, rounded=rounded)


def bf16_mega_moe(
    y, l1_weights, l2_weights, sym_buffer, *, activation_clamp=None, activation_alpha=1.0, activation_beta=0.0
):
    (count, width, inner), x = sym_buffer.sizes, sym_buffer.x[: len(y)].float()
    assert sym_buffer.mma_type == "bf16xbf16"
    first = expect(l1_weights, BF16, count, 2 * inner, width).float()
    second = expect(l2_weights, BF16, count, width, inner).float()
    form = activation_clamp, activation_alpha, activation_beta
    _experts(y, x, first, second, sym_buffer, *form, rounded=lambda hidden, e: hidden.bfloat16().float())


NAMES = {item.__name__: item for item in (SymmBuffer, fp8_fp4_mega_moe, fp4_fp4_mega_moe, bf16_mega_moe)}
