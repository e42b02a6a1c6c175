"""Find the attention, top-k and expert work that is still plain PyTorch after the passes.

It goes by what is left in the graph, so it does not matter whether any pattern noticed the site.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...graph.aliases import is_view
from ...graph.nodes import Region, arguments, is_aten, is_item, leaves, name_of, op_at, same, size_hint, value
from ...ops.indexer import index_scores
from ...ops.paged_scores import paged_index_scores
from ..engine.apply import after, before
from ..engine.operand import Operand
from ..engine.pattern import LOOKUPS
from ..experts.routing import picks_experts
from ..experts.sorted_experts import GROUPED
from .near_misses import SDPA, first_product, is_product, last_product, nodes_between

READ_ROWS = "dsa::read_rows"
RANKINGS = "topk", "sort", "argsort"
INDICES = torch.int32, torch.int64
ACCUMULATIONS = "index_add", "index_add_", "index_put", "index_put_", "scatter_add", "scatter_add_"


class Kind(NamedTuple):
    what: str
    rewrites: tuple[str, ...]  # those that fuse such work, the most general first


ATTENTION = Kind("attention", ("sparse_mla", "dense_mla", "grouped_attention"))
INDEXER = Kind("an indexer", ("indexer",))
CONTEXT_COPY = Kind("a copy of each token's whole context of keys", ("indexer",))
TOP_K = Kind("a top-k", ("top_k",))
ROUTER = Kind("a router", ("routing",))
EXPERTS = Kind("the experts' work", ("moe",))


class Work(NamedTuple):
    kind: Kind
    anchor: Node
    nodes: set[Node]

    @property
    def bytes_moved(self) -> int:
        """At the first call's sizes, if pointwise code is fused away and every other op reads and writes once."""
        return sum(map(_bytes_moved, self.nodes))


def _size(node: Node) -> int:
    return sum(t.itemsize * math.prod(map(size_hint, t.shape)) for t in leaves(value(node), Tensor))


def _bytes_moved(node: Node) -> int:
    is_pointwise = is_aten(node) and torch.Tag.pointwise in node.target.tags
    if is_pointwise or is_view(node) or name_of(node) in ("to", "masked_fill"):
        return 0
    if name_of(node) in (*LOOKUPS, READ_ROWS):
        return 2 * _size(node)
    return _size(node) + sum(map(_size, node.all_input_nodes))


def _sources(product: Node) -> list[Node]:
    """A product's operands, before any views and casts."""
    found = []
    for operand in product.all_input_nodes:
        if isinstance(value(operand), Tensor):
            source = Operand.of(operand).node
            while name_of(source) in ("to", "_to_copy", "dsa::dequantize"):
                source = Operand.of(source.all_input_nodes[0]).node
            found.append(source)
    return found


def _is_matrix(source: Node) -> bool:
    """Whether it is a linear layer's weight. A cache of keys has a batch axis too."""
    return bool(source.meta.get("static")) and value(source).ndim <= 2


def _multiplies_activations(node: Node) -> bool:
    return is_product(node) and name_of(node) != "linear" and not any(map(_is_matrix, _sources(node)))


def _with_lookups(nodes: set[Node]) -> set[Node]:
    """And the lookups that feed the products among them."""
    sources = (source for node in nodes if is_product(node) for source in _sources(node))
    return nodes | {source for source in sources if name_of(source) in (*LOOKUPS, READ_ROWS)}


def _ranks_between(first: Node, last: Node) -> bool:
    return any(name_of(node) in RANKINGS for node in nodes_between([first], last))


def _attention(node: Node) -> Work | None:
    if name_of(node) == SDPA:
        return Work(ATTENTION, node, _with_lookups({node}))
    if name_of(node) not in ("softmax", "_softmax", "exp"):
        return None
    scores = max((n for n in before(9)(node) if is_product(n) and not _ranks_between(n, node)), default=None)
    values = first_product(after(5)(node))
    if not (scores and values and _multiplies_activations(scores) and _multiplies_activations(values)):
        return None
    if _ranks_between(node, values):  # a router's softmax
        return None
    return Work(ATTENTION, node, _with_lookups(nodes_between([scores], values)))


