"""vLLM's settings in our own terms."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig

from . import NAME

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_ds_mla")


def kv_cache_of(config: VllmConfig) -> str:
    latent = "fp8" if config.cache_config.cache_dtype in FP8_CACHES else "auto"
    return f"{latent}+fp4_keys" if config.attention_config.indexer_kv_dtype == "mxfp4" else latent


def options_of(config: VllmConfig) -> Mapping[str, Any] | None:
    """The backend's options, from `--additional-config '{"dsa": {...}}'`."""
    return config.additional_config.get(NAME)


def drafts_with_mtp(config: VllmConfig) -> bool:
    return config.speculative_config is not None and config.speculative_config.method == "mtp"
