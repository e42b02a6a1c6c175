"""Refuse, by name, each setting of vLLM's that the plugin cannot honour."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from vllm import envs
from vllm.config import CompilationConfig, KVTransferConfig, VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ...formats.errors import DsaError
from ...model.caches import Declaration
from ...ops.batch import PAGED
from ..compiled import check_backend
from ..engine_model import is_same_on_all_ranks
from . import DUMMY, NAME, graphs
from .fields import EAGLE3_FIELDS, FEATURES, FIELDS, REFUSED_VARIABLES, REPLACED_VARIABLES
from .settings import FP8_CACHES, OWN_DRAFTERS, drafts_with, options_of

logger = init_logger(f"vllm.plugins.{NAME}")

LOAD_FORMATS = ("auto", "hf", "safetensors", "dummy", NAME, DUMMY)
METHODS_WITHOUT_A_MODEL = ("ngram", "suffix")
# These hand whole tensors to `load_weights`. The others write to parameters as vLLM's own layers lay them out.
WEIGHT_TRANSFERS = ("nccl", "ipc", "inproc")
# These move whole pages between steps. The others want a call around each layer, which a CUDA graph cannot make.
KV_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "NixlConnector", "NixlPullConnector")


def is_setting(config: Any, field: dataclasses.Field[Any]) -> bool:
    """False for what vLLM derives and its users cannot give."""
    return field.init and config.__pydantic_fields__[field.name].init is not False


def _default(config: Any, name: str) -> Any:
    if isinstance(config, CompilationConfig):  # it fills in some fields as it is made
        return getattr(CompilationConfig(), name)
    if name == "all2all_backend":  # "auto" is already resolved
        return config.all2all_backend if config._all2all_backend_auto_one_sided else "allgather_reducescatter"
    return config.__pydantic_fields__[name].get_default(call_default_factory=True)


def _changed_fields(config: Any, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """The path of each field that has left its default though nothing acts on it, and whether that is harmless."""
    table = FIELDS[type(config).__name__]
    acted_on = {*table.honoured.split(), *table.engine.split()}
    for field in dataclasses.fields(config):
        if field.name in acted_on or not is_setting(config, field):
            continue
        value = getattr(config, field.name)
        if field.name in table.nested.split():
            if value is not None:
                yield from _changed_fields(value, f"{prefix}{field.name}.")
        elif value != _default(config, field.name):
            yield prefix + field.name, field.name in table.replaced.split()


def _model(config: VllmConfig) -> Iterator[str]:
    model, load_format = config.model_config, config.load_config.load_format
    if model.runner_type != "generate" or model.convert_type != "none":
        yield f"--runner {model.runner_type} with --convert {model.convert_type}"
    if model.model_impl not in ("auto", "vllm"):
        yield f"--model-impl {model.model_impl}"
    if model.config_format not in ("auto", "hf", NAME):
        yield f"--config-format {model.config_format}"
    if callable(model.hf_overrides):
        yield "a function as hf_overrides"
    if not getattr(model.hf_text_config, "is_causal", True):
        yield "attention that is not causal"
    if model.quantization and not model.model_arch_config.quantization_config:
        yield "vLLM's quantizing at load"
    if load_format not in LOAD_FORMATS:
        yield f"--load-format {load_format}"
    if (strategy := config.load_config.safetensors_load_strategy) not in (None, "prefetch"):  # we always read ahead
        yield f"--safetensors-load-strategy {strategy}"
    if config.parallel_config.pipeline_parallel_size > 1 and options_of(config).get("require"):
        yield "the require option with pipeline parallelism"


def _caches(config: VllmConfig) -> Iterator[str]:
    dtype, latent, attention = config.model_config.dtype, config.cache_config.cache_dtype, config.attention_config
    if latent not in ("auto", str(dtype).removeprefix("torch."), *FP8_CACHES):
        yield f"--kv-cache-dtype {latent}"
    keys_are_fp8 = latent in FP8_CACHES or (dtype.itemsize == 2 and not current_platform.is_cpu())
    if attention.indexer_kv_dtype not in ("auto", "mxfp4") and (attention.indexer_kv_dtype, keys_are_fp8) != (
        "fp8",
        True,
    ):
        yield f"indexer_kv_dtype {attention.indexer_kv_dtype}"
    if attention.indexer_logits_dtype not in ("auto", "float32"):
        yield f"indexer_logits_dtype {attention.indexer_logits_dtype}"


def _connectors(transfer: KVTransferConfig) -> Iterator[str]:
    """The name of a KV connector, or those of its members."""
    if transfer.kv_connector_module_path:
        yield f"{transfer.kv_connector_module_path}.{transfer.kv_connector}"
    elif transfer.kv_connector == "MultiConnector":
        for member in transfer.kv_connector_extra_config.get("connectors", ()):
            yield from _connectors(KVTransferConfig(**member))
    elif transfer.kv_connector:
        yield transfer.kv_connector


def _transfers(config: VllmConfig) -> Iterator[str]:
    cache, weights = config.cache_config, config.weight_transfer_config
    if config.kv_transfer_config is not None:
        yield from (f"the KV connector {n}" for n in _connectors(config.kv_transfer_config) if n not in KV_CONNECTORS)
    if cache.kv_offloading_size is not None and cache.kv_offloading_backend != "native":
        yield f"--kv-offloading-backend {cache.kv_offloading_backend}"
    if weights is not None and weights.backend not in WEIGHT_TRANSFERS:
        yield f"the weight transfer backend {weights.backend}"
    if envs.VLLM_RELOAD_MODE == "layerwise":  # it takes the parameters out of the model, and ours change in place
        yield "VLLM_RELOAD_MODE=layerwise"


def check_connectors(config: VllmConfig, declarations: Sequence[Declaration]) -> None:
    """Which connectors can move the caches that this model declares."""
    names = list(_connectors(config.kv_transfer_config)) if config.kv_transfer_config else []
    names += ["OffloadingConnector"] * (config.cache_config.kv_offloading_size is not None)
    if names and (others := sorted({cache.table for cache in declarations} - {PAGED})):
        raise DsaError(f"the {NAME} plugin does not support KV connectors for a model with a cache on {others[0]!r}")
    crosses_ranks = config.parallel_config.tensor_parallel_size > 1 or any("Nixl" in name for name in names)
    # A connector learns from `use_mla`, which follows the model's type, that it must not cut a row into heads.
    is_latent = config.model_config.use_mla and all(map(is_same_on_all_ranks, declarations))
    if names and crosses_ranks and not is_latent:
        raise DsaError(
            f"the {NAME} plugin does not support the KV connector {names[0]} here: between ranks or servers, it moves "
            "only a latent and an indexer's keys, of a model type that vLLM knows to have latent attention"
        )


def _speculation(config: VllmConfig) -> Iterator[str]:
    speculative, model = config.speculative_config, config.model_config
    if speculative is None or speculative.method in METHODS_WITHOUT_A_MODEL:
        return
    if drafts_with(config, "eagle3"):
        if config.parallel_config.pipeline_parallel_size > 1:
            yield "EAGLE-3 with pipeline parallelism"
        return
    if speculative.method not in OWN_DRAFTERS:
        yield f"speculative decoding with method {speculative.method}"
        return
    draft = speculative.draft_model_config
    if draft.model != model.model or speculative.revision not in (None, model.revision):
        yield "a drafter from another checkpoint"
    if speculative.quantization not in (None, model.quantization):
        yield "a drafter in another format than the model"
    if drafts_with(config, "mtp") and getattr(draft.hf_config, "n_predict", 1) > 1:
        yield "more than one multi-token prediction layer"
    if drafts_with(config, "dspark") and not speculative.speculator_config.sample_from_anchor:
        yield "a block of drafts whose first token predicts nothing"
    if speculative.draft_tensor_parallel_size not in (None, config.parallel_config.tensor_parallel_size):
        yield "a drafter on fewer ranks than the model"


def check_settings(config: VllmConfig) -> None:
    check_backend("dsa", options_of(config))
    left_to_vllm = EAGLE3_FIELDS if drafts_with(config, "eagle3") else ()
    changed = [(path, harmless) for path, harmless in _changed_fields(config) if path not in left_to_vllm]
    refused = [FEATURES.get(path, f"a change of {path}") for path, harmless in changed if not harmless]
    refused += [name for name in REFUSED_VARIABLES if getattr(envs, name)]
    for check in (_model, _caches, _transfers, _speculation, graphs.unsupported):
        refused += check(config)
    if refused:
        raise DsaError(f"the {NAME} plugin does not support {' or '.join(refused)}")
    replaced = [path for path, harmless in changed if harmless]
    replaced += [name for name in REPLACED_VARIABLES if name in os.environ]
    if replaced:
        logger.warning(
            "No effect, since the %s plugin compiles and picks kernels itself: %s", NAME, ", ".join(replaced)
        )