def _ranking(node: Node) -> Work | None:
    if name_of(node) not in RANKINGS or not (ranked := value(node.all_input_nodes[0])).is_floating_point():
        return None
    earlier = before(9)(node)
    scores = last_product(earlier)
    fused_scores = [
        n for step in (node, *earlier) for n in _sources(step) if op_at(n) in (index_scores, paged_index_scores)
    ]
    if fused_scores:
        return Work(TOP_K, node, {node})
    if scores and _multiplies_activations(scores):
        first = [n for n in before(4)(scores) if _multiplies_activations(n) and _size(n) >= _size(scores)]
        return Work(INDEXER, node, _with_lookups(nodes_between([min(first, default=scores)], node)))
    if name_of(node) != "topk":
        return None
    k = arguments(node)["k"]
    is_router = ranked.ndim > 1 and isinstance(k, int) and picks_experts(ranked.shape[-1], k)
    return Work(ROUTER if is_router else TOP_K, node, {node})


def _context_copy(node: Node) -> Work | None:
    """The scores have a kernel, but their keys are first copied out of the pages."""
    keys = Operand.of(arguments(node)["keys"]).node if op_at(node) is index_scores else None
    return Work(CONTEXT_COPY, keys, {keys}) if keys and name_of(keys) == READ_ROWS else None


def _picks_weights(node: Node) -> bool:
    """Whether it is a product with matrices that were looked up, for each token, in a stack of them."""

    def is_picked(source: Node) -> bool:
        stack = Operand.of(source.all_input_nodes[0]).node if name_of(source) in LOOKUPS else None
        return bool(stack and value(stack).ndim == 3 and same(value(source).shape[-2:], value(stack).shape[-2:]))

    return name_of(node) in GROUPED or (is_product(node) and any(map(is_picked, _sources(node))))


def _stacked_experts(node: Node) -> Work | None:
    if not _picks_weights(node) or any(map(_picks_weights, set(after(6)(node)) - {node})):
        return None
    return Work(EXPERTS, node, _with_lookups(nodes_between(list(filter(_picks_weights, before(6)(node))), node)))


def _expert_in_a_loop(node: Node) -> Work | None:
    """Some tokens' rows are picked, go through linear layers, and are added back at the same places."""
    if name_of(node) not in ACCUMULATIONS:
        return None
    indices = {Operand.of(n).node for n in node.all_input_nodes if getattr(value(n), "dtype", None) in INDICES}
    lookups = [n for index in indices for n in after(1)(index) if name_of(n) in LOOKUPS and n < node]
    nodes = nodes_between(lookups, node) if lookups else set()
    linear = (n for n in nodes if is_product(n) or name_of(n) == "dsa.quantized_linear")
    return Work(EXPERTS, node, nodes) if any(linear) else None


def _in_a_region(node: Node) -> Work | None:
    """The passes do not read such code, so only the names of its calls tell what it is."""
    if not isinstance(region := node.target, Region):
        return None

    def calls(*names: str) -> bool:
        return any(map(region.calls, names))

    if calls("linear", "matmul") and calls(*ACCUMULATIONS, "setitem") and "depends on data" in region.reason:
        return Work(EXPERTS, node, {node})
    if calls("attention") or (calls("softmax") and calls("matmul", "bmm", "einsum")):
        return Work(ATTENTION, node, {node})
    return Work(TOP_K, node, {node}) if calls("topk") else None


FINDERS: tuple[Callable[[Node], Work | None], ...] = (
    _stacked_experts,
    _expert_in_a_loop,
    _attention,
    _ranking,
    _context_copy,
    _in_a_region,
)


def unfused_work(graph: Graph) -> Iterator[Work]:
    """No node is in two of them."""
    calls = [node for node in graph.nodes if node.op == "call_function" and not is_item(node)]
    taken: set[Node] = set()
    for find in FINDERS:
        for node in calls:
            if (work := find(node)) and work.anchor not in taken:
                yield work._replace(nodes=work.nodes - taken)
                taken |= work.nodes
