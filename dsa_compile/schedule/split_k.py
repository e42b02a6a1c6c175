"""Leave a split reduction's last sum to its readers, where one kernel `splits` and the next `sums`.

    y = x @ W.T; rows(y[:, a:b])    ->    parts = split_linear(x, W); rows(parts[:, :, a:b])

A narrow GEMM fills the GPU only when it is split. A small unquantized GEMM on the same input rides in its launch.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..backends.launches import SIDE_ROWS, Partial, Side, split_linear
from ..backends.tuning import column_splits
from ..formats.fp8 import Activations, rows_of
from ..formats.weights import Weight
from ..graph.aliases import accessors
from ..graph.nodes import op_at, require, same, value, values
from ..ops.collectives import all_reduce_norm
from ..ops.experts import route
from ..ops.linear import project_values, quantized_linear
from ..ops.rows import Row, fused_norm
from ..passes.context import Context, is_kernel
from ..patterns.engine.operand import Operand
from ..patterns.linear.weights import Gemm, gemm_at, is_plain, router_gemm


def _in_splits(context: Context, x: Any, weight: Weight, side: Side | None, splits: int) -> Tensor:
    """Many tokens fill the GPU unsplit. For `batch_invariant`, one program then adds up the same runs of columns."""
    if is_decode(rows_of(x).shape[0]):
        return split_linear(x, weight, side, splits)
    return split_linear(x, weight, side, 1, *[splits] * context.chooser.invariant)


def _router(context: Context, node: Node) -> None:
    """Float32 logits of 16-bit inputs need no float32 copies: the products are exact and the sums are float32."""
    logits: Any = node.args[0]
    gemm = router_gemm(node)
    require(context.declares(node, "sums"), "")
    rewriter, weight = context.rewriter, values(gemm.weight)
    rewriter.aliases.require_movable(gemm.match.nodes, node)

    def build(weight: Weight) -> Tensor:
        x = gemm.match["x"].build(rewriter.tensors)
        context.require_kernel(split_linear, x, weight, None, 1)
        return _in_splits(context, x, weight, None, column_splits(weight.rows, weight.columns))

    parts = Partial(rewriter.emit(node, build, gemm.weight, origin=gemm.node), torch.float32)
    context.schedule(node, (parts, *node.args[1:]))
    rewriter.prune_from(logits)
    context.applied(gemm.node, f"router GEMM on {weight.data.dtype} inputs, summed by the routing kernel")


def _unquantized(x: Any) -> Node | None:
    """The 16-bit result of the norm that made these FP8 activations, if it has one."""
    item = x.codes.args[0]
    norm = item.args[0] if item.target is operator.getitem else None
    if norm is None or op_at(norm) not in (fused_norm, all_reduce_norm) or "value" not in (emits := norm.args[0].emits):
        return None
    return next(result for result in norm.users if result.args[1] == emits.index("value"))


def _side_gemm(context: Context, node: Node) -> Gemm | None:
    """A small GEMM on the 16-bit twin of a quantized GEMM's input."""
    twin: Any = _unquantized(node.args[0]) if isinstance(node.args[0], Activations) else node.args[0]
    if twin is None or context.rewriter.aliases.writers(twin):
        return None
    for gemm in map(gemm_at, (reader for reader in accessors(twin) if reader > node)):
        if (
            gemm
            and is_plain(gemm)
            and gemm.match["x"].equals(Operand.of(twin))
            and gemm.match.dtype == value(twin).dtype
        ):
            static = not context.rewriter.aliases.writers(gemm.weight.data) and value(gemm.weight.data).is_contiguous()
            if static and gemm.match["weight"].shape[0] <= SIDE_ROWS:
                return gemm
    return None


def _inputs(row: Any) -> list[Any]:
    return [x for part in (row, row.tail) if part for x in (part.x, *part.others)]


def _with_inputs(row: Any, new: dict[Node, Partial]) -> Row:
    x, *others = (new.get(x, x) if isinstance(x, Node) else x for x in (row.x, *row.others))
    return row._replace(x=x, others=tuple(others), tail=row.tail and _with_inputs(row.tail, new))


