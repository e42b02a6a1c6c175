"""Prune prompts in vLLM: work out which of a step's tokens matter, and replay a CUDA graph that keeps enough of them.

The counts of tokens are fixed in a graph. So beside vLLM's graph for a step's size, which computes every token, there
are pruned ones, each with room for the ends of so many prompts. A step takes the smallest that it fits.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager, ModelCudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from ...ops.batch import Pruning
from .. import pruning
from ..pruning import Integers
from .metadata import Block
from .prefix_cache import cached_window_ends

# A busy engine fills its steps, so the largest size has a graph for each of these.
PROMPT_ENDS: tuple[int, ...] = (0, 1, 2, 4)
LEAST_SAVING = 0.2  # of the last layers' tokens, for a graph to be worth its capture
DRAFTERS_THAT_READ_NO_STATES = ("dspark", "ngram", "suffix")
FAR = 1 << 40  # the distance of padding


def applies(model: nn.Module, config: VllmConfig) -> bool:
    """Pipeline stages hand over a row for each token, and most drafters read one."""
    drafting = config.speculative_config
    if drafting is not None and drafting.method not in DRAFTERS_THAT_READ_NO_STATES:
        return False
    if config.parallel_config.pipeline_parallel_size > 1 or current_platform.uses_standalone_cpu_model_runner():
        return False
    return pruning.usable_reach(model) is not None


def _spans_that_matter(request: NewRequestData) -> Integers | None:
    """[spans, 2], in the order of their ends. None if every token matters."""
    sampling, spans = request.sampling_params, cached_window_ends(request)
    if spans is None or sampling is None:
        return None
    if sampling.prompt_logprobs is not None or sampling.prompt_logprob_token_ids is not None:
        return None
    ordered = np.array(sorted([*spans, (len(request.prefill_token_ids) - 1, FAR)], key=lambda span: span[1]))
    ordered[:, 0] = np.minimum.accumulate(ordered[::-1, 0])[::-1]  # one that ends later may start earlier
    return ordered


def _distances(positions: Integers, spans: Integers) -> Integers:
    next_span = np.searchsorted(spans[:, 1], positions, side="right")
    return np.maximum(spans[next_span, 0] - positions, 0)


class PruningState(DefaultModelState):
    """Gives the model's `forward` the argument `pruning`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_reach: int = self.model.model.max_reach
        self.spans: dict[int, Integers | None] = {}  # by the request's row in vLLM's tables
        self.ranks = torch.arange(self.max_num_tokens, device=self.device)  # every pruned graph reads this buffer
        self.counts: Integers | None = None  # of the step at hand, or of the graph that is being captured

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self.spans[req_index] = _spans_that_matter(new_req_data)

    def _step_distances(self, step: InputBatch) -> Integers:
        distances = np.zeros(step.num_tokens_after_padding, np.int64)
        distances[step.num_tokens :] = FAR
        for row in np.flatnonzero(step.is_prefilling_np[: step.num_reqs]):
            if (spans := self.spans[step.idx_mapping_np[row]]) is not None:
                start, end = step.query_start_loc_np[row : row + 2]
                positions = step.num_computed_prefill_tokens_np[row] + np.arange(end - start)
                distances[start:end] = _distances(positions, spans)
        return distances

    def prepare_inputs(self, input_batch: InputBatch, req_states: Any) -> dict[str, Any]:
        inputs, self.counts = super().prepare_inputs(input_batch, req_states), None
        if not input_batch.has_prefill or input_batch.num_tokens <= pruning.GRAIN:
            return inputs
        distances = self._step_distances(input_batch)
        self.counts = pruning.counts_within(distances, self.max_reach)
        return inputs | self._pruning(pruning.ranks_of(distances), self.counts)

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        inputs = super().prepare_dummy_inputs(num_reqs, num_tokens)
        return inputs if self.counts is None else inputs | self._pruning(np.arange(num_tokens), self.counts)

    def _pruning(self, ranks: Integers, counts: Integers) -> dict[str, Pruning]:
        on_device = async_tensor_h2d(ranks, out=self.ranks[: len(ranks)])
        return {"pruning": Pruning(on_device, counts.tolist(), len(ranks))}


def _most_of_a_prompt(max_reach: int, blocks: Mapping[str, Block]) -> Integers:
    """By reach: the tokens before a prompt's end, and before the last windows that the prefix cache keeps of it."""
    alignment = math.lcm(*(block.tokens for block in blocks.values()))
    window_block = max((block.tokens for table, block in blocks.items() if table.startswith("window")), default=0)
    before_one = np.arange(1, max_reach + 2)
    return before_one + np.minimum(before_one + window_block, alignment)


@dataclasses.dataclass(frozen=True)
class PrunedGraph(BatchExecutionDescriptor):
    prompt_ends: int = 0


class _CapturesPrunedGraphs(CudaGraphManager):
    """vLLM's manager for the model calls this `capture`, with a function that prepares each graph's step."""

    state: PruningState | None = None
    counts: dict[PrunedGraph, Integers]

    def capture(self, create_forward_fn: Callable[[Any], Any], *args: Any, **kwargs: Any) -> None:
        if (state := self.state) is None:
            return super().capture(create_forward_fn, *args, **kwargs)

        def create_with_counts(graph: BatchExecutionDescriptor) -> Any:
            state.counts = self.counts.get(graph)
            forward = create_forward_fn(graph)
            state.counts = None
            return forward

        return super().capture(create_with_counts, *args, **kwargs)


class PruningGraphs(ModelCudaGraphManager, _CapturesPrunedGraphs):
    def _worth_capturing(self, of_a_prompt: Integers) -> Iterator[tuple[Any, PrunedGraph, Integers]]:
        """Each whole graph, a pruned one, and the counts of that."""
        graphs = self._capture_descs.get(CUDAGraphMode.FULL, [])
        mixed = [graph for graph in graphs if graph.uniform_token_count is None and graph.max_query_len is None]
        of_decoding = pruning.GRAIN // 2
        for whole in mixed:  # the largest comes first
            for ends in PROMPT_ENDS if whole is mixed[0] else (1,):
                counts = np.minimum(pruning.rounded(ends * of_a_prompt + of_decoding), whole.num_tokens)
                if counts.mean() <= (1 - LEAST_SAVING) * whole.num_tokens:
                    yield whole, PrunedGraph(**vars(whole), prompt_ends=ends), counts

    def capture(self, model: Any, model_state: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        if isinstance(model_state, PruningState) and self.state is None:
            self.state, self.counts, self.pruned = model_state, {}, dict[Any, list[PrunedGraph]]()
            of_a_prompt = _most_of_a_prompt(model_state.max_reach, model.tables.blocks)
            for whole, graph, counts in list(self._worth_capturing(of_a_prompt)):
                self.counts[graph] = counts
                self.pruned.setdefault(whole, []).append(graph)
                self._capture_descs[CUDAGraphMode.FULL].append(graph)  # last: vLLM judges all memory by the first two
        super().capture(model, model_state, *args, **kwargs)

    def run_fullgraph(self, desc: BatchExecutionDescriptor) -> Any:
        if self.state is not None and self.state.counts is not None:
            needed = np.minimum(self.state.counts, desc.num_tokens)
            desc = next((graph for graph in self.pruned.get(desc, ()) if (needed <= self.counts[graph]).all()), desc)
        return super().run_fullgraph(desc)


def install() -> None:
    """For any other model the subclass does what vLLM's class does."""
    model_runner.ModelCudaGraphManager = PruningGraphs
