"""Routing and the experts of a mixture-of-experts layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.arrangements import traits_of
from ..formats.fp8 import Activations, rows_of, values_of
from ..formats.weights import Weight
from .formula import SIGMOID, SWIGLU, Formula
from .op import chunks, op
from .samples import Maker, gate_and_up
from .storage import dequantize


class Routing(NamedTuple):
    """Keep the `kept_groups` groups whose best `ranked_by` scores have the largest sum, then the `k` best experts.

    `scoring` turns a token's logits into scores. Without it they are sigmoids, and there is a bias. `weighting`
    turns the row of the chosen experts' scores into their weights, before any normalisation.
    """

    k: int
    groups: int
    kept_groups: int
    scale: float
    normalize: bool
    eps: float
    scoring: Formula | None = None
    weighting: Formula | None = None
    ranked_by: int = 2


def _route_shapes(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    shape = logits.shape[-2], routing.k
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)


def _route_fault(got: Sequence[Tensor], args: Sequence[Any], rounding: str | None) -> str | None:
    """Two experts' scores may be a last bit apart, so the reference leans that much towards the kernel's picks."""
    (weights, experts), (logits, bias, routing) = got, args
    if weights.shape != experts.shape or experts.shape != (logits.shape[-2], routing.k):
        return f"the picks are {list(experts.shape)}, not {[logits.shape[-2], routing.k]}"
    if ((experts < 0) | (experts >= logits.shape[-1])).any():
        return "a pick is out of range"
    blank = logits.new_zeros(logits.shape[-2:])
    picked = blank.scatter(1, experts, 1).unflatten(1, (routing.groups, -1))
    slack = 1e-2 if routing.scoring and routing.scoring.rounds else 1e-5
    lean = (picked + picked.amax(-1, keepdim=True)).flatten(1) * slack  # towards their groups too
    want = route.reference(logits, lean if bias is None else bias + lean, routing)
    mine, theirs = blank.scatter(1, experts, weights), blank.scatter(1, want[1], want[0])
    wrong = ~torch.isclose(mine, theirs, rtol=min(10 * slack, 0.02), atol=0, equal_nan=True).all(1)
    return f"{int(wrong.sum())} tokens are routed otherwise" if wrong.any() else None


@op(shapes=_route_shapes, compare=_route_fault)
def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Weights and experts [tokens, k], best first, from float32 logits [tokens, experts]."""
    scores = (routing.scoring or SIGMOID).apply(logits)[0]
    choice = scores if bias is None else scores + bias
    if routing.kept_groups < routing.groups:
        grouped = choice.unflatten(1, (routing.groups, -1))
        ranks = grouped.topk(routing.ranked_by).values.sum(-1)
        kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(1, ranks.topk(routing.kept_groups).indices, True)
        choice = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    experts = choice.topk(routing.k).indices
    weights = scores.gather(1, experts)
    weights = routing.weighting.apply(weights)[0] if routing.weighting else weights
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.eps)
    return weights * routing.scale, experts


@route.sample("routing")
def _route_sample(make: Maker) -> tuple[Any, ...]:
    s = make.sizes
    logits, bias = (make.normal(*shape, s.n_routed_experts, dtype=torch.float32) for shape in ((make.tokens,), ()))
    return logits, bias / 10, Routing(s.num_experts_per_tok, s.n_group, s.topk_group, 2.5, True, 1e-20)


class ExpertTable(NamedTuple):
    """Each token's experts are row `keys[token]` of `table` [rows, k], as when a token's id decides them."""

    table: Tensor
    keys: Tensor


def _table_shapes(logits: Tensor, lookup: ExpertTable, routing: Routing) -> tuple[Tensor, Tensor]:
    return _route_shapes(logits, None, routing)


def _valid_table(logits: Any, lookup: ExpertTable, routing: Routing) -> tuple[Any, ...]:
    return logits, ExpertTable(lookup.table % logits.shape[-1], lookup.keys % len(lookup.table)), routing


@op(shapes=_table_shapes, valid=_valid_table)
def route_by_table(logits: Tensor, lookup: ExpertTable, routing: Routing) -> tuple[Tensor, Tensor]:
    """As `route`, but a table gives the experts, and the scores only weigh them."""
    experts = lookup.table[lookup.keys].long()
    weights = (routing.scoring or SIGMOID).apply(logits)[0].gather(1, experts)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.eps)
    return weights * routing.scale, experts


@route_by_table.sample("routing by table")
def _table_sample(make: Maker) -> tuple[Any, ...]:
    logits, _, routing = _route_sample(make)
    table = torch.randint(logits.shape[1], (50, routing.k), device=make.device)
    return logits, ExpertTable(table, torch.randint(50, (make.tokens,), device=make.device)), routing


class Biases(NamedTuple):
    """What is added to the result of each of the routed experts' products, [experts, rows]."""

    gate: Tensor
    up: Tensor
    down: Tensor


