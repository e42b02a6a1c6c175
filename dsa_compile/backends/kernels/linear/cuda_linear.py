"""The launcher of linear.cu and ordered_linear.cu. A step with too many tokens for them goes to the Triton kernel."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....formats.fp8 import GROUP, Activations, cdiv, rows_of
from ....formats.weights import Weight
from ... import tuning
from ...launches import Side, Unread
from ...tuning import linear_rules
from ..cuda.launch import build, in_words, launch, struct
from . import linear as triton_linear


class _Operands(NamedTuple):
    """One GEMM's tensors, as the kernel can read them."""

    x: Tensor
    weight: Tensor
    x_scales: Tensor | None
    weight_scales: Tensor | None

    @staticmethod
    def of(x: Tensor | Activations, weight: Weight) -> "_Operands":
        x_scales = x.scales.contiguous() if isinstance(x, Activations) else None
        return _Operands(in_words(rows_of(x)), in_words(weight.data), x_scales, weight.scale)

    def argument(self) -> ctypes.Array[ctypes.c_int64]:
        pointers = (0 if tensor is None else tensor.data_ptr() for tensor in self)
        strides = (tensor.stride(0) * tensor.itemsize for tensor in (self.x, self.weight))
        scale_stride = 0 if self.weight_scales is None else self.weight_scales.stride(0)
        return (ctypes.c_int64 * 8)(*pointers, *strides, scale_stride, len(self.weight))


def _settings(x: Tensor | Activations, weight: Weight, splits: int) -> tuning.Settings | None:
    rule = linear_rules.ordered_linear if tuning.is_invariant() else linear_rules.cuda_linear
    return rule(len(rows_of(x)), weight.rows, weight.columns, weight.base, splits)


def _run(
    x: Tensor | Activations,
    weight: Weight,
    side: Side | None,
    out: Tensor,
    settings: tuning.Settings,
    preload: bool,
    unread: Unread | None = None,
) -> None:
    (splits, tokens, width), fp8 = out.shape, isinstance(x, Activations)
    own = _Operands.of(x, weight)
    other = _Operands.of(side.x, Weight(side.weight)) if side else own
    copied = own.weight is not weight.data or (side is not None and other.weight is not side.weight)
    common: dict[str, Any] = {"FP8": int(fp8), "SIDE": int(side is not None), "PRELOAD": int(preload and not copied)}
    common["OUT"] = "float" if out.dtype == torch.float32 else "u16"
    if tuning.is_invariant():
        groups = settings["GROUPS"]
        shared = 1024 * (9 * groups if fp8 and not side else 10 * groups + 2)  # sizeof(Shared)
        kernel = build("ordered_linear.cu", "linear", out.device, shared, **settings, **common)
        blocks = cdiv(weight.rows, 64 if fp8 else 32) + cdiv(width - weight.rows, 32)
        launch(kernel, (blocks, splits), 128, own.argument(), other.argument(), out, tokens)
        return

    groups, tiles, most_tokens = weight.columns // GROUP // splits, settings["WARPS_M"], tuning.power_of_two(tokens)
    warps_k = groups // settings["DEPTH"]
    threads = 32 * tiles * warps_k
    blocks = cdiv(weight.rows, tiles * (16 if fp8 else 8)) + cdiv(width - weight.rows, tiles * 8)
    # Enough blocks to an SM that all are there at once, as far as its registers hold them.
    wanted = cdiv(blocks * splits, max(1, tuning.processors() - 4))
    resident = min(wanted, 65536 // (threads * (16 * settings["DEPTH"] + 24)), 2048 // threads, 32)
    if unread and unread.positions.is_contiguous():  # a copy would be made by the kernel ahead
        common["POSITION"] = "i64" if unread.positions.dtype == torch.int64 else "int"
    kernel = build(
        "linear.cu",
        "linear",
        out.device,
        groups * (most_tokens * 272 + 32) + warps_k * most_tokens * tiles * 64,  # sizeof(Shared)
        DEPTH=settings["DEPTH"],
        AHEAD=min(settings["AHEAD"], settings["DEPTH"]),
        WARPS_M=tiles,
        WARPS_K=warps_k,
        TOKENS=most_tokens,
        RESIDENT=max(1, resident),
        **common,
    )
    launch(
        kernel, (blocks, splits), threads, own.argument(), other.argument(), out, tokens, struct(*(unread or [0] * 4))
    )


def quantized_linear(
    x: Tensor | Activations, weight: Weight, bias: None, *, preload: bool = False, unread: Unread | None = None
) -> Tensor:
    if not (settings := _settings(x, weight, 1)):
        return triton_linear.quantized_linear(x, weight, bias)
    out = rows_of(x).new_empty((len(rows_of(x)), weight.rows), dtype=x.dtype)
    _run(x, weight, None, out[None], settings, preload, unread)
    return out


def split_linear(
    x: Tensor | Activations,
    weight: Weight,
    side: Side | None,
    splits: int,
    runs: int = 1,
    shrinks: bool = False,
    *,
    preload: bool = False,
) -> Tensor:
    filled = linear_rules.filled_splits(splits, len(rows_of(x))) if shrinks else splits
    if not (settings := _settings(x, weight, filled)):
        return triton_linear.split_linear(x, weight, side, splits, runs, shrinks)
    width = weight.rows + (len(side.weight) if side else 0)
    out = rows_of(x).new_empty((splits, len(rows_of(x)), width), dtype=torch.float32)
    _run(x, weight, side, out[:filled], settings, preload)
    return out
