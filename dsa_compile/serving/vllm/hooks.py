"""The hooks that vLLM calls on an engine's config, before it fills in its defaults and before any worker starts."""

from vllm import ModelRegistry
from vllm.config import CompilationMode, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig, register_model_config
from vllm.platforms import current_platform

from ...formats.errors import DsaError
from ..caches import PAGE_SIZE
from . import ARCHITECTURES, DUMMY, NAME, graphs
from .checkpoints import check_checkpoint_config
from .refusals import check_settings

logger = init_logger(f"vllm.plugins.{NAME}")


class ServedByPlugin(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(config: VllmConfig) -> None:
        check_settings(config)
        check_checkpoint_config(config)
        config.load_config.load_format = DUMMY if config.load_config.load_format in ("dummy", DUMMY) else NAME
        config.model_config.quantization = None  # our loader reads the checkpoint's formats itself
        config.compilation_config.mode = CompilationMode.NONE
        graphs.set_defaults(config)
        cache = config.cache_config
        if not cache.user_specified_block_size:
            cache.block_size, cache.user_specified_block_size = PAGE_SIZE, True
        if current_platform.is_cpu():
            # For its own latent attention, it would turn off chunked prefill and prefix caching.
            config.model_config.model_arch_config.is_deepseek_mla = False


def _left_to_vllm(stock: type[VerifyAndUpdateConfig]) -> type[VerifyAndUpdateConfig]:
    """vLLM's hook for a model that we do not serve, which now also says so."""

    class LeftToVllm(stock):
        @classmethod
        def verify_and_update_config(cls, config: VllmConfig) -> None:
            unused = f"the {NAME} plugin serves {', '.join(ARCHITECTURES)}, but not {config.model_config.architecture}"
            if NAME in config.additional_config:
                raise DsaError(f"{unused}, so its options in --additional-config cannot apply")
            logger.warning("vLLM's own model will serve: %s.", unused)
            super().verify_and_update_config(config)

    return LeftToVllm


def register_config_hooks() -> None:
    for architecture in {*ModelRegistry.get_supported_archs(), *MODELS_CONFIG_MAP}:
        stock = MODELS_CONFIG_MAP.pop(architecture, VerifyAndUpdateConfig)  # vLLM warns of each hook that is replaced
        register_model_config(architecture, ServedByPlugin if architecture in ARCHITECTURES else _left_to_vllm(stock))
