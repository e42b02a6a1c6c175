import pytest
import torch
import transformers
from packaging.version import Version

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
    if Version(transformers.__version__) >= Version("5.27"):  # earlier ones cache expanded keys and values
        layers = model.config.num_hidden_layers
        assert (rewriting.applied("sparse_mla"), rewriting.applied("moe")) == (layers, layers - 1)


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
    [("grouped_mm", "silu", 1), ("batched_mm", "silu", 1), ("grouped_mm", "gelu", 0)],
)
def test_transformers_experts(folders, implementation, activation, count):
    settings = {"experts_implementation": implementation, "hidden_act": activation, "dtype": torch.float32}
    block = transformers.AutoModelForCausalLM.from_pretrained(folders["deepseek"], **settings).model.layers[1].mlp
    rewriting = compare(block, torch.randn(2, 3, 160))
    assert rewriting.applied("moe") == count or Version(transformers.__version__) < Version("5.27")
