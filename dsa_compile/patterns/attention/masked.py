"""Dense attention under a mask that was scattered from a top-k, as attention over the picked rows.

The heads share their keys, or a linear layer expands keys and values from a latent cache. That is absorbed:

k, v = split(latent @ W.T); attention(q, cat(k, k_rope), v, scatter(picks))
    ->    sparse_mla(cat(q_nope @ W_k, q_rope), rows picks of latent and k_rope) @ W_v.T

Absorbing pays under any other mask too, while the queries are few. Then every row counts as picked.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.aliases import accessors, storages
from ...graph.nodes import Declined, Size, divides, known, name_of, require, same, value
from ...ops.attention import Selected, Softmax, sparse_mla
from ..engine.apply import Family, after, before
from ..engine.axes import hint, holds
from ..engine.concatenations import parts_along
from ..engine.matcher import TURNED_DOWN
from ..engine.operand import Operand
from ..engine.pattern import Match, Template
from ..linear.weights import CONTRACTIONS, Gemm, gemm_at
from .latent import SDPA, SPARSE_MLA, formula_of, leads, plain_pages, queries_of, scale_of
from .masks import MaskPart, mask_parts

NOT_EXPANDED = "the heads do not share their keys, and those are not expanded from a latent cache in this graph"
Accept = Callable[..., None]  # takes the op's arguments, and may decline


class SharedRows(NamedTuple):
    """The rows that all heads attend to, each [batch, keys, width] or [batch * keys, width]."""

    parts: list[Operand]
    value_width: int
    expansion: Operand | None = None  # [heads * (key + value width), latent width]


def _is_shared(part: Operand) -> bool:
    return all(same(stride, 0) for stride, _ in part.dims[2])


def _expansion(m: Match) -> Gemm | None:
    """The GEMM that makes each head's values, or None if the heads share them."""
    values = m["values"]
    if leads(values, m["keys"]) or (values.dims[2] and _is_shared(values)):
        return None
    gemm = gemm_at(values.node)
    require((gemm and gemm.match.in_order) or not values.dims[2], NOT_EXPANDED)
    return gemm if gemm and gemm.match.in_order else None


def _tables(m: Match, gemm: Gemm | None) -> SharedRows:
    values, keys = m["values"], [m[name] for name in ("keys", "tail") if name in m.operands]
    if len(keys) == 1 and not leads(values, keys[0]):
        if keys[0].node.op == "call_function":
            m.nodes.add(keys[0].node)
        keys = parts_along(keys[0], 3)
    require(len(keys) <= 2, f"the keys are joined from {len(keys)} parts")
    if gemm is None:
        require(all(map(_is_shared, keys)), NOT_EXPANDED)
        require(leads(values, keys[0]), "the values are not the leading columns of the keys")
        whole = keys[0].beside(keys[-1])
        return SharedRows([part.without(2) for part in ([whole] if whole else keys)], values.shape[3])
    require(keys[0].node is values.node, "keys and values are not expanded from a latent cache by one linear layer")
    (batch, count, heads, size), latent, weight = keys[0].shape, gemm.match["x"], gemm.match["weight"]
    (total, rank), share = weight.shape, size + values.shape[3]
    per_head = all(part.has_strides(count * total, total, share, 1) for part in (keys[0], values))
    split = same((keys[0].offset, values.offset, total, latent.shape[0]), (0, size, heads * share, batch * count))
    unbiased = "bias" not in gemm.match.operands
    require(per_head and split and unbiased, "the expansion is not each head's key, then its value")
    require(all(map(_is_shared, keys[1:])), "the heads do not share the keys' other part")
    dtypes = {m.dtype, value(gemm.node).dtype, latent.dtype, *(part.dtype for part in keys)}
    queries = all(holds(m.dtype, m[name].dtype) for name in ("q", "q_tail") if name in m.operands)
    require(len(dtypes) == 1 and queries and isinstance(rank, int), "its parts differ in dtype, or a width is dynamic")
    m.nodes |= gemm.match.nodes
    return SharedRows([latent, *(part.without(2) for part in keys[1:])], rank, weight)


