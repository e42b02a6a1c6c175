"""The families at one rank's real widths, against the plain model."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek_v4.config import HEAVY, SPARSE
from dsa_compile.model.families.glm5_next.config import INDEXED, LINEAR
from dsa_compile.model.registry import PRESETS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("preset", "weights", "kv_cache"),
    [
        ("glm-5.3", "fp8_block", "fp8"),
        ("deepseek-v3", "fp8_block", "auto"),
        ("kimi-k2", "fp8_block", "fp8"),
        ("kimi-k2.5", "int4", "auto"),
        ("hy4", "mxfp8", "auto"),
        ("hy4", "fp8_block", "fp8"),
    ],
)
def test_generation_follows_the_plain_model(device, preset, weights, kv_cache):
    """Every expert is picked, so that rounding cannot change the routing."""
    whole = PRESETS[preset].config
    cut = {
        name: getattr(whole, name) // 8
        for name in ("num_attention_heads", "intermediate_size", "moe_intermediate_size")
    }
    few = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "vocab_size": 8192, "first_k_dense_replace": 1}
    source = Source(preset, dataclasses.replace(whole, **cut, **few), None, weights)
    model = source.load(source.plan(layers=3), device)
    prompts = [torch.randint(8192, (n,)).tolist() for n in (500, 40)]
    got = dsa_compile.generate(model, prompts, max_new_tokens=6, ignore_eos=True, kv_cache=kv_cache, prefill_chunk=300)
    for prompt, tokens, logprobs in zip(prompts, got.tokens, got.logprobs):
        ids, pages = torch.tensor(prompt + tokens[:-1], device=device), torch.arange(32, device=device)[None]
        runner = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 32), backend="eager")
        steps = torch.arange(len(ids), device=device).split(32)
        logits = torch.cat([runner.step(ids[at], dsa_compile.Batch(at, at * 0, at, pages)) for at in steps])
        want = logits[-6:].float().log_softmax(-1)[range(6), tokens]
        assert (want - torch.tensor(logprobs, device=device)).abs().max() < 0.35


V4 = {"o_groups": 2, "layer_types": (SPARSE, HEAVY), "num_hash_layers": 1, "n_routed_experts": 6}
GLM = {"linear_num_heads": 8, "layer_types": (LINEAR, INDEXED), "intermediate_size": 1536}
V41 = {"o_groups": 2, "n_routed_experts": 6, "moe_intermediate_size": 288, "compress_ratios": (2, 2)}
V41 |= {"kv_source_layer_ids": (0,), "index_source_layer_ids": (0, 1), "candidate_source_layer_id": 0}
V41 |= {"candidate_topk_blocks": 24, "engram_layer_ids": (1,), "engram_num_embeddings": (4096,)}
V41 |= {"engram_vocab_size": 100, "num_nextn_predict_layers": 1, "dspark_n_routed_experts": 3}
V41 |= {"dspark_noise_token_id": 1}


@pytest.mark.parametrize(
    ("preset", "own", "drafts"),
    [("deepseek-v4-flash", V4, 0), ("deepseek-v4.1-flash", V41, 5), ("glm-5.3-flash", GLM, 0)],
    ids=["v4", "v4.1", "glm"],
)
def test_a_model_with_compressed_caches_follows_the_plain_one(device, preset, own, drafts):
    """Past the window and the top-k, with a chunk that ends inside a group. The first tokens have no compressed row."""
    sizes = {"num_attention_heads": 16, "moe_intermediate_size": 256, "vocab_size": 8192, "num_hidden_layers": 2}
    config, weights = PRESETS[preset]
    topk = config.index_topk // 4
    source = Source(preset, dataclasses.replace(config, index_topk=topk, **sizes | own), None, weights)
    model, prompts = (
        source.load(source.plan(mtp=drafts > 0), device),
        [torch.randint(8192, (n,)).tolist() for n in (598, 2)],
    )
    settings = {"ignore_eos": True, "prompt_logprobs": True, "prefill_chunk": 301}
    got = dsa_compile.generate(model, prompts, max_new_tokens=6, mtp=drafts, **settings)
    texts = [prompt + tokens for prompt, tokens in zip(prompts, got.tokens)]
    want = dsa_compile.generate(model, texts, max_new_tokens=1, backend="eager", **settings)
    for earlier, new, plain in zip(got.prompt_logprobs, got.logprobs, want.prompt_logprobs):
        mine, theirs = (torch.tensor([x for x in values if x is not None]) for values in (earlier + new, plain))
        assert (mine - theirs).abs().mean() < 0.1 and (mine - theirs).abs().max() < 0.6
