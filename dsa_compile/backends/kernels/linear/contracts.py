"""The contracts of our GEMMs."""

from typing import Any

import torch
from torch import Tensor

from ....formats.weights import PLAIN, Weight
from ...contract import Reason, bf16, first, fp8_weight, half, is_fp8
from ...tuning import linear_rules
from ..contracts import own_kernel, readable


def _triton_linear(x: Tensor, weight: Weight, *_: Any) -> Reason:
    return first(half(x)) or readable(weight)


def _cuda_split_linear(x: Tensor, weight: Weight, side: Any, splits: int, runs: int = 1, *_: Any) -> Reason:
    fp8 = is_fp8(weight) and weight.scale is not None and weight.scale.dtype == torch.float32
    in_bf16 = weight.format == PLAIN and weight.data.dtype == torch.bfloat16
    return (
        first(bf16(x), (fp8 or in_bf16, "takes bfloat16 weights, or FP8 blocks with float32 scales"))
        or readable(weight)
        or first(
            (side is None or side.weight.dtype == side.x.dtype == torch.bfloat16, "takes a side GEMM in bfloat16"),
            (
                runs == 1 and linear_rules.cuda_linear(1, weight.rows, weight.columns, weight.base, splits),
                "cannot hold this weight in registers",
            ),
        )
    )


def _cuda_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Reason:
    return first((bias is None, "has no bias")) or _cuda_split_linear(x, weight, None, 1)


def takes_cublas(tokens: int, x: Tensor, weight: Weight, bias_or_side: Any, is_split: bool = False) -> bool:
    is_alike = bias_or_side is None and x.dtype == weight.data.dtype
    return is_alike and linear_rules.leaves_to_cublas(tokens, weight.rows, weight.columns, weight.format, is_split)


def _split_launches(tokens: int, x: Tensor, weight: Weight, side: Any, *_: Any) -> list[str]:
    return ["cublas" if takes_cublas(tokens, x, weight, side, is_split=True) else "linear"]


def _triton_launches(tokens: int, *args: Any) -> list[str]:
    return ["cublas" if takes_cublas(tokens, *args) else "linear"]


def _cuda_launches(tokens: int, x: Tensor, weight: Weight, bias: None) -> list[str]:
    in_registers = linear_rules.cuda_linear(tokens, weight.rows, weight.columns, weight.base, 1)
    return ["linear"] if in_registers else _triton_launches(tokens, x, weight, bias)


KERNELS = (
    own_kernel(
        "quantized_linear",
        "kernels.linear.cuda_linear:quantized_linear",
        _cuda_linear,
        _cuda_launches,
        takes_fp8=fp8_weight,
        splits=True,
        preloads=lambda x, weight, bias: weight,
        skips=True,
        same_bits_as="triton",
    ),
    own_kernel(
        "split_linear",
        "kernels.linear.cuda_linear:split_linear",
        _cuda_split_linear,
        _split_launches,
        takes_fp8=fp8_weight,
        preloads=lambda x, weight, side, *_: (weight, side and side.weight),
        same_bits_as="triton",
    ),
    own_kernel(
        "quantized_linear",
        "kernels.linear.linear:quantized_linear",
        _triton_linear,
        _triton_launches,
        takes_fp8=fp8_weight,
        splits=True,
        invariant=True,
    ),
    own_kernel(
        "split_linear",
        "kernels.linear.linear:split_linear",
        _triton_linear,
        _split_launches,
        takes_fp8=fp8_weight,
        invariant=True,
    ),
)
