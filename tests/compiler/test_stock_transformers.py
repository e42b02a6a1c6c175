import pytest
import torch
import transformers
from packaging.version import Version

from dsa_compile.backends.checks.check import row_error
from dsa_compile.benchmarks.stock_layers import decode_step
from dsa_compile.compiler import backend
from tests.helpers import Rewriting, compare


@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_generate_on_a_left_padded_batch(folders, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(folders[family], dtype=torch.float32).eval()
    ids, mask, rewriting = torch.randint(2, 200, (2, 40)), torch.ones(2, 40, dtype=torch.int64), Rewriting()
    mask[1, :9] = 0
    settings = {"attention_mask": mask, "max_new_tokens": 5, "pad_token_id": 0, "cache_implementation": "static"}
    config = transformers.CompileConfig(backend=lambda *args: rewriting(*args), mode=None, fullgraph=True)
    config._compile_all_devices = True
    want = model.generate(ids, disable_compile=True, **settings)
    assert model.generate(ids, compile_config=config, **settings).equal(want)
    assert rewriting.applied("indexer") == 2 and rewriting.applied("concat_gemms") >= 5
    assert rewriting.applied("moe") == model.config.num_hidden_layers - 1
    if Version(transformers.__version__) >= Version("5.27"):
        assert rewriting.applied("sparse_mla") == model.config.num_hidden_layers
    else:
        assert "not expanded from a latent cache" in rewriting.reasons("sparse_mla")


def masked_attention(q, latent, rope, weight, picks, expand=lambda kv: kv):
    batch, heads, tokens, _ = q.shape
    keys, values = expand(latent @ weight.T).view(batch, -1, heads, 20).transpose(1, 2).split([8, 12], -1)
    keys = torch.cat([keys, rope[:, None].expand(-1, heads, -1, -1)], -1)
    mask = torch.zeros(batch, tokens, 31, dtype=torch.bool).scatter(-1, picks, True)[..., :30]
    return torch.nn.functional.scaled_dot_product_attention(q, keys, values, mask[:, None])


def attention_inputs(tokens, k):
    picks = torch.randint(31, (2, tokens, k))
    picks[0, 0], picks[1, 0, 1:] = 30, picks[1, 0, 0]  # no token at all, and one token repeated
    return torch.randn(2, 3, tokens, 12), torch.randn(2, 30, 16), torch.randn(2, 30, 4), torch.randn(60, 16) / 4, picks


@pytest.mark.parametrize(("tokens", "k", "count"), [(1, 25, 1), (4, 6, 1), (30, 30, 0)])
def test_masked_attention_is_absorbed_unless_a_long_prefill_costs_more(tokens, k, count):
    rewriting = compare(masked_attention, *attention_inputs(tokens, k))
    assert rewriting.applied("sparse_mla") == count and (count or "costs less" in rewriting.reasons("sparse_mla"))


def test_an_expansion_that_is_not_linear_is_declined():
    rewriting = compare(lambda *args: masked_attention(*args, expand=torch.tanh), *attention_inputs(1, 6))
    assert rewriting.applied("sparse_mla") == 0 and "not expanded from a latent" in rewriting.reasons("sparse_mla")


@pytest.mark.parametrize(
    ("implementation", "activation", "count"),
    [("grouped_mm", "silu", 1), ("batched_mm", "silu", 1), ("grouped_mm", "gelu", 1), ("grouped_mm", "mish", 1)],
)
def test_transformers_experts(folders, implementation, activation, count):
    settings = {"experts_implementation": implementation, "hidden_act": activation, "dtype": torch.float32}
    block = transformers.AutoModelForCausalLM.from_pretrained(folders["deepseek"], **settings).model.layers[1].mlp
    rewriting = compare(block, torch.randn(2, 3, 160))
    assert rewriting.applied("moe") == count


SMALL = {"hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4, "q_lora_rank": 32}
SMALL |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "index_n_heads": 16, "index_head_dim": 32, "index_topk": 8}
SMALL |= {"initializer_range": 0.2, "swiglu_limit": 1.0}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 24}
LATENT |= {"mlp_layer_types": ["sparse"], "n_group": 1, "topk_group": 1}
SPARSE_LAYERS = {
    "deepseek_v32": LATENT | {"qk_rope_head_dim": 8, "attn_implementation": "eager"},
    "hy_v4": LATENT | {"qk_rope_head_dim": 8},
    "glm5_next_text": LATENT | {"layer_types": ["indexed_attention"], "index_kpool": 4, "hc_sinkhorn_iters": 2},
    "deepseek_v4": {"head_dim": 64, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 6, "index_topk": 3}
    | {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"], "hc_sinkhorn_iters": 2},
}


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="older ones cache expanded keys")
@pytest.mark.parametrize("family", SPARSE_LAYERS)
def test_a_decoder_layer_has_every_part_rewritten(family):
    step, rewriting = decode_step(family, SMALL | SPARSE_LAYERS[family], 2, 48, "cpu", torch.float32), Rewriting()
    got = step.from_the_start(torch.compile(step.layer, backend=rewriting, fullgraph=True))
    torch.testing.assert_close(got, step.from_the_start(step.layer), rtol=1e-4, atol=1e-4)
    for name in ("indexer", "sparse_mla", "routing", "moe"):
        assert rewriting.applied(name) == 1, rewriting.reasons(name)
    scattered = [node for node in rewriting.graphs[0].nodes if node.target is torch.ops.aten.scatter.value]
    assert not scattered  # nothing of the dense attention is left


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="older ones cache expanded keys")
def test_a_v4_layer_on_our_kernels(device):
    """Every key and expert is picked, so that rounding cannot change a choice."""
    sizes = SMALL | SPARSE_LAYERS["deepseek_v4"] | {"hc_sinkhorn_iters": 20, "initializer_range": 0.1}
    sizes |= {"index_topk": 12, "n_routed_experts": 2, "mlp_layer_types": ["hash_moe"]}
    step, rewriting = decode_step("deepseek_v4", sizes, 1, 48, device, torch.bfloat16), Rewriting(target="sm90")
    got = step.from_the_start(torch.compile(step.layer, backend=rewriting, fullgraph=True))
    assert row_error(got, step.from_the_start(step.layer)) < 0.03 and rewriting.applied("small_matrices") == 2
    assert {"index_scores", "dense_topk", "sparse_mla", "route_by_table", "moe"} <= {*rewriting.ops}
    assert rewriting.applied("stream_gates") == 2 and rewriting.applied("fuse_into_kernels") == 1


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="older ones cache expanded keys")
def test_a_dense_latent_layer_decodes_without_expanding_its_cache(device):
    """Moonlight's layer. That of Kimi K2.5 is the same class, with a query rank."""
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"q_lora_rank": None, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
    step = decode_step("deepseek_v3", sizes | {"initializer_range": 0.1}, 2, 24, device, torch.bfloat16)
    got = step.from_the_start(torch.compile(step.layer, backend=(rewriting := Rewriting(target="sm90"))))
    assert row_error(got, step.from_the_start(step.layer)) < 0.03 and rewriting.applied("sparse_mla") == 1


