"""The real FlashInfer against the reference and our kernel, on whichever of its formats this card has."""

import dataclasses
import itertools

import pytest
import torch

from dsa_compile.backends import targets
from dsa_compile.backends.checks.check import contracted, fault, row_error
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.vendors.flashinfer.contracts import BLOCKS, FLASHINFER, NVFP4, PER_TENSOR
from dsa_compile.formats.fp8 import Activations, values_of
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.exchange import PENDING, Deal
from tests import one_card
from tests.serving.test_ranks_on_gpu import as_the_command_does

pytestmark = pytest.mark.gpu


def sample(device, format, preset, tokens):
    target = targets.target_of(device)
    if reason := targets.missing("flashinfer") or (format not in FLASHINFER.get(target, ()) and f"not on {target}"):
        pytest.skip(reason)
    sizes = dataclasses.replace(PRESETS[preset], n_routed_experts=16)
    return Samples(sizes, tokens, 64, device, format=format, target=target)


@pytest.mark.parametrize(("preset", "tokens"), [("deepseek-v3.2", 1), ("deepseek-v3.2", 37), ("glm-5", 1024)])
@pytest.mark.parametrize("format", [BLOCKS, PER_TENSOR, NVFP4])
def test_experts_match_the_reference_and_our_kernel(device, format, preset, tokens):
    samples = sample(device, format, preset, tokens)
    launch, args = samples.launch("routed experts", "flashinfer")
    args[1][2::3, 0] = args[1][2::3, 1]  # a pick of weight 0 may repeat an expert
    assert launch.kernel.refuses(*args) is None and fault(launch, args) is None
    if format != NVFP4:  # ours cannot read its swizzled scales
        ours = dataclasses.replace(samples, device=torch.device("meta")).launch("routed experts", "triton")[0]
        assert row_error(*(each.bind()(*contracted(each.kernel, args)) for each in (launch, ours))) < 0.15


@pytest.mark.parametrize("format", [BLOCKS, PER_TENSOR, NVFP4])
def test_a_cuda_graph_follows_new_picks_and_a_token_with_none_gets_zeros(device, format):
    launch, args = sample(device, format, "deepseek-v3.2", 37).launch("routed experts", "flashinfer")
    run, args, graph = launch.bind(), contracted(launch.kernel, args), torch.cuda.CUDAGraph()
    run(*args)
    with torch.cuda.graph(graph):
        replayed = run(*args)
    args[1].copy_(args[1].roll(1, 0))
    args[2][5] = 0
    graph.replay()
    assert replayed.equal(run(*args)) and replayed[4].any() and not replayed[5].any()


@pytest.mark.parametrize("format", [BLOCKS, PER_TENSOR, NVFP4])
def test_a_step_in_which_no_token_picks_this_ranks_experts_gives_zeros(device, format):
    launch, args = sample(device, format, "deepseek-v3.2", 1).launch("routed experts", "flashinfer")
    args[2].zero_()
    assert not launch.bind()(*contracted(launch.kernel, args)).any()


def sent_and_summed(deal, x, weights, experts):
    """Each expert multiplies by its number."""
    from dsa_compile.backends.vendors.flashinfer.collectives import dispatch

    rows, shares, picks = dispatch(x, weights, experts, deal)
    assert deal.group in PENDING, "the plain all-to-all served"
    gains = torch.where(picks // deal.held == deal.rank, shares * (picks + 1), 0).sum(1, keepdim=True)
    return deal.combine((values_of(rows) * gains).bfloat16(), picks)


def errors_of_the_all_to_all(ranks):
    from flashinfer.comm.mnnvl import MnnvlMemory

    MnnvlMemory.supports_mnnvl = staticmethod(
        lambda: True
    )  # no NVLink is needed, as both ranks' memory is on this card
    torch.manual_seed(ranks.rank)
    deal, errors = Deal(8, *ranks), []
    for encode, tokens in itertools.product((Activations.encode, torch.clone), (1, 37, 256)):
        weights, experts = torch.rand(tokens, 16, device="cuda").topk(8)
        experts[1:2] = -1
        x, graph = encode(torch.randn(tokens, 7168, device="cuda").bfloat16()), torch.cuda.CUDAGraph()
        sent_and_summed(deal, x, weights, experts)
        with torch.cuda.graph(graph):
            got = sent_and_summed(deal, x, weights, experts)
        experts.copy_(experts.roll(1, 0))
        graph.replay()
        errors.append(row_error(got, values_of(x) * (weights * (experts + 1)).sum(1, keepdim=True)))
    return errors


def test_its_all_to_all_between_two_ranks_on_one_card(device, tmp_path):
    if reason := targets.missing("flashinfer") or (targets.target_of(device) not in ("sm90", "sm100") and "no kernel"):
        pytest.skip(reason)
    for errors in one_card.run(2, tmp_path, as_the_command_does, errors_of_the_all_to_all):
        assert max(errors) < 0.015, errors
