"""Attention over gathered rows whose leading columns are also the values."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import CacheLayout, Pages, parse_layout
from ...graph.nodes import Declined, arguments, name_of, require, same, value
from ...ops.attention import Selected, Softmax, sparse_mla
from ..engine.apply import Family, after, before
from ..engine.axes import holds
from ..engine.matcher import first_match
from ..engine.operand import Operand
from ..engine.pattern import LOOKUPS, Match, Template, hole

SDPA = "scaled_dot_product_attention"
HIDING_FILL = -9984.0  # the highest that counts as a mask: -1e4, as bfloat16 holds it
NOT_BY_SIGN = "the mask is not `slots < 0`, so padding may be attended to"
_IS_NEGATIVE = Template(lambda slots: slots < 0, {"slots": "int: n"})
_NOT_NEGATIVE = Template(lambda slots: slots >= 0, {"slots": "int: n"})


def formula_of(masking: str, split: bool, form: str, dense: bool = False) -> Callable[..., Tensor]:
    """One spelling of attention.

    `masking` is "none", an additive "bias", "masked" scores, or "zeroed", which also zeroes the masked shares. `split`
    scores are the sum of two products. `form` is "usual", "score_mod" for pointwise code of the scores, or "sinks".
    `dense` attention has no `rows`, and each head may have keys of its own.
    """

    def formula(  # type: ignore[no-untyped-def]
        q, keys, values, scale: float, tail_scale: float, inner: float, outer: float, fill: float,
        rows=None, q_tail=None, tail=None, hidden=None, bias=None, sinks=None,
    ) -> Tensor:  # fmt: skip
        def picked(table: Tensor) -> Tensor:
            return table if dense else table[torch.arange(len(table))[:, None, None], rows]

        row = "bkh" if dense else "btk"
        scores = torch.einsum(f"bthc,{row}c->bthk", q, picked(keys)) * scale
        if split:
            scores = (scores + torch.einsum(f"bthr,{row}r->bthk", q_tail, picked(tail)) * tail_scale) * inner
        if form != "usual":
            scores, outer = hole(scores), 1.0
        if masking == "bias":
            scores = (scores + bias[:, :, None]) * outer
        elif masking != "none":
            scores = scores.masked_fill(hidden[:, :, None], fill) * outer
        if form == "sinks":
            shares = torch.cat([scores, sinks[:, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
        else:
            shares = scores.softmax(-1)
        if masking == "zeroed":
            shares = shares.masked_fill(hidden[:, :, None], 0)
        return torch.einsum(f"bthk,{row}v->bthv", shares, picked(values))

    return formula


def plain_pages(rows: Tensor) -> Pages:
    """A table [rows, width] as a cache with one row a page."""
    return Pages(rows[:, None], CacheLayout("plain", rows.shape[1], 1))


def pages_read_by(m: Match, read: Node) -> Pages:
    require_read_as_stored(m, read)
    given = arguments(read)
    return Pages(m.tensor_of(given["data"]), parse_layout(given["layout"]))


def _pages(m: Match, table: Operand) -> Pages:
    if table.through == "rows":
        require(table.is_whole, "only some columns of the cache are used as keys")
        return pages_read_by(m, table.node)
    return plain_pages(m.tensor(table.merged(0, 1)))


def tested_slots(m: Match, hidden: Operand) -> Operand:
    """The slots whose sign makes a mask. A paged read gives zeros for slot -1, which must take no part in a softmax."""
    pattern = _NOT_NEGATIVE if hidden.through == "not" else _IS_NEGATIVE
    test = first_match(pattern, hidden.node) if hidden.node.op == "call_function" else None
    if not (test and test.in_order and hidden.is_whole and test["slots"].is_whole):
        raise Declined(NOT_BY_SIGN)
    m.nodes |= test.nodes
    return test["slots"]


def require_read_as_stored(m: Match, read: Node) -> None:
    """An op reads a cache's rows in float32, so the source must not round them but to the dtype of its result."""
    given, dtype = arguments(read), value(read).dtype
    is_exact = parse_layout(given["layout"]).kind != "plain" or holds(dtype, value(given["data"]).dtype)
    require(is_exact or dtype == m.dtype, f"the cache's rows are rounded to {dtype} as they are read")


def scale_of(m: Match, fill: float) -> float:
    """The scores' scale, given what the mask makes of a hidden one."""
    scale, outer = m.scalars["scale"], m.scalars.get("outer", 1.0)
    masked = fill * outer
    require(outer > 0 and masked <= HIDING_FILL, f"masked scores become {masked:g}, which does not hide them")
    require(math.isclose(m.scalars.get("tail_scale", scale), scale), "the two scores are scaled apart")
    return scale * m.scalars.get("inner", 1.0) * outer


