"""Take apart what feeds a semantic op: concatenations and rotations behind any views."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ...graph.nodes import arguments, name_of, same, value
from ...ops.rows import Rotation, rope
from .axes import Index, View, walk_back
from .operand import Operand
from .terms.forms import put


def concatenated_parts(node: Node) -> list[Operand]:
    """The parts that were concatenated along the last axis to make a node's value; just itself if none were."""
    whole = Operand.of(node)
    if whole.result_of(torch.ops.aten.cat.default) and whole.dtype == value(node).dtype:
        given, shape = arguments(whole.node), value(whole.node).shape
        if given["dim"] % len(shape) == len(shape) - 1 and same(shape[-1], whole.shape[-1]):
            return [Operand.of(part) for part in given["tensors"]]
    return [whole]


def parts_along(operand: Operand, dim: int) -> list[Operand]:
    """The windows that were concatenated along a dimension of an operand; just itself if none were."""
    if name_of(operand.node) not in ("cat", "concat", "concatenate") or not (found := operand.as_view()):
        return [operand]
    (view, indices), given, shape = found, arguments(operand.node), value(operand.node).shape
    along, parts = view.dims[given["dim"]], []
    if along.axes != indices[dim].axes or not along.covers(shape[given["dim"]]):
        return [operand]
    for part in (part for part in given["tensors"] if not same(value(part).numel(), 0)):
        over = Index.over(value(part).shape[given["dim"]])
        source = walk_back(View(part, put(view.dims, given["dim"], over), view.through))
        parts.append(Operand.bind(source, [index.axes for index in put(indices, dim, over)]))
    return parts or [operand]


def _produced_by(op: Any, operand: Operand) -> bool:
    return operand.result_of(op) and same(operand.shape[-1], value(operand.node).shape[-1])


def rotated(operand: Operand) -> tuple[Operand, Rotation | None]:
    """The input [tokens, heads, width] and rotation of the `rope` that made an operand, or the operand and None."""
    if not _produced_by(rope, operand):
        return operand, None
    given = arguments(operand.node)
    return Operand.of(given["x"]), given["rotation"]


def as_rows(operand: Operand) -> Operand:
    """[..., width] as [rows, width]."""
    if len(operand.dims) == 1:
        return replace(operand, dims=((), *operand.dims))
    return operand.merged(0, len(operand.dims) - 2)


def per_head(operand: Operand, like: Operand) -> Operand | None:
    """An operand [..., width] with the [tokens, heads] of `like`, if only dimensions of size 1 are in the way."""
    real = [runs for runs in operand.dims[:-1] if runs]
    own, wanted = ([size for size in shape if not same(size, 1)] for shape in (operand.shape[:-1], like.shape[:2]))
    if not same(own, wanted):
        return None
    return replace(operand, dims=(*(real.pop(0) if runs else () for runs in like.dims[:2]), operand.dims[-1]))
