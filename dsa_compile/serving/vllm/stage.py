"""One pipeline stage's share of a model. This module does not import vLLM."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...model.caches import LayerCache
from ...model.families.deepseek.transformer import CausalLM, Decoder
from ...ops.batch import Batch

Handover = dict[str, Tensor]  # the residual stream, and the top-k if the next layer has no indexer


class Stage(nn.Module):
    """Takes the decoder's place, with its names. Layers of other stages are empty modules."""

    compiled_on_gpu = Decoder.compiled_on_gpu

    def __init__(self, model: CausalLM, held: range) -> None:
        super().__init__()
        decoder, self.config, self.held, self.ranks = model.model, model.config, held, model.ranks
        self.first, self.last, self.tied = held.start == 0, held.stop == len(decoder.layers), model.lm_head is None
        embeds = self.first or (self.last and (self.tied or model.mtp is not None))
        self.embed_tokens = decoder.embed_tokens if embeds else None
        self.rotary, self.hc_head, self.norm = decoder.rotary, decoder.hc_head, decoder.norm
        self.layers = nn.ModuleList(layer if i in held else nn.Module() for i, layer in enumerate(decoder.layers))

    def holds(self, name: str) -> bool:
        """False for the weights of other stages, by their names in a checkpoint."""
        if layer := re.match(r"model\.layers\.(\d+)\.", name):
            return min(int(layer[1]), len(self.layers) - 1) in self.held  # the drafter goes with the last layer
        if name.startswith("model.embed_tokens.") or (self.tied and name.startswith("lm_head.")):
            return self.embed_tokens is not None
        return self.last or not name.startswith(("lm_head.", "mtp."))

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
        if self.first:
            assert self.embed_tokens is not None
            received = {"hidden_states": self.hc_head.spread(self.embed_tokens(tokens))}
        received = received or self.blank(len(tokens))
        residual: Any  # of the kind that the connection takes
        hidden, residual = self.hc_head.start(received["hidden_states"])
        hidden, topk, angles = self.ranks.part(hidden), received.get("topk"), self.rotary(batch.positions)
        for i in self.held:
            given = None if caches[i].keys else topk
            hidden, residual, topk = self.layers[i](hidden, residual, given, angles, batch, caches[i])
        hidden = self.ranks.sum(hidden)
        if self.last:
            return self.norm(self.hc_head(hidden, residual)[0])
        handover = {"hidden_states": self.hc_head.add(hidden, residual)}
        if self.config.is_sparse and not self.config.has_indexer(self.held.stop):
            assert topk is not None
            # vLLM has each tensor-parallel rank send a piece, so all must list their picks in the same order.
            handover["topk"] = topk if self.ranks.size == 1 else topk.sort(descending=True).values
        return handover


def cut_to_stage(model: CausalLM, held: range) -> None:
    """Change a sharded model on the meta device in place."""
    stage = Stage(model, held)
    model.model = stage  # type: ignore[assignment]
    if not stage.last:
        model.lm_head = model.mtp = None
