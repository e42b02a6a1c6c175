"""Leave a split reduction's last sum to its readers, where one kernel `splits` and the next `sums`.

    y = x @ W.T; rows(y[:, a:b])    ->    parts = split_linear(x, W); rows(parts[:, :, a:b])

A narrow GEMM fills the GPU only when it is split. A small unquantized GEMM on the same input rides in its launch.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..backends.choose import is_decode
from ..backends.launches import SIDE_ROWS, Partial, Side, split_linear
from ..backends.tuning.linear_rules import SHORT_SPLIT, column_splits
from ..formats.fp8 import Activations, rows_of
from ..formats.weights import Weight
from ..graph.aliases import accessors
from ..graph.nodes import NoKernel, arguments, call_of, index_of, input_of, op_at, require, same, value, values
from ..ops.collectives import all_reduce_norm
from ..ops.experts import route, route_by_table
from ..ops.linear import project_values, quantized_linear
from ..ops.rows import Row, fused_norm
from ..passes.context import PassContext, is_kernel
from ..patterns.engine.operand import Operand
from ..patterns.linear.weights import Gemm, gemm_at, is_plain, router_gemm


def _in_splits(
    context: PassContext, x: Any, weight: Weight, side: Side | None, splits: int, shrinks: bool = False
) -> Tensor:
    """Many tokens fill the GPU unsplit. For `batch_invariant`, one program then adds up the same runs of columns."""
    if is_decode(rows_of(x).shape[0]):
        return split_linear(x, weight, side, splits, 1, shrinks)
    return split_linear(x, weight, side, 1, *[splits] * context.chooser.invariant)


def _split_router_gemm(context: PassContext, node: Node) -> None:
    """Float32 logits of 16-bit inputs need no float32 copies: the products are exact and the sums are float32."""
    gemm = router_gemm(node)
    if gemm is None or not context.declares(node, "sums"):
        return
    rewriter, weight = context.rewriter, values(gemm.weight)
    rewriter.aliases.require_movable(gemm.match.nodes, node)

    def build(weight: Weight) -> Tensor:
        x = gemm.match["x"].build(rewriter.tensors)
        context.require_kernel(split_linear, x, weight, None, 1)
        return _in_splits(context, x, weight, None, column_splits(weight.rows, weight.columns))

    parts = rewriter.emit(node, build, gemm.weight, origin=gemm.node)
    _read_partial_sums(context, node, logits=Partial(parts, torch.float32))
    context.applied(gemm.node, f"router GEMM on {weight.data.dtype} inputs, summed by the routing kernel")


def _read_partial_sums(context: PassContext, reader: Node, **changes: Any) -> None:
    """Its kernel is settled first, since a contract judges finished values."""
    context.schedule(reader, reader.args)
    context.rewriter.update(reader, **changes)


def _unquantized(x: Any) -> Node | None:
    """The 16-bit result of the norm that made these FP8 activations, if it has one."""
    norm = call_of(input_of(x.codes))
    if op_at(norm) not in (fused_norm, all_reduce_norm):
        return None
    emits = arguments(norm)["row"].emits
    if "value" not in emits:
        return None
    return next(result for result in norm.users if index_of(result) == emits.index("value"))


def _side_gemm(context: PassContext, node: Node) -> Gemm | None:
    """A small GEMM on the 16-bit twin of a quantized GEMM's input."""
    x, writers = arguments(node)["x"], context.rewriter.aliases.writers
    twin = _unquantized(x) if isinstance(x, Activations) else x
    if twin is None or writers(twin):
        return None
    for gemm in map(gemm_at, (reader for reader in accessors(twin) if reader > node)):
        if gemm is None or not is_plain(gemm):
            continue
        on_twin = gemm.match["x"].equals(Operand.of(twin)) and gemm.match.dtype == value(twin).dtype
        static = not writers(gemm.weight.data) and value(gemm.weight.data).is_contiguous()
        if on_twin and static and gemm.match["weight"].shape[0] <= SIDE_ROWS:
            return gemm
    return None


def _inputs(row: Any) -> list[Any]:
    return [x for part in (row, row.tail) if part for x in (part.x, *part.others)]


def _with_inputs(row: Any, new: dict[Node, Partial]) -> Row:
    x, *others = (new.get(x, x) if isinstance(x, Node) else x for x in (row.x, *row.others))
    return row._replace(x=x, others=tuple(others), tail=row.tail and _with_inputs(row.tail, new))


def _summed(context: PassContext, partial: Partial) -> Tensor:
    row = Row(partial, partial.dtype, emits=("value",))  # type: ignore[arg-type]
    launch = context.chooser.choose(fused_norm, [row], strict=False)
    if not (launch.kernel and launch.kernel.sums):
        raise NoKernel(f"{launch.provider} cannot add partial sums")
    return launch(row)[0]


