"""Serve a plain model, compiled by "dsa", from inside vLLM.

| files | their job |
|---|---|
| hooks, configure, settings, refusals, fields, graphs | resolve an engine's config, before any worker starts |
| architecture, loader, checkpoints, model, drafter, collectives | the model classes that a worker loads |
| attention, blocks | have vLLM allocate and page the model's caches |
| metadata, metadata_kernel | turn vLLM's description of a step into a `Batch` |
| prefix_cache | forget cached pages when the weights change, and tell the workers which windows are cached |
| pruned_steps | leave tokens out of a model's last layers, in CUDA graphs too |
"""

import functools
import importlib.metadata
import os
from typing import Any

NAME = "dsa"
DUMMY = "dsa_dummy"  # the load format that stands for vLLM's "dummy"
VLLM_RELEASE = "0.36"  # the one that is tested; the `vllm` extra in pyproject.toml names it too


def is_switched_on(additional_config: Any, load_format: Any) -> bool:
    """By our load format, by our key in --additional-config, or by our name in VLLM_PLUGINS.

    Only the first cannot go unnoticed: where vLLM has not loaded the plugin, it refuses that format.
    """
    has_key = isinstance(additional_config, dict) and NAME in additional_config
    return load_format in (NAME, DUMMY) or has_key or NAME in os.environ.get("VLLM_PLUGINS", "").split(",")


def _stop_if_switched_on(reason: str) -> None:
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(args: EngineArgs, *more: Any, **keywords: Any) -> Any:
        if is_switched_on(args.additional_config, args.load_format):
            raise SystemExit(reason)
        return create(args, *more, **keywords)

    EngineArgs.create_engine_config = create_engine_config


def register() -> None:
    """vLLM calls this in each of its processes, before it has a config. The hooks act only on an engine that asks."""
    installed = importlib.metadata.version("vllm")
    if installed.startswith(f"{VLLM_RELEASE}."):
        from .hooks import install

        install()
    else:
        _stop_if_switched_on(
            f'the {NAME} plugin needs vLLM {VLLM_RELEASE}, not {installed}: pip install "vllm~={VLLM_RELEASE}.0"'
        )
