"""Run a 16-bit GEMM on our kernel too: in a graph with latent attention, experts or the delta rule, where its input
also meets quantized weights, or where it is small and the graph has paged attention.

x @ W.T    ->    quantized_linear(x, W)

On few tokens, a call of cuBLAS between our kernels would end their chain of dependent launches. For
`batch_invariant` the same is done to every 16-bit GEMM on any number of tokens, since cuBLAS sums as the size suits it.
"""

from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..backends.launches import SIDE_ROWS
from ..backends.tuning import is_small_matrix
from ..formats.weights import Weight
from ..graph.aliases import accessors
from ..graph.nodes import arguments, value
from ..ops.attention import sparse_mla
from ..ops.delta_layer import delta_layer
from ..ops.dense import dense_mla
from ..ops.experts import moe
from ..ops.linear import quantized_linear
from ..ops.paged_attention import paged_attention
from ..ops.recurrences import delta_rule
from ..patterns.engine.apply import substitute
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match
from ..patterns.linear.weights import gemm_at, is_plain
from .context import PassContext

CHAINED = dense_mla, sparse_mla, moe, delta_rule, delta_layer  # in their layers nearly every launch is ours


def _on_our_kernel(context: PassContext, node: Node) -> None:
    gemm = gemm_at(node)
    if not (gemm and is_plain(gemm) and gemm.match.dtype == gemm.match["x"].dtype):
        return
    tokens, width = value(node).shape
    if width <= SIDE_ROWS:  # `split_k` lets it ride in a quantized GEMM's launch
        return

    def rewrite(m: Match) -> Tensor | None:
        args = m.tensor("x"), Weight(m.tensor("weight")), None
        context.require_kernel(quantized_linear, *args)
        return quantized_linear(*args) if context.chooser.invariant or is_decode(tokens) else None

    if substitute(context.rewriter, gemm.match, rewrite, node):
        context.applied(node, "an unquantized GEMM on our kernel")


def _if_small(context: PassContext, node: Node) -> None:
    shape = gemm.match["weight"].shape if (gemm := gemm_at(node)) else ()
    if shape and all(isinstance(size, int) for size in shape) and is_small_matrix(*shape):
        _on_our_kernel(context, node)


def plain_gemms(context: PassContext) -> None:
    if context.chooser.invariant or context.rewriter.calls(*CHAINED):
        context.try_each(context.rewriter.graph.nodes, _on_our_kernel)
        return
    inputs = [Operand.of(arguments(node)["x"]).node for node in context.rewriter.calls(quantized_linear)]
    context.try_each(sorted({reader for x in inputs for reader in accessors(x)}), _on_our_kernel)
    if context.rewriter.calls(paged_attention):
        context.try_each(context.rewriter.graph.nodes, _if_small)
