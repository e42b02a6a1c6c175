"""GLM-5.3-Flash against transformers in float32. The prompts are many times the top-k."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.model.families.glm5_next.config import GLM_FLASH, INDEXED, LINEAR, GlmFlashConfig
from tests import checkpoints
from tests.helpers import Rewriting, in_runner
from tests.model.oracles import assert_same_answers, drafted_on_two_ranks, generated, with_random_weights

SIZES = {"vocab_size": 200, "pad_token_id": None, "hidden_size": 64, "intermediate_size": 96, "swiglu_limit": 0.9}
SIZES |= {"moe_intermediate_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 3, "rms_norm_eps": 0.01}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32}
SIZES |= {"qk_nope_head_dim": 16, "v_head_dim": 24, "hc_sinkhorn_iters": 3, "hc_eps": 0.01}
SIZES |= {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 12, "index_kpool": 4, "num_nextn_predict_layers": 1}
SIZES |= {"linear_attn_config": {"num_heads": 4, "head_dim": 8, "short_conv_kernel_size": 4, "gate_lower_bound": -0.5}}
LAYERS = {"num_hidden_layers": 2, "layer_types": [LINEAR, INDEXED], "mlp_layer_types": ["dense", "sparse"]}
VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64}
VISION |= {"projection_intermediate_size": 16}
PREFIX = "model.language_model.layers"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A model of transformers', and the folder that it saved, which has the published names."""
    config = transformers.Glm5NextConfig(text_config=SIZES | LAYERS, vision_config=VISION)
    with torch.no_grad():
        model = with_random_weights(transformers.Glm5NextForConditionalGeneration(config))
    model.save_pretrained(folder := tmp_path_factory.mktemp("glm"))
    return model, folder


@pytest.mark.parametrize(("page_size", "chunk"), [(64, None), (4, 17), (1, 2)])
def test_the_plain_model(stock, page_size, chunk):
    oracle, folder = stock
    assert_same_answers(oracle, generated(dsa_compile.load_model(folder), page_size=page_size, prefill_chunk=chunk))


def test_the_rewritten_model(stock):
    oracle, folder = stock
    with in_runner(rewriting := Rewriting()):
        assert_same_answers(oracle, generated(dsa_compile.load_model(folder), backend="dsa", prefill_chunk=50))
    expected = {"recurrences": 4, "softmax_pool": 1, "indexer": 1, "sparse_mla": 1, "moe": 1}
    assert {name: rewriting.applied(name) for name in expected} == expected


@pytest.fixture(scope="module")
def with_drafter(stock, tmp_path_factory):
    """transformers has no drafter. This one has the weights of the last layer, without its streams."""
    tensors = checkpoints.tensors_of(stock[1])
    own = {f"{name}norm.weight": 1 + torch.randn(64) / 5 for name in ("e", "h", "shared_head.")}
    own["eh_proj.weight"] = torch.randn(64, 128) / 11
    last = {name.removeprefix(f"{PREFIX}.1."): t.clone() for name, t in tensors.items() if f"{PREFIX}.1." in name}
    drafter = {f"{PREFIX}.2.{name}": tensor for name, tensor in (last | own).items() if not name.startswith("hc_")}
    return checkpoints.variant(stock[1], tmp_path_factory.mktemp("mtp") / "both", tensors | drafter), own


def test_the_drafter_is_a_layer_with_one_stream(stock, with_drafter):
    (folder, own), inner = with_drafter, stock[0].model.language_model
    text, layer, masks = torch.tensor(checkpoints.PROMPTS[1]), inner.layers[1], []

    def norm(name, x):
        return F.rms_norm(x, [64], own[f"{name}norm.weight"], 0.01)

    with layer.register_forward_pre_hook(lambda *call: masks.append(call[2]["attention_mask"]), with_kwargs=True):
        hidden = inner(text[None, :-1], use_cache=False).last_hidden_state[0]
    embedded = F.pad(inner.embed_tokens(text[2:]), (0, 0, 1, 0))  # as in vLLM, none at position 0
    x = F.linear(torch.cat([norm("e", embedded), norm("h", hidden)], 1), own["eh_proj.weight"])[None]
    x = x + layer.self_attn(layer.input_layernorm(x), masks[0])[0]
    want = norm("shared_head.", x + layer.mlp(layer.post_attention_layernorm(x)))[0]

    model, positions = dsa_compile.load_model(folder, mtp=True), torch.arange(len(text) - 1)
    pages, rows = torch.zeros(1, 1, dtype=torch.int32), torch.where(positions % 4 == 3, positions // 4, -1)
    tables = {"window:4": dsa_compile.PageTable(positions, pages), "compressed:4": dsa_compile.PageTable(rows, pages)}
    batch = dsa_compile.Batch(positions, positions * 0, positions, pages, tables)
    got, _ = model.draft(text[1:], hidden, None, batch, dsa_compile.allocate_caches(model, 1)[-1:])
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_rejected_drafts_leave_states_and_pools_right(stock, with_drafter):
    model = dsa_compile.load_model(with_drafter[0], mtp=True)
    result = generated(model, max_new_tokens=10, mtp=3, page_size=2, prefill_chunk=9)
    assert result.acceptance_rate < 1
    assert_same_answers(stock[0], result)


def test_two_ranks(stock, with_drafter):
    for result in drafted_on_two_ranks(with_drafter[0]):
        assert_same_answers(stock[0], result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer_types": [LINEAR, "sliding_attention"]}, "layer_types needs"),
        ({"indexer_types": ["full", "shared"]}, "reuse another's top-k"),
        ({"qk_rope_head_dim": 64}, "qk_rope_head_dim is 64"),
        ({"index_kpool_always_select_tail": False}, "always_select_tail is False"),
        ({"index_topk": 10}, "no multiple of index_kpool"),
        ({"linear_attn_config": {"gate_lower_bound": None}}, "linear_lower_bound must be float"),
    ],
)
def test_what_the_model_does_not_implement_is_refused(change, message):
    with pytest.raises(DsaError, match=message):
        GlmFlashConfig.from_json(SIZES | LAYERS | change)


def test_the_preset_is_transformers_default_with_the_published_pool():
    saved = transformers.Glm5NextTextConfig(index_kpool=4).to_json_string(use_diff=False)
    assert GlmFlashConfig.from_json(json.loads(saved)) == GLM_FLASH
