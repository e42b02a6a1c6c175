"""Routing: scores made by any function of a token's logits, the best groups, the best experts, and their weights."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.nodes import Size, name_of, require, same, value
from ...ops.experts import Routing, route
from ...ops.formula import IDENTITY, SIGMOID, SOFTMAX, Formula
from ..engine.apply import Family, after
from ..engine.axes import CASTS, View
from ..engine.capture import FLOATS, Capture
from ..engine.operand import Operand
from ..engine.pattern import Match, Pattern

MOST_EXPERTS, MOST_PICKS = 4096, 32  # a top-k among more, or of more, is of a vocabulary
BIASED = "sigmoid", "biased"


def _router(picks: str, grouped: bool, normalized: bool, guarded: bool) -> Callable[..., Any]:
    def formula(
        scores: Tensor, k: int, kept: int, ranked_by: int, fill: float, scale: float, eps: float, bias: Any = None
    ) -> tuple[Tensor, Tensor]:
        scores = scores.sigmoid() if picks == "sigmoid" else scores
        choice = scores + bias if picks in BIASED else scores
        if grouped:
            ranks = choice.topk(ranked_by).values.sum(-1)
            chosen = torch.zeros_like(ranks, dtype=torch.bool).scatter(1, ranks.topk(kept).indices, True)
            choice, scores = choice.masked_fill(~chosen[..., None], fill).flatten(1), scores.flatten(1)
        weights, experts = choice.topk(k)
        weights = weights if picks == "values" else scores.gather(1, experts)
        if normalized:
            total = weights.sum(-1, keepdim=True)
            weights = weights / (total + eps if guarded else total)
        return weights * scale, experts

    return formula


def _scoring(m: Match) -> tuple[Operand, Formula]:
    """The logits [tokens, experts], and the function of a row of them that the scores are."""
    scores = m["scores"].merged(1, 2)
    like, stop = value(scores.node), set[Node]()
    require(scores.is_whole and same(like.shape[-1:], scores.shape[1:]), "")
    root = View.of(scores.node)
    while len((found := Capture(root, None, True, stop)).inputs) > 1:  # such as a bias in the router's GEMM
        stop.add(min(found.nodes))
    logits = Operand.bind(
        found.inputs[0], [[axis for index in root.dims[:-1] for axis in index.axes], root.dims[-1].axes]
    )
    require(any(step.split()[0] in ("sigmoid", "exp") for step in found.steps), "")
    m.nodes |= {*found.nodes, *found.passed}
    return logits, found.formula()


def _rounds(node: Node) -> bool:
    is_float_cast = name_of(node) in CASTS and value(node).dtype in FLOATS
    return is_float_cast and value(node).itemsize < value(node.all_input_nodes[0]).itemsize


def _never_negative(scoring: Formula) -> bool:
    return scoring.steps == SOFTMAX.steps or scoring.steps[-1].split()[0] in ("sigmoid", "exp", "sqrt")


def picks_experts(count: Size, k: int) -> bool:
    return isinstance(count, int) and count <= MOST_EXPERTS and k <= MOST_PICKS


def _pattern(normalization: tuple[bool, bool], grouped: bool, picks: str) -> Pattern:
    biased = picks in BIASED

    def rewrite(m: Match) -> tuple[Tensor, Tensor]:
        # Captured scores keep their roundings. The sums that are ranked do not, and close ones decide the choice.
        last = max(m.passes("topk"))
        ranked = [n for name in ("sigmoid", "add", "sum") for n in m.passes(name) if n < last]
        ranked += [n for n in m.nodes if n < last and _rounds(n)]
        in_float32 = all(value(node).dtype == torch.float32 for node in ranked)
        require(in_float32 and m["scores"].dtype != torch.float64, "the router does not work in float32")
        logits, scoring = (m["scores"].merged(1, 2), SIGMOID) if picks == "sigmoid" else _scoring(m)
        best = m.results[1][0].node.all_input_nodes[0]
        require(picks == "values" or len(best.users) == 1, "the biased scores of the chosen experts are used too")
        groups, count = m["scores"].shape[1] if grouped else 1, logits.shape[1]
        k, kept = int(m.scalars["k"]), int(m.scalars.get("kept", 1))
        usual = biased and scoring.steps == SIGMOID.steps
        require(usual or (picks_experts(count, k) and k <= count // groups * kept), "")
        ranked_by, fill = int(m.scalars.get("ranked_by", 2)), m.scalars.get("fill", -math.inf)
        require(0 < ranked_by <= MOST_PICKS, f"groups are ranked by {ranked_by} of their experts")
        require(
            fill == -math.inf or (fill <= 0 and not biased and _never_negative(scoring)),
            f"a dropped group's experts score {fill:g}, so they can still be chosen",
        )
        bias = m.tensor(m["bias"].merged(0, 1), torch.float32) if biased else None
        sizes = k, groups, kept, m.scalars["scale"], normalization[0], m.scalars.get("eps", 0.0)
        routing = Routing(*sizes, None if usual else scoring, ranked_by=ranked_by)
        return route(m.tensor(logits, torch.float32), bias, routing)

    axes = "g e" if grouped else "e"
    shapes = {"scores": f"t {axes}"} | ({"bias": axes} if biased else {})
    return Pattern(_router(picks, grouped, *normalization), shapes, rewrite)


def _patterns(*picks: str) -> list[Pattern]:
    normalizations = (True, True), (True, False), (False, False)
    return [_pattern(*form, pick) for pick in picks for form in itertools.product(normalizations, (True, False))]


def _of_top_logits(function: Callable[[Tensor], Tensor], weighting: Formula) -> Pattern:
    def formula(logits: Tensor, k: int, scale: float) -> tuple[Tensor, Tensor]:
        best, experts = logits.topk(k)
        return function(best) * scale, experts

    def rewrite(m: Match) -> tuple[Tensor, Tensor]:
        k = int(m.scalars["k"])
        require(picks_experts(m["logits"].shape[1], k), "")
        require(torch.float64 not in (m["logits"].dtype, m.dtype), "the router works in float64")
        routing = Routing(k, 1, 1, m.scalars["scale"], False, 0.0, IDENTITY, weighting)
        return route(m.tensor("logits", torch.float32), None, routing)

    return Pattern(formula, {"logits": "t e"}, rewrite)


def _after_both_results(topk: Node) -> list[Node]:
    return after(5)(topk) if len(topk.users) == 2 and value(topk.args[0]).dtype in FLOATS else []


_TOP_LOGITS = _of_top_logits(lambda best: best.softmax(-1), SOFTMAX), _of_top_logits(torch.sigmoid, SIGMOID)
# Sigmoid has patterns of its own, which also match where it is computed twice.
GATHERED = Family(_patterns(*BIASED, "gathered"), {"gather", "take_along_dim"}, after(4), sketched=True)
TOP_VALUES = Family([*_TOP_LOGITS, *_patterns("values")], {"topk"}, _after_both_results, sketched=True)
