"""Folders as each exporter writes them give the same values, or a message that names the ambiguity."""

import json
import shutil
import warnings

import pytest
import torch
import transformers
from safetensors.torch import save_file

from dsa_compile import DsaError, generate, load_model
from dsa_compile.formats.weights import Weight
from dsa_compile.model.checkpoints.checkpoint import INDEX
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.checkpoints.tensor_names import entries
from dsa_compile.model.families.deepseek.config import PRESETS, parse_config
from tests.checkpoints import FP8_BLOCKS, MX, PROMPTS, YARN, compressed, format_of, oracle, tensors_of, variant
from tests.model.test_sharding import assert_shares_make_the_whole

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Q = "model.layers.0.self_attn.q_a_proj.weight"
EXPERTS = "model.layers.1.mlp.experts"


def fp8(rows=128, columns=128, name="weight_scale", saved=lambda scale: scale):
    """An encoder gives a matrix's tensors by their last names, and the values that they stand for."""

    def encode(weight):
        grid = [-(-size // (block or size)) for size, block in zip(weight.shape, (rows, columns))]
        scale = 2.0 ** torch.randint(-9, -5, grid)
        steps = torch.kron(scale, torch.ones(rows or len(weight), columns or weight.shape[1]))
        steps = steps[: len(weight), : weight.shape[1]]
        codes = (weight / steps).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, name: saved(scale)}, codes.float() * steps

    return encode


def fp4(format, name="weight", tensor_scale=lambda scale: {"weight_scale_2": scale}):
    def encode(weight):
        coded = Weight.encode(weight, format, torch.tensor(6 * 448 / 2.0**11))
        extra = {} if format == "mxfp4" else tensor_scale(coded.tensor_scale)
        return {name: coded.data, "weight_scale": coded.scale} | extra, coded.decode(torch.float32)

    return encode


def e8m0(scale):
    return scale.to(torch.float8_e8m0fnu)


def exponents(scale):
    return (scale.log2() + 127).to(torch.uint8)


def declared(method, **settings):
    return {"quantization_config": {"quant_method": method} | settings}


def quark(weight, **settings):
    return declared("quark", global_quant_config={"weight": weight}, **settings)


def floats(bits, strategy, **settings):
    return {"type": "float", "num_bits": bits, "strategy": strategy, "symmetric": True} | settings


BLOCKS = declared("fp8", weight_block_size=[128, 128], scale_fmt="ue8m0")
COMPRESSED_BLOCKS = floats(8, "block", block_structure=[128, 128])
COMPRESSED_NVFP4 = fp4(
    "nvfp4", "weight_packed", lambda s: {"weight_global_scale": 1 / s[None], "input_global_scale": torch.ones(1)}
)
TWO_STAGES = [MX | {"group_size": 16, "scale_format": "float32"}, {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}]
MIXED_LAYERS = {
    f"model.layers.{i}.{part}": {"quant_algo": algorithm}
    for i in range(2)
    for part, algorithm in (("self_attn", "FP8"), ("mlp", "NVFP4"))
}
MIXED_GROUPS = {
    "group_0": {"targets": ["re:.*self_attn.*"], "weights": COMPRESSED_BLOCKS},
    "group_1": {"targets": ["Linear"], "weights": floats(4, "tensor_group", group_size=16)},
}
EXPORTS = {  # the config, and the encoder of attention and that of the MLPs
    "bf16 scales": (BLOCKS, fp8(name="weight_scale_inv", saved=torch.Tensor.bfloat16)),
    "E8M0 scales": (BLOCKS, fp8(name="weight_scale_inv", saved=e8m0)),
    "E8M0 scales as bytes": (BLOCKS, fp8(name="weight_scale_inv", saved=exponents)),
    "FP8 per tensor": (declared("fp8"), fp8(None, None, saved=torch.squeeze)),
    "Quark blocks": (quark(FP8_BLOCKS), fp8(saved=e8m0)),
    "Quark rows": (quark({"dtype": "fp8_e4m3", "qscheme": "per_channel"}), fp8(1, None, saved=torch.squeeze)),
    "Quark NVFP4": (quark(TWO_STAGES), fp4("nvfp4")),
    "Quark mixed": (quark(MX, layer_quant_config={"*self_attn*": {"weight": FP8_BLOCKS}}), fp8(), fp4("mxfp4")),
    "ModelOpt blocks": (declared("modelopt", quant_algo="fp8_pb_wo"), fp8(saved=lambda s: s[:, None, :, None])),
    "ModelOpt MXFP8": (declared("modelopt", quant_algo="MXFP8"), fp8(1, 32, saved=exponents)),
    "ModelOpt mixed": (
        declared("modelopt_mixed", quant_algo="MIXED_PRECISION", quantized_layers=MIXED_LAYERS),
        fp8(None, None, saved=torch.squeeze),
        fp4("nvfp4"),
    ),
    "compressed-tensors blocks": (compressed(floats(8, "block", block_structure=[64, 32])), fp8(64, 32)),
    "compressed-tensors rows": (compressed(floats(8, "channel")), fp8(1, None)),
    "compressed-tensors MXFP4": (compressed(floats(4, "group", group_size=32)), fp4("mxfp4", "weight_packed")),
    "compressed-tensors mixed": (compressed(None, config_groups=MIXED_GROUPS), fp8(), COMPRESSED_NVFP4),
}


def exported(folder, attention, mlp=None, also=()):
    """The tensors to store, and the value of every weight."""
    stored, values = {}, tensors_of(folder)
    for name, tensor in list(values.items()):
        parts = {name.rpartition(".")[2]: tensor}
        if format_of(name, "fp8_block") or name in also:
            parts, values[name] = (attention if "self_attn" in name else mlp or attention)(tensor)
        stored |= {f"{name.rpartition('.')[0]}.{key}": part.contiguous().clone() for key, part in parts.items()}
    return stored, values


def assert_holds(model, values):
    held = {entry.name: entry.weight.decode(torch.float32) for entry in entries(model)}
    torch.testing.assert_close(held, values, rtol=0, atol=0)


def stacked(tensors, suffixes, join=torch.cat):
    """With the experts as transformers holds them in memory."""
    for suffix in suffixes:
        gate, up, down = (
            [tensors.pop(f"{EXPERTS}.{e}.{projection}_proj.weight{suffix}") for e in range(8)]
            for projection in ("gate", "up", "down")
        )
        both = [(join if suffix else torch.cat)(pair) for pair in zip(gate, up)]
        tensors |= {
            f"{EXPERTS}.gate_up_proj{suffix}": torch.stack(both),
            f"{EXPERTS}.down_proj{suffix}": torch.stack(down),
        }
    return tensors


@pytest.mark.parametrize("export", EXPORTS)
def test_every_value_is_the_exporters(folders, tmp_path, export):
    config, *encoders = EXPORTS[export]
    stored, values = exported(folders["deepseek"], *encoders)
    with warnings.catch_warnings(action="error"):
        model = load_model(variant(folders["deepseek"], tmp_path, stored, **config))
    assert_holds(model, values)
    assert model.model.layers[1].mlp.experts.down_proj.itemsize == 1


def test_stacked_experts_as_transformers_saves_them(folders, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(folders["deepseek"]).save_pretrained(
        tmp_path, save_original_format=False
    )
    assert tensors_of(tmp_path)[f"{EXPERTS}.gate_up_proj"].ndim == 3
    assert_holds(load_model(tmp_path), tensors_of(folders["deepseek"]))
    for mode in ("tensor", "expert"):
        assert_shares_make_the_whole(Source.open(tmp_path), mode)


@pytest.mark.parametrize(("block", "join"), [(32, torch.cat), (128, torch.stack), (128, torch.cat)])
def test_stacked_experts_with_their_scales(folders, tmp_path, block, join):
    stored, values = exported(folders["deepseek"], fp8(block, 128, "weight_scale_inv"))
    config = declared("fp8", weight_block_size=[block, 128])
    folder = variant(folders["deepseek"], tmp_path, stacked(stored, ("", "_scale_inv"), join), **config)
    if (block, join) == (128, torch.cat):
        with pytest.raises(DsaError, match="ambiguous: gate has 96 rows"):
            load_model(folder)
    else:
        assert_holds(load_model(folder), values)


def test_what_cannot_stay_quantized_is_dequantized_with_a_warning(folders, tmp_path):
    stored, values = exported(folders["deepseek"], fp8(), also=(EMBEDDING, HEAD, "model.layers.1.mlp.gate.weight"))
    odd = f"{EXPERTS}.3.up_proj.weight"
    stored[odd] = values[odd]
    del stored[f"{odd}_scale"]
    folder = variant(folders["deepseek"], tmp_path, stored, **compressed(COMPRESSED_BLOCKS))
    with pytest.warns(UserWarning, match=f"dequantizing {EMBEDDING}, model.layers.1.mlp.gate.weight"):
        model = load_model(folder)
        assert_shares_make_the_whole(Source.open(folder), "data")
    assert_holds(model, values)
    assert model.model.layers[1].mlp.experts.formats == {"gate_up_proj": "plain", "down_proj": "plain"}


def test_two_spellings_of_one_scale_are_refused(folders, tmp_path):
    stored, _ = exported(folders["deepseek"], fp8())
    folder = variant(folders["deepseek"], tmp_path, stored | {f"{Q}_scale_inv": torch.ones(1, 2)}, **BLOCKS)
    with pytest.raises(DsaError, match=f"given twice, in {Q}_scale and in {Q}_scale_inv"):
        load_model(folder)


def test_weights_that_the_architecture_does_not_use(folders, tmp_path):
    tensors = tensors_of(folders["glm"])
    spare = {
        name.replace("layers.0", "layers.1"): t.clone() for name, t in tensors.items() if "0.self_attn.indexer" in name
    }
    with warnings.catch_warnings(action="error"):
        assert_holds(load_model(variant(folders["glm"], tmp_path / "spare", tensors | spare)), tensors)
    with pytest.warns(UserWarning, match=r"does not use model\.layers\.0\.self_attn\.indexer"):
        load_model(variant(folders["deepseek"], tmp_path / "dense", model_type="deepseek_v3", index_topk=0))
    with pytest.warns(UserWarning, match="does not use v_head.summary.weight"):
        load_model(
            variant(folders["glm"], tmp_path / "critic", tensors | {"v_head.summary.weight": torch.ones(1, 160)})
        )
    with pytest.warns(UserWarning, match="does not use model.layers.3"):
        assert len(load_model(variant(folders["glm"], tmp_path / "cut", num_hidden_layers=2)).model.layers) == 2


def test_the_index_chooses_among_copies(folders, tmp_path):
    folder, values = shutil.copytree(folders["glm"], tmp_path / "glm"), tensors_of(folders["glm"])
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    save_file({Q: -values[Q], HEAD: -values[HEAD]}, folder / "patch.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": index | {Q: "patch.safetensors"}}))
    assert_holds(load_model(folder), values | {Q: -values[Q]})
    (folder / INDEX).unlink()
    with pytest.raises(DsaError, match=r"is in both model-\S+ and patch.safetensors, and no"):
        load_model(folder)
    (folder / "patch.safetensors").unlink()
    assert_holds(load_model(folder), values)


