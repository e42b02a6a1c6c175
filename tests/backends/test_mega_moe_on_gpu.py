"""The real Mega MoE against the reference, on whichever of its formats this card has. nvcc builds each case."""

import dataclasses

import pytest
import torch

from dsa_compile.backends import targets
from dsa_compile.backends.check import contracted, fault
from dsa_compile.backends.contracts.nvidia import MEGA_MOE
from dsa_compile.backends.samples import Samples
from dsa_compile.model.config import PRESETS
from dsa_compile.ops.forms import Swiglu

pytestmark = pytest.mark.gpu
SIZES = dataclasses.replace(PRESETS["deepseek-v3.2"], n_routed_experts=16, moe_intermediate_size=512)


@pytest.mark.parametrize("format", [format for formats in MEGA_MOE.values() for format in formats])
def test_clamped_experts_match_the_reference_and_a_cuda_graph_follows_new_picks(device, format):
    target = targets.target_of(device)
    if reason := targets.missing("mega_moe") or (format not in MEGA_MOE.get(target, ()) and f"not on {target}"):
        pytest.skip(reason)
    launch, args = Samples(SIZES, 37, 64, device, format=format, target=target).launch("routed experts", "mega_moe")
    args = *args, Swiglu(limit=1.5).formula()
    args[1][2::3, 0] = args[1][2::3, 1]  # a pick of weight 0 may repeat an expert
    assert launch.kernel.refuses(*args) is None and fault(launch, args) is None

    run, args, graph = launch.bind(), contracted(launch.kernel, args), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run(*args)
    args[1].copy_(args[1].roll(3, 0))
    args[2][5] = 0
    graph.replay()
    assert replayed.equal(run(*args)) and replayed[4].any() and not replayed[5].any()
