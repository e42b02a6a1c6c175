"""The code between residual streams: their gates, and the small matrices that mix them."""

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.aliases import accessors
from ..graph.nodes import name_of, require, value
from ..graph.rewriter import restrided
from ..ops import streams as ops
from ..ops.matrices import matrix_formula
from ..ops.rows import Row
from ..patterns.engine.apply import substitute
from ..patterns.engine.matcher import first_match
from ..patterns.engine.pattern import Match
from ..patterns.rowwise.matrices import matrix_work
from ..patterns.rowwise.streams import GATES
from .context import PassContext

GEMMS = ("linear", "mm", "matmul", "bmm", "einsum")


def _raise_gates(context: PassContext, sigmoid: Node) -> None:
    def rewrite(m: Match) -> Tensor:
        require(m.dtype == m.working_dtype("x", "weight") == torch.float32, "the gates are not computed in float32")
        product = min((node for node in m.nodes if name_of(node) in GEMMS), default=m.root)
        readers = {reader for node in m.nodes if product <= node < m.root for reader in accessors(node)}
        require(readers <= m.nodes, "the streams' projection serves more than these gates, so it would run twice")
        x, weight, scale, bias = map(m.tensor, ("x", "weight", "scale", "bias"))
        args = Row(x[:, None], x.dtype), ops.Gating(weight, scale, bias, m.scalars["eps"])
        context.require_kernel(ops.stream_gates, *args)
        return ops.stream_gates(*args)[0]

    if match := first_match(GATES, sigmoid):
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
