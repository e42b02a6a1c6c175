"""The checkpoint's multi-token prediction layer, as the draft model of SGLang's EAGLE worker."""

from typing import Any

import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.index_topk_share import IndexTopKShareState
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, nn

from ...model import protocol
from .attention import Backend
from .logs import logger
from .models.causal_lm import DsaForCausalLM, Logits
from .modes import as_in_steps


class Drafter(nn.Module):
    """The main model loads and updates the layer. This class runs it, on caches of its own."""

    def __init__(self, model_config: ModelConfig, main: DsaForCausalLM) -> None:
        super().__init__()
        self.model_config, self.config = model_config, model_config.hf_config
        self.plain, self.max_tokens, self.drafted = main.plain, main.max_tokens, main.drafted
        self.logits_processor = Logits(self.config)

    def precompile_kernels_after_loading(self) -> None:
        """Also note in the config how wide the rows are that SGLang carries from one draft step to the next."""
        model = self.plain.model
        shares = getattr(model.config, "index_share_for_mtp_iteration", False)
        with as_in_steps():
            picks = self.plain.warm_up_drafter(self.max_tokens, self.max_tokens if shares else 0)
            hidden = self.plain.hidden(torch.zeros(1, dtype=torch.int64, device=protocol.device_of(model)), None)
        self.model_config.spec_hidden_size, self.picks_dtype = hidden.shape[1], picks.dtype
        self.config.index_share_for_mtp_iteration = shares and picks.numel() > 0  # dense attention picks nothing
        self.config.index_topk = picks.shape[1]
        logger.info("The drafter's kernels are ready")

    def set_embed_and_head(self, embed: Any, head: Any) -> None:
        """They are those of the plain model, of which the layer is a part."""

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: ForwardBatch) -> LogitsProcessorOutput:
        shared = IndexTopKShareState.from_mtp_carry(forward_batch)
        with as_in_steps():
            reused = None if shared.topk_indices is None else shared.topk_indices.to(self.picks_dtype)
            tokens, batch = get_attn_backend().tokens_and_batch(forward_batch)
            hidden, picks = self.plain.draft(tokens, forward_batch.spec_info.hidden_states, reused, batch)
        shared.update(picks)
        shared.publish()
        return self.logits_processor(input_ids, hidden, self.plain.draft_logits, forward_batch)


class ChainBackend(Backend):
    """SGLang asks for a backend for each step of a chain of drafts. They have the same pages, so one serves all."""

    @property
    def attn_backends(self) -> list[Backend]:
        return [self] * self.drafted


class Backends:
    """In place of SGLang's `DraftBackendFactory`, which knows only its own backends."""

    def __init__(self, runner: Any, *_: Any, **__: Any) -> None:
        self.runner = runner

    def create_decode_backend(self) -> ChainBackend:
        return ChainBackend(self.runner)

    def create_draft_extend_backend(self) -> Backend:
        return Backend(self.runner)