def under_any_mask(q, latent, weight, mask, expand):
    keys, values = expand(latent @ weight.T).unflatten(2, (2, 32)).transpose(1, 2).chunk(2, -1)
    if mask is not None and mask.is_floating_point():
        return (q @ keys.mT / 4 + mask).softmax(-1) @ values
    return torch.nn.functional.scaled_dot_product_attention(q, keys, values, mask)


@pytest.mark.parametrize(
    ("tokens", "mask", "expand", "reason"),
    [
        (1, lambda: None, lambda kv: kv, ""),
        (2, lambda: torch.rand(2, 20) < 0.5, lambda kv: kv, ""),
        (1, lambda: torch.randn(2, 1, 1, 20), lambda kv: kv, ""),
        (1, lambda: None, torch.tanh, None),
        (40, lambda: None, lambda kv: kv, "costs less"),
    ],
    ids=["no mask", "one mask for the batch", "a bias", "not linear", "a prefill"],
)
def test_expanded_attention_is_absorbed_under_any_mask(device, tokens, mask, expand, reason):
    with torch.device(device):
        args = torch.randn(2, 2, tokens, 16), torch.randn(2, 20, 48), torch.randn(64, 48) / 7, mask()
    args = [x.bfloat16() if x is not None and x.is_floating_point() else x for x in args]
    rewriting = compare(lambda *args: under_any_mask(*args, expand), *args, target="sm90", tolerance=0.04)
    assert rewriting.applied("sparse_mla") == (reason == "") and (reason or "") in rewriting.reasons("sparse_mla")


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="older ones cache expanded keys")
@pytest.mark.parametrize(("family", "batch"), [("glm5_next_text", 2), ("deepseek_v4", 3)])
def test_a_hyper_connection_s_gates(device, family, batch):
    layer = decode_step(family, SMALL | SPARSE_LAYERS[family], 1, 8, device, torch.bfloat16).layer
    connection, streams = layer.attn_hc, torch.randn(batch, 2, 4, 64, device=device).bfloat16()
    for parameter in (connection.base, connection.scale):
        parameter.normal_()
    got = torch.compile(connection, backend=(rewriting := Rewriting(target="sm90")), fullgraph=True)(streams)
    assert rewriting.ops == ["stream_gates", "matrix_formula"]
    assert "sigmoid" not in {entry["op"] for entry in rewriting.report.to_dict()["left_to_inductor"]}
    assert all(row_error(own, wanted) < 0.01 for own, wanted in zip(got, connection(streams), strict=True))


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="older ones name the cache otherwise")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_qwen_layer_reads_its_grouped_keys_in_the_cache(device, attention):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "num_experts": 2}
    sizes |= {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "initializer_range": 0.1}
    step = decode_step("qwen3_moe", sizes | {"attn_implementation": attention}, 2, 48, device, torch.bfloat16)
    got = step.from_the_start(torch.compile(step.layer, backend=(rewriting := Rewriting(target="sm90"))))
    assert row_error(got, step.from_the_start(step.layer)) < 0.03 and rewriting.applied("grouped_attention") == 1


