"""The lightning indexer: whole on a paged cache, and its scores alone under any other mask or cache."""

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import Pages, parse_layout
from ...graph.nodes import arguments, name_of, require, same, value
from ...ops.attention import sparse_mla
from ...ops.indexer import Context, Queries, index_scores, indexer
from ...ops.storage import locate, read_rows
from ..engine.apply import Family, after, before
from ..engine.operand import Operand
from ..engine.pattern import Match, Template
from .dense import locates_whole_context
from .latent import pages_read_by


def _scores(q: Tensor, weights: Tensor, keys: Tensor, inner: float, outer: float) -> Tensor:
    return torch.einsum("bths,bth->bts", (torch.einsum("bthd,bsd->bths", q, keys) * inner).relu(), weights) * outer


def _causal(q: Tensor, weights: Tensor, keys: Tensor, last: Tensor, inner: float, outer: float, k: int) -> Tensor:
    scores = _scores(q[:, None], weights[:, None], keys, inner, outer)[:, 0]
    best = scores.masked_fill(torch.arange(scores.shape[1]) > last[:, None], -torch.inf).topk(k).indices
    return best.masked_fill(best > last[:, None], -1)


def _scale(m: Match) -> float:
    require(m.scalars["inner"] > 0, "the scale inside the ReLU is not positive")
    require(all(m[name].dtype != torch.float64 for name in ("q", "keys", "weights")), "the scores are float64")
    return m.scalars["inner"] * m.scalars["outer"]


def _only_attended(node: Node) -> bool:
    """Whether picks reach nothing but attention, which cannot tell their order."""
    keeps_rows = name_of(node) in ("dsa::locate", "lt", "ge", "masked_fill", "to", "_to_copy")
    return node.target is sparse_mla or (keeps_rows and all(map(_only_attended, node.users)))


def _paged_keys(m: Match) -> tuple[Pages, Tensor, Tensor]:
    """The cache whose whole contexts the keys are, with the block table and each token's request."""
    require(m["keys"].result_of(read_rows), "the keys are not read from a paged cache")
    read = m["keys"].node
    located = Operand.of(arguments(read)["slots"])
    whole_context = located.result_of(locate) and locates_whole_context(located.node)
    require(whole_context and same(value(located.node).shape, m["keys"].shape[:2]), "the keys are not a whole context")
    cache, given = pages_read_by(m, read), arguments(located.node)
    require(parse_layout(given["layout"]).page_size == cache.layout.page_size, "the slots are for another page size")
    m.nodes |= {read, located.node}
    return cache, m.tensor_of(given["block_table"]), m.tensor_of(given["requests"])


def _as_indexer(m: Match) -> Tensor:
    cache, block_table, requests = _paged_keys(m)
    ranking = m.nodes_named("topk")[0]
    ordered = arguments(ranking)["sorted"] and not all(map(_only_attended, m.root.users))
    require(not ordered and len(ranking.users) == 1, "the order or the scores of the top-k are used: pass sorted=False")
    queries = Queries(m.tensor("q"), m.tensor("weights"), _scale(m))
    picks, _ = indexer(queries, cache, Context(block_table, requests, m.tensor("last")), int(m.scalars["k"]))
    return picks


def _as_scores(m: Match) -> Tensor:
    scores = index_scores(m.tensor("q"), m.tensor("weights"), m.tensor("keys"), _scale(m))
    # Unlike ReLU, `where(x > 0, x, 0)` turns NaN into 0, and the unused rows of a cache may hold NaN.
    drops_nan = any(name_of(arguments(choice)["condition"]) in ("gt", "ge") for choice in m.nodes_named("where"))
    return scores.nan_to_num(0.0, torch.inf, -torch.inf) if drops_nan else scores


PAGED = Family(
    [Template(_causal, {"q": "t h d", "weights": "t h", "keys": "t s d", "last": "int: t"}, _as_indexer)],
    anchors={"topk"},
    roots=after(3),
)
SCORES = Family(
    [Template(_scores, {"q": "b t h d", "weights": "b t h", "keys": "b s d"}, _as_scores)],
    anchors={"topk", "sort", "argsort"},
    roots=before(6),
)
