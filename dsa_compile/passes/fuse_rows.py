"""The pass that grows regions of row-wise code, and gives each a place in the launch plan.

A region is the pointwise code and row reductions behind one value (patterns/rowwise/regions.py). Earlier passes leave
that code alone: the row kernels that they make only store, gate or quantize a finished value. The places, best first:

1. `fuse_into_kernels`: inside a kernel that runs anyway. That is the row kernel which reads the value, or the value
   GEMM which makes the region's input.
2. `fuse_norm`: a launch of its own, for a region with a norm.
3. `fuse_pointwise`: a launch of its own for any other region between our kernels. An Inductor kernel there would end
   the chain of dependent launches, and could not add up a split GEMM's parts.

What finds no place stays with Inductor.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..formats.fp8 import Activations
from ..graph.aliases import accessors, is_copy
from ..graph.nodes import Declined, arguments, call_of, input_of, name_of, require, same, value
from ..ops.linear import Projection, project_values, quantized_linear
from ..ops.rows import Row, cache_write, fused_norm, norm, quantize_activations
from ..ops.streams import GateReaders, Gating, stream_gates
from ..patterns.engine.axes import CASTS, holds
from ..patterns.engine.capture import FLOATS, POINTWISE
from ..patterns.engine.concatenations import as_rows
from ..patterns.engine.operand import Operand
from ..patterns.rowwise.regions import RowRegion, grow_region, heads_in
from .activation_quant import quantizer_of, quantizes
from .context import PassContext, is_kernel

CUBLAS_GEMMS = "mm", "linear"
CATS = "cat", "concat", "concatenate"


def fuse_into_kernels(context: PassContext) -> None:
    """row_kernel(f(x)) -> row_kernel(x) with f inside."""
    calls = context.rewriter.calls
    context.try_each(calls(stream_gates), _into_stream_gates)
    context.try_each(calls(cache_write), _into_cache_write)
    context.try_each(calls(quantize_activations), _with_quantization)


def fuse_norm(context: PassContext) -> None:
    """total = x + residual; y = norm(total); q = quantize(y) -> y, q, total = fused_norm(x, residual).

    A norm that no pattern raised is left to Inductor, unless a kernel of ours reads it.
    """
    if not context.has_kernel(fused_norm):
        return
    context.try_each(reversed([node for node in context.rewriter.graph.nodes if name_of(node) in CATS]), _side_by_side)
    norms = context.rewriter.calls(norm)
    ends = {*norms, *(end for call in norms for end in _ends_after(call)), *_read_by_kernels(context)}
    context.try_each(sorted(ends, reverse=True), functools.partial(_in_own_launch, is_worth_it=_has_norm))
    context.record.sites.reverse()


def fuse_pointwise(context: PassContext) -> None:
    """Row-wise code that a kernel of ours reads, or that joins a quantized GEMM's result with others -> one kernel."""
    rewriter = context.rewriter
    if not (context.has_kernel(fused_norm) and rewriter.calls(quantized_linear, quantize_activations)):
        return
    context.try_each(filter(is_copy, reversed(rewriter.graph.nodes)), _skip_round_trip)
    read = _read_by_kernels(context)

    def place(context: PassContext, end: Node) -> None:
        readers = accessors(end)
        if any(quantizes(reader, end, flattened=True) for reader in readers):
            _in_own_launch(context, end, lambda _: True)
        elif end in read:
            _in_own_launch(context, end, _spares_inductor)
        elif len(end.all_input_nodes) > 1 and not any(name_of(reader) in POINTWISE for reader in readers):
            _in_own_launch(context, end, _joins_results)

    ends = (node for node in reversed(rewriter.graph.nodes) if node in read or name_of(node) in POINTWISE)
    context.try_each(filter(_is_float, ends), place)
    context.record.sites.reverse()


# Inside a kernel that runs anyway.


