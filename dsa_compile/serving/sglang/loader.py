"""SGLang's loaders read whole tensors on every rank. This one reads a rank's share, and compiles meanwhile."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.model_loader.loader import BaseModelLoader
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.runtime_context import get_context
from torch import nn

from ...backends.targets import default_device
from ..arrange import arrange_weights
from ..engine_model import EngineModel
from ..preload import load_and_compile
from .checkpoints import fetch, plan_of, source_of
from .collectives import shard_as_configured
from .models.causal_lm import as_in_steps
from .settings import PluginSettings, kv_cache_of, max_step_tokens

logger = logging.getLogger(__name__)


class Loader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        fetch(model_config.model_path, resolving_view(get_context().server_args), weights=True)

    def load_model(self, *, model_config: ModelConfig, device_config: Any) -> nn.Module:
        args = resolving_view(get_context().server_args)
        device = torch.device("cpu") if args.device == "cpu" else default_device()
        source, options = source_of(args, weights=True), PluginSettings.of(args).options
        kv_cache, max_tokens = kv_cache_of(args, model_config.dtype), max_step_tokens(args)

        def in_engine(model: nn.Module, options: Mapping[str, Any]) -> EngineModel:
            return EngineModel(model, kv_cache, args.page_size, model_config.context_len, options)

        def precompile(stand_in: nn.Module, options: Mapping[str, Any]) -> None:
            with as_in_steps():
                in_engine(stand_in, options).precompile(max_tokens)

        model = plan_of(source, model_config.dtype)
        shard_as_configured(model, whole_experts=args.ep_size > 1)
        load_and_compile(model, lambda progress: source.load(model, device, progress), device, precompile, options)
        arrange_weights(model, options)
        plain = in_engine(model, options)

        logger.info("Compiling %s with the dsa backend", source.name)
        start = time.perf_counter()
        with as_in_steps():
            plain.warm_up(max_tokens)
        logger.info("Every step's kernels are ready %.1f s after the weights", time.perf_counter() - start)
        served_class, _ = get_model_architecture(model_config)
        return served_class(model_config.hf_config, plain, source)
