"""Dense attention over keys and values that were expanded from a latent cache, under a mask set at the top-k.

k, v = split(latent @ W.T); sdpa(q, cat(k, k_rope), v, scatter(picks))
    ->    sparse_mla(cat(q_nope @ W_k, q_rope), rows picks of latent and k_rope) @ W_v.T
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from ..formats.caches import CacheLayout, Pages
from ..ops.attention import Selected, sparse_mla
from .apply import before
from .axes import View, hint, walk_back
from .nodes import arguments, known, name_of, require, same, value
from .operand import Operand
from .pieces import pieces
from .rewriter import Rewriter, restrided
from .terms import Apply, read
from .weights import gemm_at


def _picks(mask: Node, batch: int, tokens: int, keys: int) -> tuple[Node, Node]:
    """The scatter that made a mask [batch, 1, tokens, keys], and its indices. Columns past the keys mean no token."""
    source = Operand.of(mask)
    marks = read(walk_back(View.of(source.node)))
    only_marks = isinstance(marks, Apply) and marks.op == "marks" and name_of(source.node) == "scatter"
    require(only_marks and value(mask).dtype == torch.bool, "the mask is more than a scatter of the picks")
    given, shape = arguments(source.node), value(source.node).shape
    in_place = (
        source.through is None and same(source.offset, 0) and source.has_strides(tokens * shape[-1], 0, shape[-1], 1)
    )
    fits = same(source.shape[:1] + source.shape[2:], (batch, tokens, keys)) and same(
        math.prod(shape[:-1]), batch * tokens
    )
    require(in_place and fits and given["dim"] % len(shape) == len(shape) - 1, "the mask is not each token's own picks")
    return source.node, given["index"]


def _distinct_rows(picks: Tensor, keys: int) -> Tensor:
    """[batch, tokens, k] picks as rows of the flattened cache. A mask counts a repeated pick once."""
    picks = picks.sort(-1).values
    repeated = torch.nn.functional.pad(picks[..., 1:] == picks[..., :-1], (1, 0))
    rows = picks + torch.arange(len(picks), device=picks.device)[:, None, None] * keys
    return rows.masked_fill(repeated | (picks >= keys), -1).flatten(0, 1).int()


def _as_pages(rows: Tensor) -> Pages:
    return Pages(rows[:, None], CacheLayout("plain", rows.shape[1], 1))


def absorb_masked_attention(rewriter: Rewriter, node: Node) -> None:
    given, result = arguments(node), value(node)
    require(all(value(given[name]).ndim == 4 for name in ("query", "key", "value")), "")
    (batch, heads, tokens, width), keys = result.shape, value(given["key"]).shape[2]
    mask = given["attn_mask"]
    require(mask and value(mask).ndim == 4 and any(name_of(n) == "scatter" for n in before(4)(mask)), "")
    require(not given["is_causal"] and not given["dropout_p"], "the attention is also causal or has dropout")
    values, parts = Operand.of(given["value"]), pieces(given["key"])
    gemm = gemm_at(values.node) if len(parts) == 2 and parts[0].node is values.node else None
    require(gemm and gemm.match.in_order, "keys and values are not expanded from a latent cache in this graph")
    assert gemm is not None
    scatter, picks = _picks(mask, batch, tokens, keys)
    (nope, rope), latent, weight = parts, gemm.match["x"], gemm.match["weight"]
    (total, rank), size = weight.shape, nope.shape[3]
    share = size + width
    per_head = all(part.has_strides(keys * total, share, total, 1) for part in (nope, values))
    split = same((nope.offset, values.offset, total, latent.shape[0]), (0, size, heads * share, batch * keys))
    require(
        per_head and split and "bias" not in gemm.match.operands, "the expansion is not each head's key, then its value"
    )
    require(all(same(stride, 0) for stride, _ in rope.dims[1]), "the heads do not share the keys' other part")
    dtypes = {value(given["query"]).dtype, value(gemm.node).dtype, latent.dtype, rope.dtype, result.dtype}
    require(len(dtypes) == 1 and isinstance(rank, int), "its parts differ in dtype, or a width is dynamic")
    t, s, k = map(hint, (tokens, keys, value(picks).shape[-1]))
    cheaper = known(tokens == 1) or t * k * 2 * rank < s * hint(share) * (rank + t)
    require(cheaper, f"for {t} tokens and {s} keys, dense attention costs less than gathering")
    taken = scatter, scatter.all_input_nodes[0], Operand.of(given["key"]).node, *gemm.match.nodes
    rewriter.aliases.require_movable(taken, node)

    def build(q: Tensor, picks: Tensor) -> Tensor:
        tensors = rewriter.tensors
        to_key, to_value = weight.build(tensors).to(q.dtype).unflatten(0, (heads, share)).split([size, width], 1)
        q = q.transpose(1, 2).flatten(0, 1)
        scale = q.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
        q = torch.cat([torch.einsum("thn,hnc->thc", q[..., :size], to_key), q[..., size:]], -1)
        tail = replace(rope, dims=(rope.dims[0], *rope.dims[2:])).merged(0, 1)
        rows = _distinct_rows(picks.reshape(batch, tokens, -1), keys)
        selected = Selected(_as_pages(latent.build(tensors)), rows, rank, _as_pages(tail.build(tensors)))
        out = torch.einsum("thc,hvc->thv", sparse_mla(q, selected, scale), to_value)
        return restrided(out.unflatten(0, (batch, tokens)).transpose(1, 2), result)

    rewriter.rebuild(node, build, given["query"], picks)
