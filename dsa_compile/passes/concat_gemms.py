"""Merge GEMMs that share an input.

a = x @ A.T; b = x @ B.T    ->    a, b = (x @ pack(A, B).T).split(...)
"""

import gc
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..formats import packs
from ..formats.sharing import has_alias
from ..formats.weights import PLAIN, Weight, describe
from ..graph.aliases import is_view
from ..graph.nodes import arguments, is_aten, is_item, leaves, module_path, name_of, require, same, value, values
from ..graph.rewriter import restrided
from ..ops.linear import quantized_linear
from ..ops.op import Op
from ..patterns.engine.axes import CASTS, VIEWS
from ..patterns.engine.operand import Operand
from ..patterns.linear.weights import gemm_at
from .context import PassContext


class Member(NamedTuple):
    """One GEMM of a group. `inner` are the nodes that spell it, and `objection` says why it cannot be merged."""

    node: Node
    x: Operand
    weight: Any  # a Weight of nodes
    bias: Node | None
    inner: set[Node]
    objection: str | None = None

    @property
    def rows(self) -> int:
        return values(self.weight).rows

    @property
    def kind(self) -> tuple[str, torch.dtype, torch.dtype]:
        return self.weight.format, value(self.weight.data).dtype, value(self.node).dtype

    @property
    def name(self) -> str:
        return module_path(self.node).rpartition(".")[2] or self.node.name


def _member(node: Node) -> Member | None:
    if node.target is quantized_linear:
        given = arguments(node)
        return Member(node, Operand.of(given["x"]), given["weight"], given["bias"], {node})
    gemm = gemm_at(node)
    if gemm is None or gemm.weight.format != PLAIN or gemm.weight.data is gemm.match["x"].node:
        return None
    match, objection = gemm.match, None
    bias = match.operands.get("bias")
    if not match["weight"].is_whole or not same(match["weight"].shape, value(gemm.weight.data).shape):
        objection = "the weight is not stored as whole [out, in] rows"
    elif bias and not (bias.is_whole and value(bias.node).ndim == 1):
        objection = "the bias is not one vector"
    elif not match.in_order:
        objection = "the result is transposed"
    return Member(node, match["x"], gemm.weight, bias and bias.node, match.nodes, objection)


def _objection(context: PassContext, member: Member) -> str | None:
    tensors = [t for t in (member.weight.data, member.weight.scale) if t is not None]
    if member.objection or not all(t.meta.get("static") for t in tensors):
        return member.objection or "the weight is no parameter or buffer"
    if any(context.rewriter.aliases.writers(t) for t in (*tensors, *filter(None, [member.bias]))):
        return "the graph writes to the weight"
    if not all(isinstance(size, int) for t in tensors for size in value(t).shape):
        return "the weight's shape is dynamic"
    return "each weight has a scale of its own for the whole tensor" if member.weight.tensor_scale else None


def _ordered(context: PassContext, members: list[Member]) -> list[Member]:
    """Later GEMMs first, so that a graph without the optional ones (the indexer's) finds the rest side by side.

    A weight that ends inside a block of scales can only go last.
    """
    examples = [context.examples.get(m.weight.data) for m in members]
    if all(isinstance(t, Tensor) and packs.pack_of(t) for t in examples):
        members = sorted(members, key=lambda m: -context.examples[m.weight.data].data_ptr())
    format = members[0].weight.format
    block = 1 if format == PLAIN else describe(format).block_rows
    ragged = [m for m in members if m.rows % block]
    for member in ragged[1:]:
        context.declined(member.node, f"{member.rows} rows end inside a block of scales, as {ragged[0].name}'s do")
    return [m for m in reversed(members) if not m.rows % block] + ragged[:1]


def _sees_strides(context: PassContext, node: Node) -> bool:
    """Whether anything downstream could tell a slice of a wider result from a contiguous tensor."""
    for user in node.users:
        if is_view(user):
            follows = is_item(user) or name_of(user) in VIEWS | CASTS
            if not follows or user.target is torch.ops.aten.view.dtype or _sees_strides(context, user):
                return True
        elif not isinstance(user.target, Op):
            understood = is_aten(user) and user.target.namespace in ("aten", "dsa")
            if not understood or "stride" in name_of(user):
                return True
    return bool(context.rewriter.aliases.writers(node))


def _real(context: PassContext, parts: Iterable[Node | None]) -> list[Tensor]:
    """The first call's tensors for those of these nodes that have one with memory behind it."""
    examples = leaves([context.examples.get(part) for part in parts], Tensor)
    return [t for t in examples if t.untyped_storage().device.type != "meta"]


