"""Latent attention: over all earlier tokens, or, in DeepSeek Sparse Attention, over those that an indexer picks."""

import torch
from torch import Tensor, nn

from ....ops.batch import Batch
from ....ops.storage import PagedCache
from ...caches import LayerCache, Paged
from ...layers import Angles, FixedDtypes, LayerNorm, Linear, RMSNorm, frozen, hadamard, rope
from ...picks import IndexPicks
from .config import INDEX_NORM_EPS, Config


class Indexer(nn.Module):
    unquantized = ("weights_proj",)
    hadamard: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.width, self.topk = config.index_n_heads, config.index_head_dim, config.index_topk
        self.rope_width, self.interleaved = config.qk_rope_head_dim, config.indexer_rope_interleave
        self.rope_start = self.width - self.rope_width if config.indexer_rope_last else 0
        assert config.q_lora_rank is not None
        self.wq_b = Linear(config.q_lora_rank, self.heads * self.width)
        self.wk = Linear(config.hidden_size, self.width)
        self.k_norm = LayerNorm(self.width, INDEX_NORM_EPS)
        self.weights_proj = Linear(config.hidden_size, self.heads)
        # All its entries have one size, so rounding them changes no ranking.
        self.register_buffer("hadamard", hadamard(self.width).bfloat16(), persistent=False)
        self.picks = IndexPicks(self.topk)

    def spread(self, x: Tensor, cache: PagedCache) -> Tensor:
        """In FP4 a large channel would drown its neighbours, so queries and keys are mixed. Their products stay."""
        return x @ self.hadamard.to(x.dtype) if cache.layout.kind == "fp4_keys" else x

    def rotate(self, x: Tensor, angles: Angles) -> Tensor:
        if self.rope_start:
            return torch.cat([x[..., : self.rope_start], rope(x[..., self.rope_start :], angles, self.interleaved)], -1)
        return torch.cat([rope(x[..., : self.rope_width], angles, self.interleaved), x[..., self.rope_width :]], -1)

    def forward(self, x: Tensor, q_latent: Tensor, angles: Angles, batch: Batch, cache: PagedCache) -> Tensor:
        """The positions [tokens, topk] that each token attends to, with -1 for unused entries."""
        cache.append(batch, self.spread(self.rotate(self.k_norm(self.wk(x)), angles), cache))
        q = self.spread(self.rotate(self.wq_b(q_latent).unflatten(1, (self.heads, self.width)), angles), cache)
        keys = cache.read(cache.locate(batch.block_table, batch.requests), x.dtype)  # [tokens, context, width]
        weights = self.weights_proj(x).float() * (self.heads * self.width) ** -0.5
        scores = (torch.einsum("thd,tsd->ths", q, keys).relu() * weights[:, :, None]).sum(1)
        last = batch.positions[:, None]
        future = torch.arange(scores.shape[1], device=x.device) > last
        best = scores.masked_fill(future, -torch.inf).topk(self.topk, sorted=False).indices
        return self.picks(best.masked_fill(best > last, -1).int())


