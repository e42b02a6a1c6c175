"""Fuse a linear attention layer around its delta rule.

gate(norm(delta_rule(conv(v), conv(q), conv(k), decay(f @ F.T), rate(b))), g @ G.T)
    ->    delta_layer(v, q, k, f, b, g)
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ..backends.kernels.recurrences.contracts import RANKS
from ..formats.weights import Weight
from ..graph.aliases import accessors
from ..graph.nodes import Size, arguments, name_of, require, same, value
from ..graph.rewriter import Rewriter
from ..ops.delta_layer import Convolved, Gate
from ..ops.delta_layer import delta_layer as delta_layer_op
from ..ops.formula import Formula
from ..ops.recurrences import delta_rule, short_conv
from ..ops.rows import norm
from ..patterns.engine.axes import CASTS, Index, View, ravel, row_major, unravel
from ..patterns.engine.capture import POINTWISE, Capture
from ..patterns.engine.operand import Operand
from ..patterns.linear.weights import Gemm, gemm_at, is_plain
from .context import PassContext


class FoundGate(NamedTuple):
    """A `Gate` in the graph, and the `nodes` that compute it."""

    x: Operand
    gemm: Gemm | None
    formula: Formula
    parameters: list[Operand]
    nodes: list[Node]

    def build(self, rewriter: Rewriter) -> Gate:
        parameters = tuple(parameter.without(0).build(rewriter.tensors) for parameter in self.parameters)
        if self.gemm is None:
            return Gate(self.x.build(rewriter.tensors), None, self.formula, parameters)
        x, up = (self.gemm.match[name].build(rewriter.tensors) for name in ("x", "weight"))
        return Gate(x, Weight(up), self.formula, parameters)


def _varies_by_token(operand: Operand) -> bool:
    return not all(same(stride, 0) for stride, _ in operand.dims[0])


def _low_rank_gemm(x: Operand) -> Gemm | None:
    gemm = gemm_at(x.node) if x.is_whole else None
    if gemm is None or not is_plain(gemm) or not same(value(x.node).shape[0], x.shape[0]):
        return None
    rank = gemm.match["weight"].shape[1]
    return gemm if isinstance(rank, int) and rank in RANKS and gemm.match.dtype == gemm.match["x"].dtype else None


def _gate_behind(root: Node, shape: tuple[Size, ...], normed: Node | None = None, expands: bool = True) -> FoundGate:
    """The pointwise code that makes `root`, which has the values of a tensor of `shape`, [tokens, heads, width]."""
    indices = [Index.over(size) for size in shape]
    dims = unravel(ravel(indices, row_major(shape)), value(root).shape)
    require(dims is not None, "a gate is not laid out by tokens and heads")
    found = Capture(View(root, dims or ()), value(root).dtype, False, [normed] if normed else [])
    inputs = [Operand.bind(view, [index.axes for index in indices]) for view in found.inputs]

    results = [operand for operand in inputs if operand.node is normed]
    others = [operand for operand in inputs if operand.node is not normed]
    require(others, "the normed result meets no gate")
    require(len(results) == bool(normed) and all(each.is_whole for each in results), "the result is rearranged")
    x = max(others, key=lambda operand: (_varies_by_token(operand), operand.node.op != "placeholder"))
    parameters = [operand for operand in others if operand is not x]
    require(not any(map(_varies_by_token, parameters)), "a gate reads two tensors that differ from token to token")

    order = [x, *results, *parameters]
    formula = found.formula().on_inputs([order.index(operand) for operand in inputs])
    gemm = _low_rank_gemm(x) if expands else None
    return FoundGate(x, gemm, formula, parameters, [*found.nodes, *found.passed, *(gemm.match.nodes if gemm else ())])


def _convolution_behind(x: Node, rule: Node) -> Node:
    source = Operand.of(x)
    require(source.result_of(short_conv), "a query, key or value is not the whole result of a convolution")
    require(accessors(source.node) == [rule], "a convolution's result is used elsewhere too")
    addresses = zip(*(arguments(node)["states"][1:] for node in (source.node, rule)))
    require(all(Operand.of(a).equals(Operand.of(b)) for a, b in addresses), "a convolution has other slots")
    return source.node


def _norm_after(rule: Node) -> Node:
    readers = accessors(rule)
    require(len(readers) == 1 and readers[0].target is norm, "its result does not go to a norm alone")
    rows = Operand.of(arguments(readers[0])["x"])
    require(rows.result_of(delta_rule) and same(rows.shape[-1], value(rule).shape[-1]), "the norm is not by head")
    return readers[0]


def _end_of_gating(normed: Node) -> Node:
    """The last of the pointwise steps that alone follow the norm."""
    end = normed
    while len(readers := accessors(end)) == 1 and name_of(readers[0]) in (*POINTWISE, *CASTS):
        if not same(value(readers[0]).numel(), value(end).numel()):
            break
        (end,) = readers
    return end


def _fuse(context: PassContext, rule: Node) -> None:
    rewriter, given = context.rewriter, arguments(rule)
    tokens, heads, width = value(rule).shape
    convolutions = [_convolution_behind(given[name], rule) for name in "vqk"]
    require(len(set(convolutions)) == 3, "one convolution serves twice")
    normed = _norm_after(rule)
    end = _end_of_gating(normed)
    require(value(end).dtype == value(rule).dtype, "the gated result has another dtype")
    require(value(end).is_contiguous(), "the gated result is not contiguous")
    gates = (
        _gate_behind(given["log_decay"], tuple(value(given["log_decay"]).shape)),
        _gate_behind(given["rate"], (tokens, heads, 1), expands=False),
        _gate_behind(end, (tokens, heads, width), normed),
    )

    carrying = [*convolutions, rule]
    for node in carrying:
        require(accessors(arguments(node)["states"].data) == [node], "something else uses one of its caches")
    rewriter.aliases.require_movable([*carrying, normed, *(node for gate in gates for node in gate.nodes)], end)

    def build(convolved: list[dict[str, Any]], how: Any, states: Any) -> Tensor:
        decay, rate, output = (gate.build(rewriter) for gate in gates)
        inputs = (Convolved(each["x"], each["weight"], each["states"].data) for each in convolved)
        args = *inputs, decay, rate, how, output, states
        context.require_kernel(delta_layer_op, *args)
        return delta_layer_op(*args).view(value(end).shape)

    convolved = [arguments(node) for node in convolutions]
    new = rewriter.emit(end, build, convolved, arguments(normed)["how"], given["states"], origin=rule)
    context.applied(rule, "the convolutions, the gates and the gated norm inside the delta rule")
    rewriter.replace(end, new)
    for node in (rule, *convolutions):  # they write, so nothing else would take them away
        rewriter.erase(node)


def delta_layer(context: PassContext) -> None:
    if context.has_kernel(delta_layer_op):
        context.try_each(context.rewriter.calls(delta_rule), _fuse)
