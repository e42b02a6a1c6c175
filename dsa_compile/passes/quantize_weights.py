"""With the `quantize` option: read unquantized matrices from quantized copies.

    x @ W.T    ->    x @ dequantize(copy of W).T

What decides which tokens or experts are chosen keeps its precision. That is judged by where a result goes.
"""

import fnmatch
import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..formats import copies
from ..formats.weights import PLAIN, Weight, describe
from ..graph.aliases import accessors
from ..graph.nodes import Declined, Region, arguments, is_aten, is_item, name_of, require, same, value
from ..ops.block_indexer import block_indexer
from ..ops.experts import Mlp, moe, route
from ..ops.indexer import index_scores, indexer
from ..ops.paged_scores import paged_index_scores
from ..ops.storage import dequantize
from ..patterns.engine.apply import only_moves
from ..patterns.engine.matcher import Search
from ..patterns.engine.operand import Operand
from ..patterns.linear.weights import CONTRACTIONS, PER_HEAD, expert_weight, gemm_at, head_rows
from .context import PassContext
from .records import WeightRecord

ASKED_FOR = "the quantize option asks for it"


def weight_name(weight: Node) -> str:
    return weight.meta.get("name", weight.name).removesuffix(".weight")


def _head_weights_of(node: Node) -> Node | None:
    if node.target is index_scores:
        return arguments(node)["weights"]
    is_scored = node.target in (indexer, block_indexer, paged_index_scores)
    return arguments(node)["queries"].weights if is_scored else None


def _steers(node: Node, steps: int = 4) -> bool:
    """Whether a value goes, nearly unchanged, into a choice of experts or into the indexer's head weights."""
    for user in node.users:
        region = user.target if isinstance(user.target, Region) else None
        if user.target is route or name_of(user) == "topk" or (region and region.calls("topk")):
            return True
        if _head_weights_of(user) is node:
            return True
        light = is_aten(user) and (torch.Tag.pointwise in user.target.tags or "softmax" in name_of(user))
        moves = only_moves(user) or is_item(user)
        if (moves or ((light or region) and steps)) and _steers(user, steps - (not moves)):
            return True
    return False


def _multiplies(reader: Node, weight: Node) -> bool:
    """Whether the reader is a product that kernels can run on the stored weight."""
    if reader.target is moe:
        return True
    if (gemm := gemm_at(reader)) and gemm.weight.data is weight and gemm.match["weight"].is_whole:
        return same(gemm.match["weight"].shape, value(weight).shape)
    per_head = (m["weight"] for m in Search(PER_HEAD, reader).matches()) if name_of(reader) in CONTRACTIONS else ()
    return any(w.node is weight and w.dims[0] and (head_rows(w, 1) or head_rows(w, 2)) for w in per_head)


def _readers(weight: Node) -> list[Node]:
    """Past casts, which routers often apply."""
    return [r for reader in accessors(weight) for r in (_readers(reader) if only_moves(reader) else [reader])]


def _check(context: PassContext, weight: Node, where: str) -> None:
    """Decline, with the reason that the report's list of weights shows, unless this one is to be quantized."""
    readers, format = _readers(weight), str(context.quantize)
    require(not any(_steers(r) for r in readers if r.target is not moe), "it steers a top-k choice")
    require(context.quantize, "it is stored unquantized")
    for glob in context.quantize_exclude:
        excluded = fnmatch.fnmatchcase(where, glob) or fnmatch.fnmatchcase(f"model.{where}", glob)
        require(not excluded, f"quantize_exclude has {glob!r}")
    require(all(_multiplies(reader, weight) for reader in readers), "it is also used outside a linear layer")
    is_written = context.rewriter.aliases.writers(weight)
    require(not is_written and value(weight).is_contiguous(), "it is written to or strided")
    group = describe(format).block_columns
    require(format == "fp8_block" or value(weight).shape[-1] % group == 0, f"its columns are not in groups of {group}")


def _replace(context: PassContext, weight: Node) -> None:
    format, fake, rewriter = str(context.quantize), value(weight), context.rewriter
    like = copies.empty_copy(fake, format, "meta")
    data, scale = context.derive(functools.partial(copies.copy_of, format), [weight], *like, device=fake.device)
    decoded = rewriter.call(min(weight.users), dequantize, data, scale, None, format, fake.dtype)
    weight.replace_all_uses_with(decoded)
    rewriter.follow(decoded, fake.untyped_storage(), [])


def _experts_as_stored(context: PassContext, node: Node) -> None:
    """moe(dequantize(copy)) -> moe(copy)."""
    rewriter, routed = context.rewriter, arguments(node)["routed"]

    def as_stored(weight: Any) -> Weight:
        if weight.format != PLAIN:
            return rewriter.tensors(weight)
        return expert_weight(rewriter.tensors, Operand.of(weight.data))

    if any(Operand.of(weight.data).node.target is dequantize for weight in routed):
        rewriter.update(node, routed=rewriter.emit(node, lambda: Mlp(*map(as_stored, routed))))


def _stored_format(weight: Node) -> str | None:
    """The format of a matrix of values; None for any other input, scales included."""
    fake = value(weight)
    if not (weight.meta.get("static") and isinstance(fake, Tensor) and fake.ndim >= 2):
        return None
    for reader in _readers(weight):
        if reader.target is dequantize:
            return arguments(reader)["format"] if arguments(reader)["data"] is weight else None
        if reader.target is moe:
            stored = arguments(reader)["routed"]
            return next((w.format for w in stored if Operand.of(w.data).node is weight), None)
    is_weight = fake.is_floating_point() and any(_multiplies(reader, weight) for reader in _readers(weight))
    return PLAIN if is_weight else None


def _quantize(context: PassContext, weight: Node) -> None:
    where, stored = weight_name(weight), str(value(weight).dtype).removeprefix("torch.")
    try:
        _check(context, weight, where)
    except Declined as reason:
        context.weights.append(WeightRecord(where, stored, stored, str(reason)))
        return
    context.applied(_readers(weight)[0], f"{stored} weight quantized to {context.quantize}", lossy=True)
    context.weights.append(WeightRecord(where, stored, str(context.quantize), ASKED_FOR))
    _replace(context, weight)


def quantize_weights(context: PassContext) -> None:
    if not (context.quantize or context.rewriter.calls(dequantize)):
        return
    for weight in context.rewriter.inputs:
        format = _stored_format(weight)
        if format == PLAIN:
            _quantize(context, weight)
        elif format:
            context.weights.append(WeightRecord(weight_name(weight), format, format, "it runs as stored"))
    context.try_each(context.rewriter.calls(moe), _experts_as_stored)
