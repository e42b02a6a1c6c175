"""A prompt's delta rule, written as a loop over chunks: by transformers, and in a spelling of our own."""

import importlib

import pytest
import torch
import torch.nn.functional as F

from dsa_compile.backends.checks.check import row_error
from tests.helpers import Rewriting, compare

CHUNK, KEY, VALUE = 4, 16, 32


def sites(rewriting):
    return [site.text for record in rewriting.report._rewrites if record.name == "recurrences" for site in record.sites]


@pytest.mark.parametrize(
    ("family", "function", "decays"),
    [
        ("glm5_next", "chunk_kimi_delta_attention", (KEY,)),
        ("qwen3_next", "torch_chunk_gated_delta_rule", ()),
    ],
)
def test_transformers_prefill(device, family, function, decays):
    pytest.importorskip("transformers", minversion="5.27")
    stock = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), function)

    def prefill(q, k, v, decay, rate, state):
        return stock(q, k, v, -F.softplus(decay), rate.sigmoid(), CHUNK, state, True, True)

    shapes = (KEY,), (KEY,), (VALUE,), decays, ()
    args = *(torch.randn(2, 7, 2, *shape) for shape in shapes), torch.randn(2, 2, KEY, VALUE)
    rewriting = compare(prefill, *(x.to(device) for x in args), target="sm90")
    assert rewriting.ops == ["delta_rule"] and sites(rewriting) == ["the delta rule on 2 x 4 tokens, in float32"]


def unit(x, eps):
    return x.float() / (x.float().pow(2).sum(-1, keepdim=True) + eps).sqrt()


def substituted(system, rows):
    inverse = -system.tril(-1)
    for i in range(1, system.shape[-1]):
        row = inverse[..., i, :i].clone()
        inverse[..., i, :i] = torch.einsum("hj,hjk->hk", row, inverse[..., :i, :i]) + row
    return (torch.eye(system.shape[-1], device=system.device) + inverse) @ rows


def solved(system, rows):
    return torch.linalg.solve_triangular(system, rows, upper=False, unitriangular=True)


def in_chunks(q, k, v, log_decay, rate, state, size=CHUNK, solve=solved, eps=1e-6, diagonal=0, edit=lambda s: s):
    """On [heads, tokens, width]. Each chunk is cut out before anything is computed for it."""
    q, k, results = unit(q, eps) * q.shape[2] ** -0.5, unit(k, eps), []
    is_seen = torch.ones(size, size, dtype=torch.bool, device=q.device).tril(diagonal)
    for q_, k_, v_, decay, rate_ in zip(*(x.split(size, 1) for x in (q, k, v.float(), log_decay, rate[..., None]))):
        total = decay.cumsum(1)
        faded = torch.where(is_seen[..., None], total[:, :, None] - total[:, None], -torch.inf).exp()
        system = torch.einsum("hik,hjk,hijk->hij", k_, k_, faded) * rate_
        added = solve(system, rate_ * v_) - solve(system, total.exp() * k_ * rate_) @ state
        results.append(torch.einsum("hik,hjk,hijk->hij", q_, k_, faded) @ added + (total.exp() * q_) @ state)
        state = edit(total[:, -1, :, None].exp() * state + ((total[:, -1:] - total).exp() * k_).mT @ added)
    return torch.cat(results, 1).to(v.dtype), state


def inputs(device, tokens=2 * CHUNK, dtype=torch.float32, heads=2, key=KEY, value=VALUE):
    with torch.device(device):
        q, k, v = (torch.randn(heads, tokens, width, dtype=dtype) for width in (key, key, value))
        return q, k, v, -torch.rand(heads, tokens, key), torch.rand(heads, tokens), torch.randn(heads, key, value)


@pytest.mark.parametrize(
    ("how", "count", "reason"),
    [
        ({}, 1, ""),
        ({"solve": substituted}, 1, ""),
        ({"edit": lambda state: state * 0.5}, 2, ""),
        ({"eps": 0.1}, 0, "squared length"),
        ({"diagonal": -1}, 0, "triangular system"),
    ],
    ids=["solved", "by substitution", "a state that is edited", "another eps", "another mask"],
)
def test_other_spellings_and_look_alikes(device, how, count, reason):
    rewriting = compare(lambda *args: in_chunks(*args, **how), *inputs(device), target="sm90")
    assert rewriting.applied("recurrences") == count and reason in rewriting.reasons("recurrences")


@pytest.mark.parametrize(("sign", "dtype"), [(-1, "bfloat16"), (1, "float32")], ids=["fading", "growing"])
def test_tensor_cores_only_take_a_decay_that_is_known_to_fade(device, sign, dtype):
    def prefill(q, k, v, decay, rate, state):
        return in_chunks(q, k, v, sign * decay.sigmoid(), rate.sigmoid(), state, size=40)

    args, rewriting = inputs(device, 40, torch.bfloat16, heads=1), Rewriting(target="sm90")
    got = torch.compile(prefill, backend=rewriting, fullgraph=True)(*args)
    assert sites(rewriting)[0].endswith(f"in {dtype}")
    assert all(row_error(own, wanted) < 0.02 for own, wanted in zip(got, prefill(*args), strict=True))
