"""With `quantize="mxfp4"`: give each per-head GEMM around attention a copy that a vendor's batched GEMM can read.

    absorb_query(q, copy of W, tail)    ->    cat(project_values(q, copy of W[:, :n].T), rope(tail))
    project_values(x, copy of W)        ->    project_values(x, copy of W[:, n:])

A copy is in MXFP4 where the kernel takes that, and otherwise in FP8 with one scale.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..formats import copies
from ..formats.weights import Weight, fp8_format_name
from ..graph.nodes import Declined, arguments, value
from ..ops.linear import HeadRows, Projection, absorb_query, project_values
from ..ops.rows import rope
from .context import Context, Derived, WeightRecord
from .quantize_weights import weight_name


def _format(context: Context, x: Tensor, part: copies.HeadPart, like: Tensor) -> tuple[str, str | None]:
    """The first format that a kernel other than Triton's takes, and why that is not MXFP4."""
    refusal, fp8 = None, fp8_format_name(*like.shape) + "+fnuz"
    for format in ("mxfp4", fp8):
        rows = HeadRows(
            Weight(*copies.empty_copy(like, format, "meta"), None, format), part.heads, 0, len(like) // part.heads
        )
        choice = context.chooser.choose(project_values, (x, Projection(rows)), strict=False)
        if choice.kernel and choice.kernel.quantizes(x, Projection(rows)):
            return format, refusal
        refusal = refusal or "; ".join(f"{provider}: {reason}" for provider, reason in choice.rejected)
    raise Declined("")


def _rewrite(context: Context, node: Node, rows: Any, whole: Derived) -> None:
    source, is_query = whole.sources[0], node.target is absorb_query
    part = copies.HeadPart(rows.heads, rows.start, rows.size, transposed=is_query)
    like = part.of(torch.empty(value(source).shape, device="meta"))
    format, refusal = _format(context, value(node.args[0]), part, like)
    resolve = functools.partial(copies.copy_of, format, part=part)
    inputs = context.derive(resolve, [source], *copies.empty_copy(like, format, "meta"), device=value(source).device)

    def build(data: Tensor, scale: Tensor, x: Tensor, tail: Any = None, rotation: Any = None) -> Tensor:
        own = HeadRows(Weight(data, scale, None, format), rows.heads, 0, len(like) // rows.heads)
        out = project_values(x, Projection(own))
        out = out.unflatten(1, (rows.heads, -1)) if is_query else out
        return out if tail is None else torch.cat([out, rope(tail, rotation, x.dtype) if rotation else tail], -1)

    side, runs_in = "query" if is_query else "value", "FP8 with one scale" if refusal else format
    context.applied(node, f"batched {side} GEMM in {runs_in}", lossy=True)
    context.declined(node, f"the {side} GEMM falls back from mxfp4 to FP8 ({refusal})" if refusal else "")
    where, stored = weight_name(source), str(value(source).dtype).removeprefix("torch.")
    context.weights.append(
        WeightRecord(f"{where} ({side})", stored, runs_in, refusal or "the quantize option asks for it")
    )
    context.rewriter.rebuild(node, build, *inputs, node.args[0], *map(arguments(node).get, ("tail", "rotation")))


def quantize_heads(context: Context) -> None:
    rewriter = context.rewriter
    made = {d.inputs[0]: d for d in context.derived if copies.makes_copy(d.resolve)}
    for node in rewriter.calls(absorb_query, project_values) if context.quantize == "mxfp4" else ():
        rows = arguments(node)["rows"] if node.target is absorb_query else arguments(node)["projection"].rows
        if whole := made.get(rows.weight.data):
            with context.attempt(node):
                _rewrite(context, node, rows, whole)
                if context.drop_if_unused(whole):
                    context.weights[:] = [w for w in context.weights if w.where != weight_name(whole.sources[0])]
