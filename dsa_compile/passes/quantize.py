"""Run quantized weights as they are stored.

x @ dequantize(w, scales).T    ->    quantized_linear(x, w, scales)
"""

from torch import Tensor
from torch.fx import Node

from ..formats.weights import PLAIN
from ..graph.nodes import require, value
from ..ops.linear import quantized_linear
from ..patterns.engine.apply import substitute
from ..patterns.engine.pattern import Match
from ..patterns.linear.weights import expert_weight, gemm_at
from .context import PassContext


def _as_quantized(m: Match) -> Tensor:
    decoded = value(m["weight"].node).dtype
    require(decoded == m.dtype or decoded.itemsize >= 4, f"the weight is rounded to {decoded} for a {m.dtype} product")
    bias = m.tensor("bias", m.dtype) if "bias" in m.operands else None
    m.nodes.add(m["weight"].node)
    return quantized_linear(m.tensor("x", m.dtype), expert_weight(m.tensor_of, m["weight"]), bias)


def _on_stored_weight(context: PassContext, node: Node) -> None:
    gemm = gemm_at(node)
    if gemm and (format := gemm.weight.format) != PLAIN:
        substitute(context.rewriter, gemm.match, _as_quantized, node)
        context.applied(node, f"GEMM on {format} weights")


def quantize(context: PassContext) -> None:
    context.try_each(context.rewriter.graph.nodes, _on_stored_weight)
