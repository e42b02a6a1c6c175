"""The model classes that vLLM loads."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import set_default_torch_dtype, set_torch_threads_for_runtime

from ...backends.targets import default_device
from ...formats.copies import refresh
from ...formats.errors import DsaError
from ...model.transformer import CausalLM
from ..arrange import arrange_weights
from ..preload import load_and_compile
from ..update import update_weights
from . import NAME
from .adapter import Adapter
from .attention import Cache, declare_caches
from .collectives import shard_as_configured
from .loader import source_of
from .settings import drafts_with_mtp, kv_cache_of, options_of
from .stage import Stage, cut_to_stage, held_by

logger = init_logger(f"vllm.plugins.{NAME}")


@contextlib.contextmanager
def as_in_steps() -> Iterator[None]:
    """vLLM loads under the model's dtype as the default and with more threads, and Dynamo guards both."""
    if default_device().type == "cuda":
        set_torch_threads_for_runtime()
    with set_default_torch_dtype(torch.float32), torch.inference_mode():
        yield


class Served(nn.Module, SupportsPP):
    """What the model and its drafter have in common: one adapter, and each its own caches."""

    adapter: Adapter

    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__()
        self.vllm_config = vllm_config
        self.caches: list[Cache] = []

    def modules(self, *_: Any, **__: Any) -> Iterator[nn.Module]:
        """Before a reload, vLLM takes the parameters out of every module listed here. Ours are updated in place."""
        yield from (self, *self.caches)

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> IntermediateTensors:
        stage = self.adapter.model.model
        assert isinstance(stage, Stage)
        return IntermediateTensors(stage.blank(batch_size))

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.adapter.model.model.embed_tokens(input_ids)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.adapter.model.logits(hidden_states)


class DsaForCausalLM(Served):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config)

    def _adapter(self, model: CausalLM, options: Mapping[str, Any] | None) -> Adapter:
        config = self.vllm_config
        sizes = config.cache_config.block_size, config.model_config.max_model_len
        return Adapter(model, kv_cache_of(config), *sizes, options)

    def _fill(self, model: CausalLM) -> None:
        """Read the weights, and compile meanwhile."""
        config, device = self.vllm_config, default_device()

        def rehearse(stand_in: CausalLM, options: Mapping[str, Any]) -> None:
            adapter = self._adapter(stand_in, options)
            with as_in_steps():
                adapter.rehearse(config.scheduler_config.max_num_batched_tokens)

        load = functools.partial(self.source.load, model, device)
        if config.model_config.enable_cumem_allocator:  # sleep empties its pool, which takes only this thread's
            load()
        else:
            load_and_compile(model, load, device, rehearse, options_of(config))

    def load(self) -> None:
        """Read this rank's share, compile it, and tell vLLM which caches it needs."""
        config, stages = self.vllm_config, get_pp_group()
        self.source = source = source_of(config.model_config, config.load_config)
        layers = range(*get_pp_indices(source.config.num_hidden_layers, stages.rank_in_group, stages.world_size))
        if not layers:
            raise DsaError(
                f"pipeline stage {stages.rank_in_group} has none of {source.config.num_hidden_layers} layers"
            )
        with set_default_torch_dtype(torch.float32):  # under vLLM's default, a float32 router would be narrowed
            model = source.plan(config.model_config.dtype, mtp=drafts_with_mtp(config))
            shard_as_configured(model, config)
            if stages.world_size > 1:
                cut_to_stage(model, layers)
            self._fill(model)
            arrange_weights(model, options_of(config))
            self.adapter = self._adapter(model, options_of(config))
        self.model, self.lm_head, self.mtp = model.model, model.lm_head, model.mtp  # so names are the checkpoint's
        logger.info("Compiling %s with the dsa backend", source.name)
        start = time.perf_counter()
        with as_in_steps():
            self.adapter.warm_up(config.scheduler_config.max_num_batched_tokens)
        logger.info("Every step's kernels are ready %.1f s after the weights", time.perf_counter() - start)
        self.caches = declare_caches(config, self.adapter, layers)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        update_weights(self.adapter.model, held_by(self.model, weights) if isinstance(self.model, Stage) else weights)

    def process_weights_after_loading(self) -> None:
        """vLLM 0.35 calls this after every update, also one that wrote to the parameters directly."""
        refresh(self.adapter.model)

    def forward(
        self, input_ids: Tensor, positions: Tensor, intermediate_tensors: IntermediateTensors | None = None, **_: Any
    ) -> Tensor | IntermediateTensors:
        metadata = self.caches[0].metadata()
        if not isinstance(self.model, Stage):
            return self.adapter.hidden(input_ids, positions, metadata)
        received = {} if intermediate_tensors is None else intermediate_tensors.tensors
        result = self.adapter.stage(input_ids, positions, received, metadata)
        return result if self.model.last else IntermediateTensors(result)
