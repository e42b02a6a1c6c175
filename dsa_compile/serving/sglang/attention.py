"""Turn SGLang's description of a step into a `Batch`, on the device. The attention itself is in the model."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import VerifyMask, maybe_create_verify_mask
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from ...ops.batch import Batch
from ..blocks import standalone
from .modes import as_in_steps


class Pages(NamedTuple):
    """What a batch has besides its tokens' own values. It stays the same through a chain of drafts."""

    requests: Tensor
    block_table: Tensor


def _request_of_each_token(step: ForwardBatch) -> Tensor:
    mode, count = step.forward_mode, len(step.positions)
    tokens = torch.arange(count, device=step.positions.device)
    if mode.is_decode():
        return tokens
    if mode.is_target_verify() or mode.is_draft_extend_v2():
        return tokens // (count // step.batch_size)
    requests = torch.searchsorted(step.extend_seq_lens.cumsum(0), tokens, right=True)
    return requests.masked_fill(requests == step.batch_size, 0)  # in a captured step, padding follows the last request


class Backend(AttentionBackend):
    """Its tables are copies, so the scheduler may write the next step's slots while this one runs."""

    forward_metadata: Pages
    needs_cpu_seq_lens = False  # or the scheduler would wait to learn how many drafts were accepted

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.page_size, self.drafted = runner.page_size, runner.model.drafted
        self.longest = runner.model_config.context_len + 2 * self.drafted  # the scheduler runs one step ahead
        # Drafts form a chain, so we read no mask. Given this small one, SGLang builds none that spans the contexts.
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=runner.is_draft_worker,
            skip_prefill=False,
            max_bs=self.req_to_token_pool.size,
            max_kv_len=self.longest,
            num_draft_tokens=self.drafted,
            device=runner.device,
            is_read=False,
        )

    @property
    def verify_mask(self) -> VerifyMask | None:
        return self._verify_mask

    def _find_pages(self, step: ForwardBatch, max_len: int) -> None:
        """`req_to_token` has each request's slot for every position. Padding has request 0, which SGLang reserves."""
        with as_in_steps():
            rows = step.req_pool_indices[: len(step.positions)]  # any further requests are padding
            first_slots = self.req_to_token_pool.req_to_token[:, : max_len : self.page_size][rows]
            self.forward_metadata = Pages(_request_of_each_token(step), first_slots // self.page_size)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        lengths = forward_batch.seq_lens_cpu
        self._find_pages(forward_batch, self.longest if lengths is None else int(lengths.max()) + self.drafted)

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        """A CUDA graph repeats this on each step's values, so its table spans the longest context allowed."""
        self._find_pages(forward_batch, self.longest)

    def tokens_and_batch(self, step: ForwardBatch) -> tuple[Tensor, Batch]:
        """Padding has slot 0, which SGLang reserves."""
        requests, block_table = self.forward_metadata
        slots = torch.where(step.out_cache_loc > 0, step.out_cache_loc, -1)
        return standalone(step.input_ids.contiguous()), Batch(step.positions, requests, slots, block_table)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A captured step needs no buffers but SGLang's own."""

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """Nothing that we prepare depends on the drafts."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1