class Mlp(NamedTuple):
    """down(activation(gate(x), up(x))). Routed experts have a leading axis."""

    gate: Weight
    up: Weight
    down: Weight

    def expert(self, index: int) -> "Mlp":
        return Mlp(*(weight.expert(index) for weight in self))

    def decode(self, dtype: torch.dtype) -> list[Tensor]:
        gate, up, down = self[:3]
        if "interleaved" not in traits_of(gate.format):
            return [weight.decode(dtype) for weight in (gate, up, down)]
        pairs: Any = zip(gate[1:3], up[1:3])
        scales = (None if pair[0] is None else torch.stack(pair, gate.data.ndim - 2) for pair in pairs)
        both = dequantize(torch.cat([gate.data, up.data], -2), *scales, gate.format, dtype)
        return [*both.chunk(2, -2), down.decode(dtype)]

    def apply(self, x: Tensor, quantize_hidden: bool, activation: Formula, biases: Sequence[Tensor] = ()) -> Tensor:
        matrices = self.decode(x.dtype)

        def product(rows: Tensor, i: int) -> Tensor:
            out = rows @ matrices[i].T
            return out + biases[i] if biases else out

        hidden = activation.apply(product(x, 0), product(x, 1))[0].to(x.dtype)
        return product(Activations.encode(hidden).decode() if quantize_hidden else hidden, 2)


def live_picks(experts: Tensor, weights: Tensor, count: int) -> Tensor:
    """Int32 experts, with `count` for a pick of weight 0. Vendors' kernels cannot take an expert twice for a token."""
    return experts.remainder(count).masked_fill(weights == 0, count).int().contiguous()


def _moe_shapes(x: Tensor | Activations, experts: Tensor, weights: Tensor, routed: Mlp, *_: object) -> Tensor:
    return rows_of(x).new_empty((experts.shape[0], routed.down.rows), dtype=x.dtype)


def _by_expert(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Tensor:
    values, lossy, count = values_of(x), isinstance(x, Activations), routed.gate.data.shape[0]

    def expert(e: int, rows: Tensor) -> Tensor:
        return routed.expert(e).apply(rows, lossy, activation, [bias[e] for bias in biases or ()])

    out = values.new_zeros((len(values), routed.down.rows), dtype=torch.promote_types(x.dtype, torch.float32))
    experts = torch.where(experts < 0, experts + count, experts)
    if values.is_cuda and torch.cuda.is_current_stream_capturing():  # no reading the routing back: run every expert
        for e in range(count):
            chosen = experts == e
            share = expert(e, values) * (weights * chosen).sum(1, keepdim=True)
            out += share.masked_fill(~chosen.any(1, keepdim=True), 0)
    else:
        for e in experts.unique().tolist():
            tokens, picks = ((experts == e) & (weights != 0)).nonzero(as_tuple=True)
            for rows in chunks(len(tokens), routed.gate.rows + routed.gate.columns):
                result = expert(e, values[tokens[rows]]).to(out.dtype)
                out.index_add_(0, tokens[rows], result * weights[tokens[rows], picks[rows], None].to(out.dtype))
    if shared:
        out += shared.apply(values, lossy, activation)
    return out.to(x.dtype)


def _distinct_picks(x: Any, experts: Tensor, weights: Tensor, routed: Mlp, *rest: Any) -> tuple[Any, ...]:
    """Each token's experts are distinct, as a top-k gives them, and a few have weight 0."""
    ids = (experts[:, :1] + torch.arange(experts.shape[1], device=experts.device)) % len(routed.gate.data)
    weights = weights.abs()
    weights[1::3, 1:2] = 0
    return x, ids.to(experts.dtype), weights, routed, *rest


@op(shapes=_moe_shapes, reference=_by_expert, coarse=lambda x, *_: isinstance(x, Activations), valid=_distinct_picks)
def moe(
    x: Tensor | Activations,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula = SWIGLU,
    biases: Biases | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, plus the shared one. FP8 input makes the hidden rows FP8 too.

    Kernels skip a pick of weight 0.
    """
    values, lossy = values_of(x), isinstance(x, Activations)
    gate, up, down = (matrix[experts] for matrix in routed.decode(values.dtype))
    added: list[Tensor | int] = [bias[experts] for bias in biases] if biases else [0, 0, 0]
    inner = (torch.einsum("td,tkid->tki", values, weight) + bias for weight, bias in zip((gate, up), added))
    hidden = activation.apply(*inner)[0].to(values.dtype)
    if lossy:
        hidden = Activations.encode(hidden.flatten(0, 1)).decode().view_as(hidden)
    out = ((torch.einsum("tki,tkdi->tkd", hidden, down) + added[2]) * weights[..., None]).sum(1)
    return (out + shared.apply(values, lossy, activation) if shared else out).to(x.dtype)


@moe.sample("experts")
def _moe_sample(make: Maker) -> tuple[Any, ...]:
    s = make.sizes
    count, inner, width = s.n_routed_experts, s.moe_intermediate_size, s.hidden_size
    gate, up = gate_and_up(make.weight(count, 2, inner, width), "up_first" in traits_of(make.format))
    shared = Mlp(make.weight(inner, width), make.weight(inner, width), make.weight(width, inner))
    weights, ids = torch.rand(make.tokens, count, device=make.device).topk(s.num_experts_per_tok)
    weights[2::3, 0] = 0
    return make.normal(make.tokens, width), ids, weights, Mlp(gate, up, make.weight(count, width, inner)), shared


moe.sample("routed experts")(lambda make: (*_moe_sample(make)[:-1], None))
