"""Run a graph node by node on copies of what it writes, and keep every value."""

import copy
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ...backends.launches import Partial, split_linear
from ...formats import packs
from ...graph.aliases import is_lazy, is_view, storages
from ...graph.nodes import arguments, input_of, leaves, name_of, op_at
from ...ops.op import Op
from ...passes.context import PassContext


class Replay(NamedTuple):
    """`results` are what the next replay is held to. `pairs` are (node, its value, its twin) in graph order.

    `own_views` are views of what their base computed, where `results` has views of what it passed on.
    """

    results: dict[Node, Any]
    passed_on: dict[Node, Any]
    sources: dict[Node, list[Node]]
    written: dict[Node, Tensor]
    pairs: list[tuple[Node, Any, Node]]
    own_views: dict[Node, Any]


def written_inputs(context: PassContext | None, count: int) -> set[int]:
    """Which of Dynamo's inputs the graph may write to."""
    if context is None:
        return set(range(count))
    return {i for i, node in enumerate(context.rewriter.inputs[:count]) if context.rewriter.aliases.writers(node)}


def copied(inputs: Sequence[Any], which: Collection[int]) -> list[Any]:
    """The inputs with some of them copied. Copies of tensors that share memory share theirs."""
    memo: dict[int, Any] = {}

    def twin(x: Tensor) -> Tensor:
        plain = type(x.detach()) is Tensor and x.layout == torch.strided and not (x.is_nested or is_lazy(x))
        if not plain:
            return x.detach().clone()
        if x._base is None or x._base.dtype != x.dtype or is_lazy(x._base):
            return memo.setdefault(id(x), copy.deepcopy(x.detach(), memo))
        # Compiled code reaches inputs that overlap through their base.
        return twin(x._base).as_strided(x.shape, x.stride(), x.storage_offset())

    inputs = [x.node.hint if isinstance(x, torch.SymInt) else x for x in inputs]
    return [twin(x) if i in which and isinstance(x, Tensor) else x for i, x in enumerate(inputs)]


def with_derived(context: PassContext, inputs: Sequence[Any]) -> dict[Node, Any]:
    """The value of each input of the rewritten graph. Nothing is packed: merged weights are concatenated."""
    env = dict(zip(context.examples, inputs))
    for resolve, sources, derived in context.derived:
        members = [env[source] for source in sources]
        env |= zip(derived, [packs.concatenated(members)] if resolve is packs.packed else resolve(*members))
    return env


def _twins(module: GraphModule, before: Replay) -> dict[Node, Node]:
    """The earlier node that each node stands for: itself, or the one whose place it took among a user's arguments."""
    twins = {node: node for node in module.graph.nodes if node in before.sources}
    for node in list(twins):
        now = leaves((node.args, node.kwargs), Node)
        if len(now) == len(before.sources[node]):
            twins = {new: old for new, old in zip(now, before.sources[node]) if new not in twins} | twins
    return twins


def maker(node: Node) -> Node:
    while is_view(node) or node.target is operator.getitem or name_of(node) in ("to", "_to_copy"):
        node = node.all_input_nodes[0]
    return node


def _is_uninitialised(node: Node) -> bool:
    while is_view(node):
        node = node.all_input_nodes[0]
    return "empty" in name_of(node)


def replay(
    module: GraphModule, context: PassContext, before: Replay | None, inspect: Callable[[Node, Any], None]
) -> Replay:
    """A node with a twin passes on the twin's value, so a difference shows where it arises and not downstream."""
    examples, aliases = list(context.examples.values()), context.rewriter.aliases
    env = with_derived(context, copied(examples, written_inputs(context, len(examples))))
    twins = _twins(module, before) if before else {}
    now = Replay({}, dict(env), {}, {}, [], {})
    now.written.update({n: env[n] for n in context.examples if aliases.writers(n) and isinstance(env[n], Tensor)})
    held = set().union(*map(storages, context.rewriter.inputs))  # views of inputs are compared at the end
    with torch.random.fork_rng(list({x.device for x in leaves(examples, Tensor) if x.is_cuda})):
        for node in module.graph.nodes:
            now.sources[node] = leaves((node.args, node.kwargs), Node)
            if node.op == "get_attr":
                env[node] = getattr(module, node.target)
            if node.op != "call_function":
                continue
            args, kwargs = map_arg((node.args, node.kwargs), env.__getitem__)
            if isinstance(node.target, Op):
                inspect(node, args)
            env[node] = result = node.target(*args, **kwargs)
            if op_at(node) is split_linear:  # the splits that it leaves unfilled hold anything
                result[len(Partial(result, result.dtype, arguments(node).get("shrinks", False)).filled) :] = 0
            now.passed_on[node] = result
            if (is_view(node) or node.target is operator.getitem) and isinstance(base := input_of(node), Node):
                own = now.own_views.get(base, now.results.get(base))
                if own is not None and own is not env[base] and not aliases.writers(node):
                    _, *rest = args
                    now.own_views[node] = node.target(own, *rest, **kwargs)
            if type(result) is not Tensor or result.is_nested or storages(node) & held or _is_uninitialised(node):
                continue
            mutable = bool(aliases.writers(node))
            now.results[node] = now.passed_on[node] = result.clone() if mutable else result
            if before and twins.get(node) in before.results:
                earlier = before.passed_on[twins[node]]
                now.pairs.append((node, now.results[node], twins[node]))
                if op_at(maker(node)) is split_linear and result.shape[1:] == earlier.shape:
                    env[node] = now.passed_on[node] = torch.cat([earlier[None], torch.zeros_like(result[1:])])
                elif not mutable and (earlier.shape, earlier.dtype) == (result.shape, result.dtype):
                    same_layout = result.layout != torch.strided or earlier.stride() == result.stride()
                    env[node] = now.passed_on[node] = (
                        earlier if same_layout else torch.empty_like(result).copy_(earlier)
                    )
    return now
