"""Give each kernel the activations that its contract asks for: FP8, made once, by the op that produces them."""

from typing import Any

from torch.fx import Node

from ..formats.fp8 import Activations
from ..ops.attention import sparse_mla
from ..ops.experts import moe
from ..ops.linear import project_values, quantized_linear
from ..ops.rows import quantize_activations
from ..patterns.experts import SWIGLU
from ..patterns.matcher import first_match
from ..patterns.nodes import Declined, require, same, value, values
from ..patterns.operand import Operand
from .context import Context


def _in_projection(context: Context, source: Operand) -> tuple[Activations, str]:
    """The value GEMM writes FP8 itself, if nobody wants its 16-bit result."""
    node: Any = source.node
    projects = source.result_of(project_values) or (source.result_of(sparse_mla) and node.args[3])
    require(projects and same(source.shape, value(node).shape), "")
    reader = node
    while len(reader.users) == 1 and Operand.of(reader).node is node:
        reader = next(iter(reader.users))
    require(reader.target in (quantized_linear, moe), "")
    args = *node.args[:-1], node.args[-1]._replace(quantize=True)
    context.require_kernel(node.target, *args)
    return context.rewriter.emit(node, node.target, *args), "by the value GEMM"


def _with_swiglu(context: Context, source: Operand, reader: Node) -> tuple[Activations, str]:
    match = first_match(SWIGLU, source.node) if source.is_whole and source.node.op == "call_function" else None
    require(match and same(value(source.node).shape[-1], source.shape[-1]), "")
    assert match is not None
    require(match.in_order and same(match["x"].shape, source.shape) and match["x"].dtype == source.dtype, "")
    rewriter = context.rewriter
    rewriter.aliases.require_movable(match.nodes, reader)

    def build() -> Activations:
        return quantize_activations(*(match[name].build(rewriter.tensors) for name in ("x", "gate")))

    return rewriter.emit(reader, build), "together with SiLU-mul"


def _quantized(context: Context, source: Operand, reader: Node) -> tuple[Activations, str]:
    for fold in (lambda: _in_projection(context, source), lambda: _with_swiglu(context, source, reader)):
        try:
            require(source.dtype == value(reader.args[0]).dtype, "")
            return fold()
        except Declined:
            continue
    return context.rewriter.emit(reader, quantize_activations, reader.args[0], None), "once"


def activation_quant(context: Context) -> None:
    done: dict[Node, list[tuple[Operand, Activations]]] = {}
    for node in context.rewriter.calls(quantized_linear, moe):
        x, kernel = node.args[0], context.choice(node).kernel
        if not (kernel and isinstance(x, Node) and kernel.takes_fp8(*values(node.args))):
            continue
        source = Operand.of(x)
        written = any(context.rewriter.aliases.writers(n) for n in (x, source.node))
        earlier = [] if written else done.setdefault(source.node, [])
        quantized = next((q for other, q in earlier if other.equals(source) and q.dtype == value(x).dtype), None)
        if quantized is None:
            if written:
                quantized, how = context.rewriter.emit(node, quantize_activations, x, None), "for this reader"
            else:
                quantized, how = _quantized(context, source, node)
            earlier.append((source, quantized))
            context.applied(node, f"activations quantized to FP8 {how}", lossy=True)
        node.update_arg(0, quantized)
        context.rewriter.prune_from(x)
