"""The checkpoint that SGLang's arguments name."""

import logging
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import nn

from ...formats.errors import DsaError
from ...model.caches import Paged, declared, leaves
from ...model.checkpoints.load_model import Source
from ...model.checkpoints.lora import is_adapter
from ..engine_model import check_for_engine, check_same_model
from .settings import Arguments, PluginSettings, json_object

logger = logging.getLogger(__name__)
REGROUPING = (
    "MXFP8 weights are held as fp8_block, for the FP8 GEMMs. "
    """--model-loader-extra-config '{"weights": "mxfp8"}' keeps them as stored, with 16-bit activations."""
)


def fetch(name: str, args: Arguments, *, weights: bool) -> Path:
    """The checkpoint's folder. Without `weights`, only the JSON files are downloaded."""
    if Path(name).is_dir():
        return Path(name).absolute()
    patterns = ["*.json", "*.safetensors"] if weights else ["*.json"]
    try:
        return Path(
            snapshot_download(name, revision=args.revision, cache_dir=args.download_dir, allow_patterns=patterns)
        )
    except Exception as error:  # the hub client's errors share no base class with its HTTP library's
        raise DsaError(f"{name} is no folder, and the hub did not supply it: {error}") from None


def _open(folder: Path, args: Arguments, adapter: Path | None = None) -> Source:
    """Without an `adapter`, the one that the server was started with applies, if any."""
    settings, overrides = PluginSettings.of(args), json_object(args, "json_model_override_args")
    source = Source.open(folder, settings.weights, overrides, settings.model_class, adapter=adapter or settings.adapter)
    if args.device != "cpu" and not settings.weights and source.checkpoint and source.checkpoint.can_regroup:
        source.checkpoint.regroups = True
        logger.info(REGROUPING)
    return source


def source_of(args: Arguments, *, weights: bool) -> Source:
    """Without `weights`, or with `--load-format dummy`, its weights are random."""
    has_files = weights and args.load_format != "dummy"
    source = _open(fetch(args.model_path, args, weights=has_files), args)
    return source if has_files else source.with_random_weights()


def source_for_reload(served: Source, name: str, args: Arguments, dtype: torch.dtype) -> Source:
    """`name` is another checkpoint of the served model, or a LoRA adapter for the served checkpoint."""
    folder = fetch(name, args, weights=True)
    source = _open(Path(served.name), args, adapter=folder) if is_adapter(folder) else _open(folder, args)
    check_same_model(served, source)
    plan_of(source, dtype)  # refuses a checkpoint that lacks a weight
    return source


def plan_of(source: Source, dtype: torch.dtype) -> nn.Module:
    """The whole model on the meta device, if SGLang can serve it."""
    model = source.plan(dtype)
    check_for_engine(model, {})
    for path, caches in declared(model).items():
        if others := [cache for cache in leaves(caches) if not isinstance(cache, Paged)]:
            kind = type(others[0]).__name__
            raise DsaError(f"in SGLang every cache must be Paged, but {path or 'the model'} has a {kind} cache")
    return model
