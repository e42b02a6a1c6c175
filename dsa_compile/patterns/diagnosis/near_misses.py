"""Recognise code that resembles attention, a router or experts though no pattern matched it, and say what differs.

A `LookAlike` knows only the landmarks: a function in the middle, and what must come before and after it. Any op
between them that the patterns do not have is the reason for the miss.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from ...graph.nodes import call_of, input_of, leaves, name_of, same, source_line, value
from ..engine.apply import after, before, only_moves
from ..engine.capture import POINTWISE
from ..engine.operand import Operand
from ..engine.pattern import LOOKUPS
from ..engine.terms import CREATORS
from ..experts.routing import MOST_EXPERTS
from ..experts.sorted_experts import GROUPED
from ..linear.weights import CONTRACTIONS

SDPA = "scaled_dot_product_attention"
ARITHMETIC = {"mul", "div", "add", "sum"}
VERBS = {
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "clip", "minimum", "maximum"), "clamped"),
    **dict.fromkeys(("cat", "concat"), "joined with other values"),
    "pow": "raised to a power",
    "square": "squared",
}
NAMES = {"silu": "SiLU", "gelu": "GELU", "relu": "ReLU", "_softmax": "softmax", SDPA: "softmax"}


class Landmarks(NamedTuple):
    first: list[Node]
    last: Node


class LookAlike(NamedTuple):
    """How to spot one kind of site: by one of `functions`, and the `landmarks` around it. `usual` ops may lie between.

    `words` name the value before the function, the value after it and any beside it.
    """

    functions: Collection[str]
    landmarks: Callable[[Node], Landmarks | None]
    usual: Collection[str]
    words: tuple[str, str, str]


class NearMiss(NamedTuple):
    culprit: Node
    reason: str | None
    nodes: set[Node]


def is_product(node: Node) -> bool:
    return name_of(node) in (*CONTRACTIONS, *GROUPED, "tensordot", "baddbmm", SDPA)


def first_product(nodes: list[Node]) -> Node | None:
    return min(filter(is_product, nodes), default=None)


def last_product(nodes: list[Node]) -> Node | None:
    return max(filter(is_product, nodes), default=None)


def _looks_up(product: Node, least_rank: int) -> bool:
    """Whether an operand of a product is rows picked from a table of at least this rank."""
    sources = [Operand.of(n).node for n in product.all_input_nodes if isinstance(value(n), Tensor)]
    sources += [Operand.of(input_of(n)).node for n in sources if name_of(n) in ("dsa::dequantize", "to")]
    picked = (n for n in sources if name_of(n) in LOOKUPS - {"embedding"} and value(input_of(n)).ndim >= least_rank)
    return any(picked) or any(name_of(n) == "dsa::read_rows" for n in sources)


def _attention(softmax: Node) -> Landmarks | None:
    earlier = before(7)(softmax)
    scores, values = last_product(earlier), first_product(after(3)(softmax))
    if scores is None or values is None:
        return None
    if _looks_up(scores, 2):
        return Landmarks([scores], values)
    scatter = max((n for n in earlier if name_of(n) in ("scatter", "scatter_") and value(n).ndim > 1), default=None)
    if scatter is None or any(is_product(n) for n in nodes_between([scatter], softmax) - {softmax}):
        return None
    return Landmarks([scores], values)


def _router(scoring: Node) -> Landmarks | None:
    def ranks_experts(node: Node) -> bool:
        call = call_of(node) if name_of(node) == "topk" else None
        scores = call and value(input_of(call))
        return scores is not None and scores.ndim > 1 and isinstance(n := scores.shape[-1], int) and n <= MOST_EXPERTS

    def ranks_these(node: Node) -> bool:
        return ranks_experts(node) and same(value(input_of(call_of(node))).numel(), value(scoring).numel())

    if ranks_experts(source := Operand.of(input_of(scoring)).node):
        return Landmarks([source], scoring) if len(call_of(source).users) == 2 else None
    ranking = max(filter(ranks_these, after(9)(scoring)), default=None)
    if ranking is None or any(is_product(node) for node in nodes_between([scoring], ranking)):
        return None
    return Landmarks([scoring], ranking)


def _experts(activation: Node) -> Landmarks | None:
    def is_experts(node: Node) -> bool:
        return name_of(node) in GROUPED or (is_product(node) and _looks_up(node, 3))

    gate, down = last_product(before(4)(activation)), first_product(after(5)(activation))
    if gate is None or down is None or not is_experts(gate) or not is_experts(down):
        return None
    return Landmarks([node for node in before(6)(down) if node is not down and is_experts(node)], down)


ATTENTION = LookAlike(
    ("softmax", "_softmax", SDPA),
    _attention,
    {*ARITHMETIC, "masked_fill", "where"},
    ("the scores are", "the attention weights are", "the values are"),
)
ROUTER = LookAlike(
    ("sigmoid", "softmax", "_softmax", "softplus"),
    _router,
    {*ARITHMETIC, "masked_fill", "where", "topk", "scatter", "scatter_", "bitwise_not", "logical_not", "zeros_like"},
    ("the logits are", "the router's scores are", "the router's scores are"),
)
EXPERTS = LookAlike(
    ("silu", "sigmoid", "gelu", "relu"),
    _experts,
    {"mul", "masked_fill"},
    ("the gate is", "the activation is", "the up projection is"),
)


def _said(node: Node) -> str:
    return NAMES.get(name_of(node), name_of(node))


def nodes_between(first: Collection[Node], last: Node) -> set[Node]:
    """The nodes on a path from one of `first` to `last`."""

    def reached(start: Collection[Node], step: Callable[[Node], Collection[Node]]) -> set[Node]:
        found, pending = set(start), list(start)
        while pending:
            new = {node for node in step(pending.pop()) if min(first) <= node <= last} - found
            found, pending = found | new, pending + list(new)
        return found

    return reached(first, lambda node: node.users) & reached([last], lambda node: node.all_input_nodes)


def _difference(look_alike: LookAlike, function: Node, found: Landmarks) -> tuple[Node, str | None]:
    """The first unusual op between the landmarks, and a sentence about it."""
    ahead, behind, beside = look_alike.words
    inside = nodes_between(found.first, found.last) - {*found.first, function, found.last}
    for node in sorted(inside, key=lambda node: (name_of(node) in POINTWISE, node)):  # a hole takes most such code
        if only_moves(node) or name_of(node) in (*look_alike.usual, *CREATORS) or not leaves(value(node), Tensor):
            continue
        verb = VERBS.get(name_of(node).rstrip("_"), f"passed through {_said(node)}")
        if function in nodes_between([node], found.last):
            return node, f"{ahead} {verb} before {_said(function)}"
        follows = node in nodes_between([function], found.last)
        return node, f"{behind} {verb} after {_said(function)}" if follows else f"{beside} {verb}"
    return function, None


def near_misses(graph: Graph, look_alike: LookAlike) -> Iterator[NearMiss]:
    """The reason is None where nothing between the landmarks is unusual."""
    for function in [node for node in graph.nodes if name_of(node) in look_alike.functions]:
        if found := look_alike.landmarks(function):
            culprit, reason = _difference(look_alike, function, found)
            if reason and (line := source_line(culprit)):
                reason += f", at {line}"
            nodes = nodes_between(found.first, found.last) | set(after(2)(found.last))
            yield NearMiss(culprit, reason, nodes)
