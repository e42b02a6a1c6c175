"""Run a graph node by node on copies of what it writes, and keep every value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..ops.op import Op
from ..passes import packs
from ..passes.context import Context
from ..patterns.aliases import is_view, storages
from ..patterns.nodes import leaves, name_of


class Replay(NamedTuple):
    """`results` are what the next replay is held to. `pairs` are (node, its value, its twin) in graph order."""

    results: dict[Node, Any]
    passed_on: dict[Node, Any]
    sources: dict[Node, list[Node]]
    written: dict[Node, Tensor]
    pairs: list[tuple[Node, Any, Node]]


def _inputs(context: Context) -> dict[Node, Any]:
    """Nothing is packed or written: merged weights are concatenated, and caches cloned."""
    env = dict(context.examples)
    for node in list(env):
        if context.rewriter.aliases.writers(node):
            env[node] = env[node].clone()
    for resolve, sources, inputs in context.derived:
        members = [env[source] for source in sources]
        env |= zip(inputs, [packs.concatenated(members)] if resolve is packs.packed else resolve(*members))
    return env


def _twins(module: GraphModule, before: Replay) -> dict[Node, Node]:
    """The earlier node that each node stands for: itself, or the one whose place it took among a user's arguments."""
    twins = {node: node for node in module.graph.nodes if node in before.sources}
    for node in list(twins):
        now = leaves((node.args, node.kwargs), Node)
        if len(now) == len(before.sources[node]):
            twins = {new: old for new, old in zip(now, before.sources[node]) if new not in twins} | twins
    return twins


def _is_uninitialised(node: Node) -> bool:
    while is_view(node):
        node = node.all_input_nodes[0]
    return "empty" in name_of(node)


def replay(
    module: GraphModule, context: Context, before: Replay | None, inspect: Callable[[Node, Any], None]
) -> Replay:
    """A node with a twin passes on the twin's value, so a difference shows where it arises and not downstream."""
    env, twins, aliases = _inputs(context), _twins(module, before) if before else {}, context.rewriter.aliases
    now = Replay({}, dict(env), {}, {node: env[node] for node in context.examples if aliases.writers(node)}, [])
    held = set().union(*map(storages, context.rewriter.inputs))  # views of inputs are compared at the end
    with torch.random.fork_rng(devices=[]):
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
            now.passed_on[node] = result
            if not isinstance(result, Tensor) or storages(node) & held or _is_uninitialised(node):
                continue
            mutable = bool(aliases.writers(node))
            now.results[node] = now.passed_on[node] = result.clone() if mutable else result
            if before and twins.get(node) in before.results:
                earlier = before.passed_on[twins[node]]
                now.pairs.append((node, now.results[node], twins[node]))
                if not mutable and (earlier.shape, earlier.dtype) == (result.shape, result.dtype):
                    same_layout = earlier.stride() == result.stride()
                    env[node] = now.passed_on[node] = earlier if same_layout else earlier.contiguous()
    return now
