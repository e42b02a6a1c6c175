"""One pipeline stage's share of a model."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ....ops.batch import Batch
from ...caches import LayerCache

if TYPE_CHECKING:
    from .transformer import CausalLM


Handover = dict[str, Tensor]  # the residual stream, and the top-k if the next layer has no indexer


class DecoderStage(nn.Module):
    """Takes the decoder's place, with its names. Layers of other stages are empty modules."""

    compiled_on_gpu = ("hc_head", "norm")

    def __init__(self, model: "CausalLM", held: range) -> None:
        super().__init__()
        decoder, self.config, self.held, self.ranks = model.model, model.config, held, model.ranks
        self.is_first, self.is_last = held.start == 0, held.stop == len(decoder.layers)
        self.tied = model.lm_head is None
        embeds = self.is_first or (self.is_last and (self.tied or model.mtp is not None))
        self.embed_tokens = decoder.embed_tokens if embeds else None
        self.rotary, self.hc_head, self.norm = decoder.rotary, decoder.hc_head, decoder.norm
        self.layers = nn.ModuleList(layer if i in held else nn.Module() for i, layer in enumerate(decoder.layers))

    def holds(self, name: str) -> bool:
        """False for the weights of other stages, by their names in a checkpoint."""
        if layer := re.search(r"\.(?:layers|blocks)\.(\d+)\.", name):
            return min(int(layer[1]), len(self.layers) - 1) in self.held  # the drafter goes with the last layer
        if "model.embed_tokens." in name or (self.tied and "lm_head." in name):
            return self.embed_tokens is not None
        return self.is_last or not ("lm_head." in name or name.startswith("mtp."))

    def blank(self, tokens: int) -> Handover:
        """What this stage receives, filled with zeros."""
        like = self.norm.weight
        handover = {"hidden_states": self.hc_head.spread(like.new_zeros(tokens, self.config.hidden_size))}
        if self.config.is_sparse and not self.config.has_indexer(self.held.start):
            handover["topk"] = like.new_zeros(tokens, self.config.index_topk, dtype=torch.int32)
        return handover

    def forward(
        self, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache], received: Handover | None = None
    ) -> Tensor | Handover:
        """Normed hidden states from the last stage, and a handover from any other. A warm-up receives nothing."""
        if self.is_first:
            assert self.embed_tokens is not None
            received = {"hidden_states": self.hc_head.spread(self.embed_tokens(tokens))}
        received = received or self.blank(len(tokens))
        residual: Any  # of the kind that the connection takes
        hidden, residual = self.hc_head.start(received["hidden_states"])
        hidden, topk, angles = self.ranks.part(hidden), received.get("topk"), self.rotary(batch.positions)
        for i, cache in zip(self.held, caches, strict=True):
            given = None if cache.keys else topk
            hidden, residual, topk = self.layers[i](hidden, residual, given, angles, batch, cache)
        hidden = self.ranks.sum(hidden)
        if self.is_last:
            return self.norm(self.hc_head(hidden, residual)[0])
        handover = {"hidden_states": self.hc_head.add(hidden, residual)}
        if self.config.is_sparse and not self.config.has_indexer(self.held.stop):
            assert topk is not None
            # An engine may have each tensor-parallel rank send a piece, so all must list their picks in the same order.
            handover["topk"] = topk if self.ranks.size == 1 else topk.sort(descending=True).values
        return handover
