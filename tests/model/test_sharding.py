"""What each rank holds. Nothing here needs a second process."""

import dataclasses

import pytest
import torch

from dsa_compile import DsaError, load_model
from dsa_compile.model.checkpoints import build, calibration
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.checkpoints.safetensors_file import FileTensor
from dsa_compile.model.checkpoints.tensor_names import WeightNames, entries
from dsa_compile.model.checkpoints.tensor_parts import Stored
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.ranks import Ranks
from dsa_compile.model.sharding import MODES, shard
from dsa_compile.serving.explain import explain_layers
from tests import checkpoints

CPU = torch.device("cpu")


def share_of(source, mode, rank, size=2):
    return source.load(shard(source.plan(torch.float32), mode, Ranks(rank, size)), CPU)


def values(model):
    return {entry.name: (entry.weight.decode(torch.float32), entry.cut) for entry in entries(model)}


def assert_shares_make_the_whole(source, mode, size=2):
    shares = [values(share_of(source, mode, rank, size)) for rank in range(size)]
    for name, (whole, _) in values(share_of(source, mode, 0, 1)).items():
        parts, cuts = zip(*(share[name] for share in shares if name in share))
        if cuts[0]:
            parts = [torch.cat(parts, cuts[0].axis)]
            assert not parts[0][len(whole) :].any()
        assert all(part[: len(whole)].equal(whole) for part in parts), name


@pytest.mark.parametrize(("weights", "mode"), [("fp8_block", "tensor"), ("mxfp4", "expert"), ("nvfp4", "tensor")])
def test_a_presets_shares_make_the_whole(weights, mode):
    config = dataclasses.replace(PRESETS["tiny"], num_hidden_layers=2, n_routed_experts=4)
    assert_shares_make_the_whole(Source("tiny", config, None, weights), mode)


@pytest.mark.parametrize(("scheme", "mode"), [("nvfp4", "tensor"), ("fp8_block", "data")])
def test_a_checkpoints_shares_make_the_whole(folders, tmp_path, scheme, mode):
    assert_shares_make_the_whole(Source.open(checkpoints.quantized(folders["deepseek"], tmp_path, scheme)[0]), mode)


def test_ranks_that_would_split_a_block_of_scales_still_add_up_to_the_whole():
    """The MLPs have two blocks of rows, so four ranks cut them two ways, and are dealt whole experts."""
    source, x = (
        Source("tiny", dataclasses.replace(PRESETS["tiny"], num_hidden_layers=2, num_attention_heads=16), None),
        torch.randn(5, 256),
    )
    whole, shares = share_of(source, "tensor", 0, 1), [share_of(source, "tensor", rank, 4) for rank in range(4)]
    assert shares[3].model.layers[0].mlp.gate_proj.weight.shape == (128, 256)
    assert shares[3].model.layers[1].mlp.experts.held == range(6, 8)
    for i, layer in enumerate(whole.model.layers):
        torch.testing.assert_close(sum(share.model.layers[i].mlp(x) for share in shares), layer.mlp(x))


def test_a_vocabulary_may_leave_ranks_with_no_row():
    config = dataclasses.replace(PRESETS["tiny"], vocab_size=11, num_hidden_layers=1)
    assert_shares_make_the_whole(Source("tiny", config, None, "bf16"), "tensor", 4)


@pytest.mark.parametrize("mode", MODES)
def test_a_rank_reads_only_what_it_holds(folders, monkeypatch, mode):
    read, read_into = [], FileTensor.read_into

    def counting(tensor, buffer, where):
        read.append(buffer.nbytes)
        read_into(tensor, buffer, where)

    source = Source.open(folders["glm"])
    model, whole = shard(source.plan(), mode, Ranks(0, 2)), build.weight_bytes(source.plan())
    monkeypatch.setattr(FileTensor, "read_into", counting)
    assert build.weight_bytes(source.load(model, CPU)) == sum(read) < 0.8 * whole


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_each_hold_about_half_of_a_real_model(mode):
    source = Source.open("deepseek-v3.2")
    held = build.weight_bytes(shard(source.plan(), mode, Ranks(1, 2)))
    assert 0.5 < held / build.weight_bytes(source.plan()) < (0.515 if mode == "data" else 0.502)


@pytest.mark.parametrize(
    ("mode", "size", "message"),
    [
        ("tensor", 3, "self_attn.heads is 128, which does not divide among 3 ranks"),
        ("data", 6, "256 routed experts do not divide among 6 ranks"),
        ("tensor", 128, "192 rows of model.layers.0.self_attn.q_b_proj, but in fp8_block 128 rows share a scale"),
        ("pipeline", 2, "unknown parallel mode 'pipeline'"),
    ],
)
def test_what_does_not_divide_is_refused(mode, size, message):
    with pytest.raises(DsaError, match=message):
        shard(Source.open("deepseek-v3.2").plan(layers=4), mode, Ranks(0, size))


def test_the_activation_scale_of_a_stack_covers_a_shared_expert_in_it():
    plan = Source("tiny", PRESETS["tiny"], None, "fp8_block").plan(layers=2)
    names = [f"model.layers.1.mlp.{expert}.down_proj.input_scale" for expert in ("experts.0", "shared_experts")]
    calibration.declare(WeightNames(plan), names)
    for size, largest in ((1, 2.0), (2, 3.0)):
        experts = shard(plan, "data", Ranks(0, size)).model.layers[1].mlp.experts
        scales = calibration.Calibration(WeightNames(plan))
        for name, scale in zip(names, (2.0, 3.0)):
            scales.note(Stored.of(name, torch.tensor(scale)))
        scales.write(replace=True)
        assert experts.down_proj_input_scale == largest


def test_a_parallel_model_needs_a_process_group():
    with pytest.raises(DsaError, match="init_process_group"):
        load_model("tiny", parallel="tensor")


@pytest.mark.parametrize(
    ("mode", "changes"),
    [
        ("tensor", {}),
        ("expert", {}),
        ("data", {"shared_expert": 0, "gather_fp8": 1, "fuse_all_reduce": 0, "fuse_norm": 3}),
    ],
)
def test_every_pass_still_fires_on_a_share(every_library, mode, changes):
    """In `data` the shared expert is in the stack already."""
    source = Source("glm-5", dataclasses.replace(PRESETS["glm-5"], first_k_dense_replace=0), None)
    report = explain_layers(shard(source.plan(layers=1), mode, Ranks(3, 8)), {"target": "sm90"}, tokens=4)
    want = {"rms_norm": 4, "rope": 4, "routing": 1, "moe": 1, "sparse_mla": 1, "indexer": 1, "shared_expert": 1}
    want |= {"quantize": 6, "concat_gemms": 2, "cache_write": 2, "absorb": 2, "indexer_rope": 1, "physical_slots": 1}
    want |= {"activation_quant": 4, "gather_fp8": 0, "fuse_all_reduce": 2, "fuse_norm": 1} | changes
    assert {name: report.applied(name) for name in want} == want
    assert "reference" not in {kernel["provider"] for kernel in report.to_dict()["kernels"]}
