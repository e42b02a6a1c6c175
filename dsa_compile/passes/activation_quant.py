"""Give each kernel the activations that its contract asks for: FP8, made once for all readers of a value."""

from torch.fx import Node

from ..formats.fp8 import Activations
from ..graph.aliases import accessors
from ..graph.nodes import arguments, value, values
from ..ops.experts import moe
from ..ops.linear import quantized_linear
from ..ops.rows import in_fp8, quantize_activations
from ..patterns.engine.concatenations import as_rows
from ..patterns.engine.operand import Operand
from ..patterns.rowwise.regions import heads_in
from .context import PassContext


def quantizes(reader: Node, rows: Node, flattened: bool = False) -> bool:
    """Whether `reader` does nothing but quantize these rows; or, if `flattened`, several of them side by side."""
    if reader.target is not quantize_activations:
        return False
    row = arguments(reader)["row"]
    if row.formula is not None or row.dtype != value(rows).dtype:
        return False
    read = as_rows(Operand.of(row.x))
    return read.equals(as_rows(Operand.of(rows))) or (flattened and read.node is rows and bool(heads_in(read)))


def quantizer_of(context: PassContext, rows: Node, flattened: bool = False) -> Node | None:
    """The call that quantizes these rows, if the kernel that makes them could do so instead."""
    if context.rewriter.aliases.writers(rows):
        return None
    return next((reader for reader in accessors(rows) if quantizes(reader, rows, flattened)), None)


def activation_quant(context: PassContext) -> None:
    """gemm(x) -> gemm(quantize(x)). The pass `fuse_rows` then moves each quantization into a neighbouring kernel."""
    rewriter = context.rewriter
    made: dict[Node, list[tuple[Operand, Activations]]] = {}  # by the node whose values they are
    for node in rewriter.calls(quantized_linear, moe):
        x, kernel = arguments(node)["x"], context.launch(node).kernel
        if not (kernel and isinstance(x, Node) and kernel.takes_fp8(*values(node.args))):
            continue
        source = Operand.of(x)
        written = rewriter.aliases.writers(x) or rewriter.aliases.writers(source.node)
        earlier = [] if written else made.setdefault(source.node, [])
        quantized = next((q for other, q in earlier if other.equals(source) and q.dtype == value(x).dtype), None)
        if quantized is None:
            quantized = rewriter.emit(node, in_fp8, x)
            earlier.append((source, quantized))
            context.applied(
                node, f"activations quantized to FP8 {'for this reader' if written else 'once'}", lossy=True
            )
        rewriter.update(node, x=quantized)
