"""Let a GEMM leave out the weights of results that a step will not read, where it declares that it `skips`.

A token that sees at most k keys picks them all, whatever its indexer's queries are. Whether a step has only such tokens
is known on the device, so one captured graph serves short and long contexts.
"""

from torch.fx import Node

from ..backends.launches import Unread
from ..graph.aliases import accessors, storages
from ..graph.nodes import arguments, leaves, require, same, value
from ..ops.indexer import indexer
from ..passes.context import PassContext
from ..patterns.engine.operand import Operand
from .preload import is_constant


def _columns_read(gemm: Node, source: Node) -> range:
    """The columns of the GEMM's result that a view of it spans. If that is not plain, all of them."""
    window, (tokens, width) = Operand.of(source), value(gemm).shape
    runs = [run for runs in window.dims[1:] for run in runs]
    by_token = window.node is gemm and same(window.shape[:1], [tokens]) and window.has_strides(width)
    if not (by_token and all(isinstance(n, int) and n >= 0 for run in (*runs, [window.offset]) for n in run)):
        return range(width)
    stop = window.offset + sum(stride * (size - 1) for stride, size in runs) + 1
    return range(window.offset, stop) if stop <= width else range(width)


def _views_read(gemm: Node) -> list[Node]:
    """The views of the GEMM's result, once for each time that one is an argument."""
    given = (source for reader in accessors(gemm) for source in leaves((reader.args, reader.kwargs), Node))
    return [source for source in given if storages(source) & storages(gemm)]


def _skip_queries(context: PassContext, node: Node) -> None:
    given = arguments(node)
    queries, positions = given["queries"].q, given["context"].positions
    gemm = Operand.of(queries).node
    if not (context.declares(node, "ignores_short") and context.declares(gemm, "skips")):
        return
    views, own = _views_read(gemm), _columns_read(gemm, queries)
    require(queries in views, "the indexer reads a copy of the GEMM's result")
    views.remove(queries)
    others = (_columns_read(gemm, view) for view in views)
    is_alone = all(other.stop <= own.start or own.stop <= other.start for other in others)
    require(is_alone, "the indexer's queries have another reader")
    require(positions < gemm and is_constant(context, positions), "the positions are made in this graph")
    require(same(value(positions).shape[0], value(gemm).shape[0]), "the GEMM's rows are not the indexer's tokens")
    unread = Unread(positions, given["k"], own.start, own.stop)
    context.schedule(gemm, (*gemm.args, unread), after=context.launch(gemm).after + 1, skips=True)
    context.applied(gemm, "the indexer's queries are skipped while no context is longer than the top-k")


def skip_unread(context: PassContext) -> None:
    if not context.chooser.invariant:
        context.try_each(context.calls_of(indexer), _skip_queries)
