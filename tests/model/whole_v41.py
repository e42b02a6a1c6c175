"""DeepSeek-V4.1 on one whole text: no cache, dense masks, and a checkpoint's tensors under their published names.

It shares no code with the package. transformers has no such model.
"""

import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import sympy
import tokenizers
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

SIZES = {"vocab_size": 200, "hidden_size": 64, "moe_intermediate_size": 64, "n_routed_experts": 8}
SIZES |= {"num_experts_per_tok": 3, "n_shared_experts": 1, "routed_scaling_factor": 1.5, "swiglu_limit": 0.9}
SIZES |= {"num_attention_heads": 4, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32, "o_groups": 2}
SIZES |= {"o_lora_rank": 32, "sliding_window": 6, "index_n_heads": 24, "index_head_dim": 16, "index_topk": 5}
SIZES |= {"hc_mult": 4, "hc_sinkhorn_iters": 3, "hc_eps": 0.01, "rms_norm_eps": 0.01}
SIZES |= {"max_position_embeddings": 256, "rope_theta": 100, "compress_rope_theta": 900}
SIZES |= {"rope_scaling": {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 32}}
SIZES |= {"num_hidden_layers": 6, "compress_ratios": [0, 2, 2, 1, 1, 1, 0, 0], "kv_source_layer_ids": [1, 3]}
SIZES |= {"index_source_layer_ids": [1, 3, 4], "candidate_source_layer_id": 3}
SIZES |= {"candidate_topk_blocks": 3, "candidate_block_size": 4}
SIZES |= {"engram_layer_ids": [0, 3], "engram_num_embeddings": [400, 553], "engram_max_ngram_size": 4}
SIZES |= {"engram_vocab_size": 50, "engram_n_heads": 2, "engram_head_dim": 32, "engram_pad_token_id": 3}
SIZES |= {"engram_compressed_vocab_size": 100, "num_nextn_predict_layers": 2, "dspark_block_size": 3}
SIZES |= {"dspark_target_layer_ids": [3, 5], "dspark_noise_token_id": 199, "dspark_markov_rank": 16}
SIZES |= {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 2}
# For tests that compile: rows, picks and n-grams in one layer, and another that reads them.
TWO_LAYERS = {"num_hidden_layers": 2, "compress_ratios": [2, 2, 0], "kv_source_layer_ids": [0]}
TWO_LAYERS |= {"index_source_layer_ids": [0], "candidate_source_layer_id": -1, "engram_layer_ids": [0]}
TWO_LAYERS |= {"engram_num_embeddings": [400], "num_nextn_predict_layers": 1, "dspark_target_layer_ids": [0, 1]}


