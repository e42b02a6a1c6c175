"""FlashInfer 0.7.8."""

from types import SimpleNamespace

import torch

from . import BF16, F32, FP8, I32, U8, expect, experts_sum, from_nvfp4, gathered, in_nvfp4, scaled


def _swizzled(row, column, columns):
    return row // 128 * 128 * columns + column // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def _nvfp4(data, blocks, alpha):
    count, rows, words = expect(data, torch.int64, *data.shape).shape
    blocks = gathered(expect(blocks, I32, count, rows, words // 4).view(FP8), _swizzled)
    return from_nvfp4(data.view(U8), blocks) * expect(alpha, F32, count)[:, None, None]


def _blocks(data, scales):
    count, rows, columns = expect(data, FP8, *data.shape).shape
    scales = expect(scales, F32, count, rows // 128, columns // 128)
    return scaled(data, scales.masked_fill(scales < 1e-20, torch.nan), 128, 128)


def _per_tensor(data, scales):
    return expect(data, FP8, *data.shape).float() * expect(scales, F32, len(data))[:, None, None]


def _of_expert(scales, count):
    return expect(scales, F32, *[count] * scales.ndim).expand(count)


def modules(target):
    def cutlass_fused_moe(
        input, token_selected_experts, token_final_scales, fc1_expert_weights, fc2_expert_weights, output_dtype,
        quant_scales, *, output=None, ep_size=1, use_deepseek_fp8_block_scale=False, use_fused_finalize=None,
    ):  # fmt: skip
        """Rounds activations only where the caller's scales decide how well that goes."""
        first, second, count = fc1_expert_weights, fc2_expert_weights, len(fc1_expert_weights)
        if use_deepseek_fp8_block_scale:
            assert target == "sm90" and input.dtype == BF16
            first, second = (_blocks(*pair) for pair in zip((first, second), quant_scales, strict=True))
            x, rounded = input, lambda hidden, e: hidden
        elif input.dtype == FP8:
            first_alpha, gains, second_alpha, input_scale = quant_scales
            first, second, _ = (
                _per_tensor(first, first_alpha),
                _per_tensor(second, second_alpha),
                expect(input_scale, F32),
            )
            x, rounded = (
                input,
                lambda hidden, e: (hidden * _of_expert(gains, count)[e]).clamp(-448, 448).to(FP8).float(),
            )
        else:
            assert target != "sm90" and input.dtype == BF16
            first, second = _nvfp4(first, *quant_scales[1:3]), _nvfp4(second, *quant_scales[4:])
            x = in_nvfp4(input.float() * expect(quant_scales[0], F32))
            rounded = lambda hidden, e: in_nvfp4(hidden * _of_expert(quant_scales[3], count)[e])  # noqa: E731
        (up, gate), shape = first.chunk(2, 1), (len(input), token_final_scales.shape[1])
        picks = expect(token_selected_experts, I32, *shape), expect(token_final_scales, F32, *shape)
        assert picks[0].min() >= 0 and picks[0].max() < count * ep_size
        assert output_dtype == BF16 and expect(input, input.dtype, len(input), gate.shape[2]).size() == output.shape
        return [expect(output, BF16, *x.shape).copy_(experts_sum(x, *picks, gate, up, second, rounded))]

    def trtllm_fp8_block_scale_routed_moe(
        topk_ids, routing_bias, hidden_states, hidden_states_scale, gemm1_weights, gemm1_weights_scale, gemm2_weights,
        gemm2_weights_scale, num_experts, top_k, n_group, topk_group, intermediate_size, local_expert_offset,
        local_num_experts, routed_scaling_factor, routing_method_type=0, *, output=None,
    ):  # fmt: skip
        """With weights in their default layout: K-major and not shuffled."""
        assert target == "sm100" and routing_method_type == 1 and top_k <= 32
        assert routing_bias is n_group is topk_group is routed_scaling_factor is None
        assert num_experts % 4 == 0 and top_k < num_experts and local_expert_offset + local_num_experts <= num_experts
        (tokens, width), (ids, weights) = hidden_states.shape, topk_ids
        assert expect(ids, I32, tokens, top_k).min() >= -1 and ids.max() < num_experts
        x = scaled(
            expect(hidden_states, FP8, tokens, width), expect(hidden_states_scale, F32, width // 128, tokens).T, 1, 128
        )
        expect(gemm1_weights, FP8, local_num_experts, 2 * intermediate_size, width)
        (up, gate), down = (
            _blocks(gemm1_weights, gemm1_weights_scale).chunk(2, 1),
            _blocks(gemm2_weights, gemm2_weights_scale),
        )
        picks = ids - local_expert_offset, expect(weights, F32, tokens, top_k)
        return expect(output, BF16, tokens, width).copy_(experts_sum(x, *picks, gate, up, down))

    library = SimpleNamespace(
        cutlass_fused_moe=cutlass_fused_moe, trtllm_fp8_block_scale_routed_moe=trtllm_fp8_block_scale_routed_moe
    )
    return {"flashinfer.fused_moe": library}
