"""The checkpoint that vLLM's settings name."""

from pathlib import Path

from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf, record_checkpoint_files
from vllm.platforms import current_platform

from ...formats.errors import DsaError
from ...model.checkpoints.load_model import Source
from ...model.picks import require_picks
from ..caches import cache_bytes
from ..engine_checkpoint import CheckpointReader
from ..engine_model import check_for_engine
from . import DUMMY, NAME
from .settings import OWN_DRAFTERS, PluginSettings, drafts_with, kv_cache_of

logger = init_logger(f"vllm.plugins.{NAME}")


def on_gpu() -> bool:
    """Asked of vLLM, since torch would start CUDA in the process that forks the workers."""
    return not current_platform.is_cpu()


def fetch(model: ModelConfig, load: LoadConfig, *, weights: bool) -> Path:
    """The checkpoint's folder. Without `weights`, only the JSON files are downloaded."""
    folder = model.model
    if not Path(folder).is_dir():
        # Given both at once, vLLM takes only the first that matches.
        for pattern in ("*.json", "*.safetensors") if weights else ("*.json",):
            folder = download_weights_from_hf(model.model, load.download_dir, [pattern], model.revision)
    if weights:
        record_checkpoint_files([str(file) for file in Path(folder).glob("*.safetensors")])  # to release their pages
    return Path(folder).absolute()


def reader_of(config: VllmConfig) -> CheckpointReader:
    settings, extra = PluginSettings.of(config.additional_config), config.load_config.model_loader_extra_config or {}
    if unknown := sorted(set(extra) - {"weights"}):
        raise DsaError(f"unknown key {unknown[0]!r} in --model-loader-extra-config; known: weights")
    return CheckpointReader(
        weights=extra.get("weights"),
        overrides=config.model_config.hf_overrides,
        model_class=settings.model_class,
        adapter=settings.adapter,
        on_gpu=on_gpu(),
        log=logger.info_once,
    )


def source_of(config: VllmConfig) -> Source:
    is_dummy = config.load_config.load_format == DUMMY
    source = reader_of(config).open(fetch(config.model_config, config.load_config, weights=not is_dummy))
    return source.with_random_weights() if is_dummy else source


def plan_of(source: Source, config: VllmConfig) -> nn.Module:
    """The whole model on the meta device, if it has all that this engine needs of it."""
    needed = {own: f"the speculative method {name}" for name, own in OWN_DRAFTERS.items() if drafts_with(config, name)}
    model = source.plan(config.model_config.dtype, mtp=bool(needed))
    if config.parallel_config.pipeline_parallel_size > 1:
        needed["cut_to_stage"] = "pipeline parallelism"
    if drafts_with(config, "eagle3"):
        needed["hidden_states_and_taps"] = "an EAGLE-3 drafter"
    check_for_engine(model, needed)
    if config.aux_output_config.enabled:
        require_picks(model, "experts")
    return model


def plan_from_config(config: VllmConfig) -> nn.Module:
    """Refuse what config.json and the model's class alone show that the workers would refuse."""
    folder = fetch(config.model_config, config.load_config, weights=False)
    try:
        model = plan_of(reader_of(config).open(folder).with_random_weights(), config)
    except DsaError as error:
        raise DsaError(
            f"the {NAME} plugin is switched on, but cannot serve {config.model_config.model}: {error}"
        ) from None
    cache_bytes(model, 1, "cpu", kv_cache_of(config), config.cache_config.block_size)
    return model
