"""Grouped-query attention on few queries, without the copy of its keys and values for each head.

A group's heads share their rows, as all heads do in latent attention. So each group is one token of that op:

attention(q, repeat(k), repeat(v), mask)    ->    sparse_mla(cat(0, q), the unmasked rows of v and k)
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.aliases import is_copy
from ...graph.nodes import name_of, same
from ...ops.attention import Selected, Softmax, sparse_mla
from ...ops.formula import IDENTITY
from ..engine.apply import Family, after
from ..engine.axes import hint, holds
from ..engine.operand import Operand
from ..engine.pattern import Match, Template
from .latent import HIDING_FILL, SPARSE_MLA, plain_pages

MOST_QUERIES = 64  # of one group: its heads, times the tokens that have the same mask
Accept = Callable[..., None]  # takes the op's arguments, and may decline


def is_repeat(node: Node) -> bool:
    """Whether a node copies values out several times over."""
    return name_of(node) == "repeat" or (is_copy(node) and name_of(node.all_input_nodes[0]) == "expand")


def _formula(masking: str, has_sinks: bool) -> Callable[..., Tensor]:
    def formula(q, keys, values, scale: float, fill: float, hidden=None, bias=None, sinks=None) -> Tensor:  # type: ignore[no-untyped-def]
        scores = torch.einsum("bhc,bnc->bhn", q, keys) * scale
        if masking != "none":
            scores = scores + bias[:, None] if masking == "bias" else scores.masked_fill(hidden[:, None], fill)
        if not has_sinks:
            shares = scores.softmax(-1)
        else:
            shares = torch.cat([scores, sinks[..., None]], -1).softmax(-1)[..., :-1]
        return torch.einsum("bhn,bnv->bhv", shares, values)

    return formula


def _rewrite(m: Match, accept: Accept) -> Tensor | None:
    keys, values, fill = m["keys"], m["values"], m.scalars.get("fill", -math.inf)
    (groups, count, _), heads, width = keys.shape, hint(m["q"].shape[1]), values.shape[2]
    if not (same(heads, m["q"].shape[1]) and 1 < heads <= MOST_QUERIES and hint(count) and hint(groups)):
        return None
    repeats = [node for node in m.nodes if is_repeat(node)]
    if not (all(any(Operand.of(node).node is table.node for node in repeats) for table in (keys, values))):
        return None
    weights = [node for node in m.nodes if "softmax" in name_of(node) or name_of(node) == "exp"]
    if not (m.encloses(repeats + weights)):  # or they would be computed anyway
        return None
    if not (keys.dtype == values.dtype == m.dtype and holds(m.dtype, m["q"].dtype) and fill <= HIDING_FILL):
        return None

    q = m.tensor("q", m.dtype).reshape(groups, heads, keys.shape[2])
    q = torch.cat([torch.zeros(groups, heads, width, dtype=q.dtype, device=q.device), q], -1)
    slots = torch.arange(groups * count, dtype=torch.int32, device=q.device).view(groups, count)
    bias = peak = empty = None
    has_sinks = "sinks" in m.operands  # then a row that sees nothing is zeros, as the op gives
    softmax = Softmax(IDENTITY, m.tensor("sinks").reshape(groups, heads)) if has_sinks else None
    if "bias" in m.operands:
        bias = m.tensor("bias", torch.float32)
        if not has_sinks:
            peak = bias.amax(-1)
            empty = peak[:, None, None] == -math.inf
    elif "hidden" in m.operands:
        hidden = m.tensor("hidden")
        empty = None if has_sinks else hidden.all(-1)[:, None, None]
        if empty is not None and math.isfinite(fill):  # a row that sees nothing gives equal shares
            q, hidden, empty = q.masked_fill(empty, 0), hidden & ~empty[:, 0], None
        slots = slots.masked_fill(hidden, -1)
    rows, tail = (plain_pages(m.tensor(table.merged(0, 1))) for table in (values, keys))
    args: Any = q, Selected(rows, slots, width, tail, bias, softmax, peak), m.scalars["scale"]
    accept(*args)
    out = sparse_mla(*args)
    return out if empty is None or m.nodes_named("scaled_dot_product_attention") else out.masked_fill(empty, math.nan)


def grouped(accept: Accept) -> Family:
    def pattern(masking: str, optional: dict[str, str]) -> Template:
        shapes = {"q": "b h c", "keys": "b n c", "values": "b n v"} | optional
        return Template(_formula(masking, "sinks" in optional), shapes, lambda m: _rewrite(m, accept), tuple(optional))

    masks = {"masked": {"hidden": "bool: b n"}, "bias": {"bias": "b n"}, "none": {}}
    patterns = [pattern(masking, mask | sinks) for sinks in ({}, {"sinks": "b h"}) for masking, mask in masks.items()]
    return Family(patterns, SPARSE_MLA.anchors, after(4), diagnosed=True)
