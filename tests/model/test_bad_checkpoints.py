"""Bad checkpoints are refused by name before a weight is read; oddly saved ones load the same."""

import json
import shutil

import pytest
import torch

from dsa_compile import DsaError, load_model
from dsa_compile.model.checkpoints.checkpoint import INDEX
from dsa_compile.model.checkpoints.load_model import Source
from tests.checkpoints import SCHEMES, YARN, compressed, quantized, tensors_of, variant

Q = "model.layers.0.self_attn.q_a_proj.weight"
UP = "model.layers.0.mlp.up_proj.weight"


def refused(folder, message, **settings):
    with pytest.raises(DsaError, match=message):
        Source.open(folder).plan(**settings)


@pytest.fixture
def sharded(folders, tmp_path):
    return shutil.copytree(folders["glm"], tmp_path / "a folder")


def test_missing_shard(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    refused(sharded, f"shard {shard.name} is missing")


def test_truncated_shard(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-100])
    refused(sharded, f"{shard.name} is truncated")


@pytest.mark.parametrize("name", ["../other.safetensors", "/tmp/other.safetensors", "a/../../b.safetensors"])
def test_an_index_cannot_leave_its_folder(sharded, name):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {Q: name}}))
    refused(sharded, "points outside")


def test_pickles_are_not_loaded(folders, tmp_path):
    shutil.copy(folders["glm"] / "config.json", tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    refused(tmp_path, "pickled weights are never loaded")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama"}, "unknown model type 'llama'"),
        ({"quantization_config": {"quant_method": "awq"}}, "unknown quantization method 'awq'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128]}}, "weight_block_size"),
        (
            {"quantization_config": {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}}},
            "int4",
        ),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({"quantization_config": "fp8"}, "malformed"),
        ({"q_lora_rank": 96}, rf"{Q} has shape \[128, 160\], but the config implies \[96, 160\]"),
        ({"hidden_size": "wide"}, "hidden_size must be int"),
        ({"index_topk": 0}, "index_topk cannot be 0"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"n_group": 3}, "groups"),
        ({"n_group": 8, "topk_group": 4}, "n_group 8 leaves one expert"),
        ({"hidden_size": 10**400}, "hidden_size must be int"),
        ({"vocab_size": 1e20}, "vocab_size cannot be"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers cannot be 1000000: the limit is 512"),
        ({"n_routed_experts": 10**7}, "the limit is 4096"),
        ({"n_routed_experts": 4096}, "is missing model.layers.1.mlp.experts.8.gate_proj"),
        ({"num_hidden_layers": 512, "mlp_layer_types": None}, "is missing model.layers.2.input_layernorm"),
        ({"q_lora_rank": None}, "q_lora_rank is null, but the indexer"),
        ({"kv_lora_rank": None}, "kv_lora_rank must be int, got null"),
        ({"hidden_act": None}, "hidden_act is None"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling is set"),
        ({"rope_parameters": YARN | {"apply_yarn_scaling": False}}, "apply_yarn_scaling is False"),
        ({"rms_norm_eps": -1e-6}, "rms_norm_eps cannot be"),
        ({"routed_scaling_factor": float("nan")}, "routed_scaling_factor must be float"),
        ({"index_topk_pattern": 5}, "index_topk_pattern cannot be 5"),
        ({"index_topk_pattern": "FX"}, "index_topk_pattern needs an F or an S"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_parameters": YARN | {"rope_theta": 1}}, "rope_theta must be more than 1"),
        ({"rope_parameters": YARN | {"beta_fast": 0}}, "beta_fast must be positive"),
        ({"rope_parameters": YARN | {"factor": -2}}, "factor must be positive"),
        ({"rope_parameters": YARN | {"original_max_position_embeddings": 0}}, "original_max_position_embeddings"),
        ({"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_theta": 5e4, "rope_scaling": {"type": "yarn", "factor": 2}}, "rope_theta is both 50000.0 and"),
        (compressed({"type": "int", "num_bits": 4}), "unknown compressed-tensors scheme"),
        (compressed({"type": "float", "num_bits": 8, "symmetric": False}), "zero points"),
        (compressed(None, transform_config={"config_groups": {"u": {"apply": [{"location": "input"}]}}}), "rotates"),
    ],
)
def test_bad_config(folders, tmp_path, config, message):
    refused(variant(folders["deepseek"], tmp_path, **config), message)


def test_missing_and_unconsumed_tensors(folders, tmp_path):
    tensors = tensors_of(folders["deepseek"])
    refused(
        variant(folders["deepseek"], tmp_path, tensors | {Q + "_scale_inv": torch.ones(1, 2)}),
        f"consumes {Q}_scale_inv",
    )
    strays = [Q.replace("weight", suffix) for suffix in ("pre_quant_scale", "bias", "lora_A.weight")]
    for stray in (*strays, "model.layers.1.post_mlp_layernorm.weight"):
        refused(variant(folders["deepseek"], tmp_path, tensors | {stray: torch.ones(1)}), f"consumes {stray}")
    del tensors[Q]
    refused(variant(folders["deepseek"], tmp_path, tensors), f"missing {Q}")


def test_the_mtp_layer_and_cut_layers_may_be_left(folders, tmp_path):
    folder = variant(
        folders["deepseek"],
        tmp_path,
        tensors_of(folders["deepseek"]) | {"model.layers.2.enorm.weight": torch.ones(160)},
    )
    assert len(load_model(folder, layers=1).model.layers) == 1
    refused(folder, "--mtp needs a multi-token prediction layer", mtp=True)
    refused(folder, "--layers must be between 1 and 2", layers=3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bad_scales(folders, tmp_path, scheme):
    packed, _ = quantized(folders["deepseek"], tmp_path / "q", scheme)
    tensors, name = tensors_of(packed), UP + ("_scale_inv" if scheme == "fp8_block" else "_scale")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    refused(variant(packed, packed, {k: t for k, t in tensors.items() if k != name}), f"missing {name}")
    refused(variant(packed, packed, tensors | {name: tensors[name][:1].clone()}), f"{name} has shape")
    tensors[name].view(torch.uint8)[0, :4] = 255
    with pytest.raises(DsaError, match=f"{name} holds a NaN"):
        load_model(variant(packed, packed, tensors))


def test_a_packed_tensor_that_the_config_excludes(folders, tmp_path):
    packed, _ = quantized(folders["deepseek"], tmp_path / "q", "mxfp4")
    tensors = {key: tensor.clone() for key, tensor in tensors_of(packed).items()}
    refused(
        variant(packed, packed, tensors, quantization_config=SCHEMES["mxfp4"] | {"exclude": ["*.mlp.*"]}),
        "leaves it unquantized",
    )


def test_config_as_people_save_it(folders, tmp_path):
    folder, want = variant(folders["deepseek"], tmp_path / "with spaces"), Source.open(folders["deepseek"]).config
    raw = json.loads((folder / "config.json").read_text())
    rope = raw.pop("rope_parameters")
    raw |= {
        "rope_theta": int(rope.pop("rope_theta")),
        "torch_dtype": raw.pop("dtype"),
        "surprise": [1],
        "eos_token_id": 1.0,
        "attention_bias": None,
    }
    raw |= {"rope_scaling": rope | {"type": rope.pop("rope_type"), "factor": 8}, "hidden_size": 160.0, "head_dim": 192}
    (tmp_path / "link").symlink_to(folder)
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "config.json").write_bytes(json.dumps(raw, indent=1).replace("\n", "\r\n").encode(encoding))
        model = load_model(tmp_path / "link")
        assert model.config == want and model.dtype == torch.float32


def test_a_model_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(DsaError, match=r"67\d\.\d GB of weights will not fit"):
        load_model("deepseek-v3.2")


def test_router_and_key_norm_keep_float32_in_a_bf16_model(folders):
    layer = load_model(folders["deepseek"], dtype=torch.bfloat16).model.layers[1]
    kept = {name for name, p in layer.named_parameters() if p.dtype == torch.float32}
    assert kept == {
        "mlp.gate.weight",
        "mlp.gate.e_score_correction_bias",
        *(f"self_attn.indexer.k_norm.{n}" for n in ("weight", "bias")),
    }


def test_presets_have_the_published_schedule_and_scale():
    glm, v32 = (Source.open(name).config for name in ("glm-5.2", "deepseek-v3.2"))
    assert [i for i in range(78) if glm.has_indexer(i)] == [0, 1, 2, *range(6, 75, 4)]
    assert (round(v32.softmax_scale, 6), glm.softmax_scale) == (0.135234, 0.0625)
