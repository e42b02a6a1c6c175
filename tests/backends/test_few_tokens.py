"""The CUDA kernels for steps of few tokens: GEMMs in registers, indexer scores, routing and the experts."""

import dataclasses

import pytest
import torch

from dsa_compile.backends import tuning
from dsa_compile.backends.checks.check import fault, row_error
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.choose import Chooser
from dsa_compile.backends.kernels.experts import cuda_routing, routing
from dsa_compile.backends.kernels.indexer.cuda_scores import write_scores
from dsa_compile.backends.kernels.linear import cuda_linear
from dsa_compile.backends.launches import Partial, Side, Unread, split_linear
from dsa_compile.formats.caches import locate
from dsa_compile.formats.fp8 import Activations
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.experts import Routing
from dsa_compile.ops.indexer import Context, index_scores
from dsa_compile.ops.linear import quantized_linear

pytestmark = pytest.mark.usefixtures("cuda_kernels")
V32, META = PRESETS["deepseek-v3.2"], torch.device("meta")


def on_cuda(op, args):
    launch = dataclasses.replace(Chooser.of("sm90"), here=False).choose(op, args)
    assert launch.provider == "cuda", launch.rejected
    return dataclasses.replace(launch, preload=True)


@pytest.mark.parametrize(("tokens", "format"), [(1, "fp8_block"), (3, "fp8_block"), (8, "plain"), (9, "fp8_block")])
def test_a_gemm_whose_last_tile_is_cut(device, tokens, format):
    make = Samples(V32, tokens, 64, device, format=format)
    x = make.normal(tokens, 769)[:, 1:]  # off the boundary that wide loads need
    args = x, make.weight(139, 768), None
    assert fault(on_cuda(quantized_linear, args), args) is None


@pytest.mark.parametrize(("longest", "zeros"), [(63, range(32, 96)), (64, range(0))])
def test_a_gemm_skips_whole_blocks_of_unread_columns_only_while_every_context_is_short(device, longest, zeros):
    make = Samples(V32, 3, 64, device)
    x, weight = Activations.encode(make.normal(3, 256)), make.weight(139, 256)
    unread = Unread(torch.tensor([5, -1, longest], device=device), 64, 20, 100)
    want = cuda_linear.quantized_linear(x, weight, None)
    want[:, list(zeros)] = 0
    assert cuda_linear.quantized_linear(x, weight, None, unread=unread).equal(want)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_split_gemm_with_a_side(device, tokens):
    make = Samples(V32, tokens, 64, device)
    x = make.normal(tokens, 1024)
    args = x, make.weight(136, 1024), Side(x, make.weight(12, 1024, format="plain").data), 2
    assert fault(on_cuda(split_linear, args), args) is None


@pytest.mark.parametrize(
    ("shape", "format", "bias", "reason"),
    [
        ((7168, 16384), "fp8_block", False, "cannot hold"),
        ((256, 200), "fp8_block", False, "cannot hold"),
        ((256, 256), "mxfp4", False, "takes bfloat16 weights"),
        ((256, 256), "fp8_block", True, "has no bias"),
    ],
)
def test_other_gemms_stay_with_triton(shape, format, bias, reason):
    make = Samples(V32, 1, 64, META, format=format)
    args = make.normal(1, shape[1]), make.weight(*shape), make.normal(shape[0]) if bias else None
    launch = dataclasses.replace(Chooser.of("sm90"), here=False).choose(quantized_linear, args)
    assert launch.provider == "triton" and reason in dict(launch.rejected)["cuda"]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 3, 7])