def _into_stream_gates(context: PassContext, gates: Node) -> None:
    """The gates' kernel updates the residual streams as it reads them, and gives the new ones as its last result."""
    rewriter, given = context.rewriter, arguments(gates)
    source = Operand.of(given["row"].x)
    streams, like, tokens = source.node, value(source.node), source.shape[0]
    whole = source.is_whole and like.is_contiguous() and like.ndim >= 3 and same(math.prod(like.shape[:-2]), tokens)
    is_made_here = streams.op != "placeholder" and not rewriter.aliases.writers(streams)
    if not (whole and is_made_here and like.dtype == given["row"].dtype):
        return
    require(all(reader >= gates for reader in accessors(streams)), "the new streams are read before their gates")
    region = grow_region(rewriter.aliases, streams, gates, by_head=True, spread=True)
    if region is None or region.reduces:
        return
    shape = region.inputs[0].shape
    lacks_token_axis = same(tokens, 1) and len(shape) == 2  # its rows are one token's streams
    if not same((1, *shape) if lacks_token_axis else shape, (tokens, *like.shape[-2:])):
        return

    def build(gating: Gating) -> list[Tensor]:
        row = region.row(rewriter.tensors, like.dtype, emits=("value",))
        row = row._replace(x=row.x[None]) if lacks_token_axis else row
        context.require_kernel(stream_gates, row, gating, GateReaders())
        *small_results, new_streams = stream_gates(row, gating, GateReaders())
        return [*small_results, new_streams if like.ndim == 3 else new_streams.view(like.shape)]

    *small_results, new_streams = rewriter.emit(gates, build, given["gating"])
    context.applied(gates, f"{_listed(region.ops)} inside the streams' gates")
    rewriter.replace(gates, small_results)
    rewriter.replace(streams, new_streams)


def _into_cache_write(context: PassContext, write: Node) -> None:
    """A cache's row has one or two runs of columns, each with a region of its own."""
    rewriter, ops = context.rewriter, list[str]()

    def with_region(part: Row) -> Row:
        source = Operand.of(part.x)
        whole_rows = source.is_whole and not source.through and same(value(source.node).shape[-1:], source.shape[-1:])
        heads = source.shape[1] if len(source.shape) == 3 else 0
        region = grow_region(rewriter.aliases, source.node, write, heads=heads) if whole_rows else None
        if region is None:
            return part
        ops.extend(region.ops)
        grown = rewriter.emit(write, lambda: region.row(rewriter.tensors, part.dtype))
        return part._replace(x=grown.x, others=grown.others, formula=grown.formula)

    row = with_region(arguments(write)["row"])
    rewriter.update(write, row=row._replace(tail=row.tail and with_region(row.tail)))
    if ops:
        context.applied(write, f"{_listed(ops)} inside the paged write")


def _with_quantization(context: PassContext, quantizer: Node) -> None:
    """Pointwise code goes with the quantization that reads it. A norm takes the quantization in later."""
    aliases, row = context.rewriter.aliases, arguments(quantizer)["row"]
    source = Operand.of(row.x)
    if source.dtype != row.dtype or aliases.writers(row.x) or aliases.writers(source.node):
        return
    heads = heads_in(source)
    region = None if heads is None else grow_region(aliases, source.node, quantizer, heads=heads)
    if region is None or region.reduces:
        _into_value_gemm(context, quantizer, RowRegion([source]))
    elif not _into_value_gemm(context, quantizer, region):
        _into_quantizer(context, quantizer, region)


