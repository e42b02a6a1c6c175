"""A model of one's own on DeepSeek-V3.2's weights: sparse attention and experts, with a soft cap on attention's scores.

    dsa-compile explain deepseek-v3.2 --model-class examples/own_dsa_model.py:CappedModel --target h100

Attention and its indexer are written out, as the parts to change. The experts come from `dsa_compile.layers`.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from dsa_compile import Batch, DsaError, IndexPicks, Paged, PagedCache
from dsa_compile.layers import MLP, Config, LayerNorm, MoE, Ranks, Rotary, rope

SOFT_CAP = 50.0
Angles = tuple[Tensor, Tensor]
Caches = tuple[PagedCache, PagedCache]  # of attention's latent, and of the indexer's keys


class Indexer(nn.Module):
    """Scores every earlier token cheaply, and picks the best."""

    unquantized = ("weights_proj",)

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, heads, width = config, config.index_n_heads, config.index_head_dim
        self.wq_b = nn.Linear(config.q_lora_rank, heads * width, bias=False)
        self.wk = nn.Linear(config.hidden_size, width, bias=False)
        self.k_norm = LayerNorm(width, eps=1e-6)
        self.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)
        self.picks = IndexPicks(config.index_topk)

    def rotate(self, x: Tensor, angles: Angles) -> Tensor:
        width, interleaved = self.config.qk_rope_head_dim, self.config.indexer_rope_interleave
        return torch.cat([rope(x[..., :width], angles, interleaved), x[..., width:]], -1)

    def forward(self, x: Tensor, q_latent: Tensor, angles: Angles, batch: Batch, cache: PagedCache) -> Tensor:
        heads, width, last = self.config.index_n_heads, self.config.index_head_dim, batch.positions[:, None]
        cache.append(batch, self.rotate(self.k_norm(self.wk(x)), angles))
        q = self.rotate(self.wq_b(q_latent).unflatten(1, (heads, width)), angles)
        keys = cache.read(cache.locate(batch.block_table, batch.requests), x.dtype)  # [tokens, context, width]
        weights = self.weights_proj(x).float() * (heads * width) ** -0.5
        scores = (torch.einsum("thd,tsd->ths", q, keys).relu() * weights[:, :, None]).sum(1)
        future = torch.arange(scores.shape[1], device=x.device) > last
        best = scores.masked_fill(future, -torch.inf).topk(self.config.index_topk, sorted=False).indices
        return self.picks(best.masked_fill(best > last, -1).int())


class Attention(nn.Module):
    """Latent attention over the picked tokens. `kv_b_proj` acts on queries and results, and never on the cache."""

    tp_plan: ClassVar = {"heads": "colwise", "q_b_proj": "colwise", "kv_b_proj": "colwise", "o_proj": "rowwise"}
    tp_plan |= {"q_a_proj": "whole", "kv_a_proj_with_mqa": "whole", "indexer": "whole"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.heads, self.scale = config, config.num_attention_heads, config.softmax_scale
        width, rank, nope, tail = (
            config.hidden_size,
            config.kv_lora_rank,
            config.qk_nope_head_dim,
            config.qk_rope_head_dim,
        )
        self.q_a_proj = nn.Linear(width, config.q_lora_rank, config.attention_bias)
        self.q_a_layernorm = nn.RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.q_b_proj = nn.Linear(config.q_lora_rank, self.heads * (nope + tail), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, rank + tail, config.attention_bias)
        self.kv_a_layernorm = nn.RMSNorm(rank, config.rms_norm_eps)
        self.kv_b_proj = nn.Linear(rank, self.heads * (nope + config.v_head_dim), bias=False)
        self.o_proj = nn.Linear(self.heads * config.v_head_dim, width, config.attention_bias)
        self.indexer = Indexer(config)
        keys = Paged(config.index_head_dim, holds="index_keys", min_rows=config.index_topk)
        self.cache = Paged(rank + tail, holds="latent", tail=tail), keys

    def forward(self, x: Tensor, angles: Angles, batch: Batch, caches: Caches) -> tuple[Tensor, Tensor]:
        (latent_cache, key_cache), config = caches, self.config
        rank, nope, interleaved = config.kv_lora_rank, config.qk_nope_head_dim, config.rope_interleave
        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_b_proj(q_latent).unflatten(1, (self.heads, -1))
        kv = self.kv_a_proj_with_mqa(x)
        row = torch.cat([self.kv_a_layernorm(kv[:, :rank]), rope(kv[:, rank:], angles, interleaved)], -1)
        latent_cache.append(batch, row)
        picks = self.indexer(x, q_latent, angles, batch, key_cache)

        to_key, to_value = self.kv_b_proj.weight.unflatten(0, (self.heads, -1)).split([nope, config.v_head_dim], 1)
        absorbed = torch.einsum("thn,hnc->thc", q[..., :nope], to_key)
        q = torch.cat([absorbed, rope(q[..., nope:], angles, interleaved)], -1)
        slots = latent_cache.visible(batch, picks)
        rows, unused = latent_cache.read(slots, x.dtype), slots[:, None] < 0
        scores = torch.einsum("thc,tkc->thk", q, rows).float() * self.scale
        scores = SOFT_CAP * torch.tanh(scores / SOFT_CAP)  # the change: the compiler puts it inside attention's kernel
        shares = scores.masked_fill(unused, -torch.inf).softmax(-1).masked_fill(unused, 0)
        mixed = torch.einsum("thk,tkc->thc", shares.to(x.dtype), rows[..., :rank])
        return self.o_proj(torch.einsum("thc,hvc->thv", mixed, to_value).flatten(1)), picks


class Layer(nn.Module):
    """On several ranks, an `update` is one rank's term of a sum. It is summed next to the norm, in one kernel."""

    tp_plan: ClassVar = {"": "manual"}

    def __init__(self, config: Config, has_experts: bool) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MoE(config) if has_experts else MLP(config.hidden_size, config.intermediate_size)
        self.ranks = Ranks()

    def forward(self, x: Tensor, update: Tensor, angles: Angles, batch: Batch, caches: Caches) -> tuple[Tensor, ...]:
        x = self.ranks.sum(update) + x
        update, picks = self.self_attn(self.input_layernorm(x), angles, batch, caches)
        self.ranks.all_compute(picks)  # so the ranks may share the indexer's work
        x = self.ranks.sum(update) + x
        return x, self.mlp(self.post_attention_layernorm(x))


