"""Refuse the vLLM settings that the plugin cannot honour, and adjust those that it must."""

from collections.abc import Mapping
from typing import Any

from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.platforms import current_platform

from ...formats.errors import DsaError
from ..caches import PAGE_SIZE
from ..runner import check_backend
from . import DUMMY, NAME, graphs

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_ds_mla")
DRAFT_SETTINGS = (
    "kv_cache_dtype",
    "draft_load_config",
    "draft_lm_head_quantization",
    "use_local_argmax_reduction",
    "enable_adaptive_verification",
    "prefill_context_kv_only",
    "parallel_drafting",
)


def kv_cache_of(config: VllmConfig) -> str:
    latent = "fp8" if config.cache_config.cache_dtype in FP8_CACHES else "auto"
    return latent + "+fp4_keys" * (config.attention_config.indexer_kv_dtype == "mxfp4")


def options_of(config: VllmConfig) -> Mapping[str, Any] | None:
    """The backend's options, from `--additional-config '{"dsa": {...}}'`."""
    return config.additional_config.get(NAME)


def drafts_with_mtp(config: VllmConfig) -> bool:
    return config.speculative_config is not None and config.speculative_config.method == "mtp"


def _speculation_asked(config: VllmConfig) -> dict[str, Any]:
    """The drafter is a layer of the main model, so it has that model's checkpoint, ranks, cache type and head."""
    speculative = config.speculative_config
    if speculative is None or speculative.method == "ngram":
        return {}
    if not drafts_with_mtp(config):
        return {f"speculative decoding with method {speculative.method}": True}
    draft, ranks = speculative.draft_model_config, config.parallel_config.tensor_parallel_size
    return {
        "a drafter from another checkpoint": draft.model != config.model_config.model,
        "more than one multi-token prediction layer": (getattr(draft.hf_config, "n_predict", None) or 1) > 1,
        "a drafter on fewer ranks than the model": speculative.draft_tensor_parallel_size not in (None, ranks),
        **{f"{name} in --speculative-config": getattr(speculative, name, None) for name in DRAFT_SETTINGS},
    }


def _lacking(config: VllmConfig) -> list[str]:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    mode, load_format = config.compilation_config.cudagraph_mode, config.load_config.load_format
    known_caches = "auto", str(model.dtype).removeprefix("torch."), *FP8_CACHES
    asked = {
        "LoRA": config.lora_config,
        "the require option with pipeline parallelism": parallel.pipeline_parallel_size > 1
        and (options_of(config) or {}).get("require"),
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "microbatching": parallel.enable_dbo or getattr(parallel, "ubatch_size", 0) > 1,
        "fault tolerance": getattr(parallel, "enable_fault_tolerance", False),
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "expert load balancing": parallel.enable_eplb,
        "piecewise CUDA graphs": mode is not None and mode.has_piecewise_cudagraphs(),
        "weight offloading": config.offload_config.uva.cpu_offload_gb
        or config.offload_config.prefetch.offload_group_size,
        "prompt embeddings": model.enable_prompt_embeds,
        "a function as hf_overrides": callable(model.hf_overrides),
        "--hf-config-path": model.hf_config_path,
        "vLLM's quantizing at load": model.quantization and not model.model_arch_config.quantization_config,
        f"--load-format {load_format}": load_format not in ("auto", "hf", "safetensors", "dummy", NAME, DUMMY),
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in known_caches,
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        **_speculation_asked(config),
    }
    return [feature for feature, wanted in asked.items() if wanted]


class Settings(VerifyAndUpdateConfig):
    """vLLM calls this before it fills in its own defaults, and before any worker starts."""

    @staticmethod
    def verify_and_update_config(config: VllmConfig) -> None:
        check_backend("dsa", options_of(config))
        if lacking := _lacking(config):
            raise DsaError(f"the {NAME} plugin does not support {' or '.join(lacking)}")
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