def _into_value_gemm(context: PassContext, quantizer: Node, region: RowRegion) -> bool:
    """The value GEMM computes the region and writes FP8 itself, if nobody wants its 16-bit result."""
    rewriter, source = context.rewriter, Operand.of(arguments(quantizer)["row"].x)
    inputs = [x.merged(1, len(x.dims) - 1) for x in region.inputs]
    order = sorted(range(len(inputs)), key=lambda i: not inputs[i].result_of(project_values))
    product, *others = (inputs[i] for i in order)
    gemm = product.node
    if not (product.result_of(project_values) and product.dtype == source.dtype):
        return False
    if not all(same(x.shape, value(gemm).shape) and len(x.dims[1]) == 1 for x in (product, source, *others)):
        return False
    if not (_leads_only_to(gemm, quantizer) and rewriter.aliases.is_movable([gemm], quantizer)):
        return False
    formula = region.formula and region.formula.on_inputs([order.index(i) for i in range(len(order))])

    def build(latent: Tensor, projection: Projection) -> Activations:
        args = latent, Projection(projection.rows, True, formula, tuple(x.build(rewriter.tensors) for x in others))
        context.require_kernel(project_values, *args)
        return project_values(*args)

    try:
        quantized = rewriter.emit(quantizer, build, *gemm.args, origin=gemm)
    except Declined:  # its kernel has no such epilogue, and the next place is nearly as good
        return False
    context.applied(gemm, f"{_listed([*region.ops, 'quantization'])} by the value GEMM")
    rewriter.replace(quantizer, [quantized])
    return True


def _leads_only_to(node: Node, reader: Node) -> bool:
    while len(node.users) == 1 and node < reader:
        (node,) = node.users
    return node is reader


def _into_quantizer(context: PassContext, quantizer: Node, region: RowRegion) -> None:
    """A region that something else reads too, or that was cut short, gets a launch of its own later."""
    rewriter, bare = context.rewriter, arguments(quantizer)["row"]
    source = Operand.of(bare.x)
    if accessors(source.node) != [quantizer] or any(name_of(x.node) in POINTWISE for x in region.inputs):
        return

    def build() -> list[Activations]:
        row = region.row(rewriter.tensors, bare.dtype, emits=(_fp8_form(heads_in(source)),))
        context.require_kernel(quantize_activations, row)
        return quantize_activations(row)

    rewriter.rebuild(quantizer, build)
    context.applied(quantizer, f"{_listed(region.ops)} inside the quantization")


# In a launch of its own.


def _in_own_launch(context: PassContext, end: Node, is_worth_it: Callable[[RowRegion], bool]) -> None:
    """The region behind `end`, with the quantization that reads it."""
    rewriter, like = context.rewriter, value(end)
    if not like.is_contiguous():
        return
    quantizer = quantizer_of(context, end, flattened=True)
    heads = heads_in(as_rows(Operand.of(arguments(quantizer)["row"].x))) if quantizer else None
    region = grow_region(rewriter.aliases, end, end, keep=True, by_head=True, heads=heads or 0, spread=True)
    if region is None or not is_worth_it(region):
        return
    forms = {}  # for each node that the launch stands for, the form in which it emits the value
    if accessors(end) != [quantizer]:
        forms[end] = "value"
    if quantizer:
        forms[quantizer] = _fp8_form(heads)
    replaced = [*forms, *region.kept]

    def in_place_of(old: Node, new: Any) -> Any:
        if old is quantizer:
            return [new]
        return new if same(new.shape, value(old).shape) else new.view(value(old).shape)

    def build() -> list[Any]:
        row = region.row(rewriter.tensors, like.dtype, emits=tuple(forms.values()))
        context.require_kernel(fused_norm, row)
        return [in_place_of(old, new) for old, new in zip(replaced, fused_norm(row), strict=True)]

    results = dict(zip(replaced, rewriter.emit(end, build)))
    context.applied(end, _listed([*region.ops, "quantization"] if quantizer else region.ops))
    for old in sorted(results, reverse=True):
        if not old._erased:
            rewriter.replace(old, results[old])


