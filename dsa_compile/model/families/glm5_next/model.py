"""GLM-5.3-Flash, text only. Three layers in four are linear attention, and the fourth is sparse latent attention.

No layer has RoPE: the order of the tokens comes from the linear ones.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ....formats.weights import PLAIN
from ....ops.batch import Batch
from ...caches import Compressed, Paged, RequestState, Windowed
from ...layers import MLP, FixedDtypes, LayerNorm, Linear, MoE, RMSNorm, ShortConv, delta_rule, frozen
from ...layers.hyper_connections import MixedStreams, SinkhornConnection
from ...picks import IndexPicks
from ...ranks import ALONE
from .config import LINEAR, GlmFlashConfig


class DeltaCaches(NamedTuple):
    """The last inputs of each convolution, and the heads' matrices."""

    q: Any
    k: Any
    v: Any
    memory: Any


class DeltaAttention(FixedDtypes):
    """Kimi's delta attention: each column of a head's memory fades at a rate of its own."""

    tp_plan: ClassVar = dict.fromkeys(("heads", "cache", "A_log", "dt_bias", "[qkvb]_proj", "[fg]_b_proj"), "colwise")
    tp_plan |= {"[qkv]_conv1d.weight": "colwise", "[fg]_a_proj": "whole", "o_norm": "whole", "o_proj": "rowwise"}

    def __init__(self, config: GlmFlashConfig) -> None:
        super().__init__()
        self.heads, self.lower_bound = config.linear_num_heads, config.linear_lower_bound
        hidden, width, taps = config.hidden_size, config.linear_head_dim, config.linear_conv_kernel_dim
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, self.heads * width) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConv(self.heads * width, taps) for _ in range(3))
        self.f_a_proj, self.g_a_proj = Linear(hidden, width), Linear(hidden, width)
        self.f_b_proj, self.g_b_proj = Linear(width, self.heads * width), Linear(width, self.heads * width)
        self.b_proj = Linear(hidden, self.heads)
        self.A_log = frozen(self.heads, dtype=torch.float32)
        self.dt_bias = frozen(self.heads * width, dtype=torch.float32)
        self.o_norm, self.o_proj = RMSNorm(width, config.rms_norm_eps), Linear(self.heads * width, hidden)
        inputs = RequestState((self.heads * width, taps - 1))
        self.cache = DeltaCaches(inputs, inputs, inputs, RequestState((self.heads, width, width), torch.float32))

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, -1))

    def forward(self, x: Tensor, batch: Batch, cache: DeltaCaches, last_pool: Tensor) -> Tensor:
        q, k, v, rate = self.q_proj(x), self.k_proj(x), self.v_proj(x), self.b_proj(x).sigmoid()
        fading, gate = self.f_b_proj(self.f_a_proj(x)), self.g_b_proj(self.g_a_proj(x))
        log_decay = self.lower_bound * (self.A_log.exp()[:, None] * self.by_head(fading + self.dt_bias)).sigmoid()
        q, k, v = self.q_conv1d(q, batch, cache.q), self.k_conv1d(k, batch, cache.k), self.v_conv1d(v, batch, cache.v)
        recalled = delta_rule(self.by_head(q), self.by_head(k), self.by_head(v), log_decay, rate, batch, cache.memory)
        return self.o_proj((self.o_norm(recalled) * self.by_head(gate).sigmoid()).flatten(1))


class PoolCaches(NamedTuple):
    """The indexer keeps `recent` tokens' keys and gates until their pool is complete."""

    latent: Any
    keys: Any
    recent: Any


class PoolIndexer(FixedDtypes):
    """It ranks pools of a few tokens, each under one key. The tokens of the unfinished pool are always taken."""

    def __init__(self, config: GlmFlashConfig) -> None:
        super().__init__()
        self.heads, self.width, self.pool = config.index_n_heads, config.index_head_dim, config.index_kpool
        self.wq_b = Linear(config.q_lora_rank, self.heads * self.width)
        self.wk, self.pool_gate = Linear(config.hidden_size, self.width), Linear(config.hidden_size, self.width)
        self.k_norm = LayerNorm(self.width, 1e-6)
        self.pool_bias = frozen(self.pool, self.width, dtype=torch.float32)
        self.weights_proj = Linear(config.hidden_size, self.heads)
        self.topk = config.index_topk // self.pool
        self.picks = IndexPicks(self.topk, self.pool)

    def store_keys(self, x: Tensor, batch: Batch, cache: PoolCaches) -> None:
        cache.recent.append(batch, torch.cat([self.k_norm(self.wk(x)), self.pool_gate(x)], -1))
        slots = cache.recent.visible(batch)
        keys, gates = cache.recent.read(slots, torch.float32).chunk(2, -1)
        shares = (gates + self.pool_bias).masked_fill(slots[..., None] < 0, -torch.inf).softmax(1)
        cache.keys.append(batch, (keys * shares).sum(1).to(x.dtype))

    def forward(self, x: Tensor, q_latent: Tensor, batch: Batch, cache: PoolCaches, last_pool: Tensor) -> Tensor:
        """The complete pools that each token attends to, with -1 for unused entries."""
        weights = self.weights_proj(x).float() * (self.heads * self.width) ** -0.5
        self.store_keys(x, batch, cache)
        own, q = batch.of(cache.keys), self.wq_b(q_latent).unflatten(1, (self.heads, self.width))
        keys = cache.keys.read(cache.keys.locate(own.block_table, own.requests), x.dtype)  # [tokens, pools, width]
        scores = (torch.einsum("thd,tsd->ths", q, keys).relu() * weights[:, :, None]).sum(1)
        last = last_pool[:, None]
        future = torch.arange(scores.shape[1], device=x.device) > last
        best = scores.masked_fill(future, -torch.inf).topk(self.topk, sorted=False).indices
        return self.picks(best.masked_fill(best > last, -1).int())


