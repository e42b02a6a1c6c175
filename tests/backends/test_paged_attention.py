"""The kernel for grouped-query attention on paged caches, and the op's reference, against its formula."""

import math

import pytest
import torch

from dsa_compile.backends import tuning
from dsa_compile.backends.checks.check import row_error
from dsa_compile.backends.checks.self_check import failure
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.kernels.attention import paged
from dsa_compile.formats.caches import CacheLayout, Pages, locate
from dsa_compile.ops.attention import Softmax
from dsa_compile.ops.formula import IDENTITY, Formula
from dsa_compile.ops.indexer import Context
from dsa_compile.ops.paged_attention import Grouped, HeadColumns, paged_attention
from dsa_compile.ops.rows import Rotation

SOFT_CAP = Formula(("mul x0 0.5", "tanh v0", "mul v1 2.0"), ("v2",))
DECODE = [(0, [70]), (1, [3]), (2, [140, 141, 142])]
MIXED = [(2, [150]), (0, range(60, 105)), (1, [0, 0, 1, 2, 3])]


def arguments(device, runs, heads=6, groups=2, width=32, dtype=torch.bfloat16, kind="plain", page=16, **how):
    """Rows that no token sees hold NaN."""
    requests = torch.tensor([request for request, positions in runs for _ in positions], device=device)
    positions = torch.tensor([position for _, positions in runs for position in positions], device=device)
    pages = -(-160 // page)
    table = torch.randperm(3 * pages, device=device).int().view(3, pages)
    layout = CacheLayout(kind, 2 * groups * width, page)
    stored = dtype if kind == "plain" else torch.uint8
    cache = Pages(torch.empty(3 * pages, page, layout.width, dtype=stored, device=device), layout)
    cache.data.fill_(math.nan if kind == "plain" else 0x7F)
    age = positions[:, None] - torch.arange(pages * page, device=device)
    used = locate(table, requests, None, page)[(age >= 0) & (age < (how.get("window") or 1000))].unique()
    cache.write(used, torch.randn(len(used), layout.width, device=device))
    keys, values = (HeadColumns(groups, start, 2 * width, width) for start in (0, width))
    q = torch.randn(len(positions), heads + 1, width, device=device).to(dtype)[:, 1:]
    return q, cache, cache, Context(table, requests, positions), Grouped(keys, values, width**-0.5, **how)


def check(args):
    want = paged_attention.formula(*args)
    for got in (paged.paged_attention(*args), paged_attention.reference(*args)):
        assert got.isnan().equal(want.isnan())
        assert row_error(got.nan_to_num(), want.nan_to_num()) < (1e-5 if want.dtype == torch.float32 else 0.01)


@pytest.mark.parametrize("runs", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"page": 64, "heads": 4},
        {"heads": 1, "groups": 1, "width": 80, "dtype": torch.float16, "page": 5},
        {"heads": 3, "groups": 1, "kind": "fp8_plain"},
        {"heads": 4, "groups": 1, "width": 256},
        {"heads": 3, "groups": 1, "dtype": torch.float32},
        {"window": 20},
    ],
    ids=str,
)
def test_sizes(device, runs, sizes):
    check(arguments(device, runs, **sizes))


def test_a_group_that_is_larger_than_a_tile(device):
    check(arguments(device, [(0, [20, 21])], heads=71, groups=1))


@pytest.mark.parametrize("score_mod", [IDENTITY, SOFT_CAP])
def test_sinks_a_soft_cap_and_rope(device, score_mod):
    angles = torch.randn(5, 8, device=device)
    rotation = Rotation(angles.cos(), angles.sin(), False, 0, 16)
    check(arguments(device, DECODE, rotation=rotation, softmax=Softmax(score_mod, torch.randn(6, device=device) * 3)))


@pytest.mark.parametrize("empty", [0.0, math.nan])
@pytest.mark.parametrize("one_split", [False, True])
def test_a_token_that_sees_nothing(device, empty, one_split):
    with tuning.invariantly(one_split):
        check(arguments(device, [(0, [-1, 0, 1]), (1, [-1])], empty=empty))


def test_a_list_of_slots(device):
    q, keys, values, (table, requests, positions), how = arguments(device, DECODE)
    picks = (positions[:, None] - 2 * torch.arange(70, device=device)).clamp_min(-1)
    check((q, keys, values, locate(table, requests, picks.flip(1), 16), how))


@pytest.mark.parametrize("sizes", [{}, {"window": 70, "width": 128}], ids=str)
def test_an_invariant_launch_gives_a_token_the_same_bits_in_any_step(device, sizes):
    q, keys, values, context, how = arguments(device, MIXED, **sizes)
    with tuning.invariantly():
        together = paged.paged_attention(q, keys, values, context, how)
        for token in (slice(0, 1), slice(4, 5), slice(45, 46)):
            assert paged.paged_attention(q[token], keys, values, context.rows(token), how).equal(together[token])


@pytest.mark.parametrize("listed", [False, True])
def test_it_passes_the_self_check(device, listed):
    angles = torch.randn(2, 16, device=device)
    rotation = Rotation(angles.cos(), angles.sin(), False, 0, 32)
    q, keys, values, context, how = arguments(device, [(0, [1, 2])], groups=1, window=100, rotation=rotation)
    args = q, keys, values, context.block_table[:2] if listed else context, how._replace(window=None if listed else 100)
    launch = Chooser.of("sm90").choose(paged_attention, args)
    assert launch.provider == "triton" and failure(launch, args, device) is None