GROUPED = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
GROUPED |= {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
WHOLE = {name: SMALL | sizes for name, sizes in SPARSE_LAYERS.items() if name != "glm5_next_text"}
WHOLE |= {"glm_moe_dsa": WHOLE["hy_v4"], "mixtral": GROUPED, "gpt_oss": GROUPED}
WHOLE |= {"qwen3_moe": GROUPED | {"moe_intermediate_size": 64, "num_experts": 4}}


@pytest.mark.gpu
@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="older ones cache expanded keys")
@pytest.mark.parametrize("family", WHOLE)
def test_the_documented_recipe_on_a_whole_model(device, monkeypatch, family):
    """Both runs are led along the same tokens. Rounding changes a pick in some steps, so the median is compared."""
    sizes = {name: 2 * size if isinstance(size, list) else size for name, size in WHOLE[family].items()}
    sizes |= {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ids, results, rewrite = torch.randint(3, 256, (2, 56), device=device), [], backend.rewrite
    monkeypatch.setattr(backend, "rewrite", lambda *args, **more: results.append(rewrite(*args, **more)) or results[-1])

    def logits(**how):
        how |= {"prefix_allowed_tokens_fn": lambda row, so_far: [int(ids[row, len(so_far)])], "max_new_tokens": 16}
        how |= {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(ids[:, :40], **how).logits[1:])

    want, got = logits(disable_compile=True), logits(compile_config=transformers.CompileConfig(backend="dsa"))
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).median() < 0.03
    parts = ["routing", "moe", *["indexer", "top_k", "sparse_mla"] * ("index_topk" in sizes)]
    assert {name: results[-1].report.applied(name) for name in parts} == dict.fromkeys(parts, 2)


@pytest.mark.parametrize(
    ("family", "implementation", "dtype"),
    [
        ("qwen3_moe", "grouped_mm", torch.float32),
        ("mixtral", "grouped_mm", torch.float32),
        ("deepseek_v2", "grouped_mm", torch.float32),
        ("gpt_oss", "grouped_mm", torch.float32),
        ("gpt_oss", "batched_mm", torch.float32),
        ("gpt_oss", "grouped_mm", torch.bfloat16),
        ("deepseek_v4", "grouped_mm", torch.bfloat16),
    ],
)
def test_other_routers_and_their_experts(family, implementation, dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "num_local_experts": 8}
    if family == "deepseek_v2":
        sizes = SMALL | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
        del sizes["num_experts_per_tok"], sizes["initializer_range"]
    if family == "deepseek_v4":
        sizes = SPARSE_LAYERS[family] | {"hidden_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 8}
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=1, vocab_size=8, num_experts_per_tok=2, initializer_range=0.2, **sizes
    )
    model = transformers.AutoModel.from_config(config, dtype=dtype, experts_implementation=implementation)
    block = model.eval().layers[0].mlp
    for bias in (parameter for name, parameter in block.named_parameters() if name.endswith("bias")):
        bias.normal_()
    rewriting = compare(block, torch.randn(2, 3, 64, dtype=dtype), tolerance=1e-4 if dtype == torch.float32 else 0.1)
    assert rewriting.applied("routing") == 1, rewriting.reasons("routing")
    assert rewriting.applied("moe") == 1, rewriting.reasons("moe")
    assert not any("div" in str(node.target) for node in rewriting.graphs[0].nodes)


def gathered_back(x, ids, weights, gate_up, down, masked=True, first_foreign=4, invert=True, sort_weights=True):
    """Sorted experts as transformers 5.17 writes them. An id past the last expert is another device's."""
    experts, order = ids.flatten().sort()
    ends = torch.histc(experts.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
    foreign = (experts >= first_foreign)[:, None]
    experts.clamp_(max=3)

    def product(rows, stack):
        out = torch._grouped_mm(rows, stack.mT, ends)
        return out.masked_fill(foreign, 0) if masked else out

    gate, up = product(x[order // 2], gate_up).chunk(2, -1)
    shares = weights.flatten()[order] if sort_weights else weights.flatten()[order.flip(0)]
    results = product(torch.nn.functional.silu(gate) * up, down) * shares[:, None]
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order)) if invert else order
    return results[inverse].view(len(x), 2, -1).sum(1).to(x.dtype)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({}, ""),
        ({"masked": False}, ""),
        ({"first_foreign": 3}, "another reason"),
        ({"invert": False}, "not put back in order"),
        ({"sort_weights": False}, "not sorted as the rows"),
    ],
)
def test_sorted_experts_that_are_gathered_back(how, reason):
    ids = torch.rand(6, 5 if how.get("masked", True) else 4).topk(2).indices
    x, gate_up, down = ((torch.randn(shape) / 4).bfloat16() for shape in ((6, 32), (4, 32, 32), (4, 32, 16)))
    rewriting = compare(
        lambda *args: gathered_back(*args, **how), x, ids, torch.rand(6, 2), gate_up, down, tolerance=0.02
    )
    assert rewriting.applied("moe") == (not reason) and reason in rewriting.reasons("moe")
