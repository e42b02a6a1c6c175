"""A prompt's delta rule, written as a loop over chunks of plain tensors, becomes one call of `delta_rule`."""

import functools
import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..graph.aliases import Aliases, accessors
from ..graph.nodes import Declined, arguments, name_of, require, same, value
from ..graph.rewriter import restrided
from ..ops.recurrences import UNIT_EPS, CarriedStates, delta_rule
from ..patterns.engine.apply import substitute
from ..patterns.engine.axes import CASTS, Index, View, walk_back
from ..patterns.engine.bounds import bounds_of
from ..patterns.engine.matcher import match_window
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match, Template
from ..patterns.engine.terms.forms import put
from ..patterns.recurrences.chunks import BY_TOKEN, Chunk, chunk_at, runs_of
from .context import PassContext

aten = torch.ops.aten
BLANKS = "zeros_like", "empty_like"
MOVING = {"copy_", "clone", "contiguous", "reshape", "flatten", "cat", "concat", "stack"}


def _unit(x: Tensor, eps: float, scale: float) -> Tensor:
    return x * torch.rsqrt(x.square().sum(2, keepdim=True) + eps) * scale


_UNIT = Template(_unit, {"x": "h t k"}, broadcast=("x",))  # several heads may share their keys


def _unpadded(rows: Operand, nodes: set[Node]) -> Operand:
    """The tokens from before zeros were put after them. Those change no state, and their results are zeros."""
    if name_of(rows.node) not in ("pad", "constant_pad_nd") or (found := rows.as_view()) is None:
        return rows
    (view, indices), given = found, arguments(rows.node)
    dim = next((d for d, index in enumerate(view.dims) if index.axes == indices[1].axes), None)
    if dim is None or not view.dims[dim].covers(value(rows.node).shape[dim]):
        return rows
    end = 2 * (len(view.dims) - dim) - 1  # where the amount after the tokens stands among all the amounts
    only_there = all(isinstance(n, int) and (n >= 0 if i == end else n == 0) for i, n in enumerate(given["pad"]))
    if not only_there or given.get("mode", "constant") != "constant" or given["value"]:
        return rows
    nodes.add(rows.node)
    tokens = Index.over(value(given["self"]).shape[dim])
    source = walk_back(View(given["self"], put(view.dims, dim, tokens)), None, nodes.add)
    return Operand.bind(source, [index.axes for index in put(indices, 1, tokens)])


def _before_unit_length(rows: Operand, scale: float, nodes: set[Node]) -> Operand:
    """The op scales its keys to length 1 by itself, and its queries to `scale`."""
    unit = match_window(_UNIT, rows)
    if unit is None or not math.isclose(unit.scalars["eps"], UNIT_EPS):
        raise Declined(f"the queries and keys are not divided by sqrt(their squared length + {UNIT_EPS:g})")
    require(math.isclose(unit.scalars["scale"], scale), "the keys' length is not 1, or the queries' not width ** -0.5")
    nodes |= unit.nodes
    return unit["x"]


def _inputs(run: list[Chunk], nodes: set[Node]) -> dict[str, Operand]:
    """The op's arguments, for all the chunks. The nodes that lie between are added to `nodes`."""
    first = run[0].operands
    _, size, width = first["k"].shape
    require(isinstance(width, int) and isinstance(size, int), "the width of a head or of a chunk is dynamic")
    require(all(len(first[name].dims[1]) == 1 for name in BY_TOKEN), "a chunk's tokens do not lie at even steps")
    inputs = {name: _unpadded(first[name].narrowed(1, 0, len(run) * size), nodes) for name in BY_TOKEN}
    require(all(same(x.shape[1], inputs["v"].shape[1]) for x in inputs.values()), "its inputs are not padded alike")
    require(run[0].scale, "the queries are scaled to nothing")
    inputs["q"] = _before_unit_length(inputs["q"], width**-0.5 / run[0].scale, nodes)
    inputs["k"] = _before_unit_length(inputs["k"], 1, nodes)
    return inputs | {"state": first["state"]}


