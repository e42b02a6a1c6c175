"""The CUDA kernels for hyper-connections and for attention over several caches, against their references."""

import dataclasses

import pytest

from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.tuning import attention_rules, row_rules
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.streams import hyper_connection

pytestmark = pytest.mark.usefixtures("cuda_kernels")
WIDE = dataclasses.replace(PRESETS["tiny"], kv_lora_rank=512, qk_rope_head_dim=64, index_topk=40)


def check(launch, args):
    assert launch.kernel.refuses(*args) is None
    assert fault(launch, args) is None


@pytest.mark.parametrize(
    ("case", "heads", "context", "fp8_cache", "splits"),
    [
        ("window and picks", 8, 40, True, 1),
        ("window and picks", 11, 40, False, 3),
        ("window and context", 3, 2200, True, 1),  # more rows than a block locates at a time
        ("window and context", 8, 3, True, 6),  # splits, and a token's compressed rows, are empty
    ],
)
def test_attention(device, monkeypatch, case, heads, context, fp8_cache, splits):
    rule = attention_rules.cuda_joint_attention
    monkeypatch.setattr(attention_rules, "cuda_joint_attention", lambda *args: rule(*args) | {"SPLITS": splits})
    sizes, tokens = dataclasses.replace(WIDE, num_attention_heads=heads), 1 if context > 100 else 2
    check(*Samples(sizes, tokens, context, device, fp8_cache=fp8_cache, page_size=6).launch(case, "cuda"))


@pytest.fixture
def by_warps(monkeypatch):
    monkeypatch.setattr(attention_rules, "BY_WARPS", 0)


@pytest.mark.usefixtures("by_warps")
def test_a_prompts_attention_with_huge_and_tiny_heads_and_more_rows_than_are_listed_at_a_time(device):
    samples = Samples(dataclasses.replace(WIDE, num_attention_heads=3), 1, 2200, device, page_size=6)
    launch, (q, *rest) = samples.launch("window and context", "cuda")
    assert launch.kernel.launches(1, q, *rest) == ["attend_by_warps"]
    q[:, 0] *= 1e6
    q[:, 1] *= 1e-30
    check(launch, (q, *rest))


@pytest.mark.usefixtures("by_warps")
def test_a_prompts_token_that_sees_no_row_gets_zeros(device):
    samples = Samples(dataclasses.replace(WIDE, num_attention_heads=11), 3, 40, device, page_size=6)
    launch, (q, (window, picked), *rest) = samples.launch("window and picks", "cuda")
    window.context.positions[1], picked.slots[1] = -1, -1
    check(launch, (q, (window, picked), *rest))
    q[1] = float("nan")
    assert not launch.bind()(q, (window, picked), *rest).decode()[1].any()


@pytest.mark.parametrize(("tokens", "width"), [(1, 256), (19, 384), (2, 2176)])
def test_a_whole_hyper_connection(device, monkeypatch, tokens, width):
    rule = row_rules.cuda_stream_mix
    monkeypatch.setattr(row_rules, "cuda_stream_mix", lambda *args: rule(*args) | {"blocks": 3, "STAGES": 3})
    samples = Samples(dataclasses.replace(WIDE, hidden_size=width), tokens, 8, device)
    launch, _ = samples.launch("stream gates", "cuda")
    check(launch, hyper_connection(samples, iterations=2))


@pytest.mark.parametrize(("fp8_cache", "each", "context"), [(True, 8, 40), (False, 1, 9)])
def test_pooled_writes(device, monkeypatch, fp8_cache, each, context):
    monkeypatch.setattr(row_rules, "cuda_pooling", lambda *_: {"THREADS": 256, "TOKENS": each})
    sizes = dataclasses.replace(WIDE, index_head_dim=128 if fp8_cache else 96)
    check(*Samples(sizes, 9, context, device, fp8_cache=fp8_cache, page_size=6).launch("pooled writes", "cuda"))


def test_gates_alone(device):
    check(*Samples(WIDE, 3, 8, device).launch("stream gates", "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "heads", "width"), [(1, 8, 4096), (70, 16, 7168), (600, 8, 5120)])
def test_real_sizes(device, tokens, heads, width):
    sizes = dataclasses.replace(PRESETS["deepseek-v3.2"], num_attention_heads=heads, hidden_size=width, index_topk=512)
    samples = Samples(sizes, tokens, 4000, device, min(tokens, 3))
    for case in ("window and picks", "window and context", "pooled writes"):
        check(*samples.launch(case, "cuda"))
    check(samples.launch("stream gates", "cuda")[0], hyper_connection(samples))
