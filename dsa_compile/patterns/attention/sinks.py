"""Respellings of an attention sink as one more score, which takes part in the softmax and is then dropped."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.nodes import arguments, input_of, name_of, require, same, value
from ...graph.rewriter import Rewriter, restrided
from ..engine.apply import only_moves
from ..engine.operand import Operand

NO_SINK = "the code is not a softmax with a sink"
WRITTEN = "a part of the softmax is written to"


def _with_sink(rewriter: Rewriter, old: Node, scores: Node, sink: Operand) -> Node:
    """Replace the shares `old` by cat([scores, sink]).softmax()[:-1]."""
    like = value(old)
    require(like.dtype == value(scores).dtype and same(like.shape, value(scores).shape), NO_SINK)
    require(sink.node < old and not any(map(rewriter.aliases.writers, (old, scores, sink.node))), WRITTEN)

    def build(scores: Tensor) -> Tensor:
        column = sink.build(rewriter.tensors).to(scores.dtype).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, column], -1).softmax(-1)[..., :-1]

    require(
        all(name_of(user) not in ("view", "as_strided") and user.op != "output" for user in old.users),
        "strides are seen",
    )
    return Operand.of(rewriter.rebuild(old, build, scores)).node


def _pair(node: Node, name: str) -> tuple[Node, Node]:
    """The two tensors of a plain sum, difference or product."""
    require(name_of(node) == name and len(node.all_input_nodes) == 2 and arguments(node).get("alpha", 1) == 1, NO_SINK)
    return node.all_input_nodes[0], node.all_input_nodes[1]


def _is_column(node: Node) -> bool:
    return same(value(node).shape[-1:], (1,))


def _along_rows(node: Node, x: Node) -> bool:
    dims = arguments(node).get("dim")
    return input_of(node) is x and (dims if isinstance(dims, list) else [dims]) in ([-1], [value(x).ndim - 1])


def in_the_denominator(rewriter: Rewriter, node: Node) -> Node | None:
    """exp(s - m) / (sum(exp(s - m)) + exp(sink - m)), with or without m."""
    powers, below = _pair(node, "div")
    total, extra = sorted(_pair(below, "add"), key=lambda n: name_of(n) != "sum")
    require(name_of(powers) == "exp" and name_of(total) == "sum" and _along_rows(total, powers), NO_SINK)
    require(_is_column(total) and _is_column(extra) and not (sink := Operand.of(extra)).through, NO_SINK)
    require(name_of(sink.node) == "exp", NO_SINK)
    require(not any(map(rewriter.aliases.writers, (powers, below, total, sink.node))), WRITTEN)
    scores, logit = powers.all_input_nodes[0], sink.node.all_input_nodes[0]
    if name_of(scores) == name_of(logit) == "sub" and sink.node is extra:
        (plain, shift), (own, other) = _pair(scores, "sub"), _pair(logit, "sub")
        if shift is other and _is_column(shift) and not rewriter.aliases.writers(shift):
            return _with_sink(rewriter, node, plain, Operand.of(own))
    return _with_sink(rewriter, node, scores, replace(sink, node=logit))


def _only_reader(node: Node) -> Node:
    """Past casts, and views that keep the order."""
    reader = node
    while reader is node or only_moves(reader):
        require(len(reader.users) == 1 and (reader is node or name_of(reader) in ("to", "unsqueeze", "view")), NO_SINK)
        reader = next(iter(reader.users))
    return reader


def _scales_with(node: Node) -> Node:
    """The operand whose rows a node's rows are linear in: through a cast, a mask to zero, or a product with values."""
    name, given = name_of(node), arguments(node) if node.op == "call_function" else {}
    if name == "einsum":
        operands, _, result = given["equation"].replace(" ", "").partition("->")
        require(result and operands.split(",")[0][:-1] == result[:-1], NO_SINK)
    else:
        require(name in ("to", "type_as", "matmul", "bmm") or (name == "masked_fill" and given["value"] == 0), NO_SINK)
    source = node.all_input_nodes[0]
    require(len(source.users) == 1 and same(value(source).shape[:-1], value(node).shape[:-1]), NO_SINK)
    return source


def as_a_gate(rewriter: Rewriter, lse: Node) -> Node | None:
    """softmax(s) * sigmoid(logsumexp(s) - sink), also with the values multiplied in first."""
    scores, difference = lse.all_input_nodes[0], _only_reader(lse)
    first, sink = _pair(difference, "sub")
    gate = _only_reader(difference)
    product = _only_reader(gate)
    factor, weighted = sorted(_pair(product, "mul"), key=lambda n: Operand.of(n, value(n).dtype).node is not gate)
    rows = value(scores).shape[:-1]
    require(_along_rows(lse, scores) and Operand.of(first).node is lse and name_of(gate) == "sigmoid", NO_SINK)
    require(same(value(factor).shape, (*rows, 1)) and same(value(weighted).shape, value(product).shape), NO_SINK)
    require(len(weighted.users) == 1 and same(value(first).shape[: len(rows)], rows), NO_SINK)
    require(same(value(difference).shape, value(first).shape) and value(first).ndim <= len(rows) + 1, NO_SINK)
    softmax: Any = weighted
    while name_of(softmax) != "softmax":
        softmax = _scales_with(softmax)
    require(_along_rows(softmax, scores), NO_SINK)
    require(not any(map(rewriter.aliases.writers, (lse, difference, gate, weighted))), WRITTEN)
    window = Operand.of(sink)
    column = window if value(first).ndim > len(rows) else replace(window, dims=(*window.dims, ()))
    new, like = _with_sink(rewriter, softmax, scores, column), value(product)
    kept = next(n for n in product.all_input_nodes if n is not factor)
    rewriter.rebuild(product, lambda x: restrided(x.to(like.dtype), like), kept)
    return new