def _summing_rows(context: PassContext, readers: list[Node]) -> dict[Node, Any] | None:
    """The `Row` of each reader that can add partial sums. None unless the others can have theirs added on the side."""
    summing = (reader for reader in readers if context.declares(reader, "sums"))
    rows = {reader: row for reader in summing if (row := arguments(reader).get("row"))}
    can_share_launch = any(isinstance(row.x, Node) and value(row.x).ndim == 2 for row in rows.values())
    others = [reader for reader in readers if reader not in rows]
    return rows if all(can_share_launch and context.declares(other, "run") for other in others) else None


def _column_windows(gemm: Node, readers: list[Node], rows: dict[Node, Any]) -> dict[tuple[Node, Node], Operand]:
    """For each reader and each of its arguments that views the GEMM's result, the columns that it takes."""
    tokens, width = value(gemm).shape
    sources = [(reader, x) for reader in readers for x in reader.all_input_nodes if isinstance(value(x), Tensor)]
    windows = {(reader, x): part for reader, x in sources if (part := Operand.of(x)).node is gemm}
    for (reader, source), part in windows.items():
        columns, row = part.merged(1, len(part.dims) - 1), rows.get(reader)
        run = same(part.shape[0], tokens) and columns.has_strides(width, 1) and part.offset < width
        as_row = not row or (source in _inputs(row) and len(part.dims) == len(values(row).x.shape))
        require(run and as_row, "a consumer reads it other than as a run of columns for each of its rows")
    return windows


def _split_gemm(context: PassContext, node: Node) -> None:
    """Kernels that cannot sum, and the side GEMM's readers, get their columns from one more row computation."""
    rewriter, given, result = context.rewriter, arguments(node), value(node)
    x, weight, (tokens, width) = given["x"], given["weight"], result.shape
    readers = accessors(node)
    rows = _summing_rows(context, readers)
    if rows is None or given["bias"] is not None or not context.declares(node, "splits"):
        return
    if not (context.chooser.invariant or is_decode(tokens)):
        return
    side = _side_gemm(context, node)
    splits = column_splits(width, values(weight).columns, values(side.weight).rows if side else 0)
    if splits <= 1 and not side:
        return
    context.require_kernel(split_linear, x, weight, None, splits)
    windows = _column_windows(node, readers, rows)
    shrinks = values(weight).columns <= SHORT_SPLIT * splits and not context.chooser.invariant
    partial = functools.partial(Partial, dtype=result.dtype, shrinks=shrinks)

    def build(x: Any, weight: Weight) -> Any:
        extra = side and Side(side.match["x"].build(rewriter.tensors), rewriter.tensors(side.weight.data))
        parts, pieces = _in_splits(context, x, weight, extra, splits, shrinks), list[Any]()
        for (reader, source), part in windows.items():
            run, shape = parts.narrow(2, part.offset, math.prod(part.shape[1:])), part.shape[1:]
            if reader in rows:
                pieces.append(partial(run.unflatten(2, shape)))
            else:
                pieces.append(_summed(context, partial(run)).unflatten(1, shape).to(value(source).dtype))
        return pieces, side and _summed(context, partial(parts[:, :, width:]))

    pieces, summed = rewriter.emit(node, build, x, weight)
    for (reader, source), piece in zip(windows, pieces):
        if reader in rows:
            _read_partial_sums(context, reader, row=_with_inputs(arguments(reader)["row"], {source: piece}))
        else:
            reader.replace_input_with(source, piece)
    rewriter.prune_from(*(source for _, source in windows))
    if side:
        context.made_up_for("concat_gemms", side.node)
        rewriter.replace(side.node, summed)
    context.applied(node, f"{splits} splits, summed by their consumers" + (", with a side GEMM" if side else ""))


def split_k(context: PassContext) -> None:
    for node in context.calls_of(quantized_linear, route, route_by_table):
        context.try_each([node], _split_gemm if op_at(node) is quantized_linear else _split_router_gemm)


def _combine_in_prologue(context: PassContext, value_gemm: Node) -> None:
    attention = arguments(value_gemm)["latent"]
    if not (is_kernel(attention) and len(attention.users) == 1):
        return
    source, reader = context.launch(attention), context.launch(value_gemm)
    require(context.declares(attention, "splits"), f"{source.provider} cannot combine its splits elsewhere")
    require(context.declares(value_gemm, "sums"), f"{reader.provider} is the choice for this value GEMM")
    context.rewriter.aliases.require_movable([attention], value_gemm)
    context.applied(attention, "attention's splits are combined by the value GEMM")
    context.schedule(value_gemm, value_gemm.args, source=source)
    context.rewriter.update(value_gemm, latent=attention.args)


def attention_combine(context: PassContext) -> None:
    """Split-KV attention's splits are combined in the value GEMM's prologue."""
    context.try_each(context.calls_of(project_values), _combine_in_prologue)
