"""FlashInfer 0.7.8."""

from types import SimpleNamespace

import torch

from dsa_compile.formats import fp4

from . import BF16, F32, FP8, I32, U8, expect, experts_sum, gathered, scaled


def _swizzled(row, column, columns):
    return row // 128 * 128 * columns + column // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def _nvfp4(data, activation_scale, blocks, alpha):
    count, rows, words = expect(data, torch.int64, *data.shape).shape
    blocks = gathered(expect(blocks, I32, count, rows, words // 4).view(FP8), _swizzled)
    gain = expect(alpha, F32, count) * expect(activation_scale, F32)
    return scaled(fp4.unpack(data.view(U8)), blocks, 1, 16) * gain[:, None, None]


def _fp8(data, scales):
    count, rows, columns = expect(data, FP8, *data.shape).shape
    scales = expect(scales, F32, count, rows // 128, columns // 128)
    return scaled(data, scales.masked_fill(scales < 1e-20, torch.nan), 128, 128)


def modules(target):
    def cutlass_fused_moe(
        input, token_selected_experts, token_final_scales, fc1_expert_weights, fc2_expert_weights, output_dtype,
        quant_scales, *, output=None, use_deepseek_fp8_block_scale=False, use_fused_finalize=None,
    ):  # fmt: skip
        assert use_deepseek_fp8_block_scale == (target == "sm90") and output_dtype == BF16
        decode, each = (_fp8, 1) if use_deepseek_fp8_block_scale else (_nvfp4, 3)
        up, gate = decode(fc1_expert_weights, *quant_scales[:each]).chunk(2, 1)
        down, shape = decode(fc2_expert_weights, *quant_scales[each:]), (len(input), token_final_scales.shape[1])
        picks = expect(token_selected_experts, I32, *shape), expect(token_final_scales, F32, *shape)
        x = expect(input, BF16, len(input), gate.shape[2])
        return [expect(output, BF16, *x.shape).copy_(experts_sum(x, *picks, gate, up, down))]

    return {"flashinfer.fused_moe": SimpleNamespace(cutlass_fused_moe=cutlass_fused_moe)}
