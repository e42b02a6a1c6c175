"""Run a 16-bit GEMM on our kernel too.

x @ W.T    ->    quantized_linear(x, W)

On few tokens, a call of cuBLAS between our kernels would end their chain of dependent launches. That matters where
the GEMM's input also meets quantized weights, in a layer whose other launches are all ours, in a block that is one
gated MLP, and for a small matrix beside attention on caches. For `batch_invariant` every 16-bit GEMM is taken on any
number of tokens, since cuBLAS sums as the size suits it.
"""

import functools
from collections.abc import Callable

from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..backends.launches import SIDE_ROWS
from ..backends.table import GPUS
from ..backends.tuning.linear_rules import is_layer_matrix, is_small_matrix
from ..formats.weights import Weight
from ..graph.aliases import accessors
from ..graph.nodes import arguments, name_of, value
from ..ops.attention import sparse_mla
from ..ops.cache_rows import joint_attention
from ..ops.delta_layer import delta_layer
from ..ops.dense import dense_mla
from ..ops.experts import moe
from ..ops.linear import quantized_linear
from ..ops.paged_attention import paged_attention
from ..ops.recurrences import delta_rule
from ..ops.rows import norm
from ..patterns.engine.apply import substitute
from ..patterns.engine.axes import View
from ..patterns.engine.capture import captures
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match
from ..patterns.linear.weights import CONTRACTIONS, gemm_at, is_plain
from .context import PassContext

CHAINED = dense_mla, sparse_mla, moe, delta_rule, delta_layer  # the ops of layers whose other launches are ours


def _on_our_kernel(context: PassContext, node: Node, may_ride: bool = True) -> None:
    gemm = gemm_at(node)
    if not (gemm and is_plain(gemm) and gemm.match.dtype == gemm.match["x"].dtype):
        return
    tokens, width = value(node).shape
    if may_ride and width <= SIDE_ROWS:  # `split_k` lets it ride in a quantized GEMM's launch
        return

    def rewrite(m: Match) -> Tensor | None:
        args = m.tensor("x"), Weight(m.tensor("weight")), None
        context.require_kernel(quantized_linear, *args)
        return quantized_linear(*args) if context.chooser.invariant or is_decode(tokens) else None

    if substitute(context.rewriter, gemm.match, rewrite, node):
        context.applied(node, "an unquantized GEMM on our kernel")


def _if_it_fits(fits: Callable[[int, int], bool], context: PassContext, node: Node) -> None:
    shape = gemm.match["weight"].shape if (gemm := gemm_at(node)) else ()
    if shape and all(isinstance(size, int) for size in shape) and fits(*shape):
        _on_our_kernel(context, node)


def _if_it_is_alone(context: PassContext, node: Node) -> None:
    """A small GEMM that has no quantized one on the same input to ride with."""
    gemm = gemm_at(node)
    if gemm is None or not all(isinstance(size, int) for size in gemm.match["weight"].shape):
        return
    has_host = any(reader.target is quantized_linear for reader in accessors(gemm.match["x"].node))
    if not has_host and is_small_matrix(*gemm.match["weight"].shape):
        _on_our_kernel(context, node, may_ride=False)


def _is_one_gated_mlp(context: PassContext) -> bool:
    """Whether the graph's only products are norm(x) @ gate_and_up.T, and a pointwise function of that @ down.T."""
    products = [node for node in context.rewriter.graph.nodes if name_of(node) in CONTRACTIONS]
    first, last = map(gemm_at, products) if len(products) == 2 else (None, None)
    if not (first and last and first.match["x"].result_of(norm)):
        return False
    hidden = next(captures(View.of(last.match["x"].node), None, most_inputs=2), None)
    return hidden is not None and [view.node for view in hidden.inputs] == [first.node] * 2


def _beside_its_sibling(context: PassContext, node: Node) -> None:
    """GEMMs on one input that could not be merged run one after the other, so that their readers can share a launch."""
    given = arguments(node)
    if not (isinstance(given["x"], Node) and all(n.op == "placeholder" for n in node.all_input_nodes[1:])):
        return
    earlier = [user for user in given["x"].users if user.target is quantized_linear and user < node]
    if earlier and is_decode(value(node).shape[0]) and context.rewriter.aliases.is_movable([node], max(earlier)):
        max(earlier).append(node)


def plain_gemms(context: PassContext) -> None:
    rewriter, nodes = context.rewriter, context.rewriter.graph.nodes
    if context.chooser.invariant:
        context.try_each(nodes, _on_our_kernel)
        return
    inputs = [Operand.of(arguments(node)["x"]).node for node in rewriter.calls(quantized_linear)]
    context.try_each(sorted({reader for x in inputs for reader in accessors(x)}), _on_our_kernel)
    has_dependent_launch = context.chooser.base in GPUS and GPUS[context.chooser.base].hopper
    if has_dependent_launch and (rewriter.calls(*CHAINED) or _is_one_gated_mlp(context)):
        context.try_each(nodes, functools.partial(_if_it_fits, is_layer_matrix))
    if has_dependent_launch and inputs and rewriter.calls(joint_attention):
        context.try_each(nodes, _if_it_is_alone)
    if rewriter.calls(paged_attention):
        context.try_each(nodes, functools.partial(_if_it_fits, is_small_matrix))
    context.try_each(rewriter.calls(quantized_linear), _beside_its_sibling)
