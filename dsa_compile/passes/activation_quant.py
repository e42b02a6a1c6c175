"""Give each kernel the activations that its contract asks for: FP8, made once, by the op that produces them."""

import contextlib
import itertools
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..formats.fp8 import Activations
from ..graph.aliases import accessors
from ..graph.nodes import Declined, name_of, require, same, value, values
from ..ops.experts import moe
from ..ops.linear import Projection, project_values, quantized_linear
from ..ops.rows import in_fp8, quantize_activations
from ..patterns.engine.capture import POINTWISE
from ..patterns.engine.operand import Operand
from ..patterns.rowwise.rows import RowWork, heads_in, row_work
from .context import Context


def _as_epilogue(context: Context, source: Operand, work: RowWork, reader: Node) -> Activations:
    """The value GEMM does the work and writes FP8 itself, if nobody wants its 16-bit result."""
    rewriter, inputs = context.rewriter, [x.merged(1, len(x.dims) - 1) for x in work.inputs]
    order = sorted(range(len(inputs)), key=lambda i: not inputs[i].result_of(project_values))
    made, *others = (inputs[i] for i in order)
    require(made.result_of(project_values) and made.dtype == source.dtype, "")
    require(all(same(x.shape, value(made.node).shape) and len(x.dims[1]) == 1 for x in (made, source, *others)), "")
    last = made.node
    while len(last.users) == 1 and last < reader:
        last = next(iter(last.users))
    require(last is reader, "")
    rewriter.aliases.require_movable([made.node], reader)
    formula = work.formula and work.formula.on_inputs([order.index(i) for i in range(len(order))])

    def build(latent: Tensor, projection: Projection) -> Any:
        args = latent, Projection(projection.rows, True, formula, tuple(x.build(rewriter.tensors) for x in others))
        context.require_kernel(project_values, *args)
        return project_values(*args)

    return rewriter.emit(reader, build, *made.node.args, origin=made.node)


def _as_rows(context: Context, source: Operand, work: RowWork, reader: Node) -> Activations:
    def build() -> Activations:
        row = work.row(context.rewriter.tensors, source.dtype, emits=("flat_fp8" if heads_in(source) else "fp8",))
        context.require_kernel(quantize_activations, row)
        return quantize_activations(row)[0]

    require(work.formula, "")
    whole = not any(name_of(x.node) in POINTWISE for x in work.inputs)
    require(whole and all(r.target in (quantized_linear, moe) for r in accessors(source.node)), "")
    return context.rewriter.emit(reader, build)


def _quantized(context: Context, source: Operand, reader: Node) -> tuple[Activations, str]:
    """Pointwise work is taken in. Norms, and work that others read too, take the quantization in later."""
    works, count = [RowWork([source])], heads_in(source)
    with contextlib.suppress(Declined):
        require(count is not None, "")
        works.insert(0, row_work(context.rewriter.aliases, source.node, reader, count=count or 0))
    for work, (fold, how) in itertools.product(works, ((_as_epilogue, "by the value GEMM, "), (_as_rows, ""))):
        with contextlib.suppress(Declined):
            require(source.dtype == value(reader.args[0]).dtype and not (work.formula and work.formula.reduces), "")
            how += f"together with {' + '.join(work.formula.ops)}" if work.formula else ""
            return fold(context, source, work, reader), how.rstrip(", ")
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
