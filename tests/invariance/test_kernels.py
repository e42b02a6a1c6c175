"""Each kernel that declares itself invariant is right in that mode, and gives a token the same bits at every size."""

import dataclasses

import pytest
import torch

from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.proven import is_proven
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.kernels.linear.matmul import strided_matmul, sum_of_parts
from dsa_compile.backends.targets import target_of
from dsa_compile.backends.tuning import attention_rules, expert_rules, indexer_rules, linear_rules
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.attention import Softmax
from dsa_compile.ops.formula import IDENTITY
from dsa_compile.ops.indexer import Context
from tests.invariance.sizes import by_token, sizes_that_differ

SMALL = dataclasses.replace(PRESETS["tiny"], qk_rope_head_dim=64, qk_nope_head_dim=128, num_attention_heads=2)
ONE_OF_8 = dataclasses.replace(
    PRESETS["deepseek-v3.2"], num_attention_heads=16, moe_intermediate_size=256, n_routed_experts=64
)
MODELS = {
    "tp 8": ONE_OF_8,
    "whole": dataclasses.replace(PRESETS["glm-5"], n_routed_experts=16),
}
COUNT, SIZES = 601, (1, 3, 24, 40, 100, 256)
GEMMS = ["first GEMM", "output GEMM", "absorb", "values", "experts"]
ATTENTION = ["attention", "attention > values", "dense attention", "indexer"]
OTHERS = ["router GEMM", "query GEMM", "routing", "top-k", "add + norm", "row group", "SiLU-mul", "small matrices"]
OTHERS += ["stream gates", "grouped attention", "window and picks", "window and context", "pooling", "paged scores"]
ON_GPU = [
    *(("tp 8", case, {}) for case in (*GEMMS, *ATTENTION, *OTHERS)),
    *(("tp 8", case, {"format": "plain"}) for case in GEMMS),
    *(("tp 8", case, {"fp8_cache": False}) for case in ("attention", "indexer")),
    *(("whole", case, {}) for case in ("attention", "attention > values", "indexer", "experts")),
    *(("tp 8", case, {"format": "mxfp4"}) for case in ("output GEMM", "absorb", "values", "experts")),
]


def invariant(launch):
    source = launch.source and invariant(launch.source)
    return dataclasses.replace(launch, invariant=True, source=source)


def ranked_scores(scores, context, page_size, k):
    """In the place of a top-k: the scores that it would read."""
    last = context.positions[:, None]
    unread = (torch.arange(scores.shape[1], device=scores.device) > last) | (last < k)
    return scores.masked_fill(unread, 0), last


def differing_sizes(model, case, settings, device, batch_invariant=True, sizes=SIZES):
    """For the table's choice at each size, with contexts on both sides of the top-k."""
    samples = Samples(MODELS[model], COUNT, 40_000, device, requests=3, **settings)
    positions = samples.where[2]
    positions[1::3], positions[2::3] = (torch.randperm(most, device=device)[: COUNT // 3] for most in (3000, 30_000))
    positions[-1] = 25_000
    chooser = dataclasses.replace(Chooser.of(target_of(device)), invariant=batch_invariant)
    source, _, name = case.rpartition(" > ")
    op, args = samples.case(name)
    if name == "router GEMM":
        args = *args[:3], linear_rules.column_splits(*args[1].data.shape)

    def choose(few):
        launch = chooser.stand_in(chooser.choose(op, few), few)
        if launch.select:  # a last bit of a score seldom changes the picks
            scores = dataclasses.replace(launch.select, kernel=launch.select.kernel._replace(run=ranked_scores))
            return dataclasses.replace(launch, select=scores)
        return launch

    if not source:
        return sizes_that_differ(choose, args, COUNT, sizes)
    launch, args = samples.launch(case, "cuda")
    return sizes_that_differ(lambda few: invariant(launch) if batch_invariant else launch, args, COUNT, sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "case", "settings"), ON_GPU, ids=str)
def test_a_token_gets_the_same_bits_at_every_size(device, model, case, settings):
    assert differing_sizes(model, case, settings, device) == []


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["first GEMM", "attention", "top-k"])
def test_it_does_not_by_default(device, case):
    assert differing_sizes("tp 8", case, {}, device, batch_invariant=False)


@pytest.mark.parametrize("case", ["add + norm", "row group", "attention", "first GEMM"])
def test_triton_kernels_match_their_references(device, monkeypatch, case):
    monkeypatch.setattr(attention_rules, "SEGMENT_ROWS", 32)
    launch, args = Samples(dataclasses.replace(SMALL, index_topk=70), 2, 100, device).launch(case, "triton")
    args = (*args[:3], 1, 2) if case == "first GEMM" else args
    assert fault(invariant(launch), args) is None


