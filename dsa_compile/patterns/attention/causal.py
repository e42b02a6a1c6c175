"""Latent attention against every row of a cache, with the rows past each token's position masked out.

softmax(mask(q . rows, arange > position)) . rows[..., :n]    ->    dense_mla(q, rows as pages, positions)
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import CacheLayout, Pages
from ...graph.nodes import Declined, name_of, require
from ...ops.attention import Softmax
from ...ops.dense import Visible, dense_mla
from ...ops.indexer import Context
from ..engine.apply import Family, after, before
from ..engine.axes import hint
from ..engine.capture import COMPARISONS
from ..engine.operand import Operand
from ..engine.pattern import Match, Template, hole
from .dense import reads_whole_contexts, whole_contexts
from .latent import SDPA, SPARSE_MLA, leads, queries_of, scale_of

PAGE_SIZE = 64  # what the fastest kernels take
RequireKernel = Callable[..., None]  # takes the op and its arguments, and may decline


def _formula(split: bool, has_score_mod: bool) -> Callable[..., Tensor]:
    def formula(  # type: ignore[no-untyped-def]
        q, keys, values, last, scale: float, tail_scale: float, inner: float, outer: float, fill: float,
        q_tail=None, tail=None,
    ) -> Tensor:  # fmt: skip
        scores = torch.einsum("bthc,bnc->bthn", q, keys) * scale
        if split:
            scores = (scores + torch.einsum("bthr,bnr->bthn", q_tail, tail) * tail_scale) * inner
        if has_score_mod:
            scores, outer = hole(scores), 1.0
        hidden = torch.arange(scores.shape[-1]) > last[:, :, None, None]
        return torch.einsum("bthn,bnv->bthv", (scores.masked_fill(hidden, fill) * outer).softmax(-1), values)

    return formula


def _as_pages(m: Match, keys: Operand) -> tuple[Pages, Tensor, Tensor]:
    """The keys [batch, length, width] as a paged cache, with a block table, and the request of each batch entry."""
    if reads_whole_contexts(keys):
        return whole_contexts(m, keys)
    batch, length, width = keys.shape
    page_size = math.gcd(length, PAGE_SIZE) if isinstance(length, int) else 1
    pages = m.tensor(keys).reshape(-1, page_size, width).contiguous()
    block_table = torch.arange(pages.shape[0], dtype=torch.int32, device=pages.device).view(batch, -1)
    return Pages(pages, CacheLayout("plain", width, page_size)), block_table, torch.arange(batch, device=pages.device)


def _rewrite(m: Match, require_kernel: RequireKernel) -> Tensor | None:
    keys = m["keys"].beside(m["tail"]) if "tail" in m.operands else m["keys"]
    if not leads(m["values"], m["keys"]):  # ordinary attention, with values of their own
        return None
    if keys is None:
        raise Declined("the two parts of the keys do not lie side by side in one cache")
    (_, tokens, _, _), (_, length, width) = m["q"].shape, keys.shape
    require(isinstance(width, int) and hint(length), "the keys' width is dynamic, or there are none")
    weights = m.nodes_named("softmax") + m.nodes_named("_softmax")
    require(m.encloses(weights), "the attention weights are used too, so the dense scores are needed anyway")
    q, scale = queries_of(m), scale_of(m, m.scalars["fill"])
    cache, block_table, requests = _as_pages(m, keys)
    requests = requests[:, None].expand(-1, tokens).flatten()
    last = m.tensor(m["last"].merged(0, 1)).clamp(-1, length - 1)

    # A token that sees nothing is zeros for the op and for SDPA, NaN for softmax, and a mean under a finite fill.
    sees_nothing = (last < 0)[:, None, None]
    if is_finite := math.isfinite(m.scalars["fill"]):
        q, last = q.masked_fill(sees_nothing, 0), torch.where(last < 0, length - 1, last)
    softmax = Softmax(m.holes[0]) if m.holes else None
    visible = Visible(cache, Context(block_table, requests, last), m["values"].shape[2], softmax)
    require_kernel(dense_mla, q, visible, scale)
    out = dense_mla(q, visible, scale)
    return out if is_finite or m.nodes_named(SDPA) else out.masked_fill(sees_nothing, math.nan)


def _roots(softmax: Node) -> list[Node]:
    """No template fits where no positions are compared."""
    return after(4)(softmax) if any(name_of(node) in COMPARISONS for node in before(4)(softmax)) else []


def causal_attention(require_kernel: RequireKernel) -> Family:
    rewrite = functools.partial(_rewrite, require_kernel=require_kernel)
    templates = [template.with_rewrite(rewrite) for template in _TEMPLATES]
    return Family(templates, SPARSE_MLA.anchors, _roots, diagnosed=True)


def _template(split: bool, has_score_mod: bool) -> Template:
    shapes = {"q": "b t h c", "keys": "b n c", "values": "b n v", "last": "int: b t"}
    shapes |= {"q_tail": "b t h r", "tail": "b n r"} if split else {}
    return Template(_formula(split, has_score_mod), shapes, broadcast=("last",))


_TEMPLATES = [_template(split, has_score_mod) for has_score_mod in (False, True) for split in (False, True)]