def _is_only_read_in_bf16(aliases: Aliases, node: Node, seen: set[Node]) -> bool:
    """Whether a value is cast to bfloat16 before anything computes with it. It may be copied and joined on the way."""
    if aliases.inputs_behind(node):
        return False
    seen.add(node)
    for reader in accessors(node):
        if reader in seen or (name_of(reader) in CASTS and value(reader).dtype == torch.bfloat16):
            continue
        if name_of(reader) not in MOVING or not _is_only_read_in_bf16(aliases, reader, seen):
            return False
    return True


def _working_dtype(aliases: Aliases, run: list[Chunk], inputs: dict[str, Operand]) -> torch.dtype:
    """In bfloat16 the kernels work on tensor cores, which needs gates that are known to be in their usual ranges."""
    rate = bounds_of(inputs["rate"].node)
    is_tame = bounds_of(inputs["log_decay"].node).high <= 0 and rate.low >= 0 and rate.high <= 1
    is_narrow = all(inputs[name].dtype == torch.bfloat16 for name in "vqk")
    seen: set[Node] = set()
    is_rounded = all(_is_only_read_in_bf16(aliases, chunk.results.root, seen) for chunk in run)
    return torch.bfloat16 if is_tame and is_narrow and is_rounded else torch.float32


def _one_request(state: Tensor, tokens: int) -> CarriedStates:
    """A cache of one slot, which holds a copy of `state` [heads, key width, value width], and then the last state."""
    data = state.mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True).view(1, 1, -1)
    index = torch.arange(tokens, dtype=torch.int32, device=state.device)
    return CarriedStates(data, index[:1], index * 0, (index + 1 - tokens).clamp_min(-1), index)


def _forget_shapes(context: PassContext, nodes: set[Node]) -> None:
    """`zeros_like(x)` would keep all the code behind x."""

    def zeros(like: Tensor) -> Tensor:
        return restrided(torch.zeros(like.shape, dtype=like.dtype, device=like.device), like)

    for blank in sorted({user for node in nodes for user in node.users if name_of(user) in BLANKS}):
        context.rewriter.rebuild(blank, functools.partial(zeros, value(blank)))


def _raise_run(context: PassContext, run: list[Chunk]) -> None:
    nodes = set().union(*(chunk.nodes for chunk in run))
    inputs, last = _inputs(run, nodes), run[-1].next_state
    floats = [value(node) for node in nodes if isinstance(value(node), Tensor) and value(node).is_floating_point()]
    require(all(x.dtype != torch.float64 for x in floats), "it is computed in float64")
    dtype = _working_dtype(context.rewriter.aliases, run, inputs)
    heads, size, _ = run[0].operands["v"].shape

    def rewrite(m: Match) -> tuple[Tensor, ...]:
        v, q, k = (m.tensor(name, dtype).transpose(0, 1) for name in "vqk")
        log_decay, rate = (m.tensor(name).transpose(0, 1) for name in ("log_decay", "rate"))
        states = _one_request(m.tensor("state"), v.shape[0])
        context.require_kernel(delta_rule, v, q, k, log_decay, rate, states)
        recalled = delta_rule(v, q, k, log_decay, rate, states).transpose(0, 1)
        padded = F.pad(recalled, (0, 0, 0, len(run) * size - v.shape[0]))
        new_state = [states.data.view(heads, v.shape[2], k.shape[2]).mT] if last else []
        return *padded.split(size, 1), *new_state

    results = [part.results[0] for part in (*(chunk.results for chunk in run), last) if part]
    match = replace(run[0].results, operands=inputs, nodes=nodes, results=results)
    substitute(context.rewriter, match, rewrite, match.root)
    _forget_shapes(context, nodes)
    context.applied(match.root, f"the delta rule on {len(run)} x {size} tokens, in {str(dtype).removeprefix('torch.')}")


def raise_chunks(context: PassContext) -> None:
    solves = context.rewriter.calls(aten.linalg_solve_triangular.default)
    chunks = []
    for node in context.rewriter.calls(aten.sub.Tensor) if solves else ():
        with context.attempt(node):
            if chunk := chunk_at(node):
                chunks.append(chunk)
    for run in reversed(runs_of(chunks)):  # a later run may start from the state that an earlier one leaves
        with context.attempt(run[0].results.root):
            _raise_run(context, run)
    for solve in solves:
        is_static = all(isinstance(size, int) for size in value(solve).shape)
        if not (solve._erased or is_static) and arguments(solve)["unitriangular"]:
            context.declined(solve, "if these are the delta rule's chunks, their sizes must be static")
