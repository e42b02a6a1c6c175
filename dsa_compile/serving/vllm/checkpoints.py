"""The checkpoint that vLLM's settings name."""

from pathlib import Path

from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf, record_checkpoint_files
from vllm.platforms import current_platform

from ...formats.errors import DsaError
from ...model.checkpoints.load_model import Source
from ..caches import PAGE_SIZE, cache_bytes
from . import DUMMY, NAME
from .settings import drafts_with_mtp, kv_cache_of

logger = init_logger(f"vllm.plugins.{NAME}")
REGROUPING = (
    "MXFP8 weights are held as fp8_block, for the FP8 GEMMs. "
    """--model-loader-extra-config '{"weights": "mxfp8"}' keeps them as stored, with 16-bit activations."""
)


def on_gpu() -> bool:
    """Asked of vLLM, since torch would start CUDA in the process that forks the workers."""
    return not current_platform.is_cpu()


def open_source(model: ModelConfig, load: LoadConfig, *, weights: bool) -> Source:
    """Without `weights`, only the JSON files are fetched."""
    folder = model.model
    if not Path(folder).is_dir():
        # Given both at once, vLLM takes only the first that matches.
        for pattern in ("*.json", "*.safetensors") if weights else ("*.json",):
            folder = download_weights_from_hf(model.model, load.download_dir, [pattern], model.revision)
    if weights:
        record_checkpoint_files([str(file) for file in Path(folder).glob("*.safetensors")])  # to release their pages
    extra = load.model_loader_extra_config or {}
    if unknown := sorted(set(extra) - {"weights"}):
        raise DsaError(f"unknown key {unknown[0]!r} in --model-loader-extra-config; known: weights")
    source = Source.open(Path(folder).absolute(), extra.get("weights"), model.hf_overrides)
    if on_gpu() and not extra.get("weights") and source.checkpoint and source.checkpoint.can_regroup:
        source.checkpoint.regroups = True
        logger.info_once(REGROUPING)
    return source


def source_of(model: ModelConfig, load: LoadConfig) -> Source:
    if load.load_format == DUMMY:
        return open_source(model, load, weights=False).with_random_weights()
    return open_source(model, load, weights=True)


def check_checkpoint_config(config: VllmConfig) -> None:
    """Refuse what config.json alone shows that the workers would refuse."""
    model, cache = config.model_config, config.cache_config
    source = open_source(model, config.load_config, weights=False).with_random_weights()
    plan = source.plan(model.dtype, layers=1, mtp=drafts_with_mtp(config))
    page_size = cache.block_size if cache.user_specified_block_size else PAGE_SIZE
    cache_bytes(plan, 1, "cpu", kv_cache_of(config), page_size)
