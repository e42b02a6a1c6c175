"""The code between residual streams: their gates, and the small matrices that mix them."""

from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.aliases import accessors, is_view
from ..graph.nodes import name_of, require, same, value
from ..graph.rewriter import restrided
from ..ops import streams as ops
from ..ops.matrices import matrix_formula
from ..ops.rows import Row
from ..patterns.engine.apply import after, substitute
from ..patterns.engine.matcher import first_match
from ..patterns.engine.pattern import Match
from ..patterns.rowwise.matrices import matrix_work
from ..patterns.rowwise.streams import GATES, ONE_KIND, PROJECTION
from .context import PassContext

GEMMS = ("linear", "mm", "matmul", "bmm", "einsum")


def _wider_projection(gates: Match, shared: Node) -> Match | None:
    """The match of a normed projection whose first rows are those of the gates, and which other code reads too."""
    whole = first_match(PROJECTION, shared)
    if whole is None or not (whole.in_order and whole["x"].equals(gates["x"]) and whole.dtype == torch.float32):
        return None
    (kinds, each, _), weight = gates["weight"].shape, whole["weight"]
    rows = weight.shape[0]
    if not (isinstance(rows, int) and rows > kinds * each and rows % each == 0 and len(weight.dims[0]) == 1):
        return None
    stride, _ = weight.dims[0][0]
    first_rows = replace(weight, dims=(((stride, kinds * each),), weight.dims[1]))
    return whole if first_rows.equals(gates["weight"].merged(0, 1)) else None


def _gates_of(context: PassContext, m: Match, gating: ops.Gating) -> tuple[Tensor, ...]:
    """The streams keep the width that they have in the source, if there are few."""
    require(m.dtype == m.working_dtype("x", "weight") == torch.float32, "the gates are not computed in float32")
    x, width = m.tensor("x"), value(m["x"].node).shape[-1]
    has_streams = isinstance(width, int) and any(same(x.shape[1], count * width) for count in range(2, 9))
    args = Row(x.unflatten(1, (-1, width)) if has_streams else x[:, None], x.dtype), gating, ops.GateReaders()
    context.require_kernel(ops.stream_gates, *args)
    return tuple(ops.stream_gates(*args))


def _kinds_of(products: Node) -> list[Match]:
    """Gates that are made one kind at a time from a projection's leading columns, in the order of those."""
    sigmoids = (node for node in after(3)(products) if name_of(node) == "sigmoid")
    matches = (first_match(ONE_KIND, sigmoid) for sigmoid in sigmoids)
    kinds = [m for m in matches if m and m["products"].node is products and m.dtype == torch.float32]
    if not (kinds and all(isinstance(x.offset, int) for m in kinds for x in m.operands.values())):
        return []
    kinds.sort(key=lambda m: m["products"].offset)
    (tokens, each), columns, first = kinds[0]["products"].shape, value(products).shape[-1], kinds[0]

    def is_next(number: int, m: Match) -> bool:
        """Its columns, its scale and its bias each follow those of the kind before."""
        steps = {"products": each, "scale": 1, "bias": each}
        return all(
            m[name].equals(replace(first[name], offset=first[name].offset + number * step))
            for name, step in steps.items()
        )

    is_whole = same(tokens * columns, value(products).numel()) and isinstance(columns, int) and columns % each == 0
    leads = first["products"].offset == 0 and first["products"].has_strides(columns, 1) and first["bias"].has_strides(1)
    return [m for _, m in takewhile(lambda kind: is_next(*kind), enumerate(kinds))] if is_whole and leads else []


def _raise_kinds(context: PassContext, sigmoid: Node) -> None:
    """For code that splits the projection first, and gives each kind of gate a sigmoid of its own."""
    own = first_match(ONE_KIND, sigmoid)
    whole = first_match(PROJECTION, own["products"].node) if own else None
    if not (whole and whole.in_order and (kinds := _kinds_of(whole.root))):
        return
    count, (_, each) = len(kinds), kinds[0]["products"].shape
    scale, bias = (
        replace(kinds[0][name], dims=(((1, size),),)) for name, size in (("scale", count), ("bias", count * each))
    )
    is_wider = whole["weight"].shape[0] > count * each
    read_elsewhere = set(accessors(whole.root)).difference(*(m.nodes for m in kinds))
    require(is_wider or not read_elsewhere, "the gates' logits are used elsewhere too")

    def rewrite(m: Match) -> tuple[Tensor, ...]:
        weight = m.tensor("weight").unflatten(0, (-1, each))
        gating = ops.Gating(weight, m.tensor("scale"), m.tensor("bias").unflatten(0, (count, each)), m.scalars["eps"])
        gates, *products = _gates_of(context, m, gating)
        return *(gates[:, i].contiguous() for i in range(count)), *products

    gates = [result for m in kinds for result in m.results]
    nodes = whole.nodes.union(*(m.nodes for m in kinds))
    match = replace(whole, nodes=nodes, results=gates + whole.results * is_wider)
    match.operands = whole.operands | {"scale": scale, "bias": bias}
    substitute(context.rewriter, match, rewrite, sigmoid)
    context.applied(sigmoid, "gates of residual streams")


def _raise_gates(context: PassContext, sigmoid: Node) -> None:
    def rewrite(m: Match) -> tuple[Tensor, ...]:
        scale, bias = m.tensor("scale"), m.tensor("bias")
        weight = m.tensor(whole["weight"]).unflatten(0, (-1, bias.shape[1])) if whole else m.tensor("weight")
        return _gates_of(context, m, ops.Gating(weight, scale, bias, m.scalars["eps"]))

    match = first_match(GATES, sigmoid)
    if match is None:
        return
    product = min((node for node in match.nodes if name_of(node) in GEMMS), default=match.root)
    made = (node for node in match.nodes if product <= node < match.root and not is_view(node))
    shared = [node for node in made if not match.nodes.issuperset(accessors(node))]
    whole = _wider_projection(match, shared[0]) if len(shared) == 1 else None
    require(whole or not shared, "the streams' projection serves more than these gates, so it would run twice")
    if whole:
        match.results += whole.results
    substitute(context.rewriter, match, rewrite, sigmoid)
    context.applied(sigmoid, "gates of residual streams")


def stream_gates(context: PassContext) -> None:
    """sigmoid(linear(norm(streams)) * scale + bias) -> stream_gates(streams)."""
    if context.has_kernel(ops.stream_gates):
        for rewrite in (_raise_kinds, _raise_gates):
            context.try_each(context.rewriter.calls(torch.ops.aten.sigmoid.default), rewrite)


def _raise_matrices(context: PassContext, root: Node) -> None:
    rewriter, like = context.rewriter, value(root)
    work = matrix_work(rewriter.aliases, root)
    if work is None:
        return

    def build(*inputs: Tensor) -> Tensor:
        matrices = tuple(x.expand(like.shape).reshape(-1, *like.shape[-2:]) for x in inputs)
        context.require_kernel(matrix_formula, matrices, work.formula)
        return restrided(matrix_formula(matrices, work.formula).view(like.shape), like)

    rewriter.rebuild(root, build, *work.inputs)
    context.applied(root, f"{len(work.nodes)} ops on small matrices")


def small_matrices(context: PassContext) -> None:
    """Code that reduces small matrices along rows and columns in turn, as Sinkhorn's does -> one launch."""
    if context.has_kernel(matrix_formula):
        context.try_each(reversed(context.rewriter.graph.nodes), _raise_matrices)