def _layer_shapes(c, experts):
    width, heads, inner = c.hidden_size, c.num_attention_heads, c.moe_intermediate_size
    shapes = {"attn_norm.weight": [width], "ffn_norm.weight": [width], "attn.attn_sink": [heads]}
    for side in ("attn", "ffn"):
        shapes |= {f"hc_{side}_fn": [24, 4 * width], f"hc_{side}_base": [24], f"hc_{side}_scale": [3]}
    attention = {"wq_a": [c.q_lora_rank, width], "q_norm": [c.q_lora_rank], "wq_b": [heads * c.head_dim, c.q_lora_rank]}
    attention |= {"wkv": [c.head_dim, width], "kv_norm": [c.head_dim], "wo_b": [width, c.o_groups * c.o_lora_rank]}
    attention |= {"wo_a": [c.o_groups * c.o_lora_rank, heads // c.o_groups * c.head_dim]}
    shapes |= {f"attn.{name}.weight": shape for name, shape in attention.items()}
    shapes |= {"ffn.gate.weight": [experts, width], "ffn.gate.bias": [experts], "ffn.gate.bias_vl": [experts]}
    for expert in ("shared_experts", *(f"experts.{i}" for i in range(experts))):
        shapes |= {f"ffn.{expert}.w{i}.weight": [width, inner] if i == 2 else [inner, width] for i in (1, 2, 3)}
    return shapes


def _extra_shapes(c, layer):
    width, matrices, shapes = c.hidden_size, {}, {}
    if layer in c.kv_source_layer_ids:
        matrices |= {"compressor.wkv": [c.head_dim, width], "compressor.norm": [c.head_dim]}
        matrices |= {"compressor.wgate": [c.head_dim, width]} if c.compress_ratios[layer] > 1 else {}
        matrices |= {"indexer.wk": [c.index_head_dim, c.head_dim], "indexer.k_norm": [c.index_head_dim]}
    if layer in c.index_source_layer_ids:
        matrices |= {"indexer.wq_b": [c.index_n_heads * c.index_head_dim, c.q_lora_rank]}
        matrices |= {"indexer.weights_proj": [c.index_n_heads, width]}
    if layer in c.engram_layer_ids:
        rows = c.engram_num_embeddings[c.engram_layer_ids.index(layer)]
        shapes = {"engram.embed.weight": [rows, c.engram_head_dim], "engram.q_weight": [4, width]}
        shapes |= {"engram.wkv.weight": [5 * width, 3 * c.engram_n_heads * c.engram_head_dim]}
        shapes |= {"engram.k_weight": [4, width]}
    return shapes | {f"attn.{name}.weight": shape for name, shape in matrices.items()}


def random_tensors(sizes=SIZES):
    c = SimpleNamespace(**sizes)
    width, last = c.hidden_size, f"mtp.{c.num_nextn_predict_layers - 1}"
    shapes = {"embed.weight": [c.vocab_size, width], "head.weight": [c.vocab_size, width], "norm.weight": [width]}
    shapes |= {"vision.blocks.0.norm1.weight": [8], "aligner.w1.weight": [8, 8], "image_start": [width]}
    for i in range(c.num_hidden_layers):
        own = _layer_shapes(c, c.n_routed_experts) | _extra_shapes(c, i)
        shapes |= {f"layers.{i}.{name}": shape for name, shape in own.items()}
    for i in range(c.num_nextn_predict_layers):
        shapes |= {f"mtp.{i}.{name}": shape for name, shape in _layer_shapes(c, c.dspark_n_routed_experts).items()}
    shapes |= {"mtp.0.main_proj.weight": [width, len(c.dspark_target_layer_ids) * width]}
    shapes |= {"mtp.0.main_norm.weight": [width], f"{last}.norm.weight": [width]}
    shapes |= {f"{last}.markov_head.{part}.weight": [c.vocab_size, c.dspark_markov_rank] for part in ("embed", "head")}
    shapes |= {f"{last}.confidence_head.proj.weight": [1, width + c.dspark_markov_rank]}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        spread = 0.2 if len(shape) == 1 else 1 if "embed" in name or "_weight" in name else shape[-1] ** -0.5
        mean = len(shape) == 1 and name.endswith(("weight", "scale"))
        tensors[name] = mean + spread * torch.randn(shape, generator=generator)
    return tensors


def write(folder, tensors, sizes=SIZES, **more):
    """Tokens 2n and 2n + 1 differ only in case."""
    folder.mkdir(exist_ok=True)
    words = {f"{'wW'[i % 2]}{i // 2}": i for i in range(sizes["vocab_size"])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    config = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "dtype": "float32"}
    config |= {"text_config": sizes | {"model_type": "deepseek_v41_text"}, "vision_config": {"num_hidden_layers": 1}}
    (folder / "config.json").write_text(json.dumps(config | more))
    save_file(tensors, folder / "model.safetensors")
    return folder


class Whole:
    def __init__(self, tensors, sizes=SIZES):
        self.w, self.c = tensors, SimpleNamespace(**sizes)

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.c.rms_norm_eps)

    def turn(self, x, positions, ratio):
        """RoPE as complex numbers, on the last columns. Layers with shared rows have another base, and YaRN."""
        c, yarn = self.c, self.c.rope_scaling
        width, base = c.qk_rope_head_dim, c.compress_rope_theta if ratio else c.rope_theta
        speeds = base ** -(torch.arange(0, width, 2) / width)
        if ratio:
            span = yarn["original_max_position_embeddings"] / (2 * math.pi)
            fast, slow = (width * math.log(span / turns, base) / 2 for turns in (32, 1))
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
            speeds = speeds.lerp(speeds / yarn["factor"], ((torch.arange(width // 2) - low) / (high - low)).clamp(0, 1))
        phases = torch.exp(1j * positions[:, None] * speeds).view(len(x), *[1] * (x.ndim - 2), width // 2)
        pairs = torch.complex(x[..., -width::2], x[..., 1 - width :: 2]) * phases
        return torch.cat([x[..., :-width], torch.view_as_real(pairs).flatten(-2)], -1)

    def pick(self, x, q_latent, at, layer, shared):
        """A mask [tokens, shared rows]."""
        c, positions, ratio = self.c, torch.arange(len(x)), self.c.compress_ratios[layer]
        q = self.turn(self.linear(q_latent, f"{at}.wq_b").view(len(x), c.index_n_heads, -1), positions, ratio)
        scores = torch.einsum("ths,th->ts", (q @ shared["keys"].T).relu(), self.linear(x, f"{at}.weights_proj"))
        mask, size = torch.zeros_like(scores, dtype=torch.bool), c.candidate_block_size
        for t, row in enumerate(scores.tolist()):
            rows = range((t + 1) // ratio)
            if layer == c.candidate_source_layer_id:
                older = range((len(rows) - 1) // size)
                ranked = sorted(older, key=lambda block: -max(row[block * size : (block + 1) * size]))
                shared["blocks", t] = {len(older), *ranked[: c.candidate_topk_blocks - 1]}
            elif layer > c.candidate_source_layer_id >= 0:
                rows = [r for r in rows if r // size in shared["blocks", t]]
            mask[t, sorted(rows, key=lambda r: -row[r])[: c.index_topk]] = True
        return mask

    def share_rows(self, x, at, ratio, shared):
        groups = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
        values = self.linear(groups, f"{at}.compressor.wkv")
        weights = self.linear(groups, f"{at}.compressor.wgate").softmax(1) if ratio > 1 else 1
        latent, firsts = (
            self.norm((values * weights).sum(1), f"{at}.compressor.norm"),
            torch.arange(len(groups)) * ratio,
        )
        keys = self.norm(self.linear(latent, f"{at}.indexer.wk"), f"{at}.indexer.k_norm")
        shared["rows"], shared["keys"] = self.turn(latent, firsts, ratio), self.turn(keys, firsts, ratio)

    def own_rows(self, x, at, positions, ratio):
        return self.turn(self.norm(self.linear(x, f"{at}.wkv"), f"{at}.kv_norm"), positions, ratio)

    def attend(self, q_latent, at, positions, ratio, rows, mask):
        c, count = self.c, len(q_latent)
        q = self.turn(self.linear(q_latent, f"{at}.wq_b").view(count, -1, c.head_dim), positions, ratio)
        weights = (q @ rows.T / c.head_dim**0.5).exp() * mask[:, None]
        mixed = weights @ rows / (weights.sum(-1) + self.w[f"{at}.attn_sink"].exp())[..., None]
        grouped = torch.block_diag(*self.w[f"{at}.wo_a.weight"].chunk(c.o_groups))
        return self.linear(self.turn(mixed, -positions, ratio).flatten(1) @ grouped.T, f"{at}.wo_b")

    def attention(self, x, at, layer, shared):
        c, positions, ratio = self.c, torch.arange(len(x)), self.c.compress_ratios[layer]
        q_latent, age = self.norm(self.linear(x, f"{at}.wq_a"), f"{at}.q_norm"), positions[:, None] - positions
        rows, mask = self.own_rows(x, at, positions, ratio), (age >= 0) & (age < c.sliding_window)
        if layer in c.kv_source_layer_ids:
            self.share_rows(x, at, ratio, shared)
        if layer in c.index_source_layer_ids:
            shared["mask"] = self.pick(x, q_latent, f"{at}.indexer", layer, shared)
        if ratio:
            rows, mask = torch.cat([rows, shared["rows"]]), torch.cat([mask, shared["mask"]], 1)
        return self.attend(q_latent, at, positions, ratio, rows, mask)

    def experts(self, x, at, k):
        def expert(name):
            gate, up, limit = self.linear(x, f"{name}.w1"), self.linear(x, f"{name}.w3"), self.c.swiglu_limit
            return self.linear(F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit), f"{name}.w2")

        scores = F.softplus(self.linear(x, f"{at}.gate")).sqrt()
        biased = scores + self.w[f"{at}.gate.bias"]
        weights = F.normalize(scores * (biased >= biased.topk(k).values[:, -1:]), 1) * self.c.routed_scaling_factor
        routed = sum(weight[:, None] * expert(f"{at}.experts.{i}") for i, weight in enumerate(weights.T))
        return routed + expert(f"{at}.shared_experts")

    def connect(self, streams, reading, at, side, block):
        """The streams after a block, and the gates under which the next block reads them."""
        c, (fn, base, scale) = self.c, (self.w[f"{at}.hc_{side}_{part}"] for part in ("fn", "base", "scale"))
        flat = F.rms_norm(streams.flatten(1), [fn.shape[1]], eps=c.rms_norm_eps)
        read, write, mix = (flat @ fn.T * scale.repeat_interleave(torch.tensor([4, 4, 16])) + base).split([4, 4, 16], 1)
        mix = mix.view(-1, 4, 4).softmax(2) + c.hc_eps
        for turn in range(2 * c.hc_sinkhorn_iters - 1):
            mix = mix / (mix.sum(1 + turn % 2, keepdim=True) + c.hc_eps)
        result = block(self.norm((reading[..., None] * streams).sum(1), f"{at}.{side}_norm"), f"{at}.{side}")
        return mix.mT @ streams + 2 * write.sigmoid()[..., None] * result[:, None], read.sigmoid() + c.hc_eps

    def engram(self, streams, text, layer):
        c, at, table = self.c, f"layers.{layer}.engram", self.c.engram_layer_ids.index(layer)
        heads, ids = 3 * c.engram_n_heads, [token // 2 for token in [c.engram_pad_token_id] * 3 + text]
        primes = list(sympy.primerange(c.engram_vocab_size, 10 * c.engram_vocab_size))[table * heads :][:heads]
        most = (2**63 - 1) // c.engram_compressed_vocab_size // 2
        factors = [2 * int(n) + 1 for n in np.random.default_rng(10007 * layer).integers(most, size=4)]
        rows = torch.zeros(len(text), heads, dtype=torch.int64)
        for t, head in itertools.product(range(len(text)), range(heads)):
            code = np.bitwise_xor.reduce([ids[t + 3 - i] * factors[i] for i in range(2 + head // c.engram_n_heads)])
            rows[t, head] = sum(primes[:head]) + int(code) % primes[head]
        made = self.linear(self.w[f"{at}.embed.weight"][rows].flatten(1), f"{at}.wkv").view(len(text), 5, -1)
        queries, keys = (F.rms_norm(x, x.shape[-1:], eps=c.rms_norm_eps) for x in (streams, made[:, :4]))
        match = (queries * keys * self.w[f"{at}.q_weight"] * self.w[f"{at}.k_weight"]).sum(-1) / c.hidden_size**0.5
        return streams + (match.sign() * match.abs().sqrt()).sigmoid()[..., None] * made[:, 4:]

    def start(self, text):
        return self.w["embed.weight"][text][:, None].expand(-1, 4, -1), torch.eye(4)[:1]

    def head(self, streams, reading, norm):
        return self.linear(self.norm((reading[..., None] * streams).sum(1), norm), "head")

    def run(self, text):
        """The logits, and what the drafter reads."""
        c, state, shared, tapped = self.c, self.start(text), {}, []
        for i in range(c.num_hidden_layers):
            if i in c.engram_layer_ids:
                state = self.engram(state[0], text, i), state[1]
            if i in c.dspark_target_layer_ids:
                tapped.append(state[0].mean(1))
            state = self.connect(*state, f"layers.{i}", "attn", lambda x, at, i=i: self.attention(x, at, i, shared))
            state = self.connect(*state, f"layers.{i}", "ffn", lambda x, at: self.experts(x, at, c.num_experts_per_tok))
        return self.head(*state, "norm"), torch.cat(tapped, 1)

    def __call__(self, input_ids, use_cache):
        return SimpleNamespace(logits=self.run(input_ids[0].tolist())[0][None])

    def drafts(self, text, size):
        """For the block after a text: its logits without the bias of the token before, and the drafts."""
        c, known, last = self.c, len(text) - 1, f"mtp.{self.c.num_nextn_predict_layers - 1}"
        context = self.norm(self.linear(self.run(text[:-1])[1], "mtp.0.main_proj"), "mtp.0.main_norm")
        positions = torch.arange(known + size)

        def attention(x, at):
            rows = self.own_rows(torch.cat([context, x]), at, positions, 0)
            q_latent = self.norm(self.linear(x, f"{at}.wq_a"), f"{at}.q_norm")
            return self.attend(q_latent, at, positions[known:], 0, rows, positions[None] >= known - c.sliding_window)

        state = self.start([text[-1]] + [c.dspark_noise_token_id] * (size - 1))
        for i in range(c.num_nextn_predict_layers):
            state = self.connect(*state, f"mtp.{i}", "attn", attention)
            state = self.connect(
                *state, f"mtp.{i}", "ffn", lambda x, at: self.experts(x, at, c.dspark_num_experts_per_tok)
            )
        logits, drafts = self.head(*state, f"{last}.norm"), text[-1:]
        for row in logits:
            bias = self.linear(self.w[f"{last}.markov_head.embed.weight"][drafts[-1]], f"{last}.markov_head.head")
            drafts.append(int((row + bias).argmax()))
        return logits, drafts[1:]