class PoolAttention(nn.Module):
    """Latent attention in its absorbed form, over the indexer's picks."""

    tp_plan: ClassVar = dict.fromkeys(("heads", "q_b_proj", "kv_b_proj"), "colwise") | {"o_proj": "rowwise"}
    tp_plan |= dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa", "indexer"), "whole")

    def __init__(self, config: GlmFlashConfig) -> None:
        super().__init__()
        self.heads, self.key, self.value = config.num_attention_heads, config.qk_nope_head_dim, config.v_head_dim
        hidden, rank, eps = config.hidden_size, config.kv_lora_rank, config.rms_norm_eps
        self.q_a_proj, self.kv_a_proj_with_mqa = Linear(hidden, config.q_lora_rank), Linear(hidden, rank)
        self.q_a_layernorm, self.kv_a_layernorm = RMSNorm(config.q_lora_rank, eps), RMSNorm(rank, eps)
        self.q_b_proj = Linear(config.q_lora_rank, self.heads * self.key)
        self.kv_b_proj = Linear(rank, self.heads * (self.key + self.value))
        self.o_proj = Linear(self.heads * self.value, hidden)
        self.indexer = PoolIndexer(config)
        self.cache = PoolCaches(
            Paged(rank),
            Compressed(config.index_head_dim, config.index_kpool, holds="index_keys", min_rows=self.indexer.topk),
            Windowed(2 * config.index_head_dim, config.index_kpool, holds="exact"),
        )

    def forward(self, x: Tensor, batch: Batch, cache: PoolCaches, last_pool: Tensor) -> Tensor:
        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        cache.latent.append(batch, self.kv_a_layernorm(self.kv_a_proj_with_mqa(x)))
        pools = self.indexer(x, q_latent, batch, cache, last_pool)
        per_head = self.kv_b_proj.matrix("weight", x.dtype).unflatten(0, (self.heads, -1))
        to_key, to_value = per_head.split([self.key, self.value], 1)
        q = torch.einsum("thn,hnc->thc", self.q_b_proj(q_latent).unflatten(1, (self.heads, -1)), to_key)
        slots = cache.latent.visible_groups(batch, pools, self.indexer.pool)
        rows, unused = cache.latent.read(slots, x.dtype), slots[:, None] < 0
        scores = torch.einsum("thc,tkc->thk", q, rows).float() * self.key**-0.5
        shares = scores.masked_fill(unused, -torch.inf).softmax(-1).masked_fill(unused, 0)
        mixed = torch.einsum("thk,tkc->thc", shares.to(x.dtype), rows)
        return self.o_proj(torch.einsum("thc,hvc->thv", mixed, to_value).flatten(1))


class GlmFlashBlock(nn.Module):
    """A result that enters or leaves is one rank's term of a sum, which is taken next to the streams' update."""

    compiled_methods = ("attend", "feed_forward")
    tp_plan: ClassVar = {"": "manual", "attn_hc": "whole", "ffn_hc": "whole"}  # the other parts have their own

    def __init__(self, config: GlmFlashConfig, attention: str, mlp: str) -> None:
        super().__init__()
        width, eps, limit = config.hidden_size, config.rms_norm_eps, config.swiglu_limit
        sizes = config.hc_mult, width, config.hc_eps, eps, config.hc_sinkhorn_iters
        self.attn_hc, self.ffn_hc = SinkhornConnection(*sizes), SinkhornConnection(*sizes)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.self_attn = DeltaAttention(config) if attention == LINEAR else PoolAttention(config)
        self.mlp = MLP(width, config.intermediate_size, limit) if mlp == "dense" else MoE(config, shared_limit=limit)
        self.ranks = ALONE

    def attend(
        self, result: Tensor, streams: MixedStreams, batch: Batch, cache: Any, last_pool: Tensor
    ) -> tuple[Tensor, MixedStreams]:
        x, streams = self.attn_hc(self.ranks.sum(result), streams)
        return self.self_attn(self.input_layernorm(x), batch, cache, last_pool), streams

    def feed_forward(self, result: Tensor, streams: MixedStreams, slots: Tensor) -> tuple[Tensor, MixedStreams]:
        x, streams = self.ffn_hc(self.ranks.sum(result), streams)
        x = self.post_attention_layernorm(x)
        return self.mlp(x, slots) if isinstance(self.mlp, MoE) else self.mlp(x), streams

    def forward(
        self, result: Tensor, streams: MixedStreams, batch: Batch, cache: Any, last_pool: Tensor
    ) -> tuple[Tensor, MixedStreams]:
        return self.feed_forward(*self.attend(result, streams, batch, cache, last_pool), batch.slots)


