"""The draft models: the checkpoint's own, by the token or by the block, or vLLM's EAGLE-3 on another checkpoint."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader

from ...formats.copies import manual_refresh
from ...formats.errors import DsaError
from . import DUMMY, NAME
from .architecture import Served
from .attention import Tables, any_cache_of
from .model import as_in_steps


class SharedPicks(nn.Module):
    """The top-k of a first draft step, kept for the later ones. vLLM's speculator calls these two methods."""

    def __init__(self, picks: Tensor) -> None:
        super().__init__()
        self.picks, self.reusing = picks, False

    def set_skip_topk(self, skip: bool) -> None:
        self.reusing = skip

    def compact_topk_indices(self, rows: Tensor) -> None:
        """Later steps have one token a request: keep the picks of each request's last accepted token, in order."""
        self.picks[: len(rows)] = self.picks[rows]


class DsaDrafter(Served):
    """The main model loads and updates the multi-token prediction layer. This class runs it on caches of its own."""

    def load(self) -> None:
        config, scheduler = self.vllm_config, self.vllm_config.scheduler_config
        main, speculative = any_cache_of(config), config.speculative_config
        self.plain = main.plain
        # vLLM decides from the draft's config, which `--hf-overrides` does not reach.
        shares = speculative.index_share_for_mtp_iteration
        if shares is None:
            shares = getattr(self.plain.model.config, "index_share_for_mtp_iteration", False)
        shares = shares and speculative.num_speculative_tokens > 1
        with as_in_steps():
            picks = self.plain.warm_up_drafter(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * shares)
        shares = shares and picks.numel() > 0  # dense attention picks nothing
        speculative.draft_model_config.hf_config.index_share_for_mtp_iteration = shares
        rows = max(scheduler.max_num_batched_tokens, scheduler.max_num_seqs)
        self.model = SharedPicks(picks.new_zeros(rows, picks.shape[1])) if shares else nn.Module()
        self.tables = Tables(config, self.plain, main.blocks, drafters=True)

    def reload(self, model_config: ModelConfig) -> None:
        """The main model's reload, which follows, covers our layer."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        raise DsaError(f"with the {NAME} plugin, send the drafter's weights in an update of the main model")

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.plain.draft_logits(hidden_states)

    @manual_refresh()
    def forward(self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor, **_: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The states for the head and for the next draft step, which are the same."""
        shared = self.model if isinstance(self.model, SharedPicks) else None
        reused = shared.picks[: len(input_ids)] if shared is not None and shared.reusing else None
        tokens, batch = self.tables.step(input_ids, positions)
        hidden, picks = self.plain.draft(tokens, hidden_states, reused, batch)
        if shared is not None and reused is None:
            shared.picks[: len(picks)] = picks
        return hidden, hidden


class DsaBlockDrafter(DsaDrafter):
    """For vLLM's method "dspark". The main model's step has already stored the context that the drafter reads."""

    draft_id_to_target_id = None  # it has the model's vocabulary

    def load(self) -> None:
        config, main = self.vllm_config, any_cache_of(self.vllm_config)
        self.plain, self.model, self.size = main.plain, nn.Module(), config.speculative_config.num_speculative_tokens
        with as_in_steps():
            self.plain.warm_up_block_drafter(self.size, config.scheduler_config.max_num_seqs)
        self.tables = Tables(config, self.plain, main.blocks, drafters=True)

    def precompute_and_store_context_kv(self, *_: Any) -> None:
        """Nothing is left to do."""

    @manual_refresh()
    def forward(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:  # type: ignore[override]
        tokens, batch = self.tables.step(input_ids, positions)
        return self.plain.draft_block(tokens, self.size, batch)

    def compute_draft_logits(self, hidden_states: Tensor) -> Tensor:
        return self.plain.draft_logits(hidden_states)

    def markov_embed(self, previous: Tensor) -> Tensor:
        """vLLM hands the result on to `markov_bias`, which wants the tokens themselves."""
        return previous

    def markov_bias(self, previous: Tensor) -> Tensor:
        return self.plain.draft_bias(previous)

    def map_draft_to_target(self, drafts: Tensor) -> Tensor:
        return drafts


def load_eagle3(config: VllmConfig, model_config: ModelConfig, prefix: str) -> nn.Module:
    """vLLM's own class for the drafter, read by vLLM's own loader, on vLLM's own attention."""
    load = copy.copy(config.load_config)
    is_dummy = load.load_format == DUMMY
    load.load_format, load.model_loader_extra_config = "dummy" if is_dummy else "auto", {}
    drafter = get_model_loader(load).load_model(config, model_config, prefix)
    if not (is_dummy or getattr(drafter, "has_own_lm_head", False)):
        raise DsaError(f"the {NAME} plugin does not support an EAGLE-3 drafter without an lm_head of its own")
    if not getattr(drafter, "has_own_embed_tokens", False):
        drafter.model.embed_tokens = any_cache_of(config).plain.embedding
    drafter.has_own_lm_head = drafter.has_own_embed_tokens = True  # or vLLM would look for ours, as its own classes
    return drafter