def _joined(context: PassContext, parts: Sequence[Node], must_pack: bool) -> Any:
    """An input that holds the parts' rows. Small parts that cannot be packed are listed, to be joined in the graph."""
    fakes, examples = values(parts), _real(context, parts)
    reason = packs.obstacle(examples) if len(examples) == len(parts) else None
    if context.chooser.base != "cpu" and any(t.nbytes % packs.ALIGNMENT for t in fakes[:-1]):
        reason = f"a weight would not start on a {packs.ALIGNMENT}-byte boundary"
    distinct_and_static = len(set(parts)) == len(parts) and all(part.meta.get("static") for part in parts)
    if len({t.dtype for t in fakes}) > 1 or not distinct_and_static:
        reason = "the weights differ in dtype, or one is used twice"
    known_packs = {derived.sources: derived for derived in context.derived if derived.resolve is packs.packed}
    if tuple(parts) in known_packs:
        return known_packs[tuple(parts)].inputs[0]
    if any(part in sources for sources in known_packs for part in parts):
        reason = "a weight is already packed with the GEMMs of another input"
    if reason:
        require(not must_pack, reason)
        return list(parts)
    like = torch.empty(sum(len(t) for t in fakes), *fakes[0].shape[1:], dtype=fakes[0].dtype, device="meta")
    return context.derive(packs.packed, parts, like, device=fakes[0].device)[0]


def _merge(context: PassContext, members: list[Member]) -> None:
    rewriter, first = context.rewriter, min(m.node for m in members)
    format, _, dtype = members[0].kind
    biases = [m.bias for m in members]
    require(all(b is None or b < first for b in biases), "a bias is computed after the first GEMM")
    data = _joined(context, [m.weight.data for m in members], must_pack=True)
    scale = None if format == PLAIN else _joined(context, [m.weight.scale for m in members], must_pack=False)
    bias: Any = biases if any(biases) else None
    if all(biases):
        bias = _joined(context, biases, must_pack=False)

    def build(data: Tensor, scale: Any, bias: Any) -> list[Tensor]:
        x = members[0].x.build(rewriter.tensors).to(dtype)
        if isinstance(bias, list):
            bias = torch.cat([x.new_zeros(m.rows) if b is None else b.to(dtype) for m, b in zip(members, bias)])
        bias = None if bias is None else bias.to(dtype)
        if format == PLAIN:
            out = F.linear(x, data.to(dtype), bias)
        else:
            scale = torch.cat(scale) if isinstance(scale, list) else scale
            out = quantized_linear(x, Weight(data, scale, None, format), bias)
        results = []
        for member, piece in zip(members, out.split([m.rows for m in members], -1)):
            like = value(member.node)
            piece = piece if same(piece.shape, like.shape) else piece.reshape(like.shape)
            exposed = not like.is_contiguous() or _sees_strides(context, member.node)
            results.append(restrided(piece.clone(memory_format=torch.contiguous_format), like) if exposed else piece)
        return results

    for member, new in zip(members, rewriter.emit(first, build, data, scale, bias)):
        rewriter.replace(member.node, new)
    rows = " + ".join(f"{m.name} ({m.rows})" for m in members)
    context.applied([m.node for m in members], f"one GEMM for {rows}")


def _same_values(context: PassContext, a: Member, b: Member) -> bool:
    """Whether nothing writes to the shared input, or to a copy of it, from one GEMM to the other."""
    watched = {n for m in (a, b) for node in m.inner if node is not m.node for n in (node, *node.all_input_nodes)}
    start = min((*(n for n in a.inner | b.inner if not is_view(n)), a.node))
    writers = (w for node in (a.x.node, *watched) for w in context.rewriter.aliases.writers(node))
    return not any(start < writer < b.node for writer in writers)


def _sharing_an_input(context: PassContext) -> list[list[Member]]:
    by_source: dict[Node, list[list[Member]]] = {}
    for member in filter(None, map(_member, context.rewriter.graph.nodes)):
        groups = by_source.setdefault(member.x.node, [])
        if group := next((group for group in groups if group[0].x.equals(member.x)), None):
            group.append(member)
        else:
            groups.append([member])
    return sorted((g for groups in by_source.values() for g in groups if len(g) > 1), key=lambda g: g[0].node)


def _mergeable(context: PassContext, members: list[Member]) -> list[list[Member]]:
    """Split GEMMs on one input into groups that can merge, and say why any is left alone."""
    groups: list[list[Member]] = []
    for member in members:
        alike = [group for group in groups if group[0].kind == member.kind]
        if reason := _objection(context, member):
            context.declined(member.node, reason)
        elif alike and _same_values(context, alike[-1][0], member):
            alike[-1].append(member)
        else:
            groups.append([member])
    for lone, *rest in groups:
        if not rest and len(groups) > 1:
            format, stored, result = (str(part).removeprefix("torch.") for part in lone.kind)
            weight = stored if format == PLAIN else format
            reason = f"no other GEMM on this input has a {weight} weight and a {result} result"
            has_twin = sum(group[0].kind == lone.kind for group in groups) > 1
            context.declined(lone.node, "the shared input is written in between" if has_twin else reason)
    return [_ordered(context, group) for group in groups if len(group) > 1]


def concat_gemms(context: PassContext) -> None:
    sharing = _sharing_an_input(context)
    if any(map(has_alias, _real(context, (m.weight.data for members in sharing for m in members)))):
        gc.collect()  # an alias that is only waiting to be freed must not stop a merge
    # Last first: a GEMM's result may be the input of a later group, and merging replaces it.
    for members in reversed(sharing):
        for group in _mergeable(context, members):
            if len(group) > 1:
                with context.attempt([m.node for m in group]):
                    _merge(context, group)
    context.record.sites.reverse()
