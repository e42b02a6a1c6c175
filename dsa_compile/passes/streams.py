"""The code between residual streams: their gates, and the small matrices that mix them."""

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.aliases import accessors, is_view
from ..graph.nodes import name_of, require, same, value
from ..graph.rewriter import restrided
from ..ops import streams as ops
from ..ops.matrices import matrix_formula
from ..ops.rows import Row
from ..patterns.engine.apply import substitute
from ..patterns.engine.matcher import first_match
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match
from ..patterns.rowwise.matrices import matrix_work
from ..patterns.rowwise.rows import row_work
from ..patterns.rowwise.streams import GATES
from .context import Context

GEMMS = ("linear", "mm", "matmul", "bmm", "einsum")


def _raise(context: Context, sigmoid: Node) -> None:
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


def _only_feeds(view: Node, node: Node) -> bool:
    return view is node or (view < node and is_view(view) and all(_only_feeds(user, node) for user in view.users))


def _take_update(context: Context, node: Node) -> None:
    """The pointwise code that makes the streams."""
    rewriter, (plain, gating) = context.rewriter, node.args
    assert isinstance(plain, Row)
    source = Operand.of(plain.x)
    root, like, tokens = source.node, value(source.node), source.shape[0]
    whole = source.is_whole and like.is_contiguous() and like.ndim == 3 and same(like.shape[0], tokens)
    require(whole and like.dtype == plain.dtype and not rewriter.aliases.writers(root), "")
    earlier = [user for user in root.users if user < node]
    require(all(_only_feeds(user, node) for user in earlier), "the new streams are read before their gates")
    work = row_work(rewriter.aliases, root, node, heads=True)
    assert work.formula is not None
    require(not work.formula.reduces, "")

    def build(gating: ops.Gating) -> list[Tensor]:
        row = work.row(rewriter.tensors, like.dtype, emits=("value",))
        if same(tokens, 1) and len(row.x.shape) == 2:  # its rows are the streams
            row = row._replace(x=row.x[None])
        require(same(row.x.shape, like.shape), "")
        context.require_kernel(ops.stream_gates, row, gating)
        return ops.stream_gates(row, gating)

    gates, total = rewriter.emit(node, build, gating)
    rewriter.replace(node, [gates])
    rewriter.replace(root, total)


def stream_gates(context: Context) -> None:
    """streams = f(streams, ...); gates = sigmoid(linear(norm(streams))) -> gates, streams = stream_gates(row)."""
    if not context.chooser.chain(ops.stream_gates.name):
        return
    for sigmoid in context.rewriter.calls(torch.ops.aten.sigmoid.default):
        with context.attempt(sigmoid):
            _raise(context, sigmoid)
    for node in context.rewriter.calls(ops.stream_gates):
        with context.attempt(node):
            _take_update(context, node)


def _as_matrices(context: Context, root: Node) -> None:
    rewriter, like = context.rewriter, value(root)
    work = matrix_work(rewriter.aliases, root)

    def build(*inputs: Tensor) -> Tensor:
        args = tuple(x.expand(like.shape).reshape(-1, *like.shape[-2:]) for x in inputs), work.formula
        context.require_kernel(matrix_formula, *args)
        return restrided(matrix_formula(*args).view(like.shape), like)

    result = rewriter.emit(root, build, *work.inputs)
    context.applied(root, f"{len(work.nodes)} ops on small matrices")
    rewriter.replace(root, result)


def small_matrices(context: Context) -> None:
    """Code that reduces small matrices along rows and columns in turn, as Sinkhorn's does -> one launch."""
    for node in reversed(list(context.rewriter.graph.nodes)) if context.chooser.chain(matrix_formula.name) else ():
        if not node._erased:
            with context.attempt(node):
                _as_matrices(context, node)
