"""Run the code that reads a hyper-connection's gates in the launch that finishes them.

gates, products, streams = stream_gates(...); matrix_formula(products); fused_norm(streams, gates)
    ->    one call of stream_gates
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ..graph.aliases import accessors
from ..graph.nodes import arguments, index_of, require, same, value, values
from ..ops.formula import Formula
from ..ops.matrices import matrix_formula
from ..ops.rows import fused_norm, quantize_activations
from ..ops.streams import GateReaders, Mixing, Reading, StreamResults, stream_gates
from ..passes.context import PassContext
from ..patterns.engine.operand import Operand


def _results(call: Node) -> dict[str, Node]:
    """Those that are used, by name."""
    names = StreamResults.names(*values(call.args))
    items = {index_of(item): item for item in call.users}
    return {name: items[i] for i, name in enumerate(names) if i in items}


def _first_reader(call: Node, ops: Sequence[Any], *results: str) -> Node | None:
    made = _results(call)
    readers = (reader for name in results if name in made for reader in accessors(made[name]))
    return min((reader for reader in readers if reader.target in ops), default=None)


def _reordered(formula: Formula, order: list[int]) -> Formula:
    """For arguments that come in this order of its inputs."""
    return formula.on_inputs([order.index(i) for i in range(len(order))])


def _require_ready(context: PassContext, call: Node, reader: Node, others: list[Operand]) -> None:
    require(all(x.node < call for x in others), "an input is made after the gates")
    require(not any(map(context.rewriter.aliases.writers, reader.all_input_nodes)), "an input is written to")


def _join(context: PassContext, call: Node, reader: Node, others: list[Operand], **added: Any) -> dict[str, Any]:
    """Make the call again with one more of its `GateReaders`, whose `others` are built here. Gives the new results."""
    rewriter, ((field, new_reader),) = context.rewriter, added.items()
    _require_ready(context, call, reader, others)

    def build(row: Any, gating: Any, readers: GateReaders) -> dict[str, Any]:
        built = new_reader._replace(others=tuple(x.build(rewriter.tensors) for x in others))
        args = row, gating, readers._replace(**{field: built})
        context.require_kernel(stream_gates, *args)
        return dict(zip(StreamResults.names(*args), stream_gates(*args), strict=True))

    old_names = StreamResults.names(*values(call.args))
    results = dict(rewriter.emit(call, build, *call.args))
    rewriter.replace(call, [results[name] for name in old_names])
    return results


def _take_mixing(context: PassContext, call: Node) -> None:
    reader = _first_reader(call, [matrix_formula], "products")
    if reader is None:
        return
    given, products = arguments(reader), _results(call)["products"]
    (tokens, kinds, each), inputs = value(products).shape, [Operand.of(x) for x in given["inputs"]]
    order = sorted(range(len(inputs)), key=lambda i: inputs[i].node is not products)
    logits, *others = (inputs[i] for i in order)
    is_run_of_kinds = same(logits.shape[::2], (tokens, each)) and logits.has_strides(kinds * each, each, 1)
    require(is_run_of_kinds and logits.offset % each == 0, "the matrices are not whole kinds of the gates' products")
    mixing = Mixing(logits.offset // each, logits.shape[1], (), _reordered(given["formula"], order))
    results = _join(context, call, reader, others, mixing=mixing)
    context.applied(reader, "the small matrices in the gates' launch")
    context.rewriter.replace(reader, results["matrices"])


def _take_reading(context: PassContext, call: Node) -> None:
    reader = _first_reader(call, [fused_norm, quantize_activations], "gates", "streams")
    if reader is None:
        return
    row, made, streams = arguments(reader)["row"], _results(call), values(arguments(call)["row"])
    tokens, count, width = streams.x.shape
    is_bare = row.formula and not (row.kept or row.tail or row.rotation or row.cache)
    require(is_bare and row.dtype == streams.dtype, "the gates' reader has other results than one row of their dtype")
    require(same(value(row.x).shape, (tokens, width)), "the gates' reader has rows of another shape than a stream's")

    inputs = [Operand.of(x) for x in (row.x, *row.others)]
    own_streams, own_gates = (
        {i: x for i, x in enumerate(inputs) if x.node is made.get(n)} for n in ("streams", "gates")
    )
    for x in own_streams.values():
        is_stream = same(x.shape, (tokens, width)) and x.has_strides(count * width, 1) and x.offset % width == 0
        require(is_stream, "it reads other parts of the streams than whole ones")
    for x in own_gates.values():
        per_token = same(x.shape[0], tokens) and x.has_strides(value(x.node).shape[1:].numel(), 0)
        require(len(x.dims) == 2 and per_token, "it reads more than one gate for a whole row")
    rest = [i for i in range(len(inputs)) if i not in own_streams | own_gates]
    reading = Reading(
        tuple(x.offset // width for x in own_streams.values()),
        tuple(x.offset for x in own_gates.values()),
        (),
        _reordered(row.formula, [*own_streams, *own_gates, *rest]),
        tuple(row.emits),
    )
    results = _join(context, call, reader, [inputs[i] for i in rest], reading=reading)
    context.applied(reader, "the streams are read in the gates' launch")
    context.rewriter.replace(reader, [results[name] for name in row.emits])


def gate_readers(context: PassContext) -> None:
    for take in (_take_mixing, _take_reading):
        context.try_each(context.rewriter.calls(stream_gates), take)
