"""vLLM's settings in our own terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig

from ...formats.errors import DsaError
from . import DUMMY, NAME

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_ds_mla")
OWN_DRAFTERS = {"mtp": "draft", "dspark": "draft_block"}  # vLLM's methods that run a model's own, and what they call


class PluginSettings(NamedTuple):
    """What is given in `--additional-config '{"dsa": {...}}'`."""

    model_class: str | None
    adapter: str | None
    options: dict[str, Any]  # all other keys, which are the backend's

    @staticmethod
    def of(additional_config: Any) -> "PluginSettings":
        given = additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
        if not isinstance(given, Mapping):
            raise DsaError(f'"{NAME}" in --additional-config takes an object, such as {{}}, but got {given!r}')
        options = dict(given)
        paths = {key: options.pop(key, None) for key in ("model_class", "adapter")}
        for key, path in paths.items():
            if path is not None and not (isinstance(path, str) and path):
                raise DsaError(f"{key} in --additional-config takes one name, but got {path!r}")
        return PluginSettings(options=options, **paths)


def uses_our_loader(config: VllmConfig) -> bool:
    return config.load_config.load_format in (NAME, DUMMY)


def kv_cache_of(config: VllmConfig) -> str:
    latent = "fp8" if config.cache_config.cache_dtype in FP8_CACHES else "auto"
    return f"{latent}+fp4_keys" if config.attention_config.indexer_kv_dtype == "mxfp4" else latent


def options_of(config: VllmConfig) -> dict[str, Any]:
    options = PluginSettings.of(config.additional_config).options
    if not envs.VLLM_BATCH_INVARIANT:
        return options
    if not options.get("batch_invariant", True):
        raise DsaError("VLLM_BATCH_INVARIANT is set, but batch_invariant is false in --additional-config")
    return options | {"batch_invariant": True}


def drafts_with(config: VllmConfig, method: str) -> bool:
    return config.speculative_config is not None and config.speculative_config.method == method
