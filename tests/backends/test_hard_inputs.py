"""Inputs on which other engines' kernels have gone wrong in silence."""

import pytest
import torch

from dsa_compile.backends.checks.check import contracted, row_error
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.launches import Launch, load
from dsa_compile.backends.registry import KERNELS
from dsa_compile.backends.targets import missing
from dsa_compile.backends.tuning import attention_rules, indexer_rules
from dsa_compile.formats.caches import CacheLayout, Pages
from dsa_compile.formats.fp8 import values_of
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.attention import Selected, sparse_mla
from dsa_compile.ops.experts import Routing, route
from dsa_compile.ops.indexer import Context, Queries, dense_topk, index_scores, selection_fault, topk
from dsa_compile.ops.rows import Row, cache_write

K = 2048


def on_gpu(*providers):
    return [pytest.param(provider, marks=pytest.mark.gpu) for provider in providers]


def kernel_for(op, provider):
    if provider != "cuda" and (reason := missing(provider)):
        pytest.skip(reason)
    return (
        op.reference
        if provider == "reference"
        else load(next(k for k in KERNELS if (k.op, k.provider) == (op.name, provider)))
    )


def context_for(lengths, width, device):
    table = torch.randperm(len(lengths) * width // 64, device=device).int().view(len(lengths), -1)
    return Context(table, torch.arange(len(lengths), device=device), torch.tensor(lengths, device=device) - 1)


def mostly_zeros():
    scores = torch.zeros(8192)
    scores[torch.randperm(8100)[:100]] = torch.rand(100) + 0.1
    return scores


def with_infinities(count):
    scores = torch.randn(8192)
    scores[:count], scores[-40:] = -torch.inf, torch.inf
    return scores[torch.randperm(8192)]


SCORES = {
    "clustered": lambda: 1 + torch.rand(32768) / 1000,
    "mostly zeros": mostly_zeros,
    "neighbouring floats": lambda: (0x3F800000 + torch.randperm(8192).int()).view(torch.float32),
    "all equal": lambda: torch.full((8192,), -3.0),
    "few values": lambda: torch.randint(-2, 2, (8192,)).float(),
    "infinities": lambda: with_infinities(100),
    "minus infinity at the cut": lambda: with_infinities(7000),
}


@pytest.mark.parametrize("provider", ["reference", "triton", "cuda"])
@pytest.mark.usefixtures("cuda_kernels")
class TestTopK:
    @pytest.mark.parametrize("name", SCORES)
    def test_is_exact_and_repeats(self, device, provider, name):
        scores = SCORES[name]().to(device)[None]
        where, run = context_for([scores.shape[1] - 3], scores.shape[1], device), kernel_for(topk, provider)
        picks, slots = run(scores, where, 64, K)
        assert selection_fault(picks, slots, scores, where, 64, slack=0) is None
        assert picks.equal(run(scores, where, 64, K)[0])

    def test_short_rows_ignore_what_lies_past_their_end(self, device, provider):
        lengths = [0, 1, K - 1, K, K + 1]
        where, scores = context_for(lengths, 4096, device), torch.randn(5, 4096, device=device)
        junk = scores.masked_fill(torch.arange(4096, device=device) > where.positions[:, None], torch.nan)
        picks, slots = kernel_for(topk, provider)(junk, where, 64, K)
        assert selection_fault(picks, slots, scores, where, 64, slack=0) is None
        assert (picks >= 0).sum(1).tolist() == [0, 1, K - 1, K, K]

    def test_nan_scores_give_valid_distinct_picks(self, device, provider):
        scores = torch.randn(2, 4096, device=device)
        scores[0], scores[1, ::3], scores[1, 1::3] = torch.nan, torch.nan, -torch.nan
        where = context_for([3000, 4000], 4096, device)
        picks, slots = kernel_for(topk, provider)(scores, where, 64, K)
        assert selection_fault(picks, slots, torch.zeros_like(scores), where, 64, slack=0) is None


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(("cluster", "threads"), [(1, 512), (2, 256)])
def test_cuda_top_k_holds_as_much_of_each_row_as_it_has(device, monkeypatch, cluster, threads):
    monkeypatch.setattr(indexer_rules, "topk", lambda *_: {"cluster": cluster, "THREADS": threads})
    lengths = [512 * items + extra for items in (2, 4, 6, 8, 12, 20, 32) for extra in (0, 1)]
    where, scores = context_for(lengths, 20480, device), torch.randn(len(lengths), 20480, device=device)
    assert selection_fault(*kernel_for(topk, "cuda")(scores, where, 64, 1000), scores, where, 64, slack=0) is None


@pytest.mark.usefixtures("cuda_kernels")
def test_a_clusters_top_k_is_exact_however_badly_its_sample_sets_the_bins(device, monkeypatch):
    monkeypatch.setattr(indexer_rules, "topk", lambda *_: {"cluster": 2, "THREADS": 256})
    n, k = 4096, 300
    sampled, normal = torch.arange(n) % 32 == 16, torch.randn(n)
    rows = [normal.masked_fill(sampled, fill) for fill in (0.0, torch.inf, -torch.inf, 1e38)]
    rows += [normal + 9 * sampled, normal - 9 * sampled, (4 * normal).exp(), normal * 1e-42, normal.sort().values]
    rows += [normal.bfloat16().float(), normal.masked_fill(torch.rand(n) < 0.95, -torch.inf)]
    scores, run = torch.stack(rows).to(device), kernel_for(topk, "cuda")
    where = context_for([n] * len(rows), n, device)
    picks, slots = run(scores, where, 64, k)
    best = scores.cpu().sort(descending=True, stable=True).indices[:, :k]
    assert picks.sort().values.tolist() == best.sort().values.tolist()
    assert slots.equal(run(scores, where, 64, k)[1])


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("threads", [256, 1024])
def test_cuda_top_k_gathers_the_best_of_a_long_row_once_they_are_few(device, monkeypatch, threads):
    """The rows have few keys left after the first pass, after the second or the third, or never."""
    monkeypatch.setattr(indexer_rules, "topk", lambda *_: {"cluster": 1, "THREADS": threads})
    n, k = 64 * threads, 2 * threads
    rows = [torch.randn(n), torch.arange(n).float(), 1 + torch.rand(n) / 8, torch.randint(20, (n,)).float()]
    rows += [(0x3F800000 + torch.randint(512, (n,)).int()).view(torch.float32), torch.ones(n)]
    rows += [(torch.arange(n) < kept).float() for kept in (k, 8 * threads, 8 * threads + 1)]
    scores, run = torch.stack(rows).to(device), kernel_for(topk, "cuda")
    where = context_for([n - 37 * i for i in range(len(rows))], n, device)
    picks, slots = run(scores, where, 64, k)
    assert selection_fault(picks, slots, scores, where, 64, slack=0) is None
    assert picks.equal(run(scores, where, 64, k)[0])


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("provider", ["triton", "cuda"])
@pytest.mark.parametrize(("length", "k"), [(37, 37), (1001, 1), (5003, 512), (17000, 2048)])
def test_dense_top_k_tells_the_least_float_from_minus_infinity(device, provider, length, k):
    least = torch.where(torch.rand(length) < 0.9, -torch.inf, torch.finfo(torch.float32).min)
    scores = torch.stack([torch.randn(length), torch.randint(5, (length,)).float(), least]).to(device)
    assert dense_topk.compare(kernel_for(dense_topk, provider)(scores, k), (scores, k), None) is None


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(("provider", "cluster"), [("triton", 1), ("cuda", 1), ("cuda", 2)])
@pytest.mark.parametrize("length", [900, 5000, 17000])
def test_top_k_takes_nan_of_either_sign_and_then_the_earliest_ties(device, monkeypatch, provider, cluster, length):
    monkeypatch.setattr(indexer_rules, "topk", lambda *_: {"cluster": cluster, "THREADS": 256})
    scores = torch.stack([torch.randint(levels, (length,)).float() for levels in (3, 40)])
    scores[:, -1], scores[:, -2], scores[:, 7] = torch.nan, -torch.nan, torch.inf
    want = scores.sort(descending=True, stable=True).indices[:, :300]
    got = kernel_for(dense_topk, provider)(scores.to(device), 300).cpu()
    assert got.sort().values.tolist() == want.sort().values.tolist()
    if device.type == "cuda":
        assert got.sort().values.tolist() == scores.to(device).topk(300).indices.sort().values.tolist()


@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
@pytest.mark.parametrize("groups", [1, 8])
def test_routing_takes_a_nan_and_its_group_first(device, nan, groups):
    logits, bias = torch.randn(3, 64, device=device), torch.zeros(64, device=device)
    logits[:, 16:24] -= 5
    logits[:, 19] = nan
    routing = Routing(4, groups, min(groups, 2), 2.5, True, 1e-20)
    got, want = kernel_for(route, "triton")(logits, bias, routing), route.formula(logits, bias, routing)
    torch.testing.assert_close(got, want, equal_nan=True)


def test_a_nan_key_keeps_its_nan_score_through_the_relu(device):
    q, weights, keys = (torch.randn(1, *shape, device=device).bfloat16() for shape in ((2, 16, 64), (2, 16), (70, 64)))
    keys[0, 5, 3] = torch.nan
    scores = kernel_for(index_scores, "triton")(q, weights, keys, 0.1)
    assert scores.isnan().nonzero()[:, 2].tolist() == [5, 5]


@pytest.mark.usefixtures("cuda_kernels")
def test_attention_follows_fp8_scales_and_queries_of_any_size(device):
    cache = Samples(PRESETS["deepseek-v3.2"], 1, 256, device).latent_cache()
    slots, values = torch.arange(256, device=device), torch.randn(256, 576, device=device)
    values[:, :512] *= 2.0 ** torch.linspace(-4, 18, 256, device=device)[:, None]
    cache.write(slots, values)
    q = torch.randn(2, 16, 576, device=device) * 2.0**-18
    q[0, :, -64:], q[1, :8] = torch.randn(16, 64), q[1, :8] * 2.0**40
    args = q.bfloat16(), Selected(cache, slots.int().expand(2, -1), 512), 0.1
    assert row_error(kernel_for(sparse_mla, "cuda")(*args), sparse_mla.formula(*args)) < 0.015


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "length"), [(1, 131072), (2, 600_000), (20, 40000), (64, 32768), (200, 70016)])
def test_cuda_top_k_in_every_cluster_size(device, rows, length):
    where = context_for([length - 97 * i for i in range(rows)], length // 64 * 64 + 64, device)
    for scores in (torch.randn(rows, length, device=device), torch.randint(50, (rows, length), device=device).float()):
        assert selection_fault(*kernel_for(topk, "cuda")(scores, where, 64, K), scores, where, 64, slack=0) is None


@pytest.fixture(params=["reference", "triton", "cuda", "wide cuda", *on_gpu("flash_mla")])
def attend(request, monkeypatch, cuda_kernels):
    if request.param == "wide cuda":
        monkeypatch.setattr(attention_rules, "cuda_attention", lambda *_: {"TILES": 4, "splits": 1})
    return kernel_for(sparse_mla, request.param.split()[-1])


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_attention_follows_scores_that_rise_or_fall_steeply(device, attend, fp8_cache):
    cache = Samples(PRESETS["deepseek-v3.2"], 1, 256, device, fp8_cache=fp8_cache).latent_cache()
    slots, values = torch.arange(256, device=device), torch.randn(256, 576, device=device).bfloat16()
    values[:, -1] = slots
    cache.write(slots, values)
    q = torch.randn(1, 16, 576, device=device).bfloat16()
    q[0, :, -1] = torch.tensor([-30, -3, 0, 0.3, 0.6, 1, 2, 30] * 2)  # the peak moves in every tile, in some or in none
    args = q, Selected(cache, slots.int()[None], 512), 0.1
    assert row_error(attend(*args)[0], sparse_mla.formula(*args)[0]) < 0.015


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_attention_skips_unselected_rows(device, attend, fp8_cache):
    cache = Samples(PRESETS["deepseek-v3.2"], 1, 2048, device, fp8_cache=fp8_cache).latent_cache()
    slots = torch.randint(1, 1024, (5, 256), device=device, dtype=torch.int32)
    slots[0, :130], slots[1, 60:200], slots[2, 1:], slots[3] = -1, -1, -1, -1
    q = torch.randn(5, 16, 576, device=device).bfloat16()
    want = sparse_mla.formula(q, Selected(cache, slots, 512), 0.1)
    raw = cache.data.view(torch.uint8).flatten(0, 1)
    raw[0], raw[1024:], q[4] = 255, 255, torch.nan  # NaN in slot 0, in unused slots and in a padded row
    got = attend(q, Selected(cache, slots, 512), 0.1)
    assert row_error(got[:3], want[:3]) < 0.015
    assert not got[3].any()


@pytest.mark.parametrize("provider", ["reference", "triton"])
def test_routing_tells_close_biases_apart_and_survives_nan(device, provider):
    logits, bias = torch.randn(6, 256, device=device) / 50, 6.8 + 0.3 * torch.rand(256, device=device)
    routing = Routing(8, 8, 4, 2.5, True, 1e-20)
    want = route.formula(logits.double(), bias.double(), routing)[1]
    logits[5] = torch.nan
    experts = kernel_for(route, provider)(logits, bias, routing)[1]
    assert experts[:5].equal(want[:5])
    assert len(set(experts[5].tolist()) & set(range(256))) == 8


@pytest.mark.parametrize("provider", ["triton", *on_gpu("deep_gemm")])
def test_nan_in_a_padded_token_stays_out_of_the_experts_other_rows(device, provider):
    op, args = Samples(PRESETS["tiny"], 70, 64, device).cases()["experts"]()
    run, kernel = kernel_for(op, provider), next(k for k in KERNELS if (k.op, k.provider) == ("moe", provider))
    want = run(*contracted(kernel, args))
    args[0][0] = torch.nan
    assert values_of(run(*contracted(kernel, args)))[1:].equal(want[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "fp8_latent"])
def test_latent_rows_past_two_to_the_31_elements(device, attend, kind):
    layout = CacheLayout(kind, 576, 64, 64 * (kind != "plain"))
    data = torch.zeros(
        62000, 64, layout.row_size, dtype=torch.bfloat16 if kind == "plain" else torch.uint8, device=device
    )
    slots, values = 62000 * 64 - 1 - torch.arange(128, device=device), torch.randn(128, 576, device=device).bfloat16()
    kernel_for(cache_write, "triton")(Row(values, torch.bfloat16, cache=Pages(data, layout), slots=slots))
    assert row_error(Pages(data, layout).read(slots, torch.float32), values) < 0.04
    args = (
        torch.randn(1, 64, 576, device=device).bfloat16(),
        Selected(Pages(data, layout), slots.int()[None], 512),
        0.1,
    )
    assert row_error(attend(*args), sparse_mla.formula(*args)) < 0.015


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "cuda", "deep_gemm"])
def test_indexer_keys_past_two_to_the_31_bytes(device, provider):
    from dsa_compile.backends.checks.check import fault
    from dsa_compile.ops.indexer import indexer

    kernel_for(indexer, provider)
    cache = Pages(torch.zeros(260_000, 64, 132, dtype=torch.uint8, device=device), CacheLayout("fp8_keys", 128, 64))
    keys, slots = (
        torch.randn(4096, 128, device=device).bfloat16(),
        260_000 * 64 - 4096 + torch.arange(4096, device=device),
    )
    kernel_for(cache_write, "triton")(Row(keys, torch.bfloat16, cache=cache, slots=slots))
    assert row_error(cache.read(slots, torch.float32), keys) < 0.05
    where = Context((slots[::64] // 64).int()[None], slots[:1] * 0, slots[:1] * 0 + 4095)
    queries = Queries(torch.randn(1, 64, 128, device=device).bfloat16(), torch.randn(1, 64, device=device), 1.0)
    kernel = next(k for k in KERNELS if (k.op, k.provider) == ("indexer", provider))
    assert fault(Launch(indexer, kernel), (queries, cache, where, K)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_wide_attention_repeats_bit_for_bit_on_a_full_card(device, fp8_cache):
    """A race between its warpgroups would show as results that differ."""
    args = Samples(PRESETS["deepseek-v3.2"], 600, 2300, device, fp8_cache=fp8_cache).cases()["attention"]()[1]
    run = kernel_for(sparse_mla, "cuda")
    first = run(*args)
    assert all(run(*args).equal(first) for _ in range(200))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 64])
def test_a_prefill_indexer_captured_on_padding_follows_a_mixed_step(device, heads):
    """As in vLLM: the table is as wide as the longest context allowed, so the step is scored in several chunks."""
    from dsa_compile.backends.checks.check import fault
    from dsa_compile.ops.indexer import indexer

    kernel_for(indexer, "deep_gemm")
    launch = Launch(indexer, next(k for k in KERNELS if (k.op, k.provider) == ("indexer", "deep_gemm")))
    cache = Pages(torch.zeros(600, 64, 132, dtype=torch.uint8, device=device), CacheLayout("fp8_keys", 128, 64))
    cache.write(torch.arange(600 * 64, device=device), torch.randn(600 * 64, 128, device=device))
    parts = [(0, 9000, 1), (1, 30, 1), (2, 1501, 1203), (3, 5000, 70), (4, 20011, 1100), *[(0, 0, 1)] * 25]
    requests = torch.tensor([request for request, _, count in parts for _ in range(count)], device=device)
    positions = torch.cat([torch.arange(first, first + count, device=device) for _, first, count in parts])
    table = torch.randint(600, (8, 2560), dtype=torch.int32, device=device)
    where = Context(table, torch.zeros_like(requests), torch.zeros_like(positions))
    q, weights = torch.randn(len(requests), heads, 128, device=device), torch.randn(len(requests), heads, device=device)
    args, graph = (Queries(q.bfloat16(), weights, 1.0), cache, where, K), torch.cuda.CUDAGraph()
    assert fault(launch, args) is None
    with torch.cuda.graph(graph):
        got = launch.bind()(*args)
    where.requests.copy_(requests)
    where.positions.copy_(positions)
    graph.replay()
    assert indexer.compare(got, args, "fp8") is None
