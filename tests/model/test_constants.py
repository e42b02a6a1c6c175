"""Constants and defaults are vLLM's and SGLang's, on weights whose size makes each one matter."""

import dataclasses
import math

import pytest
import torch

import dsa_compile
from dsa_compile import CacheLayout, DsaError, PagedCache
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS, parse_config
from dsa_compile.model.layers import Rotary
from dsa_compile.ops.batch import Batch
from tests import checkpoints
from tests.helpers import Rewriting
from tests.model.test_against_transformers import agrees

SMALL = ("q_a_proj.weight", "kv_a_proj_with_mqa.weight", "indexer.wk.weight", "embed_tokens.weight")


@pytest.mark.parametrize("family", ["glm", "hy4"])
def test_each_norm_has_the_engines_eps(tmp_path, family):
    """With these weights, the norms' inputs have mean squares of about their eps."""
    folder = checkpoints.write(family, tmp_path / "usual")
    tensors = {name: t * 0.003 if name.endswith(SMALL) else t for name, t in checkpoints.tensors_of(folder).items()}
    folder = checkpoints.variant(folder, tmp_path / "small", tensors, rms_norm_eps=1e-5)
    model, want = dsa_compile.load_model(folder), checkpoints.oracle(folder)
    assert agrees(model, want, backend="eager")
    attention = model.model.layers[0].self_attn
    for norm, other in (
        (attention.q_a_layernorm, 1e-6),
        (attention.kv_a_layernorm, 1e-6),
        (attention.indexer.k_norm, 1e-5),
    ):
        right, norm.eps = norm.eps, other
        assert not agrees(model, want, backend="eager")
        norm.eps = right


M = 1 + 0.1 * math.log(40)


@pytest.mark.parametrize(
    ("given", "gain", "softmax"),
    [
        ({}, M, 1),
        ({"mscale": 1, "mscale_all_dim": 1}, 1, M**2),
        ({"mscale_all_dim": 1}, 1, M**2),
        ({"mscale": 0.5}, (1 + M) / 2, 1),
        ({"mscale": 0}, 1, 1),
    ],
)
def test_yarn_scales_cos_sin_and_softmax_as_the_engines_do(given, gain, softmax):
    rope = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096} | given
    config = parse_config({"model_type": "deepseek_v32", "rope_scaling": rope})
    cos, _ = Rotary(config.qk_rope_head_dim, config.rope_theta, config.yarn)(torch.zeros(1))
    assert (float(cos[0, 0]), config.softmax_scale * 192**0.5) == pytest.approx((gain, softmax))


@pytest.mark.parametrize(
    ("family", "key", "means"),
    [
        ("deepseek_v3", "q_lora_rank", None),
        ("deepseek_v3", "n_shared_experts", 0),
        ("deepseek_v3", "norm_topk_prob", False),
        ("deepseek_v3", "rope_interleave", False),
        ("deepseek_v3", "index_topk", 0),
        ("glm_moe_dsa", "num_nextn_predict_layers", 0),
        ("glm_moe_dsa", "indexer_types", ()),
        ("hy_v4", "swiglu_limit", 0),
        ("hy_v4", "learnable_sink", False),
        ("hy_v4", "head_dtype", "float32"),
    ],
)
def test_a_null_means_what_it_does_to_the_engines(family, key, means):
    assert getattr(parse_config({"model_type": family, key: None}), key) == means


@pytest.mark.parametrize("key", ["n_routed_experts", "first_k_dense_replace", "rms_norm_eps", "index_topk"])
def test_a_null_with_no_meaning_is_not_taken_for_the_default(key):
    with pytest.raises(DsaError, match=f"{key} must be .*, got null"):
        parse_config({"model_type": "deepseek_v32", key: None})


def test_fp4_keys_with_outliers_keep_most_picks():
    source = Source("test", dataclasses.replace(PRESETS["tiny"], num_hidden_layers=1, index_topk=64), None, "bf16")
    model, at = source.load(source.plan(torch.float32), torch.device("cpu")).model, torch.arange(512)
    indexer, batch = model.layers[0].self_attn.indexer, Batch(at, at * 0, at, torch.arange(8)[None])
    indexer.k_norm.bias[[40, 70, 100]] = 12.0
    inputs = torch.randn(512, 256), torch.randn(512, 128), model.rotary(at), batch

    def picks(kind, run=indexer):
        cache = PagedCache.allocate(CacheLayout(kind, 128, 64), 8, torch.float32, "cpu")
        return run(*inputs, cache)[-64:]

    def recall(got):
        return (got[..., None] == picks("plain")[:, None]).any(-1).float().mean()

    rotated = recall(picks("fp4_keys"))
    compiled = recall(picks("fp4_keys", torch.compile(indexer, backend=(rewriting := Rewriting()))))
    assert rewriting.applied("indexer") == 1 and abs(compiled - rotated) < 0.01
    indexer.hadamard.copy_(torch.eye(128))
    assert rotated > 0.8 and recall(picks("fp4_keys")) < rotated - 0.05
