"""DeepSeek-V4 against transformers in float32. The prompts are many times the window and the top-k."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.formats.weights import Weight
from dsa_compile.model.families.deepseek_v4.config import FLASH, HEAVY, SPARSE, WINDOW, V4Config
from dsa_compile.model.layers.rope_config import overridden
from dsa_compile.serving.blocks import CompiledBlocks
from tests import checkpoints
from tests.helpers import Rewriting, in_runner
from tests.model.oracles import assert_same_answers, drafted_on_two_ranks, generated, with_random_weights

SIZES = {"vocab_size": 200, "hidden_size": 64, "moe_intermediate_size": 64, "n_routed_experts": 8}
SIZES |= {"num_experts_per_tok": 3, "num_attention_heads": 4, "head_dim": 32, "qk_rope_head_dim": 8}
SIZES |= {"q_lora_rank": 48, "o_groups": 2, "o_lora_rank": 24, "sliding_window": 6, "swiglu_limit": 0.9}
SIZES |= {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 5, "hc_sinkhorn_iters": 3, "hc_eps": 0.01}
SIZES |= {"max_position_embeddings": 256, "rope_theta": 100, "compress_rope_theta": 900, "rms_norm_eps": 0.01}
SIZES |= {"rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 32}}
LAYERS = {"num_hidden_layers": 3, "num_hash_layers": 1, "compress_ratios": [0, 4, 128]}
SMALL_GROUPS = {"compress_rate_hca": 12}


def stock_model(**settings):
    config = transformers.DeepseekV4Config(**json.loads(json.dumps(SIZES | settings)))
    model = with_random_weights(transformers.DeepseekV4ForCausalLM(config))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif name.endswith("position_bias"):
            tensor.normal_()
    return model


def published_names(folder):
    """transformers saves most tensors under DeepSeek's names, and these under its own."""
    own = {"model.embed_tokens.": "embed.", "model.hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}
    tensors = checkpoints.tensors_of(folder)
    for theirs, published in (own | {"model.": ""}).items():
        tensors = {name.replace(theirs, published): tensor for name, tensor in tensors.items()}
    return tensors


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A model of transformers', and the folder that it saved."""
    with torch.no_grad():
        model, folder = stock_model(**LAYERS, **SMALL_GROUPS), tmp_path_factory.mktemp("v4")
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize(("page_size", "chunk"), [(64, None), (4, 17), (1, 7)])
def test_the_plain_model(stock, page_size, chunk):
    oracle, folder = stock
    assert_same_answers(oracle, generated(dsa_compile.load_model(folder), page_size=page_size, prefill_chunk=chunk))


def test_the_rewritten_model(stock):
    oracle, folder = stock
    with in_runner(rewriting := Rewriting()):
        assert_same_answers(oracle, generated(dsa_compile.load_model(folder), backend="dsa", prefill_chunk=50))
    expected = {"joint_attention": 3, "softmax_pool": 3, "indexer": 1, "routing": 2, "moe": 2}
    assert {name: rewriting.applied(name) for name in expected} == expected


def test_a_trainer_s_weights_load_under_the_names_of_its_modules(stock):
    oracle, folder = stock
    model = dsa_compile.load_model(folder)
    for tensor in model.state_dict().values():
        tensor.zero_()
    dsa_compile.update_weights(model, oracle.state_dict())
    assert_same_answers(oracle, generated(model))


def test_the_published_names_config_and_formats(tmp_path):
    """FP8 blocks and MXFP4 experts, both under E8M0 scales, and a prompt that fills a group of 128."""
    stock_model(**LAYERS).save_pretrained(tmp_path / "stock")
    plain = published_names(tmp_path / "stock")
    packed = dict(plain)
    for name in list(plain):
        *_, module, kind = ["", *name.split(".")]
        if kind == "weight" and module[0] == "w" and "compressor" not in name and module != "weights_proj":
            weight = Weight.encode(plain[name], "mxfp4" if ".experts." in name else "fp8_block+pow2")
            exponents = weight.scale if weight.is_4_bit else (weight.scale.view(torch.int32) >> 23).byte()
            packed[name] = weight.data.view(torch.int8) if weight.is_4_bit else weight.data
            packed[name.removesuffix("weight") + "scale"] = exponents.view(torch.float8_e8m0fnu)
            plain[name] = weight.decode(torch.float32)
    (tmp_path / "stock" / "config.json").write_text(json.dumps(SIZES | LAYERS | {"model_type": "deepseek_v4"}))
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    checkpoints.variant(tmp_path / "stock", tmp_path / "packed", packed, quantization_config=scheme)
    checkpoints.variant(tmp_path / "stock", tmp_path / "plain", plain)

    model = dsa_compile.load_model(tmp_path / "packed", dtype=torch.float32)
    assert model.layers[1].ffn.experts.stored("down_proj").format == "mxfp4"
    assert model.layers[1].attn.wo_a.stored("weight").format == "fp8_block"
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32)
    prompts = [checkpoints.PROMPTS[0] * 2]
    assert_same_answers(oracle, generated(model, prompts, prefill_chunk=101), prompts)


@pytest.fixture(scope="module")
def with_drafter(stock, tmp_path_factory):
    """transformers has no drafter, but its one-layer model is the drafter's layer, collapse and norm."""
    folder = tmp_path_factory.mktemp("mtp")
    with torch.no_grad():
        inner = stock_model(num_hidden_layers=1, num_hash_layers=0, compress_ratios=[0])
    inner.save_pretrained(folder / "inner")
    own = {f"{side}norm.weight": 1 + torch.randn(64) / 5 for side in "eh"}
    own |= {f"{side}_proj.weight": torch.randn(64, 64) / 8 for side in "eh"}
    drafter = own | {name.removeprefix("layers.0."): t for name, t in published_names(folder / "inner").items()}
    drafter = {f"mtp.0.{name}": t for name, t in drafter.items() if name not in ("embed.weight", "head.weight")}
    return checkpoints.variant(stock[1], folder / "both", published_names(stock[1]) | drafter), inner.model, own


