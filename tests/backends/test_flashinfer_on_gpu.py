"""The real FlashInfer against the reference and our kernel, on whichever of its formats this card has."""

import dataclasses

import pytest
import torch

from dsa_compile.backends import targets
from dsa_compile.backends.check import contracted, fault, row_error
from dsa_compile.backends.contracts.nvidia import BLOCKS, FLASHINFER, NVFP4, PER_TENSOR
from dsa_compile.backends.samples import Samples
from dsa_compile.model.config import PRESETS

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
