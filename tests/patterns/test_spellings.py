"""Every spelling is rewritten and equals eager; every look-alike keeps its own meaning."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile.patterns.engine.matcher import Search
from tests.helpers import Rewriting, compare
from tests.patterns import spellings
from tests.patterns.spellings import PARTS, inputs, layer

PASSES = ("rms_norm", "rope", "indexer", "sparse_mla")
FIRST = {part: next(iter(choices.values())) for part, choices in PARTS.items()}
SEEDS = range(int(os.environ.get("DSA_FUZZ_SEEDS", 20)))


def counts(rewriting):
    return [rewriting.applied(name) for name in PASSES]


@pytest.mark.parametrize(("part", "name"), [(part, name) for part, choices in PARTS.items() for name in choices])
def test_each_spelling(part, name):
    rewriting = compare(layer(**FIRST | {part: PARTS[part][name]}), *inputs((2,)))
    assert counts(rewriting) == [1, 1, 1, 1], [rewriting.reasons(name) for name in PASSES]


def mix(seed):
    rng = random.Random(seed)
    return (
        {part: rng.choice(list(choices.values())) for part, choices in PARTS.items()},
        rng.choice([(), (1,), (3,)]),
        rng.choice([1, 5]),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_mixes(seed):
    parts, lead, tokens = mix(seed)
    rewriting = compare(layer(**parts), *inputs(lead, tokens))
    assert counts(rewriting) == [1, 1, 1, 1], [rewriting.reasons(name) for name in PASSES]


def other_values(q, rows, keep, mask, width):
    return (q @ rows.mT).softmax(-1) @ rows[..., 4:]


def backwards(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos + b * sin, a * sin + b * cos], -1)


LOOK_ALIKES = {
    "gelu": ("relu", F.gelu, "indexer", "found gelu where relu"),
    "a negative scale": ("relu", lambda s: F.relu(s * -2), "indexer", "not positive"),
    "a capped relu": ("relu", lambda s: s.clamp(0, 1), "indexer", "relu"),
    "softmax over heads": ("attention", lambda *args: spellings.by_einsum(*args, axis=-2), "sparse_mla", "softmax"),
    "by hand over heads": ("attention", lambda *args: spellings.softmax_by_hand(*args, axis=-2), "sparse_mla", ""),
    "a leaky where": ("relu", lambda s: torch.where(s > 0, s, 0.1), "indexer", ""),
    "unit length": ("norm", lambda x, w: x / x.norm(dim=-1, keepdim=True) * w, "rms_norm", ""),
    "eps beside the root": ("norm", lambda x, w: x / (x.norm(dim=-1, keepdim=True) / 32**0.5 + 0.1), "rms_norm", ""),
    "other values": ("attention", other_values, "sparse_mla", "not the leading columns"),
    "a soft mask": ("mask", lambda s, keep: s.masked_fill(~keep, -5.0), "sparse_mla", "does not hide"),
    "no rotation": ("rope", backwards, "rope", ""),
    "norm over tokens": (
        "norm",
        lambda x, w: x * torch.rsqrt(x.abs().mean(-1, keepdim=True) + 1e-6) * w,
        "rms_norm",
        "",
    ),
    "sum for mean": (
        "norm",
        lambda x, w: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) * w,
        "rms_norm",
        "constant",
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_declined_with_the_reason(name):
    part, function, declining, reason = LOOK_ALIKES[name]
    rewriting = compare(layer(**FIRST | {part: function}), *inputs((2,)))
    assert rewriting.applied(declining) == 0 and reason in rewriting.reasons(declining)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_look_alikes_equal_eager(seed):
    parts, lead, tokens = mix(seed)
    part, function, *_ = random.Random(seed).choice(list(LOOK_ALIKES.values()))
    assert sum(counts(compare(layer(**parts | {part: function}), *inputs(lead, tokens)))) >= 2


def test_norm_weights_keep_their_meaning():
    x, weight = torch.randn(4, 32).bfloat16(), torch.randn(32)
    assert compare(lambda x, w: spellings.rms(x.float()) * (1 + w), x, weight).applied("rms_norm") == 1
    assert compare(spellings.NORMS["llama"], x, weight, tolerance=0).applied("rms_norm") == 1


@pytest.mark.parametrize("mask", spellings.MASKS)
@pytest.mark.parametrize("attention", ["by_einsum", "by_sdpa"])
def test_empty_rows_and_negative_picks_mean_what_they_do_in_eager(mask, attention):
    def run(q, table, picks, keep):
        return spellings.ATTENTIONS[attention](q, table[picks], keep, spellings.MASKS[mask], 16)

    keep = torch.rand(4, 6) > 0.3
    keep[1] = False
    assert (
        compare(run, torch.randn(4, 3, 24), torch.randn(20, 24), torch.randint(-5, 20, (4, 6)), keep).applied(
            "sparse_mla"
        )
        == 1
    )


@pytest.mark.parametrize(
    "dots",
    [F.linear, lambda q, k: torch.tensordot(q, k, ([2], [1])), lambda q, k: torch.bmm(q, k.T.expand(len(q), -1, -1))],
)
def test_products_that_have_no_batched_form(dots):
    def run(q, keys, weights):
        return (dots(q, keys).clamp_min(0) * weights[..., None]).mean(1).topk(4)

    assert compare(run, torch.randn(5, 12, 8), torch.randn(20, 8), torch.randn(5, 12)).applied("indexer") == 1


def test_a_value_with_other_consumers_does_not_stop_a_match():
    def run(x, w):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return x * scale * w, scale

    assert compare(run, torch.randn(3, 8), torch.randn(8)).applied("rms_norm") == 1


def test_a_chain_of_scalings_does_not_lengthen_the_search(monkeypatch):
    def steps(length):
        def run(x):
            for _ in range(length):
                x = x * 1.01
            return spellings.rms(x)

        calls, real = [], Search.canonical
        with monkeypatch.context() as patch:
            patch.setattr(Search, "canonical", lambda *args: calls.append(1) or real(*args))
            assert dsa_compile.explain(run, torch.randn(3, 8)).applied("rms_norm") == 1
        return len(calls)

    assert steps(40) == steps(10)


def test_dynamic_batch_and_tokens():
    run, rewriting = layer(**FIRST | {"dots": spellings.DOTS["flat"]}), Rewriting()
    for batch, tokens in ((3, 5), (2, 7), (4, 9)):
        args = inputs((batch,), tokens)
        torch.testing.assert_close(torch.compile(run, backend=rewriting)(*args), run(*args))
    assert len(rewriting.graphs) == 2 and counts(rewriting) == [2, 2, 2, 2]
