"""Kimi K2.5 and Moonlight against transformers in float32."""

import functools
import json
import os
from unittest import mock

import pytest
import torch
import transformers

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.sharding import shard
from tests import checkpoints
from tests.helpers import Rewriting, in_runner
from tests.model.oracles import assert_same_answers, generated, with_random_weights
from tests.serving.test_ranks import ON_CPU

TEXT = {key: value for key, value in checkpoints.SIZES.items() if not key.startswith("index")}
TEXT |= {"num_hidden_layers": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 64}
TEXT |= {"rope_parameters": checkpoints.YARN}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True, "actorder": None}
KEPT = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]


def stock_model():
    config = transformers.Kimi_K25Config(
        text_config=dict(TEXT), vision_config=VISION, projection_hidden_size=16, tie_word_embeddings=False
    )
    return with_random_weights(transformers.Kimi_K25ForConditionalGeneration(config))


def in_words(integers):
    """Eight to an int32, the first in its lowest bits, each with 8 added."""
    return ((integers + 8).unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """An oracle whose routed experts lie on INT4's grid, and its checkpoint as Moonshot lays one out."""
    folder = tmp_path_factory.mktemp("kimi")
    stock_model().save_pretrained(folder / "stock")
    plain = {
        name.replace("model.blocks", "model.layers"): t for name, t in checkpoints.tensors_of(folder / "stock").items()
    }
    packed = {name: tensor for name, tensor in plain.items() if ".experts." not in name}
    for name in sorted(plain.keys() - packed.keys()):
        rows, columns = plain[name].shape
        integers, scales = torch.randint(-8, 8, (rows, columns)), (torch.randn(rows, columns // 32) / 40).bfloat16()
        packed |= {f"{name}_packed": in_words(integers), f"{name}_scale": scales}
        packed[f"{name}_shape"] = torch.tensor([rows, columns], dtype=torch.int32)
        plain[name] = integers * scales.float().repeat_interleave(32, 1)
    checkpoints.variant(folder / "stock", folder / "plain", plain)
    oracle = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(folder / "plain", dtype=torch.float32)
    text = TEXT | {"model_type": "kimi_k2"} | checkpoints.compressed(INT4, format="pack-quantized", ignore=KEPT)
    return oracle, checkpoints.variant(folder / "stock", folder / "packed", packed, text_config=text)


@pytest.mark.filterwarnings("error")
def test_what_transformers_saves_and_holds_loads_without_its_vision_tower(tmp_path):
    oracle = stock_model()
    oracle.save_pretrained(tmp_path)
    model = dsa_compile.load_model(tmp_path)
    assert_same_answers(oracle, generated(model, page_size=4, prefill_chunk=17))
    for parameter in model.parameters():
        parameter.zero_()
    dsa_compile.update_weights(model, oracle.state_dict())
    assert_same_answers(oracle, generated(model))


def test_int4_experts_stay_packed_and_reach_the_experts_op(published):
    oracle, folder = published
    model = dsa_compile.load_model(folder)
    assert model.model.layers[1].mlp.experts.down_proj.shape == (8, 160, 32)
    with in_runner(rewriting := Rewriting()):
        assert_same_answers(oracle, generated(model, backend="dsa", prefill_chunk=50))
    assert rewriting.applied("moe") == rewriting.applied("dense_mla") == 1
    assert not any("dequantize" in str(node.target) for graph in rewriting.graphs for node in graph.nodes)


def test_packed_words_update_a_model(published):
    oracle, folder = published
    model = dsa_compile.load_model(folder)
    for parameter in model.parameters():
        parameter.zero_()
    dsa_compile.update_weights(model, checkpoints.tensors_of(folder))
    assert_same_answers(oracle, generated(model))


def test_the_words_are_those_of_compressed_tensors():
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    integers = torch.randint(-8, 8, (3, 64))
    assert in_words(integers).equal(helpers.pack_to_int32(integers.to(torch.int8), 4))


@torch.no_grad()
def on_each_rank(folders, ranks):
    sources = [Source.open(folder) for folder in folders]
    models = (source.load(shard(source.plan(), "tensor", ranks), torch.device("cpu")) for source in sources)
    return [generated(model, prefill_chunk=17) for model in models]


def test_two_ranks_of_kimi_and_of_moonlight(published, tmp_path):
    config = transformers.DeepseekV3Config(**TEXT | {"q_lora_rank": None, "n_shared_experts": 2})
    moonlight = with_random_weights(transformers.DeepseekV3ForCausalLM(config))
    moonlight.save_pretrained(tmp_path)
    with mock.patch.dict(os.environ, ON_CPU):
        results = run_on_ranks(functools.partial(on_each_rank, [published[1], tmp_path]), 2)
    for oracle, result in zip((published[0], moonlight), results, strict=True):
        assert_same_answers(oracle, result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": 128}, "integers of 4 bits in groups of 32"),
        ({"symmetric": False}, "zero points"),
        ({"actorder": "group"}, "actorder"),
    ],
)
def test_other_integer_schemes_are_refused(published, tmp_path, change, message):
    config = json.loads((published[1] / "config.json").read_text())
    config["text_config"] |= checkpoints.compressed(INT4 | change)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(DsaError, match=message):
        dsa_compile.load_model(tmp_path)


@pytest.mark.parametrize(("preset", "gigabytes"), [("kimi-k2.5", 594), ("moonlight", 32)])
def test_presets_have_the_published_sizes(preset, gigabytes):
    model = dsa_compile.load_model(preset, device="meta")
    assert round(sum(parameter.nbytes for parameter in model.parameters()) / 1e9) == gigabytes