def test_the_drafter_reads_the_streams_and_has_its_own_collapse(stock, with_drafter):
    (oracle, _), (folder, inner, own), text = stock, with_drafter, torch.tensor(checkpoints.PROMPTS[1])
    seen = []
    with oracle.model.hc_head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        oracle(text[None, :-1], use_cache=False)
    embedded = F.pad(oracle.model.embed_tokens(text[2:]), (0, 0, 1, 0))  # as in vLLM, none at position 0
    next_token, streams = (
        F.linear(F.rms_norm(x, [64], own[f"{side}norm.weight"], 0.01), own[f"{side}_proj.weight"])
        for side, x in (("e", embedded), ("h", seen[0]))
    )
    with inner.layers[0].register_forward_pre_hook(lambda _, args: (streams + next_token[:, None], *args[1:])):
        want = oracle.lm_head(inner(text[None, 1:], use_cache=False).last_hidden_state[0])

    model, positions = dsa_compile.load_model(folder, mtp=True), torch.arange(len(text) - 1)
    caches, pages = dsa_compile.allocate_caches(model, 1), torch.zeros(1, 1, dtype=torch.int32)
    tables = {"window:6": dsa_compile.PageTable(positions, pages)}
    batch = dsa_compile.Batch(positions, positions * 0, positions, pages, tables)
    hidden, _ = model.draft(text[1:], seen[0][0].flatten(1), None, batch, caches[-1:])
    torch.testing.assert_close(model.draft_logits(hidden), want, atol=1e-4, rtol=1e-4)


def test_rejected_drafts_leave_windows_and_groups_right(stock, with_drafter):
    model = dsa_compile.load_model(with_drafter[0], mtp=True)
    result = generated(model, max_new_tokens=14, mtp=3, page_size=2, prefill_chunk=9)
    assert result.acceptance_rate < 1
    assert_same_answers(stock[0], result)


def test_two_ranks(stock, with_drafter):
    for result in drafted_on_two_ranks(with_drafter[0]):
        assert_same_answers(stock[0], result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratios": [0, 4]}, "for each of 3 layers"),
        ({"compress_ratios": [0, 4, 16]}, "for each of 3 layers"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"mlp_layer_types": ["moe", "hash_moe", "moe"]}, "hash_moe for the first layers"),
        ({"partial_rotary_factor": "0.25"}, "partial_rotary_factor must be float"),
        ({"o_groups": 3}, "do not make 3 o_groups"),
        ({"hc_sinkhorn_iters": 10**6}, "hc_sinkhorn_iters must be between"),
    ],
)
def test_what_the_model_does_not_implement_is_refused(change, message):
    with pytest.raises(DsaError, match=message):
        V4Config.from_json(SIZES | LAYERS | change)


@pytest.mark.parametrize("as_saved", [False, True], ids=["published", "saved by transformers"])
def test_overrides_of_rope_keep_or_replace_its_base(as_saved):
    raw = json.loads(json.dumps(SIZES | LAYERS))
    raw = transformers.DeepseekV4Config(**raw).to_dict() if as_saved else raw
    rebased = V4Config.from_json(overridden(raw, {"rope_theta": 500}))
    assert (rebased.rope_theta, rebased.compress_rope_theta, rebased.yarn.factor) == (500, 900, 8)
    longer = V4Config.from_json(overridden(raw, {"rope_scaling": SIZES["rope_scaling"] | {"factor": 16}}))
    assert (longer.rope_theta, longer.compress_rope_theta, longer.yarn.factor) == (100, 900, 16)


@pytest.mark.parametrize(("given", "columns"), [({}, 4), ({"partial_rotary_factor": 0.25, "head_dim": 32.0}, 8)])
def test_the_rope_columns_are_a_share_of_the_head(given, columns):
    raw = {key: value for key, value in (SIZES | LAYERS).items() if key != "qk_rope_head_dim"}
    assert V4Config.from_json(raw | given).qk_rope_head_dim == columns


def test_the_flash_preset_is_transformers_default():
    ratios = [{WINDOW: 0, SPARSE: 4, HEAVY: 128}[kind] for kind in FLASH.layer_types]
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    assert (
        V4Config.from_json(transformers.DeepseekV4Config(compress_ratios=ratios, rope_scaling=yarn).to_dict()) == FLASH
    )


@pytest.mark.parametrize(("preset", "billions"), [("deepseek-v4-flash", 284), ("deepseek-v4-pro", 1573)])
def test_presets_have_the_published_sizes(preset, billions):
    model = dsa_compile.load_model(preset, device="meta", weights="bf16")
    assert round(sum(p.numel() for p in model.parameters()) / 1e9) == billions


def test_both_heads_collapse_the_streams_in_compiled_code():
    model, compiled = dsa_compile.load_model("tiny-v4", layers=1, mtp=True), []
    runner = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 2), backend="eager")
    runner._blocks = CompiledBlocks(lambda method: compiled.append(method.__name__) or method, with_small_ones=True)
    hidden = torch.randn(2, 4 * 256).bfloat16()
    assert runner._logits(hidden).equal(model.logits(hidden))
    assert runner._draft_logits(hidden).equal(model.draft_logits(hidden))
    assert compiled == ["collapse", "draft_collapse"]
