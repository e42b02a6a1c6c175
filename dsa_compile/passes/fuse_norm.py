"""One launch for a norm and the row-wise work around it, such as a residual add before and quantization after.

total = x + residual; y = norm(total); q = quantize(y)    ->    y, q, total = fused_norm(x, residual)
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..graph.aliases import accessors
from ..graph.nodes import name_of, require, same, value
from ..ops.rows import fused_norm, norm, quantize_activations
from ..patterns.engine.axes import CASTS, holds
from ..patterns.engine.capture import FLOATS, POINTWISE
from ..patterns.engine.concatenations import as_rows
from ..patterns.engine.operand import Operand
from ..patterns.rowwise.rows import RowWork, heads_in, row_work
from .context import Context, is_kernel


def quantizes(reader: Node, rows: Node, flattened: bool = False) -> bool:
    """Whether `reader` does nothing but quantize these rows; or, if `flattened`, several of them side by side."""
    row: Any = reader.args[0] if reader.target is quantize_activations else None
    if not (row and row.formula is None and row.dtype == value(rows).dtype):
        return False
    read = as_rows(Operand.of(row.x))
    return read.equals(as_rows(Operand.of(rows))) or (flattened and read.node is rows and bool(heads_in(read)))


def _last_step(node: Node) -> Node:
    """The end of the pointwise work that alone follows a norm, as in `(norm(x) * (1 + weight)).bfloat16()`."""
    last = node
    while len(readers := accessors(node)) == 1 and readers[0] > node and name_of(readers[0]) in (*POINTWISE, *CASTS):
        before, node = value(node), readers[0]
        if not same(value(node).numel(), before.numel()) or value(node).dtype not in FLOATS:
            break
        last = last if name_of(node) in CASTS and holds(value(node).dtype, before.dtype) else node
    return last


def read_by_kernels(context: Context) -> set[Node]:
    """The last nodes of the row-wise work whose results our kernels read."""
    read = (x for node in context.rewriter.graph.nodes if is_kernel(node) for x in node.all_input_nodes)
    made = (Operand.of(x).node for x in read if isinstance(value(x), Tensor) and value(x).dtype in FLOATS)
    return {node for node in made if name_of(node) in (*POINTWISE, *CASTS, "layer_norm")}


def as_one_launch(context: Context, root: Node, wanted: Callable[[RowWork], bool]) -> None:
    """The row-wise work behind `root`, with the quantization that reads it."""
    rewriter, like = context.rewriter, value(root)
    require(like.is_contiguous(), "")
    readers = accessors(root)
    quantizer: Any = next((r for r in readers if quantizes(r, root, True) and not rewriter.aliases.writers(root)), None)
    count = quantizer and heads_in(as_rows(Operand.of(quantizer.args[0].x)))
    work = row_work(rewriter.aliases, root, root, keep=True, heads=True, count=count or 0)
    assert work.formula is not None
    require(wanted(work), "")
    emits = ("value",) * (readers != [quantizer]) + ("flat_fp8" if count else "fp8",) * bool(quantizer)
    replaced = [*[root] * ("value" in emits), *filter(None, [quantizer]), *work.kept]

    def build() -> list[Any]:
        row = work.row(rewriter.tensors, like.dtype, emits=emits)
        context.require_kernel(fused_norm, row)
        pairs = zip(replaced, fused_norm(row), strict=True)
        return [[new] if old is quantizer else shaped(new, value(old).shape) for old, new in pairs]

    def shaped(x: Tensor, shape: Any) -> Tensor:
        return x if same(x.shape, shape) else x.view(shape)

    results = rewriter.emit(root, build)
    context.applied(root, " + ".join([*work.formula.ops, *["quantization"] * bool(quantizer)]))
    for old, new in sorted(zip(replaced, results), key=lambda pair: pair[0], reverse=True):
        if not old._erased:
            rewriter.replace(old, new)


def _is_norm(work: RowWork) -> bool:
    return bool(work.formula and work.formula.reduces and any("sqrt" in step for step in work.formula.steps))


def fuse_norm(context: Context) -> None:
    """A norm that no pattern raised is left to Inductor, unless a kernel of ours reads it."""
    if not context.chooser.chain(fused_norm.name):
        return
    norms = context.rewriter.calls(norm)
    for root in sorted({*norms, *map(_last_step, norms), *read_by_kernels(context)}, reverse=True):
        if not root._erased:
            with context.attempt(root):
                as_one_launch(context, root, _is_norm)
    context.record.sites.reverse()
