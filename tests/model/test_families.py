"""Dense DeepSeek-V3, Kimi K2 and Hy4, against transformers in float32."""

import dataclasses
import json

import pytest
import torch
import transformers

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.formats.weights import Weight
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import parse_config
from dsa_compile.model.ranks import Ranks
from dsa_compile.model.sharding import shard
from tests import checkpoints
from tests.helpers import Rewriting, in_runner
from tests.model.test_against_transformers import agrees


@pytest.fixture(scope="module")
def kin(tmp_path_factory):
    """Each family's folder, and transformers' answers."""
    with torch.no_grad():
        folders = {family: checkpoints.write(family, tmp_path_factory.mktemp(family)) for family in checkpoints.KIN}
        return {family: (folder, checkpoints.oracle(folder)) for family, folder in folders.items()}


@pytest.mark.parametrize("family", checkpoints.KIN)
@pytest.mark.parametrize(("page_size", "chunk"), [(64, None), (4, 17)])
def test_the_plain_model(kin, family, page_size, chunk):
    folder, want = kin[family]
    assert agrees(dsa_compile.load_model(folder), want, backend="eager", page_size=page_size, prefill_chunk=chunk)


@pytest.mark.parametrize(
    ("family", "expected"),
    [("v3", {"dense_mla": 1, "indexer": 0}), ("moonlight", {"dense_mla": 1}), ("hy4", {"sparse_mla": 2, "indexer": 1})],
)
def test_the_rewritten_model(kin, family, expected):
    folder, want = kin[family]
    with in_runner(rewriting := Rewriting()):
        assert agrees(dsa_compile.load_model(folder), want, prefill_chunk=50)
    expected = expected | {"routing": 1, "moe": 1}
    assert {name: rewriting.applied(name) for name in expected} == expected


def test_kimi_k2_is_v3_under_another_name(kin, tmp_path):
    folder, want = kin["v3"]
    model = dsa_compile.load_model(checkpoints.variant(folder, tmp_path, model_type="kimi_k2"))
    assert agrees(model, want, backend="eager")


def test_drafts_leave_a_dense_model_s_tokens_alone():
    config = parse_config(checkpoints.SIZES | {"model_type": "deepseek_v3", "index_topk": 0, "n_group": 4})
    source = Source("dense", dataclasses.replace(config, num_hidden_layers=2), None, "bf16")
    model = source.load(source.plan(torch.float32, mtp=True), torch.device("cpu"))
    plain, drafted = (
        dsa_compile.generate(model, checkpoints.PROMPTS, max_new_tokens=5, ignore_eos=True, backend="eager", mtp=n)
        for n in (0, 2)
    )
    assert plain.tokens == drafted.tokens


def test_hy4_takes_the_names_of_checkpoints_and_of_transformers(kin):
    folder, want = kin["hy4"]
    assert "model.layers.0.self_attn.learnable_sink_param" in checkpoints.tensors_of(folder)
    model = dsa_compile.load_model(folder)
    for parameter in model.parameters():
        parameter.zero_()
    dsa_compile.update_weights(model, transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict())
    assert agrees(model, want, backend="eager")


def test_a_rank_of_hy4_holds_its_heads_gates_and_sinks(kin):
    source = Source.open(kin["hy4"][0])
    whole, share = (
        source.load(shard(source.plan(), "tensor", ranks), torch.device("cpu")).model.layers[0].self_attn
        for ranks in (Ranks(), Ranks(1, 2))
    )
    assert share.sinks.equal(whole.sinks[2:])
    assert share.linear_gate.weight.equal(whole.linear_gate.weight.chunk(2)[1])


def test_a_rank_holds_its_heads_of_queries_that_have_no_latent(kin):
    source = Source.open(kin["moonlight"][0])
    share = source.load(shard(source.plan(), "tensor", Ranks(1, 2)), torch.device("cpu")).model.layers[0].self_attn
    assert share.q_proj.weight.equal(
        checkpoints.tensors_of(kin["moonlight"][0])["model.layers.0.self_attn.q_proj.weight"][128:]
    )


def test_mxfp8_is_held_as_stored_or_regrouped(kin, tmp_path):
    folder, name = kin["hy4"][0], "model.layers.0.self_attn.o_proj.weight"
    tensors = checkpoints.tensors_of(folder)
    weight = Weight.encode(tensors[name] * 2.0 ** torch.randint(4, (160, 1)), "mxfp8")
    tensors |= {name: weight.data, f"{name}_scale": weight.scale}
    checkpoints.variant(
        folder, tmp_path, tensors, quantization_config={"quant_method": "modelopt", "quant_algo": "MXFP8"}
    )
    stored, regrouped = (
        dsa_compile.load_model(tmp_path, weights=weights).model.layers[0].self_attn.o_proj.stored("weight")
        for weights in (None, "fp8_block")
    )
    assert (stored.format, regrouped.format) == ("mxfp8", "fp8_block") and stored.scale.equal(weight.scale)
    want, got = weight.decode(torch.float32), regrouped.decode(torch.float32)
    normal = want.abs() >= regrouped.scale.max() * 2**-6  # e4m3's subnormals start below
    assert got[normal].equal(want[normal]) and (got - want).abs().max() <= regrouped.scale.max() * 2**-10
    with pytest.raises(DsaError, match="a checkpoint brings its own"):
        dsa_compile.load_model(folder, weights="fp8_block")


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("v3", {"index_topk": 12}, "dense attention, but index_topk is set"),
        ("hy4", {"gating_type": "headwise"}, "gating_type is 'headwise'"),
        ("hy4", {"hc_mult": 0}, "hc_mult cannot be 0"),
    ],
)
def test_what_the_model_does_not_implement_is_refused(kin, family, change, message):
    with pytest.raises(DsaError, match=message):
        parse_config(json.loads((kin[family][0] / "config.json").read_text()) | change)


def test_hy4_s_drafter_is_refused(kin):
    with pytest.raises(DsaError, match="cannot run the multi-token prediction layer of hy_v4"):
        dsa_compile.load_model(kin["hy4"][0], mtp=True)


def test_another_family_s_settings_are_ignored_as_in_transformers():
    assert parse_config({"model_type": "glm_moe_dsa", "swiglu_limit": 7.0, "hc_mult": 4}).swiglu_limit == 0


@pytest.mark.parametrize(("preset", "billions"), [("deepseek-v3", 671), ("kimi-k2", 1026), ("hy4", 770)])
def test_presets_have_the_published_sizes(preset, billions):
    assert round(sum(p.numel() for p in Source.open(preset, "bf16").plan().parameters()) / 1e9) == billions
