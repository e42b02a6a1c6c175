"""The model class that vLLM loads."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import weight_update_active
from vllm.model_executor.models.interfaces import SupportsEagle3
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import set_default_torch_dtype, set_torch_threads_for_runtime

from ...backends.targets import default_device, target_of
from ...formats.copies import manual_refresh, refresh
from ...formats.errors import DsaError
from ...model import protocol
from ...model.caches import leaves
from ...model.checkpoints.loading import Progress
from ...model.picks import Picks, layer_of, made_by, require_picks
from ...ops.batch import Pruning
from ..arrange import arrange_weights
from ..caches import allocate_caches
from ..engine_model import EngineModel, Stage
from ..preload import load_and_compile
from ..update import WeightUpdate
from . import NAME, graphs, pruned_steps
from .architecture import Served
from .attention import Tables
from .blocks import choose_blocks
from .checkpoints import fetch, plan_of, reader_of, source_of
from .collectives import ranks_of, shard_as_configured
from .metadata import Block
from .settings import drafts_with, kv_cache_of, options_of

logger = init_logger(f"vllm.plugins.{NAME}")


@contextlib.contextmanager
def as_in_steps() -> Iterator[None]:
    """vLLM loads under the model's dtype as the default and with more threads, and Dynamo guards both."""
    if default_device().type == "cuda":
        set_torch_threads_for_runtime()
    with set_default_torch_dtype(torch.float32), torch.inference_mode(), manual_refresh():
        yield


class RoutedExperts(nn.Module):
    """One router, as `--enable-return-routed-experts` looks for it. vLLM sets `capture_fn`."""

    def __init__(self, name: str, picks: Picks) -> None:
        super().__init__()
        self.name, self.picks, self.layer_id = name, picks, layer_of(name)
        self.capture_fn: Callable[[Tensor], None] | None = None
        picks.is_recording = True

    def report(self, tokens: int) -> None:
        if self.capture_fn is not None:
            self.capture_fn(made_by(self.name, self.picks)[:tokens])


