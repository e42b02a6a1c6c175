"""SGLang's loaders read whole tensors on every rank. This one reads a rank's share, and compiles meanwhile."""

from collections.abc import Mapping
from typing import Any, ClassVar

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
from .drafter import Drafter
from .models.causal_lm import DsaForCausalLM
from .modes import as_in_steps
from .settings import PluginSettings, drafted_tokens, kv_cache_of, max_step_tokens


def _load(model_config: ModelConfig) -> DsaForCausalLM:
    args = resolving_view(get_context().server_args)
    device = torch.device("cpu") if args.device == "cpu" else default_device()
    source, options = source_of(args, weights=True), PluginSettings.of(args).options
    kv_cache, max_tokens = kv_cache_of(args, model_config.dtype), max_step_tokens(args)

    def in_engine(model: nn.Module, options: Mapping[str, Any]) -> EngineModel:
        return EngineModel(model, kv_cache, args.page_size, model_config.context_len, options)

    def precompile(stand_in: nn.Module, options: Mapping[str, Any]) -> None:
        with as_in_steps():
            in_engine(stand_in, options).precompile(max_tokens)

    model = plan_of(source, args, model_config.dtype)
    shard_as_configured(model, whole_experts=args.ep_size > 1)
    if args.enable_memory_saver:  # it can release only what this thread allocates
        source.load(model, device)
    else:
        load_and_compile(model, lambda progress: source.load(model, device, progress), device, precompile, options)
    arrange_weights(model, options)
    served_class, _ = get_model_architecture(model_config)
    return served_class(model_config.hf_config, in_engine(model, options), source, max_tokens, drafted_tokens(args))


class Loader(BaseModelLoader):
    main: ClassVar[DsaForCausalLM | None] = None  # SGLang asks for the drafter next, and passes nothing of this model

    def download_model(self, model_config: ModelConfig) -> None:
        fetch(model_config.model_path, resolving_view(get_context().server_args), weights=True)

    def load_model(self, *, model_config: ModelConfig, device_config: Any) -> nn.Module:
        if model_config.is_draft_model:
            assert Loader.main is not None
            return Drafter(model_config, Loader.main)
        Loader.main = _load(model_config)
        return Loader.main
