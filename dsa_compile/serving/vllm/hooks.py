"""Where the plugin enters vLLM. An engine that has not switched it on passes through, and imports no more of ours."""

import functools
from typing import Any

from vllm import ModelRegistry
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import register_model_loader
from vllm.platforms import current_platform
from vllm.transformers_utils.config import register_config_parser

from . import DUMMY, NAME, is_switched_on
from .architecture import ARCHITECTURE, PlainConfig, Served
from .loader import Loader
from .prefix_cache import report_cached_windows, reset_after_updates
from .settings import uses_our_loader


def _hook_model_config() -> None:
    create = EngineArgs.create_model_config

    @functools.wraps(create)
    def create_model_config(args: EngineArgs) -> ModelConfig:
        if not is_switched_on(args.additional_config, args.load_format):
            return create(args)
        from .configure import model_config_for

        return model_config_for(args, create)

    EngineArgs.create_model_config = create_model_config


def _hook_engine_config() -> None:
    """vLLM calls this before it fills in its defaults, and again for each copy of the config that it makes."""
    verify = VllmConfig.try_verify_and_update_config

    @functools.wraps(verify)
    def try_verify_and_update_config(config: VllmConfig) -> None:
        model = config.model_config
        is_new = model is not None and not model.config_updated and model.runner_type != "draft"
        if not (is_new and is_switched_on(config.additional_config, config.load_config.load_format)):
            return verify(config)
        from .configure import configure

        model.config_updated = True
        configure(config)

    VllmConfig.try_verify_and_update_config = try_verify_and_update_config


def _hook_cache_placement() -> None:
    choose = current_platform.get_kv_cache_config_builder_cls

    def get_kv_cache_config_builder_cls(config: VllmConfig) -> Any:
        return f"{__package__}.blocks.Placement" if uses_our_loader(config) else choose(config)

    current_platform.get_kv_cache_config_builder_cls = get_kv_cache_config_builder_cls


@functools.cache
def install() -> None:
    """vLLM's own architectures stay registered as they are, since its other models build them inside themselves."""
    ModelRegistry.register_model(ARCHITECTURE, Served)
    register_config_parser(NAME)(PlainConfig)
    for load_format in (NAME, DUMMY):
        register_model_loader(load_format)(Loader)
    _hook_model_config()
    _hook_engine_config()
    _hook_cache_placement()
    reset_after_updates()
    report_cached_windows()