def _side_by_side(context: PassContext, cat: Node) -> None:
    """cat([norm(x), norm(y)], -1): one launch stores each region in its run of the columns."""
    rewriter, given, like = context.rewriter, arguments(cat), value(cat)
    is_pair = _is_float(cat) and like.ndim == 2 and like.is_contiguous() and len(given["tensors"]) == 2
    if not (is_pair and given["dim"] in (1, -1)):
        return
    regions = []
    for part in given["tensors"]:
        source = Operand.of(part)
        is_rows = source.is_whole and same(value(source.node).shape, source.shape) and len(source.shape) == 2
        is_own = is_rows and source.dtype == like.dtype and accessors(source.node) == [cat]
        region = grow_region(rewriter.aliases, source.node, cat) if is_own else None
        if region is None or not _has_norm(region):
            return
        regions.append(region)

    def build() -> Tensor:
        head, tail = (region.row(rewriter.tensors, like.dtype) for region in regions)
        row = head._replace(tail=tail, emits=("value",))
        context.require_kernel(fused_norm, row)
        return fused_norm(row)[0]

    joined = rewriter.emit(cat, build)
    context.applied(cat, " beside ".join(_listed(region.ops) for region in regions))
    rewriter.replace(cat, joined)


def _has_norm(region: RowRegion) -> bool:
    return bool(region.formula and region.reduces and any("sqrt" in step for step in region.formula.steps))


def _joins_results(region: RowRegion) -> bool:
    """Whether it only joins the results of our kernels, one of them a quantized GEMM."""
    makers = [x.node for x in region.inputs]
    between = any(node.target is quantized_linear for node in makers) and all(map(is_kernel, makers))
    return between and not (region.kept or region.reduces)


def _spares_inductor(region: RowRegion) -> bool:
    """Where Inductor makes one of the inputs, its kernel can as well do the rest. It leaves a GEMM to cuBLAS."""
    makers = (call_of(x.node) for x in region.inputs)
    return all(node.op == "placeholder" or is_kernel(node) or name_of(node) in CUBLAS_GEMMS for node in makers)


def _skip_round_trip(context: PassContext, copy: Node) -> None:
    """A kernel's result is laid out as the code that it replaces had it, and the model may copy it straight back."""
    rewriter, source, like = context.rewriter, Operand.of(copy), value(copy)
    if not (is_kernel(source.node) and source.result_of(source.node.target) and source.dtype == like.dtype):
        return
    if not (like.is_contiguous() and value(source.node).is_contiguous()):
        return
    chain = [copy]
    while chain[-1] is not source.node:
        chain.append(input_of(chain[-1]))
    if not any(map(rewriter.aliases.writers, chain)) and all(reader.op != "output" for reader in accessors(copy)):
        rewriter.rebuild(copy, lambda x: x.view(like.shape), source.node)


# Where regions end.


def _ends_after(norm_call: Node) -> Iterator[Node]:
    """The rows through which all that follows a norm passes, for as long as that is row-wise code.

    `(norm(x) * (1 + weight)).bfloat16()` has two. On the way to one, the code may branch, compare and reduce.
    """
    like, waiting = value(norm_call), set(accessors(norm_call))
    while waiting:
        node = min(waiting)
        if node <= norm_call or name_of(node) not in (*POINTWISE, *CASTS, "sum", "mean", "amax"):
            return
        waiting.remove(node)
        only_widens = name_of(node) in CASTS and holds(value(node).dtype, value(input_of(node)).dtype)
        if not waiting and not only_widens and _is_float(node) and same(value(node).numel(), like.numel()):
            yield node
        readers = accessors(node)
        if any(reader <= node for reader in readers):  # it is a cast that gives its input back
            return
        waiting.update(readers)


def _read_by_kernels(context: PassContext) -> set[Node]:
    """The last nodes of the row-wise work whose results our kernels read."""
    kernels = filter(is_kernel, context.rewriter.graph.nodes)
    makers = (Operand.of(x).node for kernel in kernels for x in kernel.all_input_nodes if _is_float(x))
    return {node for node in makers if name_of(node) in (*POINTWISE, *CASTS, "layer_norm")}


def _is_float(node: Node) -> bool:
    return isinstance(value(node), Tensor) and value(node).dtype in FLOATS


def _fp8_form(heads: int | None) -> str:
    return "flat_fp8" if heads else "fp8"


def _listed(ops: Iterable[str]) -> str:
    return " + ".join(ops)
