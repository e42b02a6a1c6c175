"""Send activations between ranks in FP8, when FP8 is all that their readers take.

    quantize(all_gather(x))    ->    all_gather(quantize(x))

Each row has scales of its own, so the values are the same. Half the bytes travel, and a rank quantizes only its rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..formats.fp8 import FP8, Activations, cdiv
from ..ops.rows import in_fp8, quantize_activations
from ..patterns.aliases import accessors
from ..patterns.nodes import name_of, require, same, value
from .context import Context
from .fuse_norm import quantizes

all_gather = torch.ops._c10d_functional.all_gather_into_tensor.default
wait = torch.ops._c10d_functional.wait_tensor.default


def _gathered(local: Activations, size: int, group: Any) -> Activations:
    codes = wait(all_gather(local.codes.view(torch.uint8), size, group))  # gloo has no FP8
    by_row = local.scales.narrow(1, 0, local.codes.shape[0]).T.contiguous()
    scales: Tensor = wait(all_gather(by_row, size, group)).T
    rows = codes.shape[0]
    padded = torch.arange(cdiv(rows, 4) * 4, device=codes.device) % rows  # `pad` takes no symbolic size here
    return Activations(codes.view(FP8), scales.index_select(1, padded), local.dtype)


def _local(context: Context, x: Node, gather: Node) -> Activations:
    """This rank's rows in FP8. Another reader, such as a shared expert, may want the same."""
    rewriter = context.rewriter
    twins = [] if rewriter.aliases.writers(x) else [n for n in rewriter.calls(quantize_activations) if quantizes(n, x)]
    local = rewriter.emit(min(gather, gather, *twins), in_fp8, x)
    for twin in twins:
        rewriter.replace(twin, [local])
    return local


def _delivered(waited: Node) -> Node:
    """`dist.all_gather_into_tensor` is traced as a gather and a copy into the caller's buffer."""
    copy, *others = waited.users or [waited]
    if others or copy.target is not torch.ops.aten.copy.default or copy.args[1] is not waited:
        return waited
    whole = value(copy).dtype == value(waited).dtype and same(value(copy).shape, value(waited).shape)
    return copy if whole else waited


def _move(context: Context, gather: Node) -> None:
    rewriter, args = context.rewriter, gather.args
    require([user.target for user in gather.users] == [wait], "")
    (waited,) = gather.users
    rows = _delivered(waited)
    readers = accessors(rows)
    quantizer = next((reader for reader in readers if reader.target is quantize_activations), None)
    require(quantizer, "")
    assert quantizer is not None and isinstance(args[0], Node)
    others = [name_of(reader) if reader.op != "output" else "the caller" for reader in readers if reader != quantizer]
    require(not others, f"{', '.join(others)} reads the gathered rows unquantized")
    whole_rows = quantizes(quantizer, rows) and same(value(rows).ndim, 2)
    require(whole_rows, "what is quantized is not the rows as they were gathered")
    context.applied(gather, "rows quantized to FP8 before they are gathered")
    rewriter.replace(quantizer, [rewriter.emit(gather, _gathered, _local(context, args[0], gather), *args[1:])])
    rewriter.erase(waited)  # a wait counts as an effect, so nothing else would drop it


def gather_fp8(context: Context) -> None:
    for gather in context.rewriter.calls(all_gather):
        with context.attempt(gather):
            _move(context, gather)
