"""What lies between quantized GEMMs, on our kernels too: an Inductor kernel there would end the chain of PDL launches,
and could not add up a split GEMM's parts.
"""

from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..backends.launches import SIDE_ROWS
from ..formats.weights import Weight
from ..ops.linear import quantized_linear
from ..ops.op import Op
from ..ops.rows import fused_norm
from ..patterns.aliases import accessors
from ..patterns.apply import substitute
from ..patterns.capture import FLOATS, POINTWISE
from ..patterns.nodes import name_of, require, same, value
from ..patterns.operand import Operand
from ..patterns.pattern import Match
from ..patterns.rows import row_work
from ..patterns.weights import gemm_at, is_plain
from .context import Context


def plain_gemms(context: Context) -> None:
    """x @ W.T -> quantized_linear(x, W), on few tokens, for a 16-bit matrix whose input also meets quantized ones."""

    def rewrite(m: Match) -> Tensor:
        args = m.tensor("x"), Weight(m.tensor("weight")), None
        context.require_kernel(quantized_linear, *args)
        require(is_decode(args[0].shape[0]), "")
        return quantized_linear(*args)

    inputs = [Operand.of(node.args[0]) for node in context.rewriter.calls(quantized_linear)]
    for node in sorted({reader for x in inputs for reader in accessors(x.node)}):
        gemm = gemm_at(node)
        if gemm and is_plain(gemm) and gemm.match.dtype == gemm.match["x"].dtype and value(node).shape[1] > SIDE_ROWS:
            with context.attempt(node):
                substitute(context.rewriter, gemm.match, rewrite, node)
                context.applied(node, "an unquantized GEMM beside quantized ones")


def _as_row(context: Context, root: Node) -> None:
    rewriter, like = context.rewriter, value(root)
    work = row_work(rewriter.aliases, root, root)
    assert work.formula is not None
    makers = [x.node.target for x in work.inputs]
    between = quantized_linear in makers and all(isinstance(maker, Op) and not maker.inline for maker in makers)
    require(between and not work.formula.reduces, "")

    def build() -> Tensor:
        row = work.row(rewriter.tensors, like.dtype, emits=("value",))
        context.require_kernel(fused_norm, row)
        result = fused_norm(row)[0]
        return result if same(result.shape, like.shape) else result.view(like.shape)

    result = rewriter.emit(root, build)
    context.applied(root, " + ".join(work.formula.ops))
    rewriter.replace(root, result)


def fuse_pointwise(context: Context) -> None:
    """Pointwise code that joins a quantized GEMM's result with other results of our kernels -> one row kernel."""
    if not (context.chooser.chain(fused_norm.name) and context.rewriter.calls(quantized_linear)):
        return
    for node in [node for node in context.rewriter.graph.nodes if name_of(node) in POINTWISE]:
        like = None if node._erased else value(node)
        if isinstance(like, Tensor) and like.dtype in FLOATS and like.is_contiguous() and len(node.all_input_nodes) > 1:
            with context.attempt(node):
                require(not any(name_of(reader) in POINTWISE for reader in accessors(node)), "")
                _as_row(context, node)
