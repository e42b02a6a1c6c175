"""Routing: scores made by any function of a token's logits, the best groups, the best experts, and their weights."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.nodes import Size, call_of, input_of, name_of, require, same, value
from ...ops.experts import ExpertTable, Routing, route, route_by_table
from ...ops.formula import IDENTITY, SIGMOID, SOFTMAX, Formula
from ..engine.apply import Family, after
from ..engine.axes import CASTS, View, atoms
from ..engine.capture import FLOATS, Capture
from ..engine.operand import Operand
from ..engine.pattern import Match, Template

MOST_EXPERTS, MOST_PICKS = 4096, 32  # a top-k among more, or of more, is of a vocabulary
BIASED = "sigmoid", "biased"


def _router(picks: str, grouped: bool, normalized: bool, guarded: bool) -> Callable[..., Any]:
    """One spelling of a router. A `guarded` normalisation adds an epsilon.

    `picks` says what the top-k ranks and where the weights come from: a "sigmoid" of the argument plus a bias, the
    argument "biased", the argument itself with the weights "gathered" from it, or with the top-k's own "values".
    """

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


def _scoring(m: Match) -> tuple[Operand, Formula] | None:
    """The logits [tokens, experts], and the function of a row of them that the scores are. None for other code."""
    scores = m["scores"].merged(1, 2)
    like, stop = value(scores.node), set[Node]()
    if not (scores.is_whole and same(like.shape[-1:], scores.shape[1:])):
        return None
    root = View.of(scores.node)
    while len((found := Capture(root, None, True, stop)).inputs) > 1:  # such as a bias in the router's GEMM
        stop.add(min(found.nodes))
    logits = Operand.bind(found.inputs[0], [atoms(root.dims[:-1]), root.dims[-1].axes])
    if not any(step.split()[0] in ("sigmoid", "exp") for step in found.steps):
        return None
    m.nodes |= {*found.nodes, *found.passed}
    return logits, found.formula()


def _rounds(node: Node) -> bool:
    is_float_cast = name_of(node) in CASTS and value(node).dtype in FLOATS
    return is_float_cast and value(node).itemsize < value(node.all_input_nodes[0]).itemsize


def _never_negative(scoring: Formula) -> bool:
    return scoring.steps == SOFTMAX.steps or scoring.steps[-1].split()[0] in ("sigmoid", "exp", "sqrt")


def picks_experts(count: Size, k: int) -> bool:
    return isinstance(count, int) and count <= MOST_EXPERTS and k <= MOST_PICKS


def _require_float32(m: Match) -> None:
    """Captured scores keep their roundings. The sums that are ranked do not, and close ones decide the choice."""
    last = max(m.nodes_named("topk"))
    ranked = [node for node in m.nodes if node < last and (name_of(node) in ("sigmoid", "add", "sum") or _rounds(node))]
    in_float32 = all(value(node).dtype == torch.float32 for node in ranked)
    require(in_float32 and m["scores"].dtype != torch.float64, "the router does not work in float32")


def _pattern(normalization: tuple[bool, bool], grouped: bool, picks: str) -> Template:
    biased, (normalized, _) = picks in BIASED, normalization

    def rewrite(m: Match) -> tuple[Tensor, Tensor] | None:
        _require_float32(m)
        found = (m["scores"].merged(1, 2), SIGMOID) if picks == "sigmoid" else _scoring(m)
        if found is None:
            return None
        logits, scoring = found
        experts, _ = m.results[1]
        scores_unused = len(call_of(experts.node).users) == 1
        require(picks == "values" or scores_unused, "the biased scores of the chosen experts are used too")
        groups, count = m["scores"].shape[1] if grouped else 1, logits.shape[1]
        k, kept = int(m.scalars["k"]), int(m.scalars.get("kept", 1))
        usual = biased and scoring.steps == SIGMOID.steps
        if not (usual or (picks_experts(count, k) and k <= count // groups * kept)):
            return None
        ranked_by, fill = int(m.scalars.get("ranked_by", 2)), m.scalars.get("fill", -math.inf)
        require(0 < ranked_by <= MOST_PICKS, f"groups are ranked by {ranked_by} of their experts")
        never_chosen = fill == -math.inf or (fill <= 0 and not biased and _never_negative(scoring))
        require(never_chosen, f"a dropped group's experts score {fill:g}, so they can still be chosen")
        bias = m.tensor(m["bias"].merged(0, 1), torch.float32) if biased else None
        scale, eps = m.scalars["scale"], m.scalars.get("eps", 0.0)
        routing = Routing(k, groups, kept, scale, normalized, eps, None if usual else scoring, ranked_by=ranked_by)
        return route(m.tensor(logits, torch.float32), bias, routing)

    axes = "g e" if grouped else "e"
    shapes = {"scores": f"t {axes}"} | ({"bias": axes} if biased else {})
    return Template(_router(picks, grouped, *normalization), shapes, rewrite)


def _patterns(*picks: str) -> list[Template]:
    normalizations = (True, True), (True, False), (False, False)
    return [_pattern(*form, pick) for pick in picks for form in itertools.product(normalizations, (True, False))]


def _of_top_logits(function: Callable[[Tensor], Tensor], weighting: Formula) -> Template:
    def formula(logits: Tensor, k: int, scale: float) -> tuple[Tensor, Tensor]:
        best, experts = logits.topk(k)
        return function(best) * scale, experts

    def rewrite(m: Match) -> tuple[Tensor, Tensor] | None:
        k = int(m.scalars["k"])
        if not picks_experts(m["logits"].shape[1], k):
            return None
        require(torch.float64 not in (m["logits"].dtype, m.dtype), "the router works in float64")
        routing = Routing(k, 1, 1, m.scalars["scale"], False, 0.0, IDENTITY, weighting)
        return route(m.tensor("logits", torch.float32), None, routing)

    return Template(formula, {"logits": "t e"}, rewrite)


def _by_table(normalized: bool, guarded: bool) -> Template:
    def formula(scores: Tensor, table: Tensor, keys: Tensor, scale: float, eps: float) -> tuple[Tensor, Tensor]:
        experts = table[keys]
        weights = scores.gather(1, experts)
        if normalized:
            total = weights.sum(-1, keepdim=True)
            weights = weights / (total + eps if guarded else total)
        return weights * scale, experts

    def rewrite(m: Match) -> tuple[Tensor, Tensor] | None:
        found, k = _scoring(m), m["table"].shape[1]
        if found is None or not (isinstance(k, int) and picks_experts(m["scores"].shape[1], k)):
            return None
        require(torch.float64 not in (m["scores"].dtype, m.dtype), "the router works in float64")
        logits, scoring = found
        routing = Routing(k, 1, 1, m.scalars["scale"], normalized, m.scalars.get("eps", 0.0), scoring)
        return route_by_table(
            m.tensor(logits, torch.float32), ExpertTable(m.tensor("table"), m.tensor("keys")), routing
        )

    return Template(formula, {"scores": "t e", "table": "int: v k", "keys": "int: t"}, rewrite)


def _after_both_results(topk: Node) -> list[Node]:
    return after(5)(topk) if len(topk.users) == 2 and value(input_of(topk)).dtype in FLOATS else []


_TOP_LOGITS = _of_top_logits(lambda best: best.softmax(-1), SOFTMAX), _of_top_logits(torch.sigmoid, SIGMOID)
# Sigmoid has patterns of its own, which also match where it is computed twice.
GATHERED = Family(_patterns(*BIASED, "gathered"), {"gather", "take_along_dim"}, after(4), diagnosed=True)
TOP_VALUES = Family([*_TOP_LOGITS, *_patterns("values")], {"topk"}, _after_both_results, diagnosed=True)
BY_TABLE = Family([_by_table(True, True), _by_table(True, False)], {"gather", "take_along_dim"}, after(4), near=2)
