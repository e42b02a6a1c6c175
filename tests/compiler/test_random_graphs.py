"""Seeded random programs of linears, views, in-place writes, norms and cache accesses, against eager.

DSA_FUZZ_SEEDS sets how many run. Every tenth also goes through Inductor.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dsa_compile import CacheLayout, PagedCache
from tests.helpers import compare

STEPS = [
    *["m.linears[{n}]({a})"] * 4,
    "F.linear({a}, m.linears[{n}].weight)",
    "{a}.view(-1).view(4, 8)",
    "{a}.unflatten(1, (2, 4)).transpose(1, 2).flatten(1)",
    "{a}[:]",
    "{a}.clone()",
    "{a} + {b}",
    "{a}.mul_(0.5)",
    "({a}[:, 2:5].add_(1), {a})[1]",
    "{a}.copy_({b} * 2)",
    "F.rms_norm({a}, (8,), m.linears[{n}].bias, 1e-3)",
    "{a} * torch.rsqrt({b}.square().mean(-1, keepdim=True) + 1e-3)",
    "torch.rsqrt({a}.square().mean(-1, keepdim=True) + 1e-3) * {a}.mul_(2)",
    "cache[slots]",
    "cache[2:6]",
    "cache.index_put_((slots,), {a} + 1)[:4]",
    "(cache.view(-1, 4).index_put_((slots,), {a}[:, 4:] + 1), {a})[1]",
    "paged.read(slots, torch.float32)",
    "(paged.write(slots, {a}), {a})[1]",
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng, lines = random.Random(seed), []
        self.linears = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
        for i in range(2, 16):
            a, b = (f"v{rng.choice([0, i - 1, i - 1, rng.randrange(i)])}" for _ in range(2))
            lines.append(f"    v{i} = {rng.choice(STEPS).format(a=a, b=b, n=rng.randrange(6))}")
        results = ", ".join(f"v{i}" for i in rng.sample(range(2, 16), 8))
        self.source = "\n".join(["def run(m, v0, v1, cache, paged, slots):", *lines, f"    return {results}"])
        scope = {"torch": torch, "F": F, "__name__": __name__}
        exec(self.source, scope)
        self.run = scope["run"]

    def forward(self, *args):
        return self.run(self, *args)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DSA_FUZZ_SEEDS", 40))))
def test_random_program(seed):
    program, paged = Program(seed), PagedCache(torch.randn(3, 4, 8), CacheLayout("plain", 8, 4))
    print(program.source)
    args = torch.randn(4, 8), torch.randn(4, 8), torch.randn(12, 8), paged, torch.tensor([3, 0, 11, 5])
    compare(program, *args, tolerance=1e-3, inductor=seed % 10 == 0)
