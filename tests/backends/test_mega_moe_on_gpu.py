"""The real Mega MoE against the reference, on whichever of its formats this card has. nvcc builds each case."""

import dataclasses
import warnings

import pytest
import torch

import dsa_compile
from dsa_compile.backends import targets
from dsa_compile.backends.checks.check import contracted, fault, row_error
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.vendors.deep_gemm.contracts import MEGA_MOE
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.ranks import ALONE
from dsa_compile.model.sharding import shard
from dsa_compile.ops.forms import Swiglu
from dsa_compile.serving.cuda_graphs import graphed
from tests import one_card
from tests.serving.test_ranks_on_gpu import as_the_command_does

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


def errors_between_ranks(ranks):
    """Of a compiled layer whose tokens Mega MoE sends, against one rank with all the experts."""
    warnings.filterwarnings("error", "dsa: .* is dropped")
    config = dataclasses.replace(one_card.CONFIG, num_hidden_layers=1, hidden_size=1024, moe_intermediate_size=768)
    source, device = Source("test", config, None, "fp8_block"), targets.default_device()
    model, whole = (source.load(shard(source.plan(), "data", each), device) for each in (ranks, ALONE))
    dsa_compile.arrange_weights(model)
    layer = torch.compile(model.model.layers[0].mlp, backend="dsa", options={"require": ["fuse_all_to_all"]})
    x, out = torch.empty(2, 5, 1024, dtype=torch.bfloat16, device=device)
    slots, errors = torch.tensor([0, 1, 2, 3, -1], device=device), []
    step = graphed(lambda: out.copy_(layer(x, slots)))
    torch.manual_seed(ranks.rank)
    for _ in range(3):
        x.normal_()
        step()
        errors.append(row_error(out[:4], whole.model.layers[0].mlp(x[:4])))
    return errors


def test_two_ranks_on_one_card_send_each_other_their_tokens(device, tmp_path):
    """The ranks take turns on the card, so each wait for the other lasts a time slice."""
    if reason := targets.missing("mega_moe") or (targets.target_of(device) != "sm90" and "it is chosen on sm90"):
        pytest.skip(reason)
    environment = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
    for errors in one_card.run(2, tmp_path, as_the_command_does, errors_between_ranks, **environment):
        assert max(errors) < 0.1, errors
