"""Pick a kernel for every semantic op, and inline the small ones that have none."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..backends.choose import Choice
from ..formats.fp8 import Activations
from ..ops.indexer import topk
from ..ops.op import Op
from ..ops.rows import cache_write, row_group, snapshot
from ..patterns.aliases import accessors, storages, written_by
from ..patterns.nodes import is_aten, module_path, source_line, value, values
from ..patterns.rewriter import restrided
from .context import Context, KernelRecord


def _snapshot(context: Context, source: Node, before: Node) -> Node:
    context.changed = True
    return context.rewriter.emit(before, lambda x: restrided(snapshot(x), value(source)), source)


def _protect_reads(context: Context) -> None:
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


def _note(context: Context, node: Node, op: str, choice: Choice, lossy: bool = False) -> None:
    context.kernels.append(
        KernelRecord(op, module_path(node), source_line(node), choice.provider, choice.rejected, lossy)
    )


def _choose(context: Context, node: Node) -> None:
    op: Any = node.target
    choice, args = context.choice(node), values(node.args)
    node.meta["kernels"] = [choice.kernel]
    context.calls.append((op, choice.kernel, args))
    lossy = isinstance(args[0], Activations) or bool(choice.kernel and choice.kernel.quantizes(*args))
    _note(context, node, op.name, choice, lossy)
    if op is row_group:
        for _ in filter(lambda row: row.cache, args):
            _note(context, node, cache_write.name, choice)
    if choice.kernel and choice.kernel.selects:
        queries, cache, where, k = args
        with context.rewriter.fake_mode:
            length = where.block_table.shape[1] * cache.layout.page_size
            scores = queries.q.new_empty((queries.q.shape[0], length), dtype=torch.float32)
        selection = scores, where, cache.layout.page_size, k
        inner = context.chooser.choose(topk, selection)
        context.calls.append((topk, inner.kernel, selection))
        node.meta["kernels"].append(inner.kernel)
        _note(context, node, topk.name, inner)


def lower(context: Context) -> None:
    rewriter = context.rewriter
    for node in [n for n in rewriter.graph.nodes if isinstance(n.target, Op) and n.target.inline]:
        if context.choice(node).kernel is None:
            rewriter.rebuild(node, node.target.formula, *node.args)
    _protect_reads(context)
    for node in rewriter.graph.nodes:
        if isinstance(node.target, Op):
            _choose(context, node)