class CappedModel(nn.Module):
    config_class = Config
    tp_plan: ClassVar = {"model.embed_tokens": "embedding_rowwise", "lm_head": "colwise_gather_output"}
    unquantized = ("lm_head",)

    def __init__(self, config: Config) -> None:
        super().__init__()
        depth = config.num_hidden_layers
        if config.model_type != "deepseek_v32" or not all(map(config.has_indexer, range(depth))):
            raise DsaError("this model takes a deepseek_v32 checkpoint with an indexer in every layer")
        if config.tie_word_embeddings or config.head_dtype != "model":
            raise DsaError("this model has neither tie_word_embeddings nor head_dtype")
        self.config, self.ranks, self.model = config, Ranks(), nn.Module()
        self.rotary = Rotary(config.qk_rope_head_dim, config.rope_theta, config.yarn)
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.layers = nn.ModuleList(Layer(config, config.has_experts(i)) for i in range(depth))
        self.model.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.ignored_weights = [rf"model\.layers\.{depth}\."]  # the checkpoint's drafter

    def hidden_states(self, tokens: Tensor, batch: Batch, caches: list[Caches]) -> Tensor:
        x, angles = self.model.embed_tokens(tokens), self.rotary(batch.positions)
        update = torch.zeros_like(x)
        for layer, own in zip(self.model.layers, caches, strict=True):
            x, update = layer(x, update, angles, batch, own)
        return self.model.norm(self.ranks.sum(update) + x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
