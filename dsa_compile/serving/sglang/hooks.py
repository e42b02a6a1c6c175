"""Every place where the plugin enters SGLang: its registries, and the few names for which it has no registry."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.model_config import register_model_config_factory
from sglang.srt.configs.model_config_parser_registry import register_model_config_parser
from sglang.srt.environ import envs
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.model_executor.pool_configurator import DefaultPoolConfigurator
from sglang.srt.server_args import ServerArgs

from . import NAME, configure, pool, refusals
from .attention import Backend
from .loader import Loader
from .updates import Updater


def _replace(owner: Any, name: str, new: Any) -> None:
    """SGLang's own hook registry only logs a name that it cannot find. This raises."""
    getattr(owner, name)
    setattr(owner, name, new)


def _check_before(owner: type, method: str, check: Callable[..., None]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, checked)


def install() -> None:
    # With this set, SGLang does not import its own models.
    envs.SGLANG_EXTERNAL_MODEL_PACKAGE.set(models := f"{__package__}.models")
    from sglang.srt.models.registry import ModelRegistry, import_model_classes

    ModelRegistry.models.update(import_model_classes(models, strict=True))
    register_attention_backend(NAME)(Backend)
    register_model_config_parser(NAME)(configure.NamesOnly)
    register_model_config_factory(ServerArgs, configure.model_config_for)
    register_resolution_hook("validate_removed_options")(configure.before_resolving)  # the first step
    register_resolution_hook("handle_cuda_graph_config")(configure.resolve_cuda_graphs)

    _check_before(ServerArgs, "check_server_args", configure.check_was_resolved_here)
    _check_before(TokenizerManager, "_validate_one_request", refusals.check_request)
    _replace(load_model_utils, "get_model_loader", lambda load_config, model_config: Loader(load_config))
    _replace(DefaultPoolConfigurator, "_compute_cell_size", pool.bytes_per_token)
    _replace(KVCacheConfigurator, "_build_token_to_kv_pool", pool.build_pool)
    _replace(model_runner, "WeightUpdater", Updater)
