"""Turn SGLang's description of a step into a `Batch`, on the device. The attention itself is in the model."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from ...ops.batch import Batch
from ..blocks import standalone
from .models.causal_lm import as_in_steps


def translate(step: ForwardBatch, req_to_token: Tensor, page_size: int, max_len: int) -> tuple[Tensor, Batch]:
    """The step's tokens, and its batch with a block table for contexts of `max_len`.

    `req_to_token` has each request's slot for every position. Padding has request 0 and slot 0, which SGLang reserves.
    """
    requests = torch.arange(step.batch_size, device=req_to_token.device)
    if not step.forward_mode.is_decode():
        requests = requests.repeat_interleave(step.extend_seq_lens, output_size=len(step.input_ids))
    first_slots = req_to_token[:, :max_len:page_size][step.req_pool_indices]
    slots = torch.where(step.out_cache_loc > 0, step.out_cache_loc, -1)
    return standalone(step.input_ids), Batch(step.positions, requests, slots, first_slots // page_size)


class Backend(AttentionBackend):
    """Its tables are copies, so the scheduler may write the next step's slots while this one runs."""

    forward_metadata: tuple[Tensor, Batch] | None

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.page_size, self.context_len = runner.page_size, runner.model_config.context_len

    def _translate(self, step: ForwardBatch, max_len: int) -> None:
        with as_in_steps():
            self.forward_metadata = translate(step, self.req_to_token_pool.req_to_token, self.page_size, max_len)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self._translate(forward_batch, int(forward_batch.seq_lens_cpu.max()))

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        """A CUDA graph repeats this on each step's values, so its table spans the longest context allowed."""
        self._translate(forward_batch, self.context_len)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A captured step needs no buffers but SGLang's own."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1