@pytest.mark.parametrize("preset", ["deepseek-v3.2", "glm-5"])
def test_the_gemms_of_one_rank_of_eight(device, preset, tokens):
    sizes = dataclasses.replace(PRESETS[preset], num_attention_heads=PRESETS[preset].num_attention_heads // 8)
    for case in ("first GEMM", "query GEMM", "output GEMM", "router GEMM"):
        op, args = Samples(sizes, tokens, 64, device).case(case)
        assert fault(on_cuda(op, args), args) is None, case


def reference_scores(queries, cache, context, length):
    everywhere = torch.arange(length, device=queries.q.device).expand(len(queries.q), -1)
    slots = locate(context.block_table, context.requests, everywhere, cache.layout.page_size)
    rounded = queries.as_fp8()
    keys = cache.read(slots, torch.float32)
    return index_scores.formula(rounded.q[:, None], rounded.weights[:, None], keys, rounded.scale)[:, 0]


# Each token's request and position. Tokens that see 70 keys or fewer need no scores.
DRAFTS = [(0, 296 + i) for i in range(5)] + [(1, 68 + i) for i in range(4)] + [(2, 3), (0, 150), (2, 319), (2, 128)]


@pytest.mark.parametrize(
    ("preset", "rope_start", "page_size", "step", "changes"),
    [
        ("deepseek-v3.2", 0, 64, [(1, 300)], {}),
        ("glm-5", 64, 16, DRAFTS, {"blocks": 26, "keys_for_a_run": 1}),
        ("glm-5", None, 32, [(0, 5)] * 30 + DRAFTS[:4], {"blocks": 1, "keys_for_a_run": 1}),
    ],
    ids=["one token", "runs of drafts", "a run across 32 tokens"],
)
def test_scores(device, monkeypatch, preset, rope_start, page_size, step, changes):
    monkeypatch.setattr(tuning, "tuned", lambda default, *_: default | changes)
    samples = Samples(PRESETS[preset], len(step), 320, device, 3, page_size=page_size)
    queries, cache, (table, *_), _ = samples.case("indexer")[1]
    rotation = None if rope_start is None else queries.rotation._replace(start=rope_start)
    queries, context = queries._replace(rotation=rotation), Context(table, *torch.tensor(step, device=device).T)
    got, want = torch.full((len(step), 320), torch.nan, device=device), reference_scores(queries, cache, context, 320)
    write_scores(queries, cache, context, 70, got)
    for row, (_, position) in enumerate(step):
        if position < 70:
            assert got[row].isnan().all()
        else:
            assert row_error(got[row, : position + 1], want[row, : position + 1]) < 2e-3


def test_a_nan_key_gets_a_nan_score_and_spoils_no_other(device):
    queries, cache, context, _ = Samples(V32, 1, 64, device).case("indexer")[1]
    cache.data.view(-1)[5 * 128] = 0x7F
    scores = torch.zeros(1, 64, device=device)
    write_scores(queries, cache, context, 0, scores)
    assert scores.isnan().nonzero().tolist() == [[0, 5]]


@pytest.mark.parametrize(
    ("count", "how", "biased"),
    [
        (256, Routing(8, 8, 4, 2.5, True, 1e-20), True),
        (96, Routing(6, 3, 1, 1.0, False, 0.0, ranked_by=1), False),
        (70, Routing(40, 1, 1, 1.5, True, 1e-6), True),
    ],
)
def test_routing_picks_what_the_triton_kernel_does_in_its_order(device, count, how, biased):
    parts = torch.randn(3, 7, count, device=device)
    parts[:, 1], parts[:, 2], parts[0, 3, 37], parts[:, 4] = 0, torch.nan, -torch.nan, -torch.inf
    parts[:, 5] = parts[:, 5].round()  # ties
    parts[0, 6, 40:52] += 9  # all picks in one warp
    bias = torch.randint(3, (count,), device=device) / 8 if biased else None
    got, want = (kernel.route(Partial(parts, torch.float32), bias, how) for kernel in (cuda_routing, routing))
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize(("at_once", "has_shared"), [(1, True), (1, False), (0, True)])
def test_experts_whose_last_warp_has_few_columns(device, monkeypatch, at_once, has_shared):
    monkeypatch.setattr(tuning, "tuned", lambda default, *_: default | {"AT_ONCE": at_once})
    sizes = dataclasses.replace(
        PRESETS["glm-5"], hidden_size=1152, moe_intermediate_size=128, n_routed_experts=3, num_experts_per_tok=2
    )
    launch, (x, experts, weights, routed, shared, *rest) = Samples(sizes, 2, 64, device).launch("experts", "cuda")
    args = x, experts, weights, routed, shared if has_shared else None, *rest
    assert fault(dataclasses.replace(launch, preload=True), args) is None