def leads(values: Operand, keys: Operand) -> bool:
    """Whether the values are the leading columns of the keys."""
    width, (*rows, columns) = values.shape[-1], keys.dims
    fits = len(columns) == 1 and width <= keys.shape[-1]
    return bool(fits) and replace(keys, dims=(*rows, ((columns[0][0], width),))).equals(values)


def queries_of(m: Match) -> Tensor:
    """[tokens, heads, width]. The op computes in float32 whatever it is given, so they need only keep their values."""
    names = [name for name in ("q", "q_tail") if name in m.operands]
    dtype = m.dtype if all(holds(m.dtype, m[name].dtype) for name in names) else m.working_dtype(*names)
    parts = [m.tensor(m[name].merged(0, 1), dtype) for name in names]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def _slots(m: Match, keys: Operand) -> Tensor:
    """The picks [tokens, k], as rows of a table in which all batch entries follow each other."""
    slots, (batches, length) = m.tensor("rows"), keys.shape[:2]
    if keys.through == "rows":
        require("hidden" in m.operands and m["rows"].is_whole, NOT_BY_SIGN)
        require(tested_slots(m, m["hidden"]).node is m["rows"].node, NOT_BY_SIGN)
    else:
        slots = torch.where(slots < 0, slots + length, slots)
        if not same(batches, 1):
            slots = slots + torch.arange(batches, device=slots.device)[:, None, None] * length
    return slots if slots.ndim == 2 else slots.flatten(0, 1)


def _rewrite(m: Match, masking: str) -> Tensor:
    keys, tail, width = m["keys"], m.operands.get("tail"), m["values"].shape[2]
    outer, fill = m.scalars.get("outer", 1.0), m.scalars.get("fill", -math.inf)
    scale = scale_of(m, fill)
    require(leads(m["values"], keys), "the values are not the leading columns of the keys")
    q = queries_of(m)
    if tail and (whole := keys.beside(tail)):
        keys, tail = whole, None
    paged = keys.through == "rows"
    require(not tail or (tail.through == "rows") == paged, "half of each key is paged")

    slots = _slots(m, keys)
    bias = m.tensor(m["bias"].merged(0, 1), torch.float32) * outer if masking == "bias" else None
    # A row with nothing to attend to is zeros for the op and for SDPA, NaN for softmax, and a mean for a finite fill.
    sinks = m.tensor("sinks") if "sinks" in m.operands else None
    zeros = masking in ("none", "zeroed") or sinks is not None or bool(m.nodes_named(SDPA))
    peak = None if bias is None else bias.amax(-1)
    empty = None if peak is None else peak[:, None] == -math.inf
    if "hidden" in m.operands and not (paged and zeros):
        hidden = m.tensor(m["hidden"].merged(0, 1))
        empty = hidden.all(-1, keepdim=True)
        if not zeros and math.isfinite(fill):  # zero queries against all the picks give that mean
            q, hidden, zeros = q.masked_fill(empty[..., None], 0), hidden & ~empty, True
        slots = slots.masked_fill(hidden, -1)
    softmax = Softmax(m.holes[0], sinks) if m.holes else None
    rest = _pages(m, tail) if tail else None
    selected = Selected(_pages(m, keys), slots.int(), width, rest, bias, softmax, peak)
    out = sparse_mla(q, selected, scale)
    return out if zeros or empty is None else out.masked_fill(empty[..., None], math.nan)


def _pattern(form: str, split: bool, masking: str) -> Template:
    shapes = {"q": "b t h c", "keys": "b n c", "values": "b n v", "rows": "int: b t k"}
    shapes |= {"q_tail": "b t h r", "tail": "b n r"} if split else {}
    if masking != "none":
        shapes |= {"bias": "b t k"} if masking == "bias" else {"hidden": "bool: b t k"}
    shapes |= {"sinks": "h"} if form == "sinks" else {}
    return Template(formula_of(masking, split, form), shapes, lambda m: _rewrite(m, masking), ("hidden", "bias"))


def _roots(softmax: Node) -> list[Node]:
    """There are many patterns, and none fits where no rows are looked up."""
    roots = after(4)(softmax)
    looks_up = any(name_of(node) in (*LOOKUPS, "dsa::read_rows") for root in roots for node in before(3)(root))
    return roots if looks_up else []


_FORMS = itertools.product(("usual", "score_mod", "sinks"), (False, True), ("zeroed", "masked", "bias", "none"))
SPARSE_MLA = Family(
    list(itertools.starmap(_pattern, _FORMS)),
    anchors={"softmax", "_softmax", "exp", SDPA},
    roots=_roots,
    diagnosed=True,
)
