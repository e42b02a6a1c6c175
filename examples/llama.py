"""Llama in plain PyTorch, served by dsa_compile:

    dsa-compile generate HuggingFaceTB/SmolLM2-135M-Instruct --model-class examples/llama.py:Llama --prompt "Hello"

Parameters have the checkpoint's names. Nothing here is merged or fused: the compiler does that.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsa_compile import Batch, DsaError, Paged, PagedCache

Angles = tuple[Tensor, Tensor]  # cos and sin, [tokens, 1, head_dim / 2]
# Other values of these settings would need code that is not here.
FIXED = {"model_type": "llama", "hidden_act": "silu", "rope_interleaved": False, "partial_rotary_factor": 1}


@dataclass
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope: dict[str, Any]
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 2048
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = None

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "Config":
        given = {name: value for name, value in raw.items() if value is not None}
        rope = given.get("rope_scaling") or given.get("rope_parameters", {})
        rope = {"rope_theta": given.get("rope_theta", 10000.0), "rope_type": rope.get("type", "default")} | rope
        for name, wanted in (FIXED | {"sliding_window": None}).items():
            if (found := (given | rope).get(name, wanted)) != wanted:
                raise DsaError(f"this Llama needs {name} = {wanted!r}, and the config has {found!r}")
        if rope["rope_type"] not in ("default", "llama3"):
            raise DsaError(f"this Llama has no RoPE scaling of type {rope['rope_type']!r}")
        heads = given["num_attention_heads"]
        given = {"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads} | given | {"rope": rope}
        return cls(**{field.name: given[field.name] for field in fields(cls) if field.name in given})


def rope_frequencies(config: Config) -> Tensor:
    rope, pairs = config.rope, torch.arange(0, config.head_dim, 2, dtype=torch.float32)
    frequencies = 1 / rope["rope_theta"] ** (pairs / config.head_dim)
    if rope["rope_type"] == "default":
        return frequencies
    # Llama 3 slows down the pairs that turn only a few times within the context that it was trained on.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / rope["factor"])


def rotate(x: Tensor, angles: Angles) -> Tensor:
    (cos, sin), (a, b) = angles, x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Attention(nn.Module):
    tp_plan: ClassVar = dict.fromkeys(["q_proj", "k_proj", "v_proj", "groups", "cache"], "colwise") | {
        "o_proj": "rowwise"
    }

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.head_dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.groups = config.num_key_value_heads
        self.q_proj = nn.Linear(width, config.num_attention_heads * self.head_dim, bias)
        self.k_proj = nn.Linear(width, self.groups * self.head_dim, bias)
        self.v_proj = nn.Linear(width, self.groups * self.head_dim, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, width, bias)
        self.cache = Paged(self.groups * 2 * self.head_dim)  # each head's key, then its value

    def forward(self, x: Tensor, angles: Angles, batch: Batch, cache: PagedCache) -> Tensor:
        q, k, v = (part(x).unflatten(1, (-1, self.head_dim)) for part in (self.q_proj, self.k_proj, self.v_proj))
        cache.append(batch, torch.cat([rotate(k, angles), v], -1).flatten(1))

        slots = cache.visible(batch)  # [tokens, context], with -1 past each token's own position
        keys, values = cache.read(slots, x.dtype).unflatten(2, (-1, 2, self.head_dim)).unbind(3)
        q = rotate(q, angles).unflatten(1, (self.groups, -1))  # [tokens, groups, heads of a group, head_dim]
        scores = torch.einsum("tghd,tkgd->tghk", q, keys).float() * self.head_dim**-0.5
        shares = scores.masked_fill(slots[:, None, None] < 0, -torch.inf).softmax(-1).to(x.dtype)
        return self.o_proj(torch.einsum("tghk,tkgd->tghd", shares, values).flatten(1))


class MLP(nn.Module):
    tp_plan: ClassVar = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, update: Tensor, angles: Angles, batch: Batch, cache: PagedCache) -> tuple[Tensor, ...]:
        """A layer leaves its last `update` for the next one to add, where the sum shares a kernel with the norm."""
        x = x + update
        x = x + self.self_attn(self.input_layernorm(x), angles, batch, cache)
        return x, self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    config_class = Config
    tp_plan: ClassVar = {"model.embed_tokens": "embedding_rowwise", "lm_head": "colwise_gather_output"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.model = config, nn.Module()
        self.register_buffer("frequencies", rope_frequencies(config), persistent=False)
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.model.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else nn.Linear(config.hidden_size, config.vocab_size, False)

    def hidden_states(self, tokens: Tensor, batch: Batch, caches: list[PagedCache]) -> Tensor:
        x, turns = self.model.embed_tokens(tokens), batch.positions[:, None, None] * self.frequencies
        update, angles = torch.zeros_like(x), (turns.cos(), turns.sin())
        for layer, cache in zip(self.model.layers, caches, strict=True):
            x, update = layer(x, update, angles, batch, cache)
        return self.model.norm(x + update)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.model.embed_tokens.weight) if self.lm_head is None else self.lm_head(hidden)