@pytest.mark.parametrize(
    ("case", "fp8_cache"), [("attention", True), ("attention > values", False), ("dense attention", False)]
)
def test_one_block_merges_attention_as_the_kernels_after_many_do(device, cuda_kernels, monkeypatch, case, fp8_cache):
    samples = Samples(dataclasses.replace(SMALL, index_topk=230, kv_lora_rank=384), 3, 240, device, fp8_cache=fp8_cache)
    samples.where[2][:2] = torch.tensor([0, 40])
    launch, args = samples.launch(case, "cuda")
    if case == "attention":
        args = args[0], args[1]._replace(softmax=Softmax(IDENTITY, samples.normal(2))), args[2]
    monkeypatch.setattr(attention_rules, "SEGMENTS", 3)
    monkeypatch.setattr(attention_rules, "DENSE_SEGMENTS", 4)
    results = []
    for blocks in (1000, 0):
        monkeypatch.setattr(attention_rules, "SEGMENT_BLOCKS", blocks)
        results.append(by_token(invariant(launch).bind()(*args)))
    assert all(map(torch.equal, *results))
    assert fault(invariant(launch), args) is None


def test_experts_with_gate_and_up_in_one_product(device, monkeypatch):
    paired = {"BLOCK_T": 16, "BLOCK_N": 32, "PAIRED": 1, "num_stages": 2}
    monkeypatch.setattr(
        expert_rules, "narrow_experts", lambda *_: (paired, {"BLOCK_T": 16, "BLOCK_N": 64, "STEPS": 4, "num_stages": 2})
    )
    assert fault(*Samples(SMALL, 1, 1, device).launch("experts", "triton")) is None


@pytest.mark.parametrize(
    ("case", "tokens", "format"),
    [
        ("first GEMM", 3, "fp8_block"),
        ("query GEMM", 1, "fp8_block"),
        ("router GEMM", 8, "plain"),
        ("experts", 1, "fp8_block"),
        ("routed experts", 1, "fp8_block"),
    ],
)
def test_cuda_kernels_for_few_tokens_match_their_references(device, cuda_kernels, case, tokens, format):
    """Only a GPU can tell whether their bits are the Triton kernels'."""
    sizes = dataclasses.replace(
        SMALL, hidden_size=1280 if case == "experts" else 512, q_lora_rank=384, num_experts_per_tok=4
    )
    launch, args = Samples(sizes, tokens, 1, device, format=format).launch(case, "cuda")
    if case == "routed experts":
        args[2][0, 1] = 0
    assert fault(invariant(launch), args) is None


def test_a_library_stands_in_only_with_the_same_bits(device, every_library):
    op, args = Samples(SMALL, 300, 1, device).case("output GEMM")
    chooser = dataclasses.replace(Chooser.of("sm90"), invariant=True)
    ours = chooser.choose(op, args)
    theirs = chooser.stand_in(ours, args)
    assert (ours.provider, theirs.provider) == ("triton", "deep_gemm") and not is_proven(theirs, args, "sm90")
    nearly = dataclasses.replace(theirs, kernel=theirs.kernel._replace(run=lambda *args: op.reference(*args) * 1.005))
    assert fault(nearly, (args[0][:16], *args[1:])) == "its bits are not those of the triton kernel"


@pytest.mark.parametrize("length", [1500, 5000])
def test_picks_have_one_order_in_any_cluster(device, cuda_kernels, monkeypatch, length):
    """With 64 threads, a lone block holds 2048 scores and gathers 512."""
    samples = Samples(dataclasses.replace(SMALL, index_topk=100), 3, length, device)
    launch, (scores, context, page_size, k) = samples.launch("top-k", "cuda")
    scores[1], scores[2] = scores[1].round(decimals=1), scores[2].clamp_max(0.5)
    results = []
    for settings in ({"cluster": 1, "THREADS": 64}, {"cluster": 4, "THREADS": 128}):
        monkeypatch.setattr(indexer_rules, "topk", lambda tokens, settings=settings: settings)
        results.append(invariant(launch).bind()(scores, Context(*context), page_size, k)[0])
    assert results[0].equal(results[1])
    assert (results[0][0].diff() > 0).all()
    assert fault(invariant(launch), (scores, context, page_size, k)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_product_and_the_sum_for_what_no_op_takes(device, dtype):
    a, b = torch.randn(2, 70, 90, device=device).to(dtype), torch.randn(2, 130, 90, device=device).to(dtype).mT
    got = strided_matmul(a, b, a.new_empty((2, 70, 130), dtype=torch.float32))
    torch.testing.assert_close(got, a.float() @ b.float(), atol=1e-3, rtol=1e-4)
    assert sum_of_parts(a.flatten(1)).equal((a[0].float() + a[1]).to(dtype).flatten())
