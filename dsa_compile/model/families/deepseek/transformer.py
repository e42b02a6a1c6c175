"""Decoder layers, the whole model, and the multi-token prediction layer."""

import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from ....formats.errors import DsaError
from ....ops.batch import Batch
from ...caches import LayerCache
from ...layers import MLP, Angles, Head, Linear, MoE, RMSNorm, Rotary, logits_of
from ...ranks import ALONE
from . import weight_names
from .attention import Attention
from .config import Config
from .residual import Residual, connection
from .stage import DecoderStage

State = tuple[Tensor, Residual, Tensor | None]  # the last block's result, the residual, the top-k


class Layer(nn.Module):
    """A hidden state that enters or leaves is one rank's term of a sum, which is taken next to the norm after it."""

    # A `Runner` compiles the halves apart, so dense and MoE layers share the graph that takes longest to trace.
    compiled_methods = ("attend", "feed_forward")
    tp_plan: ClassVar = {"": "manual", "attn_hc": "whole", "ffn_hc": "whole"}  # attention and the MLP have their own

    def __init__(self, config: Config, has_indexer: bool, has_experts: bool) -> None:
        super().__init__()
        self.attn_hc, self.ffn_hc = connection(config), connection(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, has_indexer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MoE(config) if has_experts else MLP(config.hidden_size, config.intermediate_size)
        self.ranks = ALONE  # those that each compute a part of attention's and the MLP's sums

    def attend(
        self, hidden: Tensor, residual: Residual, topk: Tensor | None, angles: Angles, batch: Batch, cache: LayerCache
    ) -> State:
        x, residual = self.attn_hc(self.ranks.sum(hidden), residual)
        hidden, picked = self.self_attn(self.input_layernorm(x), topk, angles, batch, cache)
        if topk is None and picked is not None:
            self.ranks.all_compute(picked)
        return hidden, residual, picked

    def feed_forward(self, hidden: Tensor, residual: Residual, slots: Tensor | None = None) -> tuple[Tensor, Residual]:
        x, residual = self.ffn_hc(self.ranks.sum(hidden), residual)
        x = self.post_attention_layernorm(x)
        return self.mlp(x, slots) if isinstance(self.mlp, MoE) else self.mlp(x), residual

    def forward(
        self, hidden: Tensor, residual: Residual, topk: Tensor | None, angles: Angles, batch: Batch, cache: LayerCache
    ) -> State:
        hidden, residual, picked = self.attend(hidden, residual, topk, angles, batch, cache)
        return *self.feed_forward(hidden, residual, batch.slots), picked


class Decoder(nn.Module):
    compiled_on_gpu = ("hc_head", "norm")
    tp_plan: ClassVar = {"": "manual", "hc_head": "whole"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.rotary = Rotary(config.qk_rope_head_dim, config.rope_theta, config.yarn)
        self.layers = nn.ModuleList(
            Layer(config, config.has_indexer(i), config.has_experts(i)) for i in range(config.num_hidden_layers)
        )
        self.hc_head = connection(config, writes=False)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ranks = ALONE

    def forward(
        self, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache], tap: Callable[..., None] | None = None
    ) -> Tensor:
        """Normed hidden states. `tap` is shown the two terms of the stream before each layer, and after the last."""
        hidden, residual = self.hc_head.start(self.hc_head.spread(self.embed_tokens(tokens)))
        hidden, angles, topk = self.ranks.part(hidden), self.rotary(batch.positions), None
        for layer, cache in zip(self.layers, caches, strict=True):
            if tap is not None:
                tap(hidden, residual)
            hidden, residual, topk = layer(hidden, residual, None if cache.keys else topk, angles, batch, cache)
        if tap is not None:
            tap(hidden, residual)
        return self.norm(self.hc_head(self.ranks.sum(hidden), residual)[0])


class Drafter(Layer):
    """The checkpoint's extra layer: from a hidden state and the token after it, the next hidden state."""

    compiled_on_gpu = ("join", "finish")
    tp_plan: ClassVar = Layer.tp_plan | {"eh_proj": "rowwise"}
    unquantized = ("eh_proj",)

    def __init__(self, config: Config) -> None:
        super().__init__(config, has_indexer=config.is_sparse, has_experts=True)
        width, eps = config.hidden_size, config.rms_norm_eps
        self.enorm, self.hnorm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.eh_proj = Linear(2 * width, width)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(width, eps)})

    def join(self, embedded: Tensor, previous: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's input, for which each rank multiplies its share of the columns, and an empty residual."""
        embedded = embedded.masked_fill(positions[:, None] == 0, 0)
        both = torch.cat([self.enorm(embedded), self.hnorm(previous)], -1)
        hidden = self.eh_proj(both.chunk(self.ranks.size, -1)[self.ranks.rank])
        return hidden, torch.zeros_like(hidden)

    def finish(self, hidden: Tensor, residual: Tensor) -> Tensor:
        return self.shared_head["norm"](self.ranks.sum(hidden) + residual)

    def draft(
        self, embedded: Tensor, previous: Tensor, topk: Tensor | None, angles: Angles, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """Normed hidden states, and the positions that each token picked, which are none under dense attention."""
        hidden, residual, picked = self(*self.join(embedded, previous, batch.positions), topk, angles, batch, cache)
        picked = batch.positions.new_empty(len(hidden), 0) if picked is None else picked
        return self.finish(hidden, residual), picked


class CausalLM(nn.Module):
    """DeepSeek-V3 and V3.2, GLM-5, Kimi K2 and Hy4. With `mtp` it has the checkpoint's drafter too."""

    config_class: ClassVar[type] = Config
    tp_plan: ClassVar = {"model.embed_tokens": "embedding_rowwise", "lm_head": "colwise_gather_output"}
    unquantized = ("lm_head",)

    unexpected_weights = (r"\.self_attn\.indexer\.",)  # a sparse checkpoint may be run with dense attention on purpose

    def __init__(self, config: Config, mtp: bool = False) -> None:
        super().__init__()
        if mtp and config.hc_mult:
            raise DsaError(f"--mtp cannot run the multi-token prediction layer of {config.model_type}")
        self.config = config
        self.model = Decoder(config)
        self.lm_head = (
            None if config.tie_word_embeddings else Head(config.hidden_size, config.vocab_size, config.head_dtype)
        )
        self.mtp = Drafter(config) if mtp else None
        self.ranks = ALONE  # those that run the same tokens, each with a share of the vocabulary
        self.peers = ALONE  # those that run other tokens, in step with this one
        self.checkpoint_names = {r"^mtp\.": f"model.layers.{config.num_hidden_layers}."}
        self.checkpoint_aliases = weight_names.aliases(config)
        self.ignored_weights = weight_names.ignored(config, mtp)

    @property
    def dtype(self) -> torch.dtype:
        return self.model.norm.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    def logits(self, hidden: Tensor) -> Tensor:
        if self.lm_head is None:
            return logits_of(hidden, self.model.embed_tokens.weight, self.config.head_dtype)
        return self.lm_head(hidden)

    def hidden_states(self, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        return self.model(tokens, batch, caches)

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        return self.logits(self.hidden_states(tokens, batch, caches))

    def draft(
        self, tokens: Tensor, hidden: Tensor, picks: Tensor | None, batch: Batch, caches: Sequence[LayerCache]
    ) -> tuple[Tensor, Tensor]:
        """From hidden states and the token after each, the next hidden states, and the positions that they picked."""
        assert self.mtp is not None
        embedded, angles = self.model.embed_tokens(tokens), self.model.rotary(batch.positions)
        return self.mtp.draft(embedded, hidden, picks, angles, batch, caches[0])

    def hidden_states_and_taps(
        self, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache], layers: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Also the residual stream as it enters each of these layers, which an EAGLE-3 drafter reads."""
        if self.config.hc_mult:
            raise DsaError(f"an EAGLE-3 drafter reads one residual stream, and {self.config.model_type} has several")
        numbers, taps = itertools.count(), []

        def tap(hidden: Tensor, residual: Tensor) -> None:
            if next(numbers) in layers:
                taps.append(self.ranks.sum(hidden) + residual)

        return self.model(tokens, batch, caches, tap), taps

    def cut_to_stage(self, layers: range) -> DecoderStage:
        """Keep only what a pipeline stage with these layers needs. The model is sharded, and on the meta device."""
        stage = self.model = DecoderStage(self, layers)  # type: ignore[assignment]
        if not stage.is_last:
            self.lm_head = self.mtp = None
        return stage