class GlmFlashDrafter(nn.Module):
    """The checkpoint's extra layer: from a hidden state and the token after it, the next. It has one stream."""

    compiled_methods = ("forward",)
    tp_plan: ClassVar = {"": "manual", "eh_proj": "whole"}
    unquantized = ("eh_proj",)

    def __init__(self, config: GlmFlashConfig) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.enorm, self.hnorm, self.eh_proj = RMSNorm(width, eps), RMSNorm(width, eps), Linear(2 * width, width)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.self_attn, self.mlp = PoolAttention(config), MoE(config, shared_limit=config.swiglu_limit)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(width, eps)})
        self.ranks = ALONE

    def forward(self, embedded: Tensor, previous: Tensor, batch: Batch, cache: PoolCaches, last_pool: Tensor) -> Tensor:
        embedded = embedded.masked_fill(batch.positions[:, None] == 0, 0)
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(previous)], -1))
        x = x + self.ranks.sum(self.self_attn(self.input_layernorm(x), batch, cache, last_pool))
        x = x + self.ranks.sum(self.mlp(self.post_attention_layernorm(x), batch.slots))
        return self.shared_head["norm"](x)


class GlmFlash(nn.Module):
    config_class = GlmFlashConfig
    compiled_on_gpu = ("begin", "last_pool", "end")
    tp_plan: ClassVar = {"embed_tokens": "embedding_rowwise", "lm_head": "colwise_gather_output"}
    unquantized = ("lm_head",)
    checkpoint_aliases: ClassVar = {r"\.forget_gate\.": ".", r"\.(attn|ffn)_hc\.": r".hc_\1_"}  # transformers' modules

    def __init__(self, config: GlmFlashConfig, mtp: bool = False) -> None:
        super().__init__()
        self.config, width, depth = config, config.hidden_size, config.num_hidden_layers
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        kinds = zip(config.layer_types[:depth], config.mlp_layer_types)
        self.layers = nn.ModuleList(GlmFlashBlock(config, *kind) for kind in kinds)
        self.norm, self.lm_head = RMSNorm(width, config.rms_norm_eps), Linear(width, config.vocab_size)
        self.mtp = GlmFlashDrafter(config) if mtp else None
        self.ranks = ALONE
        self.checkpoint_names = {
            r"^mtp\.": f"layers.{depth}.",
            r"^(?!lm_head\.)": "model.language_model.",
            r"\.(attn|ffn)_hc\.": r".hc_\1_",
            r"\.pool_gate\.weight$": ".index_kpool_compress_gate",
            r"\.pool_bias$": ".index_kpool_compress_ape",
        }
        drafter = rf"\.layers\.{depth}\." + r"(embed_tokens|shared_head\.head)\." * mtp
        self.ignored_weights = [r"^(model\.)?visual\.", drafter]

    def preset_format(self, name: str, format: str) -> str:
        """The published checkpoint leaves linear attention, the indexer and `kv_b_proj` in 16 bits."""
        layer = int(name.split(".")[3]) if ".self_attn." in name else self.config.num_hidden_layers
        is_linear = layer < self.config.num_hidden_layers and self.config.layer_types[layer] == LINEAR
        return PLAIN if is_linear or ".indexer." in name or ".kv_b_proj." in name else format

    def begin(self, embedded: Tensor) -> tuple[Tensor, MixedStreams]:
        return MixedStreams.start(embedded[:, None].repeat(1, self.config.hc_mult, 1))

    def last_pool(self, positions: Tensor) -> Tensor:
        """The newest complete pool that each token sees, or -1."""
        return torch.div(positions + 1, self.config.index_kpool, rounding_mode="floor") - 1

    def end(self, result: Tensor, streams: MixedStreams) -> Tensor:
        return self.norm(streams.joined_by(self.ranks.sum(result)).mean(1))

    def hidden_states(self, tokens: Tensor, batch: Batch, caches: Sequence[Any]) -> Tensor:
        result, streams = self.begin(self.embed_tokens(tokens))
        last_pool = self.last_pool(batch.positions)
        for layer, cache in zip(self.layers, caches):
            result, streams = layer(result, streams, batch, cache, last_pool)
        return self.end(result, streams)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[Any]) -> Tensor:
        return self.logits(self.hidden_states(tokens, batch, caches))

    def draft(
        self, tokens: Tensor, hidden: Tensor, picks: Tensor | None, batch: Batch, caches: Sequence[PoolCaches]
    ) -> tuple[Tensor, Tensor]:
        """Each draft runs the indexer, so no picks are passed on."""
        assert self.mtp is not None
        hidden = self.mtp(self.embed_tokens(tokens), hidden, batch, caches[-1], self.last_pool(batch.positions))
        return hidden, tokens.new_empty(len(tokens), 0)
