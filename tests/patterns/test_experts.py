import pytest
import torch
import torch.nn.functional as F

from tests.helpers import compare


def stacked(x, ids, weights, gate_up, down, act=F.silu):
    gate, up = torch.einsum("td,tkid->tki", x, gate_up[ids]).chunk(2, -1)
    return (torch.einsum("tki,tkdi->tkd", act(gate) * up, down[ids]) * weights[..., None]).sum(1)


def by_bmm(x, ids, weights, gate_up, down):
    flat, rows = ids.flatten(), x[:, None].expand(-1, ids.shape[1], -1).reshape(-1, x.shape[1], 1)
    gate, up = torch.bmm(gate_up[flat], rows).split(6, 1)
    return (weights[:, None] @ torch.bmm(down[flat], gate * gate.sigmoid() * up).view(*ids.shape, -1))[:, 0]


def apart(x, ids, weights, gate_up, down):
    gate, up = ((w[ids] @ x[:, None, :, None])[..., 0] for w in (gate_up[:, 6:], gate_up[:, :6]))
    return torch.einsum("tki,tkdi->td", weights[..., None] * up * F.silu(gate), down[ids]) * 2.5


def arguments(tokens=5):
    return (
        torch.randn(tokens, 8),
        torch.randint(-2, 7, (tokens, 3)),
        torch.rand(tokens, 3),
        torch.randn(7, 12, 8),
        torch.randn(7, 8, 6),
    )


@pytest.mark.parametrize("experts", [stacked, by_bmm, apart])
@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_match(experts, tokens):
    rewriting = compare(experts, *arguments(tokens))
    assert rewriting.applied("moe") == 1, rewriting.reasons("moe")
    assert not any("index" in str(node.target) for node in rewriting.graphs[0].nodes)


@pytest.mark.parametrize(("act", "count"), [(F.gelu, 1), (lambda g: F.silu(g).flip(0), 0)])
def test_another_activation_must_be_pointwise(act, count):
    assert compare(lambda *args: stacked(*args, act=act), *arguments()).applied("moe") == count


@pytest.mark.parametrize("same_input", [True, False])
def test_the_shared_expert_folds_only_on_the_same_input(same_input):
    def run(x, ids, weights, gate_up, down, gate, up, out):
        y = x if same_input else x + 1
        return (F.silu(y @ gate.T) * (y @ up.T)) @ out.T + stacked(x, ids, weights, gate_up, down)

    rewriting = compare(run, *arguments(), torch.randn(6, 8), torch.randn(6, 8), torch.randn(8, 6))
    assert rewriting.applied("shared_expert") == same_input
    assert same_input or "another input" in rewriting.reasons("shared_expert")


def as_transformers(logits, bias, group_score=lambda g: g.topk(2, dim=-1)[0].sum(dim=-1), fill=-torch.inf):
    scores = logits.sigmoid()
    choice = scores + bias
    ranks = group_score(choice.view(-1, 8, 32))
    mask = torch.zeros_like(ranks)
    mask.scatter_(1, torch.topk(ranks, k=4, dim=-1, sorted=False)[1], 1)
    choice = choice.masked_fill(~mask.unsqueeze(-1).expand(-1, 8, 32).reshape(-1, 256).bool(), fill)
    ids = torch.topk(choice, k=8, dim=-1)[1]
    weights = scores.gather(1, ids)
    weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
    return weights * 2.5, ids


def in_place(logits, bias):
    """Every step that can work in place does, and the mask is of the groups that are dropped."""
    affinities = logits.sigmoid()
    grouped = (affinities + bias).view(len(logits), 8, -1)
    kept = grouped.topk(2)[0].sum(-1).topk(4)[1]
    dropped = grouped.new_ones(len(logits), 8, dtype=torch.bool).scatter_(1, kept, False)
    ids = grouped.masked_fill_(dropped[..., None], -torch.inf).flatten(1).topk(8)[1]
    shares = affinities.gather(1, ids)
    shares /= shares.sum(-1, keepdim=True)
    shares *= 2.5
    return shares, ids


def by_best_of_group(score, fill):
    def router(logits, bias):
        grouped = score(logits).view(-1, 8, 32)
        kept = torch.zeros(len(logits), 8, dtype=torch.bool).scatter(1, grouped.amax(-1).topk(3).indices, True)
        return tuple(grouped.masked_fill(~kept[..., None], fill).flatten(1).topk(6))

    return router


def top_logits(weigh):
    def router(logits, bias):
        best, ids = (logits * 100 + bias).topk(4)  # a softmax over all would leave ties at 0
        return weigh(best), ids

    return router


def ungrouped(logits, bias):
    ids = (bias + torch.sigmoid(logits)).topk(8).indices
    return torch.sigmoid(logits).take_along_dim(ids, -1), ids


def biased_weights(logits, bias):
    choice = logits.sigmoid() + bias
    ids = choice.topk(8).indices
    return choice.gather(1, ids), ids