def _summed(context: Context, parts: Tensor, dtype: torch.dtype) -> Tensor:
    row = Row(Partial(parts, dtype), dtype, emits=("value",))  # type: ignore[arg-type]
    launch = context.chooser.choose(fused_norm, [row], strict=False)
    require(launch.kernel and launch.kernel.sums, "")
    return launch(row)[0]


def _split(context: Context, node: Node) -> None:
    """Kernels that cannot sum, and the side GEMM's readers, get their columns from one more row computation."""
    rewriter, (x, weight, bias), result = context.rewriter, node.args, value(node)
    readers, (tokens, width) = accessors(node), result.shape
    rows = {r: r.args[0] for r in readers if context.declares(r, "sums") and isinstance(r.args[0], Row)}
    rides = any(len(value(row.x).shape) == 2 for row in rows.values() if isinstance(row.x, Node))
    require(all(r in rows or (rides and context.declares(r, "run")) for r in readers), "")
    require(bias is None and context.declares(node, "splits") and (context.chooser.invariant or is_decode(tokens)), "")
    side = _side_gemm(context, node)
    splits = column_splits(width, values(weight).columns, values(side.weight).rows if side else 0)
    require(splits > 1 or side, "")
    context.require_kernel(split_linear, x, weight, None, splits)
    sources = [(r, n) for r in readers for n in r.all_input_nodes if isinstance(value(n), Tensor)]
    windows = {(reader, n): part for reader, n in sources if (part := Operand.of(n)).node is node}
    for (reader, source), part in windows.items():
        columns, row = part.merged(1, len(part.dims) - 1), rows.get(reader)
        run = same(part.shape[0], tokens) and columns.has_strides(width, 1) and part.offset < width
        as_row = not row or (source in _inputs(row) and len(part.dims) == len(values(row).x.shape))
        require(run and as_row, "a consumer reads it other than as a run of columns for each of its rows")

    def build(x: Any, weight: Weight) -> Any:
        extra = side and Side(side.match["x"].build(rewriter.tensors), rewriter.tensors(side.weight.data))
        parts, pieces = _in_splits(context, x, weight, extra, splits), list[Any]()
        for (reader, source), part in windows.items():
            run, shape = parts.narrow(2, part.offset, math.prod(part.shape[1:])), part.shape[1:]
            if reader in rows:
                pieces.append(Partial(run.unflatten(2, shape), result.dtype))
            else:
                pieces.append(_summed(context, run, result.dtype).unflatten(1, shape).to(value(source).dtype))
        return pieces, side and _summed(context, parts[:, :, width:], result.dtype)

    pieces, summed = rewriter.emit(node, build, x, weight)
    for (reader, source), piece in zip(windows, pieces):
        if reader in rows:
            context.schedule(reader, [_with_inputs(reader.args[0], {source: piece})])
        else:
            reader.replace_input_with(source, piece)
    rewriter.prune_from(*(source for _, source in windows))
    if side:
        context.made_up_for("concat_gemms", side.node)
        rewriter.replace(side.node, summed)
    context.applied(node, f"{splits} splits, summed by their consumers" + ", with a side GEMM" * bool(side))


def split_k(context: Context) -> None:
    for node in context.calls_of(quantized_linear, route):
        with context.attempt(node):
            (_router if op_at(node) is route else _split)(context, node)


def attention_combine(context: Context) -> None:
    """Split-KV attention's splits are combined in the value GEMM's prologue."""
    for node in context.calls_of(project_values):
        attention: Any = node.args[0]
        if is_kernel(attention) and len(attention.users) == 1:
            with context.attempt(node):
                source, reader = context.launch(attention), context.launch(node)
                require(context.declares(attention, "splits"), f"{source.provider} cannot combine its splits elsewhere")
                require(
                    context.declares(node, "sums"),
                    f"{reader.provider} is the choice for this value GEMM",
                )
                context.rewriter.aliases.require_movable([attention], node)
                context.applied(attention, "attention's splits are combined by the value GEMM")
                context.schedule(node, (attention.args, *node.args[1:]), source=source)
                context.rewriter.erase(attention)
