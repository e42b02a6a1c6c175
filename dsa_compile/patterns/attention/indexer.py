"""The lightning indexer: whole on a paged cache, and its scores alone under any other mask or on plain tensors."""

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.nodes import arguments, name_of, require, same, value
from ...ops.attention import sparse_mla
from ...ops.indexer import Context, Queries, index_scores, indexer
from ...ops.paged_scores import paged_index_scores
from ..engine.apply import Family, after, before
from ..engine.capture import COMPARISONS
from ..engine.matcher import first_match
from ..engine.operand import Operand
from ..engine.pattern import Match, Template
from .dense import reads_whole_contexts, whole_contexts
from .top_k import is_elementwise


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


def _as_indexer(m: Match) -> Tensor:
    cache, block_table, requests = whole_contexts(m, m["keys"])
    ranking = m.nodes_named("topk")[0]
    ordered = arguments(ranking)["sorted"] and not all(map(_only_attended, m.root.users))
    require(not ordered and len(ranking.users) == 1, "the order or the scores of the top-k are used: pass sorted=False")
    queries = Queries(m.tensor("q"), m.tensor("weights"), _scale(m))
    picks, _ = indexer(queries, cache, Context(block_table, requests, m.tensor("last")), int(m.scalars["k"]))
    return picks


def _hidden_past(scores: Tensor, last: Tensor, fill: float) -> Tensor:
    return scores.masked_fill(torch.arange(scores.shape[1]) > last[:, None], fill)


CAUSAL_MASK = Template(_hidden_past, {"scores": "t s", "last": "int: t"})


def _causal_mask_after(scores: Node) -> Match | None:
    """The mask `arange > last`, if the scores [tokens, keys] reach nothing else but elementwise code before it."""
    while len(scores.users) == 1:
        (reader,) = scores.users
        if not (is_elementwise(reader) and same(value(reader).shape, value(scores).shape)):
            return None
        mask = first_match(CAUSAL_MASK, reader)
        if mask and mask.in_order and mask["scores"].equals(Operand.of(scores)):
            return mask
        scores = reader
    return None


def _on_pages(m: Match) -> Tensor | None:
    """Scores that read the keys where they lie. Only a causal mask makes that safe: unused pages may be anywhere."""
    tokens, length, _ = m["keys"].shape
    one_context_a_token = m.in_order and same(value(m.root).shape, (tokens, length))
    mask = _causal_mask_after(m.root) if one_context_a_token and reads_whole_contexts(m["keys"]) else None
    if mask is None or mask["last"].node > m.root:
        return None
    cache, block_table, requests = whole_contexts(m, m["keys"])
    m.nodes |= {node for node in mask.nodes if name_of(node) in COMPARISONS}  # so `last` is not written in between
    queries = Queries(m.tensor(m["q"].without(1)), m.tensor(m["weights"].without(1)), _scale(m))
    return paged_index_scores(queries, cache, Context(block_table, requests, m.tensor(mask["last"])))


def _as_scores(m: Match) -> Tensor:
    scores = _on_pages(m)
    if scores is None:
        scores = index_scores(m.tensor("q"), m.tensor("weights"), m.tensor("keys"), _scale(m))
    # Unlike ReLU, `where(x > 0, x, 0)` turns NaN into 0, and the unused rows of a cache may hold NaN.
    drops_nan = any(name_of(arguments(choice)["condition"]) in ("gt", "ge") for choice in m.nodes_named("where"))
    return scores.nan_to_num(0.0, torch.inf, -torch.inf) if drops_nan else scores


PAGED = Family(
    [Template(_causal, {"q": "t h d", "weights": "t h", "keys": "t s d", "last": "int: t"}, _as_indexer)],
    anchors={"topk"},
    roots=after(3),
    diagnosed=True,  # any lesser miss is left to `SCORES`
)
SCORES = Family(
    [Template(_scores, {"q": "b t h d", "weights": "b t h", "keys": "b s d"}, _as_scores)],
    anchors={"topk", "sort", "argsort"},
    roots=before(6),
)