@pytest.mark.parametrize(
    ("router", "count"),
    [
        (as_transformers, 1),
        (ungrouped, 1),
        (in_place, 1),
        (top_logits(lambda best: best.softmax(-1) * 2), 1),
        (top_logits(torch.sigmoid), 1),
        (top_logits(lambda best: best.softmax(0)), 0),
        (biased_weights, 0),
        (lambda *a: as_transformers(*a, lambda g: g.amax(-1)), 1),
        (lambda *a: as_transformers(*a, lambda g: g.max(2, keepdim=True).values[..., 0]), 1),
        (lambda *a: as_transformers(*a, lambda g: g.topk(3).values.sum(-1)), 1),
        (lambda *a: as_transformers(*a, lambda g: g.amin(-1)), 0),
        (lambda *a: as_transformers(*a, lambda g: g.max(-1).indices + g.amax(-1)), 0),
        (lambda *a: as_transformers(*a, lambda g: g.view(-1, 32, 8).amax(1)), 0),
        (lambda logits, bias: as_transformers(logits, bias - 7.9, fill=0.0), 0),
        (by_best_of_group(lambda x: x.softmax(-1), 0.0), 1),
        (by_best_of_group(lambda x: F.softplus(x).sqrt(), -1.0), 1),
        (by_best_of_group(lambda x: x.sigmoid() - 0.5, -torch.inf), 1),
        (by_best_of_group(lambda x: x.sigmoid() - 0.5, 0.0), 0),
        (by_best_of_group(lambda x: x.softmax(-1), 1e-6), 0),
    ],
)
def test_routing_picks_eagers_experts_among_close_biases(router, count):
    rewriting = compare(router, torch.randn(9, 256), 6.8 + 0.3 * torch.rand(256))
    assert rewriting.applied("routing") == count, rewriting.reasons("routing")


def test_an_in_place_op_on_a_view_still_reaches_its_base():
    def run(x):
        base, (best, ids) = x.sigmoid(), x.softmax(-1).topk(2)
        base.view(-1).mul_(2)
        first = best[:, 0]
        best /= best.sum(-1, keepdim=True)
        return base + 1, first * 3, best, ids

    compare(lambda x, weight: (run(x), F.rms_norm(x, (16,), weight)), torch.randn(3, 16), torch.randn(16))


def three_gemms(x, ids, shares, gate, up, down, base, scale="after", back="scatter_add", slip=None):
    """Sorted experts as training code has them. `slip` names one thing that is subtly different."""
    k, flat = ids.shape[1], ids.flatten()
    order = flat.argsort(stable=True, descending=slip == "descending")
    ends = torch.histc(flat.float(), len(gate), 0, len(gate)).cumsum(0, dtype=torch.int32)
    tokens = (order // k)[:, None].expand(-1, x.shape[1])
    factors = shares.flatten()[order.flip(0) if slip == "weights" else order][:, None]
    rows = x.gather(0, tokens)
    rows = (rows.float() * factors).to(x.dtype) if scale == "before" else rows
    hidden = F.silu(torch._grouped_mm(rows, gate.mT, ends))
    hidden = hidden * torch._grouped_mm(rows * 2 if slip == "rows" else rows, up.mT, ends)
    results = torch._grouped_mm(hidden, down.mT, ends)
    if back == "assignment":
        unsorted = torch.zeros_like(results)
        unsorted[order] = results
        return torch.bmm(shares[:, None], unsorted.view(len(x), k, -1).float()).to(x.dtype)[:, 0]
    results = (results.float() * factors).to(x.dtype) if scale == "after" else results
    if back == "index_add":
        return torch.zeros_like(x).index_add_(0, order // k, results)
    return base.scatter_add(0, (order % len(x))[:, None].expand_as(tokens) if slip == "tokens" else tokens, results)


@pytest.mark.parametrize(
    ("how", "tokens", "reason"),
    [
        ({}, 6, ""),
        ({}, 1, ""),
        ({"scale": "before"}, 6, ""),
        ({"back": "index_add"}, 6, ""),
        ({"back": "assignment"}, 6, ""),
        ({"slip": "descending"}, 6, "not grouped by their experts"),
        ({"slip": "weights"}, 6, "not sorted as the rows"),
        ({"slip": "rows"}, 6, "read different rows"),
        ({"slip": "tokens"}, 6, "remainder"),
    ],
)
def test_experts_as_three_grouped_gemms(how, tokens, reason):
    shapes = (tokens, 32), (4, 16, 32), (4, 16, 32), (4, 32, 16), (tokens, 32)
    x, *rest = ((torch.randn(shape) / 3).bfloat16() for shape in shapes)
    shares, ids = torch.rand(tokens, 4).topk(2)
    rewriting = compare(lambda *args: three_gemms(*args, **how), x, ids, shares, *rest, tolerance=0.02)
    assert rewriting.applied("moe") == (not reason) and reason in rewriting.reasons("moe"), rewriting.reasons("moe")
