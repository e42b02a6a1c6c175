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


def as_transformers(logits, bias, group_score=lambda g: g.topk(2, dim=-1)[0].sum(dim=-1)):
    scores = logits.sigmoid()
    choice = scores + bias
    ranks = group_score(choice.view(-1, 8, 32))
    mask = torch.zeros_like(ranks)
    mask.scatter_(1, torch.topk(ranks, k=4, dim=-1, sorted=False)[1], 1)
    choice = choice.masked_fill(~mask.unsqueeze(-1).expand(-1, 8, 32).reshape(-1, 256).bool(), -torch.inf)
    ids = torch.topk(choice, k=8, dim=-1)[1]
    weights = scores.gather(1, ids)
    weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
    return weights * 2.5, ids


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
        (biased_weights, 0),
        (lambda *a: as_transformers(*a, lambda g: g.amax(-1)), 0),
    ],
)
def test_routing_picks_eagers_experts_among_close_biases(router, count):
    rewriting = compare(router, torch.randn(9, 256), 6.8 + 0.3 * torch.rand(256))
    assert rewriting.applied("routing") == count, rewriting.reasons("routing")
