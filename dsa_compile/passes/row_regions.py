"""What lies between quantized GEMMs, on our kernels too: an Inductor kernel there would end the chain of PDL launches,
and could not add up a split GEMM's parts.
"""

import operator

from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..backends.launches import SIDE_ROWS
from ..formats.weights import Weight
from ..graph.aliases import accessors, is_copy
from ..graph.nodes import name_of, require, value
from ..ops.linear import quantized_linear
from ..ops.rows import fused_norm, quantize_activations
from ..patterns.engine.apply import substitute
from ..patterns.engine.capture import FLOATS, POINTWISE
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match
from ..patterns.linear.weights import gemm_at, is_plain
from ..patterns.rowwise.rows import RowWork
from .context import Context, is_kernel
from .fuse_norm import as_one_launch, quantizes, read_by_kernels

GEMMS = "mm", "linear"


def plain_gemms(context: Context) -> None:
    """x @ W.T -> quantized_linear(x, W), on few tokens, for a 16-bit matrix whose input also meets quantized ones.

    For `batch_invariant` that is every 16-bit matrix, on any number of tokens, since cuBLAS sums as the size suits it.
    """

    def rewrite(m: Match) -> Tensor:
        args = m.tensor("x"), Weight(m.tensor("weight")), None
        context.require_kernel(quantized_linear, *args)
        require(context.chooser.invariant or is_decode(args[0].shape[0]), "")
        return quantized_linear(*args)

    inputs = [Operand.of(node.args[0]) for node in context.rewriter.calls(quantized_linear)]
    beside = sorted({reader for x in inputs for reader in accessors(x.node)})
    for node in list(context.rewriter.graph.nodes) if context.chooser.invariant else beside:
        gemm = None if node._erased else gemm_at(node)
        if gemm and is_plain(gemm) and gemm.match.dtype == gemm.match["x"].dtype and value(node).shape[1] > SIDE_ROWS:
            with context.attempt(node):
                substitute(context.rewriter, gemm.match, rewrite, node)
                context.applied(node, "an unquantized GEMM" + " beside quantized ones" * (node in beside))


def _joins_results(work: RowWork) -> bool:
    makers = [x.node for x in work.inputs]
    between = any(node.target is quantized_linear for node in makers) and all(map(is_kernel, makers))
    return between and not (work.kept or (work.formula and work.formula.reduces))


def _spares_inductor(work: RowWork) -> bool:
    """Where Inductor makes one of the inputs, its kernel can as well do the rest. It leaves a GEMM to cuBLAS."""
    makers = (x.node.all_input_nodes[0] if x.node.target is operator.getitem else x.node for x in work.inputs)
    return all(node.op == "placeholder" or is_kernel(node) or name_of(node) in GEMMS for node in makers)


def _skip_round_trip(context: Context, copy: Node) -> None:
    """A kernel's result is laid out as the code that it replaces had it, and the model may copy it straight back."""
    source, rewriter, chain = Operand.of(copy), context.rewriter, [copy]
    require(is_kernel(source.node) and source.result_of(source.node.target) and source.dtype == value(copy).dtype, "")
    require(value(copy).is_contiguous() and value(source.node).is_contiguous(), "")
    while chain[-1] is not source.node:
        chain.append(chain[-1].all_input_nodes[0])
    require(not any(map(rewriter.aliases.writers, chain)) and all(r.op != "output" for r in accessors(copy)), "")
    rewriter.rebuild(copy, lambda x: x.view(value(copy).shape), source.node)


def fuse_pointwise(context: Context) -> None:
    """Row-wise code that a kernel of ours reads, or that joins a quantized GEMM's result with others -> one kernel."""
    rewriter = context.rewriter
    if not (context.chooser.chain(fused_norm.name) and rewriter.calls(quantized_linear, quantize_activations)):
        return
    for node in reversed(list(filter(is_copy, rewriter.graph.nodes))):
        if not node._erased:
            with context.attempt(node):
                _skip_round_trip(context, node)
    read = read_by_kernels(context)
    for node in reversed([node for node in rewriter.graph.nodes if node in read or name_of(node) in POINTWISE]):
        if node._erased or not isinstance(value(node), Tensor) or value(node).dtype not in FLOATS:
            continue
        readers = accessors(node)
        with context.attempt(node):
            if any(quantizes(reader, node, flattened=True) for reader in readers):
                as_one_launch(context, node, lambda _: True)
            elif node in read:
                as_one_launch(context, node, _spares_inductor)
            elif len(node.all_input_nodes) > 1 and not any(name_of(reader) in POINTWISE for reader in readers):
                as_one_launch(context, node, _joins_results)
    context.record.sites.reverse()