class DsaForCausalLM(Served, SupportsEagle3):
    transfer: WeightUpdate | None = None  # the update that a weight transfer engine is in the middle of
    is_updated = False  # since the engine last asked
    tapped_layers: tuple[int, ...] = ()  # those whose inputs an EAGLE-3 drafter reads

    @property
    def drafts_blocks(self) -> bool:
        return drafts_with(self.vllm_config, "dspark")

    def _engine_model(self, model: nn.Module, options: Mapping[str, Any], stage: Stage | None = None) -> EngineModel:
        config = self.vllm_config
        sizes = config.cache_config.block_size, config.model_config.max_model_len
        return EngineModel(model, kv_cache_of(config), *sizes, options, stage)

    def _choose_blocks(self, whole: nn.Module) -> dict[str, Block]:
        """From the plan of the whole model, so that all pipeline stages agree."""
        config, page_size = self.vllm_config, self.vllm_config.cache_config.block_size
        target = target_of(default_device())
        caches = allocate_caches(whole, 1, kv_cache=kv_cache_of(config), page_size=page_size, target=target)
        return choose_blocks(
            leaves(caches), page_size, config.model_config.max_model_len, config.num_speculative_tokens
        )

    def _cut_to_stage(self, model: Any) -> Stage | None:
        stages = get_pp_group()
        if stages.world_size == 1:
            return None
        depth = self.vllm_config.model_config.get_total_num_hidden_layers()
        layers = range(*get_pp_indices(depth, stages.rank_in_group, stages.world_size))
        if not layers:
            raise DsaError(f"pipeline stage {stages.rank_in_group} has none of {depth} layers")
        return model.cut_to_stage(layers)

    def _fill(self, model: nn.Module) -> None:
        """Read the weights, and compile meanwhile."""
        config, device = self.vllm_config, default_device()

        def precompile(stand_in: nn.Module, options: Mapping[str, Any]) -> None:
            plain = self._engine_model(stand_in, options)
            with as_in_steps():
                plain.precompile(config.scheduler_config.max_num_batched_tokens)

        def load(progress: Progress = iter) -> nn.Module:
            start = time.perf_counter()
            self.source.load(model, device, progress)
            logger.info("Loading weights took %.2f seconds", time.perf_counter() - start)
            return model

        if config.model_config.enable_cumem_allocator:  # sleep empties its pool, which takes only this thread's
            load()
        else:
            load_and_compile(model, load, device, precompile, options_of(config))

    def load(self) -> None:
        """Read this rank's share, compile it, and tell vLLM which caches it needs."""
        config, options = self.vllm_config, options_of(self.vllm_config)
        for feature in graphs.unsupported(config):  # vLLM may have changed the mode since our config hook ran
            raise DsaError(f"the {NAME} plugin does not support {feature}")
        self.source, self.loaded_from = source_of(config), config.model_config.model
        with set_default_torch_dtype(torch.float32):  # under vLLM's default, a float32 router would be narrowed
            model = plan_of(self.source, config)
            shard_as_configured(model, config)
            blocks = self._choose_blocks(model)
            stage = self._cut_to_stage(model)
            routers = require_picks(model, "experts") if config.aux_output_config.enabled else {}
            self.routers: Any = nn.ModuleList(RoutedExperts(name, picks) for name, picks in routers.items())
            self._fill(model)
            arrange_weights(model, options)
            self.model, self.plain = model, self._engine_model(model, options, stage)
        logger.info("Compiling %s with the dsa backend", self.source.name)
        start = time.perf_counter()
        with as_in_steps():
            self.plain.warm_up(config.scheduler_config.max_num_batched_tokens)
        logger.info("Every step's kernels are ready %.1f s after the weights", time.perf_counter() - start)
        self.tables = Tables(config, self.plain, blocks, drafters=False)
        if pruned_steps.applies(model, config):
            pruned_steps.install()
            self.get_model_state_cls = lambda: pruned_steps.PruningState  # vLLM asks only a model that has this

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Under the plain model's own names."""
        return self.model.named_parameters(*args, **kwargs) if hasattr(self, "model") else iter(())

    def _new_update(self) -> WeightUpdate:
        """Data-parallel engines may be updated at different times, so they are not waited for."""
        holds = self.plain.stage.holds if self.plain.stage else lambda name: True
        return WeightUpdate(self.model, together=[protocol.ranks_of(self.model), ranks_of(get_pp_group())], holds=holds)

    def reload(self, model_config: ModelConfig) -> None:
        """Read a whole checkpoint of the same model, or the last one again with a LoRA adapter merged in."""
        config = self.vllm_config
        try:
            self.source = reader_of(config).reload(
                self._new_update(),
                self.source,
                fetch=lambda: fetch(model_config, config.load_config, weights=True),
                plan=lambda source: plan_of(source, config),
            )
        except Exception:
            model_config.model = self.loaded_from  # vLLM has already noted the new path as the one to reload from
            raise
        self.loaded_from, self.is_updated = model_config.model, True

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
        refresh(self.model)

    def take_notice_of_update(self) -> bool:
        """Whether the weights have changed since the engine last asked, which makes its cached pages stale."""
        was_updated, self.is_updated = self.is_updated, False
        return was_updated

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        if self.drafts_blocks:
            return
        depth = self.vllm_config.model_config.get_total_num_hidden_layers()
        if not all(0 <= layer <= depth for layer in layers):
            raise DsaError(f"the EAGLE-3 drafter reads the layers {layers}, but the model has {depth}")
        self.tapped_layers = tuple(sorted(layers))

    def get_eagle3_default_aux_hidden_state_layers(self) -> tuple[int, ...]:
        depth = self.vllm_config.model_config.get_total_num_hidden_layers()
        return 2, depth // 2, depth - 3

    @manual_refresh()  # `process_weights_after_loading` follows every update
    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        pruning: Pruning | None = None,
        **_: Any,
    ) -> Any:
        tokens, batch = self.tables.step(positions if input_ids is None else input_ids, positions)
        if batch is not None:
            batch = batch._replace(pruning=pruning)
        if self.plain.stage is not None:
            received = {} if intermediate_tensors is None else intermediate_tensors.tensors
            result = self.plain.run_stage(tokens, batch, received)
            return result if self.plain.stage.is_last else IntermediateTensors(result)
        if self.tapped_layers:
            result = self.plain.hidden_and_taps(tokens, batch, self.tapped_layers)
        else:
            result = self.plain.hidden(tokens, batch)
        if self.drafts_blocks:  # vLLM expects the layers' states that the drafter reads, but the step has used them
            result = result, []
        for router in self.routers:
            router.report(len(tokens))
        return result