class Attention(FixedDtypes):
    """Multi-head latent attention in its absorbed form: `kv_b_proj` acts on queries and results, never on the cache."""

    unquantized = ("linear_gate",)

    def __init__(self, config: Config, has_indexer: bool) -> None:
        super().__init__()
        self.heads, self.rank, self.scale = config.num_attention_heads, config.kv_lora_rank, config.softmax_scale
        self.nope, self.rope_width, self.value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.interleaved, self.is_sparse = config.rope_interleave, config.is_sparse
        self.has_q_latent, queries = config.q_lora_rank is not None, self.heads * (self.nope + self.rope_width)
        if config.q_lora_rank is None:
            self.q_proj = Linear(config.hidden_size, queries)
        else:
            self.q_a_proj = Linear(config.hidden_size, config.q_lora_rank, config.attention_bias)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, config.rms_norm_eps)
            self.q_b_proj = Linear(config.q_lora_rank, queries)
        self.kv_a_proj_with_mqa = Linear(config.hidden_size, self.rank + self.rope_width, config.attention_bias)
        self.kv_a_layernorm = RMSNorm(self.rank, config.rms_norm_eps)
        self.kv_b_proj = Linear(self.rank, self.heads * (self.nope + self.value))
        self.o_proj = Linear(self.heads * self.value, config.hidden_size, config.attention_bias)
        self.indexer = Indexer(config) if has_indexer else None
        self.linear_gate = Linear(config.hidden_size, self.heads * self.value) if config.gated_mla else None
        self.sinks = frozen(self.heads, dtype=torch.float32) if config.learnable_sink else None
        self.cache = LayerCache(
            latent=Paged(self.rank + self.rope_width, holds="latent", tail=self.rope_width),
            keys=Paged(config.index_head_dim, holds="index_keys", min_rows=config.index_topk) if has_indexer else None,
        )

    @property
    def tp_plan(self) -> dict[str, str]:
        """The heads are shared out. The latents and the indexer stay whole: every head reads the same cache rows."""
        queries = {"q_a_proj": "whole", "q_b_proj": "colwise"} if self.has_q_latent else {"q_proj": "colwise"}
        by_head = dict.fromkeys(("kv_b_proj", "linear_gate", "sinks"), "colwise")
        whole = dict.fromkeys(("kv_a_proj_with_mqa", "indexer"), "whole")
        return {"heads": "colwise", **queries, **by_head, "o_proj": "rowwise", **whole}

    def shares(self, scores: Tensor, unused: Tensor) -> Tensor:
        """A head's sink is one more logit, which brings no value."""
        scores = scores.masked_fill(unused, -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1).masked_fill(unused, 0)
        return torch.cat([scores, self.sinks[:, None].expand(len(scores), -1, 1)], -1).softmax(-1)[..., :-1]

    def forward(
        self, x: Tensor, topk: Tensor | None, angles: Angles, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and the picks. A sparse model attends to `topk`, or to the indexer's if that is None."""
        if self.has_q_latent:
            q_latent = self.q_a_layernorm(self.q_a_proj(x))
            q = self.q_b_proj(q_latent).unflatten(1, (self.heads, -1))
        else:
            q = self.q_proj(x).unflatten(1, (self.heads, -1))
        latent, k_rope = self.kv_a_proj_with_mqa(x).split([self.rank, self.rope_width], -1)
        row = torch.cat([self.kv_a_layernorm(latent), rope(k_rope, angles, self.interleaved)], -1)
        cache.latent.append(batch, row)
        if topk is None and self.is_sparse:
            assert self.indexer is not None and cache.keys is not None, "this layer needs an earlier layer's top-k"
            topk = self.indexer(x, q_latent, angles, batch, cache.keys)

        per_head = self.kv_b_proj.matrix("weight", x.dtype).unflatten(0, (self.heads, -1))
        to_key, to_value = per_head.split([self.nope, self.value], 1)
        q_nope, q_rope = q.split([self.nope, self.rope_width], -1)
        q = torch.cat([torch.einsum("thn,hnc->thc", q_nope, to_key), rope(q_rope, angles, self.interleaved)], -1)

        slots = cache.latent.visible(batch, topk)
        keys = cache.latent.read(slots, x.dtype)  # [tokens, rows, rank + rope width]
        scores = torch.einsum("thc,tkc->thk", q, keys).float() * self.scale
        shares = self.shares(scores, slots[:, None] < 0)
        mixed = torch.einsum("thk,tkc->thc", shares.to(x.dtype), keys[..., : self.rank])
        values = torch.einsum("thc,hvc->thv", mixed, to_value).flatten(1)
        return self.o_proj(values if self.linear_gate is None else values * self.linear_gate(x).sigmoid()), topk
