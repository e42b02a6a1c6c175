"""Random row-wise code around a norm, on square tensors, so that no shape can tell a row from a column."""

import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F

from dsa_compile.compiler.options import Options
from tests.compiler.programs import _accepting_chooser
from tests.compiler.recording import compile_recorded
from tests.helpers import Rewriting, compare

N = 6
STEPS = [
    lambda a, b: a + b,
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: torch.where(a <= b, a, 0.5 * b),
    lambda a, b: a.clamp(-1, 1) - F.softplus(b, beta=2),
    lambda a, b: F.gelu(a, approximate="tanh") + F.leaky_relu(b, 0.2),
    lambda a, b: a - b.mean(-1, keepdim=True),
    lambda a, b: a - b.mean(-1),
    lambda a, b: a + b.sum(0, keepdim=True) / N,
    lambda a, b: a * b.expand_as(a).var(-1, keepdim=True).add(1).rsqrt(),
    lambda a, b: a + b.amax(-1, keepdim=True),
    lambda a, b: a.softmax(-1) + b,
    lambda a, b: a.softmax(-2) + b,
    lambda a, b: a.mT + b,
    lambda a, b: a + b[..., :1],
    lambda a, b: a + b[1],
    lambda a, b: a.flip(-1),
    lambda a, b: a.reshape(-1, 2, N // 2).mT.reshape(a.shape),
    lambda a, b: (a * 2).add_(b),
    lambda a, b: a.double().float(),
    lambda a, b: F.layer_norm(a, (N,)),
    lambda a, b: F.layer_norm(a, (N, N)),
    lambda a, b: F.rms_norm(a, (N,)),
]


def program(seed):
    def run(x, y, weight, column, cube):
        draw = random.Random(seed)
        rows, others = [x, y, *[cube] * draw.randint(0, 1)], [weight, column]
        for i in range(draw.randint(3, 7)):
            step = STEPS[-1] if i == 2 else draw.choice(STEPS)
            a, b = draw.choice(rows[-2:]), draw.choice(rows + others)
            rows.append(step(a, b if b.ndim <= a.ndim else weight))
            if draw.random() < 0.1:
                draw.choice([y, weight, rows[-2]]).mul_(0.5)
        return rows[-1], *draw.sample(rows[:-1], draw.randint(0, 2))

    return run


@pytest.mark.parametrize(("kernels", "seeds"), [("reference", 60), ("triton", 20)])
def test_generated_rows_equal_eager(monkeypatch, device, kernels, seeds):
    fused, seeds = 0, int(os.environ.get("DSA_FUZZ_SEEDS", seeds))
    if kernels == "reference":
        monkeypatch.setattr(Options, "chooser", _accepting_chooser)
    for seed in range(seeds):
        inputs = [torch.randn(shape, device=device) for shape in ((N, N), (N, N), (N,), (N, 1), (N, N, N))]
        theirs, mine, twins = ([x.clone() for x in inputs] for _ in range(3))
        run, rewriting = program(seed), Rewriting(**{"target": "sm90"} if kernels == "triton" else {})
        got = compile_recorded(functools.partial(run, *twins), rewriting, mine, twins)(mine)
        torch.testing.assert_close((*got, *mine), (*run(*theirs), *theirs), rtol=1e-3, atol=1e-3, msg=f"seed {seed}")
        assert not rewriting.report._crashes, seed
        fused += bool(rewriting.applied("fuse_norm"))
    assert fused > seeds / 2


def test_a_norm_that_is_overwritten_through_out(monkeypatch):
    def run(x):
        normed = F.rms_norm(x, (N,))
        torch.add(x.flip(0), 1, out=normed)
        return x * 2

    monkeypatch.setattr(Options, "chooser", _accepting_chooser)
    assert not compare(run, torch.randn(N, N)).report._crashes
