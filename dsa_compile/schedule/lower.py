"""Complete the launch plan: every op gets its kernel, and the small ones that have none are inlined."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..backends.launches import Launch, row_group
from ..formats.fp8 import Activations
from ..graph.aliases import accessors, storages, written_by
from ..graph.nodes import is_aten, module_path, source_line, value, values
from ..graph.rewriter import restrided
from ..ops.indexer import scores_for
from ..ops.op import Op
from ..ops.rows import cache_write, snapshot
from ..passes.context import PassContext
from ..passes.records import KernelRecord
from .invariance import fix_orders


def _snapshot(context: PassContext, source: Node, before: Node) -> Node:
    context.changed = True
    return context.rewriter.emit(before, lambda x: restrided(snapshot(x), value(source)), source)


def _protect_reads(context: PassContext) -> None:
    """Inductor may delay a plain read of a tensor past a custom op's write to it, and then sees the new values."""
    last_write: dict[Node, Node] = {}
    for node in context.rewriter.graph.nodes:
        if isinstance(node.target, Op) or getattr(node.target, "namespace", "") == "dsa":
            last_write |= dict.fromkeys(written_by(node), node)
    readers: dict[Node, set[int]] = defaultdict(set)  # each with the memory that is written later
    for target, write in last_write.items():
        for reader in accessors(target):
            if reader < write and is_aten(reader):
                readers[reader] |= storages(target)
    for reader, memory in sorted(readers.items()):
        written = written_by(reader)
        if any(storages(target) - memory for target in written):  # what it read lives on in another tensor
            for source in [n for n in reader.all_input_nodes if storages(n) & memory and n not in written]:
                reader.replace_input_with(source, _snapshot(context, source, reader))
        elif not written and reader.target.namespace in ("aten", "dsa"):
            for result in [reader] if isinstance(value(reader), Tensor) else list(reader.users):
                if isinstance(value(result), Tensor):
                    users, copy = list(result.users), _snapshot(context, result, result.next)
                    result.replace_all_uses_with(copy, users.__contains__)


def _record(context: PassContext, node: Node, launch: Launch, args: Any) -> None:
    """For the report and the self-check, which take the kernels of one call apart."""
    if launch.source:
        source_args, *_ = args
        _record(context, node, launch.source, source_args)
    own, kernel, place = launch.own(args), launch.kernel, (module_path(node), source_line(node))
    lossy = isinstance(own[0], Activations) or bool(kernel and kernel.quantizes(*own))
    context.calls.append((replace(launch, select=None, skips=False), args))
    context.kernels.append(KernelRecord(launch.name, *place, launch.provider, launch.rejected, lossy))
    for _ in (row for row in own if launch.op is row_group and row.cache):
        context.kernels.append(context.kernels[-1]._replace(op=cache_write.name))
    if launch.select:
        _record(context, node, launch.select, scores_for(*own))


def lower(context: PassContext) -> None:
    rewriter = context.rewriter
    for node in [n for n in rewriter.graph.nodes if isinstance(n.target, Op) and n.target.inline]:
        if context.launch(node).kernel is None:
            rewriter.rebuild(node, node.target.formula, *node.args)
    if context.chooser.invariant:
        fix_orders(context)
    _protect_reads(context)
    for node in rewriter.graph.nodes:
        if isinstance(node.target, Op):
            context.schedule(node, node.args)
            _record(context, node, context.launch(node), values(node.args))