def _pitch(table: Operand) -> Size | None:
    """The rows from one batch entry to the next, if the table is the leading rows of each in a longer cache."""
    if len(table.dims) != 3 or any(len(runs) != 1 for runs in table.dims):
        return None
    ((outer, batch),), ((inner, count),), ((step, width),) = table.dims
    inside = known(table.offset + step * width <= inner) and known(batch * outer <= value(table.node).numel())
    return outer // inner if inside and divides(inner, outer) and known(count * inner <= outer) else None


def _gathered_from_parts(m: Match, table: Operand, parts: list[Operand], columns: Tensor) -> tuple[Tensor, Tensor]:
    """For a table that is concatenated from `parts`: only the picked rows, so that the whole is never built."""
    entries = torch.arange(columns.shape[0], device=columns.device)[:, None, None]
    m.nodes.add(table.node)
    start, picked = 0, None
    for part in parts:
        rows = m.tensor(part, table.dtype)[entries, (columns - start).clamp(0, part.shape[1] - 1)]
        picked = rows if picked is None else torch.where(columns[..., None] >= start, rows, picked)
        start += part.shape[1]
    assert picked is not None
    return picked.flatten(0, 2), torch.arange(columns.numel(), device=columns.device).view(columns.shape)


def _flattened(m: Match, parts: list[Operand], columns: Tensor) -> tuple[list[Tensor], Tensor]:
    """Tables that are the leading rows of longer caches are widened to those, which flatten without a copy."""
    entries, count = torch.arange(columns.shape[0], device=columns.device)[:, None, None], m["keys"].shape[1]
    pitches = [_pitch(part) for part in parts]
    if all(pitch is not None and same(pitch, pitches[0]) for pitch in pitches):
        count, widened = pitches[0], []
        for part in parts:
            batch, ((row_stride, _),), width = part.dims
            widened.append(replace(part, dims=(batch, ((row_stride, count),), width)))
        parts = widened
    return [m.tensor(part.merged(0, len(part.dims) - 2)) for part in parts], columns + entries * count


