"""The draft model that vLLM loads for `--speculative-config '{"method": "mtp", ...}'`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig

from ...formats.copies import manual_refresh
from ...formats.errors import DsaError
from . import NAME
from .attention import Cache, declare_caches
from .model import Served, as_in_steps


class SharedPicks(nn.Module):
    """The top-k of a first draft step, kept for the later ones. vLLM's speculator calls these two methods."""

    def __init__(self, rows: int, topk: int, device: torch.device) -> None:
        super().__init__()
        self.picks, self.reusing = torch.zeros(rows, topk, dtype=torch.int32, device=device), False

    def set_skip_topk(self, skip: bool) -> None:
        self.reusing = skip

    def compact_topk_indices(self, rows: Tensor) -> None:
        """Later steps have one token a request: keep the picks of each request's last accepted token, in order."""
        self.picks[: len(rows)] = self.picks[rows]


class DsaDrafter(Served):
    """The main model loads and updates the multi-token prediction layer. This class runs it on caches of its own."""

    def load(self) -> None:
        config, scheduler = self.vllm_config, self.vllm_config.scheduler_config
        declared = config.compilation_config.static_forward_context.values()
        self.adapter = next(cache.adapter for cache in declared if isinstance(cache, Cache))
        plain, speculative = self.adapter.model, config.speculative_config
        # vLLM decides from the draft's config, which `--hf-overrides` does not reach.
        asked = speculative.index_share_for_mtp_iteration
        shares = plain.config.index_share_for_mtp_iteration if asked is None else asked
        shares = shares and plain.config.is_sparse and speculative.num_speculative_tokens > 1
        speculative.draft_model_config.hf_config.index_share_for_mtp_iteration = shares
        rows = max(scheduler.max_num_batched_tokens, scheduler.max_num_seqs)
        self.model = SharedPicks(rows, plain.config.index_topk, plain.device) if shares else nn.Module()
        with as_in_steps():
            self.adapter.warm_up_drafter(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * shares)
        self.caches = declare_caches(config, self.adapter, [plain.config.num_hidden_layers])

    def reload(self, model_config: ModelConfig) -> None:
        """The main model's reload, which follows, covers our layer."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        raise DsaError(f"with the {NAME} plugin, send the drafter's weights in an update of the main model")

    @manual_refresh()
    def forward(self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """The states for the head and for the next draft step, which are the same."""
        shared = self.model if isinstance(self.model, SharedPicks) else None
        reused = shared.picks[: len(input_ids)] if shared is not None and shared.reusing else None
        hidden, picks = self.adapter.draft(input_ids, positions, hidden_states, reused, self.caches[0].metadata())
        if shared is not None and reused is None:
            shared.picks[: len(picks)] = picks
        return hidden, hidden
