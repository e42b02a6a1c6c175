"""With `quantize="mxfp4"`: give each per-head GEMM around attention a copy that a vendor's batched GEMM can read.

    absorb_query(q, copy of W, tail)    ->    cat(project_values(q, copy of W[:, :n].T), rope(tail))
    project_values(x, copy of W)        ->    project_values(x, copy of W[:, n:])

A copy is in MXFP4 where the kernel takes that, and otherwise in FP8 with one scale.
"""

import functools

import torch
from torch import Tensor
from torch.fx import Node

from ..formats import copies
from ..formats.weights import Weight, fp8_format_name
from ..graph.nodes import arguments, value
from ..ops.linear import HeadRows, Projection, absorb_query, project_values
from ..ops.rows import Rotation, rope
from .context import PassContext
from .quantize_weights import ASKED_FOR, weight_name
from .records import WeightRecord


def _format(context: PassContext, x: Tensor, heads: int, like: Tensor) -> tuple[str, str | None] | None:
    """The first format that a kernel other than Triton's takes, and why that is not MXFP4."""
    refusal, fp8 = None, fp8_format_name(*like.shape) + "+fnuz"
    for format in ("mxfp4", fp8):
        weight = Weight(*copies.empty_copy(like, format, "meta"), None, format)
        args = x, Projection(HeadRows(weight, heads, 0, len(like) // heads))
        choice = context.chooser.choose(project_values, args, strict=False)
        if choice.kernel and choice.kernel.quantizes(*args):
            return format, refusal
        refusal = refusal or "; ".join(f"{provider}: {reason}" for provider, reason in choice.rejected)
    return None


def _on_own_copy(context: PassContext, node: Node) -> None:
    given, is_query = arguments(node), node.target is absorb_query
    x, rows = (given["q"], given["rows"]) if is_query else (given["latent"], given["projection"].rows)
    whole_copies = (derived for derived in context.derived if copies.makes_copy(derived.resolve))
    whole = next((derived for derived in whole_copies if derived.inputs[0] is rows.weight.data), None)
    if whole is None:
        return
    (source,) = whole.sources
    part = copies.HeadPart(rows.heads, rows.start, rows.size, transposed=is_query)
    like = part.of(torch.empty(value(source).shape, device="meta"))
    chosen = _format(context, value(x), rows.heads, like)
    if chosen is None:
        return
    format, refusal = chosen
    resolve = functools.partial(copies.copy_of, format, part=part)
    inputs = context.derive(resolve, [source], *copies.empty_copy(like, format, "meta"), device=value(source).device)

    def build(data: Tensor, scale: Tensor, x: Tensor, tail: Tensor | None, rotation: Rotation | None) -> Tensor:
        own = HeadRows(Weight(data, scale, None, format), rows.heads, 0, len(like) // rows.heads)
        out = project_values(x, Projection(own))
        out = out.unflatten(1, (rows.heads, -1)) if is_query else out
        return out if tail is None else torch.cat([out, rope(tail, rotation, x.dtype) if rotation else tail], -1)

    side, runs_in = "query" if is_query else "value", "FP8 with one scale" if refusal else format
    context.applied(node, f"batched {side} GEMM in {runs_in}", lossy=True)
    if refusal:
        context.declined(node, f"the {side} GEMM falls back from mxfp4 to FP8 ({refusal})")
    where, stored = weight_name(source), str(value(source).dtype).removeprefix("torch.")
    context.weights.append(WeightRecord(f"{where} ({side})", stored, runs_in, refusal or ASKED_FOR))
    context.rewriter.rebuild(node, build, *inputs, x, given.get("tail"), given.get("rotation"))
    if context.drop_if_unused(whole):
        context.weights[:] = [record for record in context.weights if record.where != where]


def quantize_heads(context: PassContext) -> None:
    if context.quantize == "mxfp4":
        context.try_each(context.rewriter.calls(absorb_query, project_values), _on_own_copy)