def _rows_and_slots(m: Match, tables: SharedRows, columns: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each table as [rows, width], and the rows [tokens, k] that `columns` are. A whole cache is not copied for it."""
    (_, tokens, k), first = columns.shape, tables.parts[0]
    joined = parts_along(first, 1) if len(tables.parts) == 1 and not tables.expansion else []
    if len(joined) > 1 and hint(tokens * k) < hint(m["keys"].shape[1]):
        rows, slots = _gathered_from_parts(m, first, joined, columns)
        flat = [rows]
    else:
        flat, slots = _flattened(m, tables.parts, columns)
    return flat, slots.masked_fill(columns < 0, -1).flatten(0, 1).int()


def _visible(m: Match, runs: list[MaskPart]) -> tuple[Tensor, Tensor | None]:
    """The columns [batch, tokens, k] that may be seen, -1 for none, and what the mask adds to their scores."""
    if not runs:
        (batch, tokens, _, _), count = m["q"].shape, m["keys"].shape[1]
        return torch.arange(count, device=value(m.root).device).expand(batch, tokens, count), None
    columns, biases, start = [], [], 0
    for run in runs:
        own = run.columns(m.tensor_of)
        if run.inside == 0:
            entries = torch.zeros_like(own, dtype=run.mask.dtype)
        else:
            entries = m.tensor(run.mask) if run.picks is None else m.tensor(run.mask).gather(2, own.clamp_min(0))
        hidden = (own < 0) | entries if "hidden" in m.operands else own < 0
        columns.append((own + start).masked_fill(hidden, -1))
        biases.append(entries.float())
        start += run.mask.shape[2]
    biased = "bias" in m.operands and any(run.inside != 0 for run in runs)
    return torch.cat(columns, 2), torch.cat(biases, 2) * m.scalars.get("outer", 1.0) if biased else None


def _require_cheaper(m: Match, gemm: Gemm | None, picks: Size) -> None:
    tokens = m["q"].shape[1]
    queries, keys, picked, heads = map(hint, (tokens, m["keys"].shape[1], picks, m["q"].shape[2]))
    require(picked, "no row is picked")
    sparse_cost, dense_cost = picked, keys
    if gemm:  # absorbed heads are wider, but dense attention must first expand every key
        expanded, rank = map(hint, gemm.match["weight"].shape)
        sparse_cost, dense_cost = queries * picked * 2 * rank * heads, keys * expanded * (rank + queries)
    dearer = f"for {queries} tokens and {keys} keys, dense attention costs less than gathering"
    require(sparse_cost < dense_cost or known(tokens == 1), dearer)
    weights = m.nodes_named("softmax") + m.nodes_named("_softmax")
    require(m.encloses(weights), "the attention weights are used too, so the dense scores are needed anyway")


def _absorbed(m: Match, q: Tensor, expansion: Tensor, has_tail: bool) -> tuple[Tensor, Tensor]:
    """The queries in the latent space, and the weights [heads, value width, latent width] that lead out of it."""
    per_head, value_width = expansion.unflatten(0, (q.shape[1], -1)), m["values"].shape[3]
    key_width = per_head.shape[1] - value_width
    to_key, to_value = per_head.split([key_width, value_width], 1)
    latent = torch.einsum("thn,hnc->thc", q[..., :key_width], to_key)
    return torch.cat([latent, q[..., key_width:]], -1) if has_tail else latent, to_value


def _mean_value(m: Match, tables: SharedRows, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """For each token, the mean [tokens, 1, width] of all the values of its batch entry."""
    batch, tokens, _ = columns.shape
    values = m.tensor(tables.parts[0]).reshape(batch, m["keys"].shape[1], -1)[..., : tables.value_width]
    return values.mean(1, keepdim=True).to(dtype).expand(batch, tokens, -1).reshape(batch * tokens, 1, -1)


def _over_picks(m: Match, masking: str) -> Tensor:
    gemm, runs = _expansion(m), mask_parts(m["bias" if masking == "bias" else "hidden"], m.nodes)
    if masking != "bias":
        runs = [run if run.outside else MaskPart(run.mask) for run in runs]
    outside = [run.outside for run in runs if run.outside is not None]
    require(outside, "the mask may leave more keys visible than those that were scattered into it")
    fill = max(outside) if masking == "bias" else m.scalars["fill"]
    _require_cheaper(m, gemm, sum((run.picks or run.mask).shape[2] for run in runs))
    return _attend(m, masking, _tables(m, gemm), runs, fill)


def _over_all_rows(m: Match, masking: str, accept: Accept) -> Tensor | None:
    try:
        gemm = _expansion(m)
        tables = _tables(m, gemm)
    except Declined:  # ordinary attention
        return None
    if tables.expansion is None or not known(tables.value_width < tables.expansion.shape[0]):
        return None
    _require_cheaper(m, gemm, m["keys"].shape[1])
    batch = m["q"].shape[0]
    masks = (m[name] for name in ("hidden", "bias") if name in m.operands)
    runs = [MaskPart(mask if same(mask.shape[0], batch) else mask.repeated(0, batch)) for mask in masks]
    return _attend(m, masking, tables, runs, m.scalars.get("fill", -math.inf), accept)


def _attend(
    m: Match, masking: str, tables: SharedRows, runs: list[MaskPart], fill: float, accept: Accept | None = None
) -> Tensor:
    """`fill` is what the mask makes of the scores outside its `runs`' columns."""
    scale, (columns, bias) = scale_of(m, fill), _visible(m, runs)

    # A row that sees nothing is zeros for the op, as it is beside a sink. Otherwise it is NaN under -inf, except for
    # SDPA, and the mean of all values under a finite fill.
    sinks = m.tensor("sinks") if "sinks" in m.operands else None
    zeros = (
        sinks is not None or masking in ("zeroed", "none") or any(run.inside == 0 and not run.padded for run in runs)
    )
    zeros = zeros or (fill == -math.inf and bool(m.nodes_named(SDPA)))
    if masking == "bias" and math.isfinite(fill) and not zeros:
        swamps = bias is None and fill <= max(-1e9, torch.finfo(m["bias"].dtype).min)
        require(swamps, f"the mask adds {fill:g} and not -inf, so a row that sees no pick would attend to other keys")
    q, empty = queries_of(m), (columns < 0).all(-1).flatten()[:, None, None]
    peak = None
    if bias is not None:
        bias = bias.masked_fill(columns < 0, -math.inf).flatten(0, 1)
        peak = bias.amax(-1)
        empty = peak[:, None, None] == -math.inf

    if tables.expansion:
        q, to_value = _absorbed(m, q, m.tensor(tables.expansion, q.dtype), has_tail=len(tables.parts) > 1)
    (rows, *tail), slots = _rows_and_slots(m, tables, columns)
    softmax = Softmax(m.holes[0], sinks) if m.holes else None
    rest = plain_pages(*tail) if tail else None
    selected = Selected(plain_pages(rows), slots, tables.value_width, rest, bias, softmax, peak)
    if accept:
        accept(q, selected, scale)
    out = sparse_mla(q, selected, scale)
    if not zeros and math.isfinite(fill):
        out = torch.where(empty, _mean_value(m, tables, columns, out.dtype), out)
    elif not zeros:
        out = out.masked_fill(empty, math.nan)
    return torch.einsum("thc,hvc->thv", out, to_value) if tables.expansion else out


def _template(form: str, split: bool, masking: str, masks: str = "b") -> Template:
    """`masks` is "1" where all the batch has one."""
    shapes = {"q": "b t h c", "keys": "b n h c", "values": "b n h v"}
    shapes |= {"q_tail": "b t h r", "tail": "b n h r"} if split else {}
    if masking != "none":
        shapes |= {"bias": f"{masks} t n"} if masking == "bias" else {"hidden": f"bool: {masks} t n"}
    shapes |= {"sinks": "h"} if form == "sinks" else {}
    formula, rewrite = formula_of(masking, split, form, dense=True), functools.partial(_over_picks, masking=masking)
    return Template(formula, shapes, rewrite, broadcast=("keys", "values", "tail"))


def _after_a_scatter(softmax: Node) -> list[Node]:
    return after(4)(softmax) if any(name_of(node) == "scatter" for node in before(9)(softmax)) else []


def _after_an_expansion(softmax: Node) -> list[Node]:
    """Roots only where a GEMM's result is read twice, as keys and as values are."""

    def reads(gemm: Node) -> int:
        sources = (source for reader in accessors(gemm) for source in reader.all_input_nodes)
        return sum(bool(storages(source) & storages(gemm)) for source in sources)

    gemms = (node for node in before(5)(softmax) if name_of(node) in CONTRACTIONS)
    return after(4)(softmax) if any(reads(gemm) > 1 for gemm in gemms) else []


_FORMS = itertools.product(("usual", "sinks", "score_mod"), (False, True), ("masked", "bias", "zeroed"))
MASKED_ATTENTION = Family(
    list(itertools.starmap(_template, _FORMS)), SPARSE_MLA.anchors, _after_a_scatter, diagnosed=True
)
_UNDER_ANY_MASK = [
    (masking, _template("usual", split, masking, masks))
    for split in (False, True)
    for masking, masks in (("masked", "b"), ("masked", "1"), ("bias", "b"), ("bias", "1"), ("none", "1"))
]


def expanded_attention(accept: Accept) -> Family:
    """Attention over keys and values that are expanded from a latent cache, under any mask or none."""
    templates = [
        template.with_rewrite(functools.partial(_over_all_rows, masking=masking, accept=accept))
        for masking, template in _UNDER_ANY_MASK
    ]
    return Family(templates, SPARSE_MLA.anchors, _after_an_expansion, near=TURNED_DOWN)
