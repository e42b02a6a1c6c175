"""The model classes that vLLM loads."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import weight_update_active
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import set_default_torch_dtype, set_torch_threads_for_runtime

from ...backends.targets import default_device
from ...formats.copies import manual_refresh, refresh
from ...formats.errors import DsaError
from ...model.checkpoints.checkpoint import Checkpoint
from ...model.checkpoints.loading import Progress
from ...model.families.deepseek.transformer import CausalLM
from ..arrange import arrange_weights
from ..preload import load_and_compile
from ..update import WeightUpdate
from . import NAME, graphs
from .adapter import Adapter
from .attention import Cache, declare_caches
from .checkpoints import open_source, source_of
from .collectives import ranks_of, shard_as_configured
from .settings import drafts_with_mtp, kv_cache_of, options_of
from .stage import Stage, cut_to_stage

logger = init_logger(f"vllm.plugins.{NAME}")


@contextlib.contextmanager
def as_in_steps() -> Iterator[None]:
    """vLLM loads under the model's dtype as the default and with more threads, and Dynamo guards both."""
    if default_device().type == "cuda":
        set_torch_threads_for_runtime()
    with set_default_torch_dtype(torch.float32), torch.inference_mode(), manual_refresh():
        yield


class Served(nn.Module, SupportsPP):
    """What the model and its drafter have in common: one adapter, and each its own caches."""

    adapter: Adapter

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.vllm_config = vllm_config
        self.caches: list[Cache] = []

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> IntermediateTensors:
        stage = self.adapter.model.model
        assert isinstance(stage, Stage)
        return IntermediateTensors(stage.blank(batch_size))

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.adapter.model.model.embed_tokens(input_ids)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.adapter.model.logits(hidden_states)


class DsaForCausalLM(Served):
    transfer: WeightUpdate | None = None  # the update that a weight transfer engine is in the middle of
    is_updated = False  # since the engine last asked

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

        def load(progress: Progress = iter) -> CausalLM:
            start = time.perf_counter()
            self.source.load(model, device, progress)
            logger.info("Loading weights took %.2f seconds", time.perf_counter() - start)
            return model

        if config.model_config.enable_cumem_allocator:  # sleep empties its pool, which takes only this thread's
            load()
        else:
            load_and_compile(model, load, device, rehearse, options_of(config))

    def load(self) -> None:
        """Read this rank's share, compile it, and tell vLLM which caches it needs."""
        config, stages = self.vllm_config, get_pp_group()
        for feature in graphs.unsupported(config):  # vLLM may have changed the mode since our config hook ran
            raise DsaError(f"the {NAME} plugin does not support {feature}")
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

    def _new_update(self) -> WeightUpdate:
        """Data-parallel engines may be updated at different times, so they are not waited for."""
        model = self.adapter.model
        holds = self.model.holds if isinstance(self.model, Stage) else lambda name: True
        return WeightUpdate(model, together=[model.ranks, ranks_of(get_pp_group())], holds=holds)

    def reload(self, model_config: ModelConfig) -> None:
        """Read a whole checkpoint of the same model, which may follow a start on dummy weights."""
        opened = []

        def open_checkpoint() -> Checkpoint:
            source = open_source(model_config, self.vllm_config.load_config, weights=True)
            served, new = vars(self.source.config), vars(source.config)
            if changed := [key for key in new if new[key] != served[key] and key != "eos_token_ids"]:
                raise DsaError(f"{source.name} differs from the model being served in {', '.join(changed)}")
            source.plan(model_config.dtype, mtp=drafts_with_mtp(self.vllm_config))
            assert source.checkpoint is not None
            opened.append(source)
            return source.checkpoint

        try:
            self._new_update().reload(open_checkpoint)
        except Exception:
            model_config.model = self.source.name  # vLLM has already noted the new path as the one to reload from
            raise
        (self.source,), self.is_updated = opened, True

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """A transfer engine spreads an update over many calls. Any other caller brings a whole one."""
        unfinished, self.transfer = self.transfer, None
        if self.vllm_config.weight_transfer_config is None or not weight_update_active():
            self._new_update().replace(weights)
            self.is_updated = True
            return
        # vLLM makes this a set as an update starts, and None after our first call. It tells us of no abandoned update.
        is_first_call = self._loaded_params is not None
        update = self._new_update() if is_first_call or unfinished is None else unfinished
        update.add(weights)
        self.transfer = update

    def process_weights_after_loading(self) -> None:
        """vLLM calls this after every update, also one that wrote to the parameters directly."""
        unfinished, self.transfer, self.is_updated = self.transfer, None, True
        if unfinished is not None:
            unfinished.finish()
        refresh(self.adapter.model)

    def take_notice_of_update(self) -> bool:
        """Whether the weights have changed since the engine last asked, which makes its cached pages stale."""
        was_updated, self.is_updated = self.is_updated, False
        return was_updated

    @manual_refresh()  # `process_weights_after_loading` follows every update
    def forward(
        self, input_ids: Tensor, positions: Tensor, intermediate_tensors: IntermediateTensors | None = None, **_: Any
    ) -> Tensor | IntermediateTensors:
        metadata = self.caches[0].metadata()
        if not isinstance(self.model, Stage):
            return self.adapter.hidden(input_ids, positions, metadata)
        received = {} if intermediate_tensors is None else intermediate_tensors.tensors
        result = self.adapter.stage(input_ids, positions, received, metadata)
        return result if self.model.last else IntermediateTensors(result)
