"""Sparse attention in prefill, where long runs attend under masks and the other tokens gather their rows."""

import dataclasses

import pytest
import torch

from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.kernels.attention import cuda_masked
from dsa_compile.backends.kernels.attention.runs import find_runs
from dsa_compile.backends.tuning import attention_rules
from dsa_compile.formats.caches import Pages
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.indexer import Context, topk
from tests.backends.test_dense import context_of


def causal_step(sizes, device, steps, without_tail=False, **options):
    """A launch and its arguments, with random picks. `steps` are requests and their positions."""
    tokens, context = sum(len(p) for _, p in steps), max(max(p) for _, p in steps) + 100
    samples = Samples(sizes, tokens, context, device, 1 + max(request for request, _ in steps), **options)
    launch, args = samples.launch("expanded sparse attention", "cuda")
    if without_tail:
        (data, layout), rank = args[4].cache, sizes.kv_lora_rank
        cache = Pages(data[..., :rank].contiguous(), layout._replace(width=rank, tail=0))
        args = *args[:2], None, None, args[4]._replace(cache=cache), *args[5:]
    assert launch.kernel.refuses(*args) is None
    where = context_of(args[4].block_table, steps)
    picks, _ = topk.formula(torch.rand(tokens, context, device=device), where, samples.page_size, sizes.index_topk)
    return launch, [*args[:4], args[4]._replace(requests=where.requests).with_positions(picks), *args[5:]]


def poison_unpicked_rows(picked):
    data = picked.cache.data.flatten(0, 1)
    is_picked = torch.zeros(len(data) + 1, dtype=torch.bool, device=data.device)
    is_picked[picked.slots.clamp_min(-1)] = True
    data[~is_picked[:-1]] = 255 if data.dtype == torch.uint8 else torch.nan


@pytest.fixture
def planned(monkeypatch):
    """The runs that each launch has found."""
    found = []
    monkeypatch.setattr(cuda_masked, "find_runs", lambda *a, **k: found.append(find_runs(*a, **k)) or found[-1])
    return found


@pytest.mark.parametrize(
    ("preset", "heads", "options"), [("deepseek-v3.2", 2, {"page_size": 5}), ("glm-5", 1, {"fp8_cache": False})]
)
def test_runs_attend_under_masks_beside_other_tokens(
    device, cuda_kernels, monkeypatch, planned, preset, heads, options
):
    for name, setting in {"LONG_RUN": 4, "NEVER_MASKED": 0, "MASKED_OVERHEAD": 0, "MASKED_ROWS": 1024}.items():
        monkeypatch.setattr(attention_rules, name, setting)
    monkeypatch.setattr(attention_rules, "longest_masked_context", lambda *_: 384)
    monkeypatch.setattr(attention_rules, "_attention_splits", lambda *_: 1)
    sizes = dataclasses.replace(PRESETS[preset], num_attention_heads=heads, kv_lora_rank=128, index_topk=24)
    # A decode, a later chunk of a prompt, a first chunk of two tiles, and a context that is too long.
    steps = (0, [149]), (1, range(290, 301)), (2, range(70 if heads == 1 else 131)), (3, range(900, 904))
    launch, args = causal_step(sizes, device, steps, **options)
    picks = args[4].positions
    picks[6, 3] = picks[6, 20]  # it counts twice, which no mask can say
    picks[8, ::2] = picks[12] = -1
    args[4].block_table[1, 2] = -1
    args[4] = args[4].with_positions(picks)
    poison_unpicked_rows(args[4])
    assert fault(launch, args) is None
    others = planned[0].listed[: int(planned[0].others)].tolist()
    assert others == [0, 6, 12, *range(len(picks) - 4, len(picks))]


def test_keys_with_no_tail(device, cuda_kernels, monkeypatch, planned):
    for name, setting in {"LONG_RUN": 4, "NEVER_MASKED": 0, "MASKED_OVERHEAD": 0}.items():
        monkeypatch.setattr(attention_rules, name, setting)
    monkeypatch.setattr(attention_rules, "_attention_splits", lambda *_: 1)
    widths = {"kv_lora_rank": 128, "qk_nope_head_dim": 256}
    sizes = dataclasses.replace(PRESETS["glm-5"], num_attention_heads=1, index_topk=24, **widths)
    launch, args = causal_step(sizes, device, ((0, [149]), (1, range(60, 80))), without_tail=True, fp8_cache=False)
    poison_unpicked_rows(args[4])
    assert fault(launch, args) is None and int(planned[0].others) == 1
    args[4].cache.data.flatten(0, 1)[args[4].slots[5, 0], 7] = torch.inf
    is_spoiled = (args[4].slots == args[4].slots[5, 0]).any(1)
    assert torch.equal(launch.bind()(*args).isnan().any(1), is_spoiled)


def test_a_run_is_masked_if_it_is_long_enough_for_its_context(device, monkeypatch):
    monkeypatch.setattr(attention_rules, "MASKED_OVERHEAD", 10)
    steps = (0, [50, 99, 20, 30]), (1, [5, 20, 3, 4, -1, 7, 7, 7]), (2, [99, *range(39)])
    table = torch.zeros(3, 2, dtype=torch.int32, device=device)
    runs = find_runs(Context(*context_of(table, steps)), 64, least=4, room=1000, masked_up_to=128)
    assert runs.tokens[:6].tolist() == [0, 4, 8, 12, 52, 52]
    assert runs.keys[:6].tolist() == [0, 0, 21, 24, 124, 128]


PREFILL = *((i, [3700 * i]) for i in range(5)), (5, range(3000, 4700)), (6, range(100)), (7, range(2500)), (0, [0] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "heads", "fp8_cache"), [("deepseek-v3.2", 16, True), ("deepseek-v3.2", 30, False), ("glm-5", 8, True)]
)
def test_real_sizes(device, planned, preset, heads, fp8_cache):
    sizes = dataclasses.replace(PRESETS[preset], num_attention_heads=heads)
    launch, args = causal_step(sizes, device, PREFILL, fp8_cache=fp8_cache)
    poison_unpicked_rows(args[4])
    assert fault(launch, args) is None
    assert int(planned[0].others) == 108


@pytest.mark.gpu
def test_real_sizes_with_no_tail(device, planned):
    sizes = dataclasses.replace(PRESETS["glm-5"], num_attention_heads=8, qk_nope_head_dim=256)
    launch, args = causal_step(sizes, device, PREFILL, without_tail=True, format="plain", fp8_cache=False)
    poison_unpicked_rows(args[4])
    assert fault(launch, args) is None and int(planned[0].others) == 108