def test_an_index_left_behind_by_an_earlier_save(folders, tmp_path):
    shutil.copy(folders["glm"] / INDEX, variant(folders["glm"], tmp_path))
    assert_holds(load_model(tmp_path), tensors_of(folders["glm"]))
    shutil.copytree(folders["glm"], tmp_path, dirs_exist_ok=True)
    with pytest.raises(DsaError, match="holds two models"):
        load_model(tmp_path)


@pytest.mark.parametrize("stored", ["another head", "the same head", "no head", "no embedding"])
def test_a_tie_flag_gives_transformers_tokens(folders, tmp_path, stored):
    tensors = tensors_of(folders["deepseek"])
    if stored == "the same head":
        tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors.pop({"no head": HEAD, "no embedding": EMBEDDING}.get(stored), None)
    model = load_model(variant(folders["deepseek"], tmp_path, tensors, tie_word_embeddings=True))
    assert (model.lm_head is not None) == (stored == "another head")
    assert generate(model, PROMPTS, max_new_tokens=1, backend="eager").tokens == oracle(tmp_path, 1)[0]


SCALING = {key: value for key, value in YARN.items() if key != "rope_theta"}


@pytest.mark.parametrize(
    ("saved", "overrides"),
    [
        ({"rope_scaling": SCALING, "rope_theta": 8e6}, None),
        ({"rope_scaling": SCALING, "rope_parameters": {"rope_type": "default", "rope_theta": 8e6}}, None),
        ({"rope_scaling": {"factor": 8}, "rope_parameters": YARN | {"rope_theta": 8e6, "factor": 2}}, None),
        ({"rope_parameters": SCALING, "rope_theta": 8e6}, None),
        ({"rope_parameters": {"rope_theta": 8e6}}, {"rope_scaling": SCALING}),
        ({"rope_scaling": {"type": "yarn", "factor": 2}, "rope_theta": 8e6}, {"rope_parameters": SCALING}),
        ({"rope_parameters": YARN}, {"rope_theta": 8e6}),
    ],
)
def test_rope_settings_split_over_old_and_new_keys(tmp_path, saved, overrides):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "glm_moe_dsa"} | saved))
    config = Source.open(tmp_path, overrides=overrides).config
    assert (config.rope_theta, config.yarn.factor, config.yarn.original_max_position_embeddings) == (8e6, 8, 32)


@pytest.mark.parametrize("name", ["DeepseekV32", "GlmMoeDsa"])
def test_keys_that_are_left_out_mean_what_they_do_in_transformers(name):
    theirs = getattr(transformers, f"{name}Config")()
    ours = parse_config({"model_type": theirs.model_type})
    shared = {key: value for key, value in vars(ours).items() if type(value) in (int, float) and hasattr(theirs, key)}
    assert len(shared) > 20 and shared == {key: getattr(theirs, key) for key in shared}
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"] != PRESETS["glm-5"].rope_theta
