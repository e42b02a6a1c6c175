"""Give each kernel the activations that its contract asks for: FP8, made once, by the op that produces them."""

from typing import Any

from torch.fx import Node

from ..formats.fp8 import Activations
from ..ops.experts import moe
from ..ops.linear import project_values, quantized_linear
from ..ops.rows import in_fp8, quantize_activations
from ..patterns.nodes import Declined, require, same, value, values
from ..patterns.operand import Operand
from ..patterns.rows import heads_in, row_work
from .context import Context


def _in_projection(context: Context, source: Operand) -> tuple[Activations, str]:
    """The value GEMM writes FP8 itself, if nobody wants its 16-bit result."""
    node: Any = source.node
    require(source.result_of(project_values) and same(source.shape, value(node).shape), "")
    reader = node
    while len(reader.users) == 1 and Operand.of(reader).node is node:
        reader = next(iter(reader.users))
    require(reader.target in (quantized_linear, moe), "")
    args = *node.args[:-1], node.args[-1]._replace(quantize=True)
    context.require_kernel(node.target, *args)
    return context.rewriter.emit(node, node.target, *args), "by the value GEMM"


def _with_its_maths(context: Context, source: Operand, reader: Node) -> tuple[Activations, str]:
    """A norm is left to `fuse_norm`, which takes the quantization in."""
    rewriter, count = context.rewriter, heads_in(source)
    require(count is not None, "")
    work = row_work(rewriter.aliases, source.node, reader, count=count or 0)
    assert work.formula is not None
    require(not work.formula.reduces, "")

    def build() -> Activations:
        row = work.row(rewriter.tensors, source.dtype, emits=("flat_fp8" if count else "fp8",))
        context.require_kernel(quantize_activations, row)
        return quantize_activations(row)[0]

    return rewriter.emit(reader, build), f"together with {' + '.join(work.formula.ops)}"


def _quantized(context: Context, source: Operand, reader: Node) -> tuple[Activations, str]:
    for fold in (lambda: _in_projection(context, source), lambda: _with_its_maths(context, source, reader)):
        try:
            require(source.dtype == value(reader.args[0]).dtype, "")
            return fold()
        except Declined:
            continue
    return context.rewriter.emit(reader, in_fp8, reader.args[0]), "once"


def activation_quant(context: Context) -> None:
    done: dict[Node, list[tuple[Operand, Activations]]] = {}
    for node in context.rewriter.calls(quantized_linear, moe):
        x, kernel = node.args[0], context.launch(node).kernel
        if not (kernel and isinstance(x, Node) and kernel.takes_fp8(*values(node.args))):
            continue
        source = Operand.of(x)
        written = any(context.rewriter.aliases.writers(n) for n in (x, source.node))
        earlier = [] if written else done.setdefault(source.node, [])
        quantized = next((q for other, q in earlier if other.equals(source) and q.dtype == value(x).dtype), None)
        if quantized is None:
            if written:
                quantized, how = context.rewriter.emit(node, in_fp8, x), "for this reader"
            else:
                quantized, how = _quantized(context, source, node)
            earlier.append((source, quantized))
            context.applied(node, f"activations quantized to FP8 {how}", lossy=True)
        node.update_arg(0, quantized)
        context.rewriter.prune_from(x)
