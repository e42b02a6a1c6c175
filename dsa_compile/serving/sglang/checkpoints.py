"""The checkpoint that SGLang's arguments name."""

from pathlib import Path

import torch
from torch import nn

from ...formats.errors import DsaError
from ...model import protocol
from ...model.caches import Paged, declared, leaves
from ...model.checkpoints.load_model import Source, download
from ..engine_checkpoint import CheckpointReader
from ..engine_model import check_for_engine
from .logs import logger
from .settings import Arguments, PluginSettings, json_object


def fetch(name: str, args: Arguments, *, weights: bool) -> Path:
    """The checkpoint's folder. Without `weights`, only the JSON files are downloaded."""
    if Path(name).is_dir():
        return Path(name).absolute()
    patterns = ["*.json", "*.safetensors"] if weights else ["*.json"]
    return download(name, patterns, args.revision, args.download_dir)


def reader_of(args: Arguments) -> CheckpointReader:
    settings = PluginSettings.of(args)
    return CheckpointReader(
        weights=settings.weights,
        overrides=json_object(args, "json_model_override_args"),
        model_class=settings.model_class,
        adapter=settings.adapter,
        on_gpu=args.device != "cpu",
        log=logger.info,
    )


def source_of(args: Arguments, *, weights: bool) -> Source:
    """Without `weights`, or with `--load-format dummy`, its weights are random."""
    has_files = weights and args.load_format != "dummy"
    source = reader_of(args).open(fetch(args.model_path, args, weights=has_files))
    return source if has_files else source.with_random_weights()


def plan_of(source: Source, args: Arguments, dtype: torch.dtype) -> nn.Module:
    """The whole model on the meta device, if SGLang can serve it."""
    model = source.plan(dtype, mtp=bool(args.speculative_algorithm))
    check_for_engine(model, {})
    for path, caches in declared(model).items():
        if others := [cache for cache in leaves(caches) if not isinstance(cache, Paged)]:
            kind = type(others[0]).__name__
            raise DsaError(f"in SGLang every cache must be Paged, but {path or 'the model'} has a {kind} cache")
    if protocol.drafts_blocks(model):
        raise DsaError("in SGLang a drafter must propose one token at a time, but this one has draft_block")
    return model
