"""The code between residual streams: their gates, and the small matrices that mix them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.aliases import accessors, is_view
from ..graph.nodes import name_of, require, value
from ..graph.rewriter import restrided
from ..ops import streams as ops
from ..ops.matrices import matrix_formula
from ..ops.rows import Row
from ..patterns.engine.apply import substitute
from ..patterns.engine.matcher import first_match
from ..patterns.engine.pattern import Match
from ..patterns.rowwise.matrices import matrix_work
from ..patterns.rowwise.streams import GATES, PROJECTION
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


def _raise_gates(context: PassContext, sigmoid: Node) -> None:
    def rewrite(m: Match) -> tuple[Tensor, ...]:
        require(m.dtype == m.working_dtype("x", "weight") == torch.float32, "the gates are not computed in float32")
        x, scale, bias = map(m.tensor, ("x", "scale", "bias"))
        weight = m.tensor(whole["weight"]).unflatten(0, (-1, bias.shape[1])) if whole else m.tensor("weight")
        args = Row(x[:, None], x.dtype), ops.Gating(weight, scale, bias, m.scalars["eps"]), ops.GateReaders()
        context.require_kernel(ops.stream_gates, *args)
        return tuple(ops.stream_gates(*args))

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
        context.try_each(context.rewriter.calls(torch.ops.aten.sigmoid.default), _raise_gates)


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
