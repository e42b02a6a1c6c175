"""Dense attention's kernels on ragged steps, whose work is decided on the device."""

import dataclasses
import sys

import pytest
import torch

from dsa_compile.backends import targets, tuning
from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.kernels.attention import expanded
from dsa_compile.backends.kernels.attention.runs import SPARE_ROWS, find_runs
from dsa_compile.backends.tuning import attention_rules
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.dense import Visible
from dsa_compile.ops.indexer import Context
from tests.backends.doubles import flash_attn, flash_mla
from tests.backends.doubles.machine import needs_interpreter

V3 = dataclasses.replace(PRESETS["deepseek-v3"], num_attention_heads=2)
# A request and its positions: a decode, a later chunk of a prompt, a short prompt, a first chunk, and padding.
MIXED = (0, range(149, 150)), (1, range(70, 79)), (2, range(3)), (3, range(6)), (0, [0, 0])


def context_of(table, steps):
    pairs = [(request, position) for request, positions in steps for position in positions]
    return Context(table, *torch.tensor(pairs, device=table.device).T.contiguous())


def ragged(samples, case, provider, steps):
    """The cache holds NaN wherever no token may look."""
    launch, args = samples.launch(case, provider)
    inner = args[0] if launch.source else args
    visible = next(arg for arg in inner if isinstance(arg, Visible))
    visible = visible._replace(context=context_of(visible.context.block_table, steps))
    data, seen = (
        visible.cache.data.flatten(0, 1),
        torch.zeros(visible.cache.data.shape[:2].numel() + 1, dtype=torch.bool),
    )
    for request, positions in steps:
        last = visible._replace(context=context_of(visible.context.block_table, [(request, [max(positions)])]))
        seen[last.selected().slots.cpu()] = True
    data[~seen[:-1].to(data.device)] = 255 if data.dtype == torch.uint8 else torch.nan
    inner = tuple(visible if isinstance(arg, Visible) else arg for arg in inner)
    return launch, (inner, *args[1:]) if launch.source else inner


def check(sizes, device, case, provider, steps=MIXED, **options):
    tokens, context = sum(len(p) for _, p in steps), max(max(p) for _, p in steps) + 100
    samples = Samples(sizes, tokens, context, device, 1 + max(request for request, _ in steps), **options)
    launch, args = ragged(samples, case, provider, steps)
    assert launch.kernel.refuses(*launch.own(args)) is None
    assert fault(launch, args) is None


def test_runs_are_taken_while_they_fit(device):
    table = torch.zeros(4, 3, dtype=torch.int32, device=device)
    runs = find_runs(context_of(table, MIXED), 64, least=4, room=100)
    assert runs.tokens.tolist() == [0, 1, 10, 13, 19, *[21] * 7]
    assert runs.keys.tolist() == [0, 0, 79, 79, 85, *[85] * 7]
    assert (runs.requests[:2].tolist(), int(runs.rows), int(runs.others)) == ([1, 3], 85 + SPARE_ROWS, 6)
    assert runs.listed[:6].tolist() == [0, 10, 11, 12, 19, 20]
    assert runs.listed_positions.tolist() == [149, 0, 1, 2, 0, 0, *[-1] * 15]
    assert int(find_runs(context_of(table, MIXED), 64, least=4, room=84).others) == 12


def test_a_run_may_cross_the_planner_s_blocks(device):
    steps = *((0, [9]) for _ in range(2040)), (1, range(5, 25)), *((0, [9]) for _ in range(20)), (1, range(30, 46))
    runs = find_runs(context_of(torch.zeros(2, 1, dtype=torch.int32, device=device), steps), 64, least=16, room=128)
    assert (runs.tokens[:6].tolist(), runs.keys[:6].tolist()) == (
        [0, 2040, 2060, 2080, 2096, 2096],
        [0, 0, 25, 25, 71, 71],
    )
    assert runs.listed[: int(runs.others)].tolist() == [*range(2040), *range(2060, 2080)]


@pytest.mark.parametrize(
    ("provider", "fp8_cache", "page_size"), [("triton", False, 16), ("cuda", False, 64), ("cuda", True, 5)]
)
def test_each_token_sees_its_own_length(device, cuda_kernels, provider, fp8_cache, page_size):
    steps = (0, [149]), (1, [31, 32]), (2, [0, -1])
    check(V3, device, "dense attention", provider, steps, fp8_cache=fp8_cache, page_size=page_size)


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_long_runs_are_expanded_beside_absorbed_tokens(device, monkeypatch, fp8_cache):
    monkeypatch.setattr(attention_rules, "LONG_RUN", 4)
    monkeypatch.setattr(
        attention_rules, "attention", lambda *_, tuned=attention_rules.attention: tuned(4096, 3, 576, False)
    )
    monkeypatch.setattr(expanded, "WORKSPACE", 1 << 19)  # two heads, and then the third
    sizes = dataclasses.replace(PRESETS["tiny"], num_attention_heads=3, qk_nope_head_dim=48, v_head_dim=80)
    check(sizes, device, "expanded attention", "triton", fp8_cache=fp8_cache)


@needs_interpreter
@pytest.mark.parametrize(
    ("provider", "case", "fork"),
    [("flash_attn", "expanded attention", False), *(("flash_mla", "dense attention", fork) for fork in (False, True))],
)
def test_adapters_on_doubles(device, cuda_kernels, monkeypatch, provider, case, fork):
    monkeypatch.setattr(attention_rules, "LONG_RUN", 4)
    monkeypatch.setattr(
        tuning, "tuned", lambda default, *_: default | {"splits": 1} if "splits" in default else default
    )
    monkeypatch.setattr(targets, "find_module", lambda provider: provider)
    for name, module in (
        flash_attn.modules() | flash_mla.modules(fork) | {f"dsa_compile.backends.vendors.{provider}.adapter": None}
    ).items():
        monkeypatch.setitem(sys.modules, name, module)
    del sys.modules[
        f"dsa_compile.backends.vendors.{provider}.adapter"
    ]  # it is imported afresh, and forgotten afterwards
    check(V3, device, case, provider, fp8_cache=False)


DECODES = tuple((i, [37 * i * i]) for i in range(24))
PREFILL = *DECODES[:5], (5, range(3000, 3700)), (6, range(100)), (7, range(1500)), (0, [0] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize(
    ("provider", "case", "steps"),
    [
        *(("cuda", "dense attention > values", steps) for steps in ([(0, [20000])], [(0, [5])], DECODES)),
        *((provider, "dense attention", DECODES) for provider in ("triton", "flash_mla")),
        *((provider, "expanded attention", PREFILL) for provider in ("triton", "cuda", "flash_attn")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_real_sizes(device, provider, case, steps, fp8_cache, heads):
    if reason := targets.missing(provider) or (provider == "flash_mla" and fp8_cache and "it takes bfloat16 rows"):
        pytest.skip(reason)
    check(dataclasses.replace(V3, num_attention_heads=heads), device, case, provider, steps, fp8_cache=fp8_cache)
