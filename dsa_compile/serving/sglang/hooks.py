"""Every place where the plugin enters SGLang: its registries, and the few names for which it has no registry."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_load_format_choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.model_config import ModelConfig, register_model_config_factory
from sglang.srt.configs.model_config_parser_registry import register_model_config_parser
from sglang.srt.environ import envs
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.model_executor.pool_configurator import DefaultPoolConfigurator
from sglang.srt.server_args import ServerArgs

from . import LOAD_FORMAT, NAME, configure, drafter, pool, refusals
from .attention import Backend
from .loader import Loader
from .logs import keep_reports_out_of_the_log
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


def _hook_eagle_worker() -> None:
    """Only a server with a drafter imports this worker, which imports most of SGLang's own attention."""
    from sglang.srt.speculative import eagle_worker_v2 as eagle

    def graph_runner(*, builtin_runner_cls: Callable[[], type | None], **_: Any) -> type:
        """SGLang captures the drafter's step over the accepted tokens only for a list of its own backends."""
        return builtin_runner_cls() or eagle.EAGLEDraftExtendCudaGraphRunner

    _replace(eagle, "DraftBackendFactory", drafter.Backends)
    _replace(eagle, "_select_spec_graph_runner_cls", graph_runner)
    _replace(eagle.EAGLEWorkerV2, "weight_update_runners", lambda worker: [])  # the model's update covers its drafter


def _loader_for(load_config: Any, model_config: ModelConfig) -> Loader:
    if model_config.is_draft_model:
        _hook_eagle_worker()
    return Loader(load_config)


def _refuse_updates_of_the_drafter_alone() -> None:
    original = SchedulerWeightUpdaterManager._weight_update_error

    def error(manager: Any, op: str, selector: str = "all") -> str | None:
        if selector == "draft":
            return "with the plugin, send the drafter's weights in an update of the main model"
        return original(manager, op, selector)

    SchedulerWeightUpdaterManager._weight_update_error = error


def install() -> None:
    keep_reports_out_of_the_log()
    # With this set, SGLang does not import its own models.
    envs.SGLANG_EXTERNAL_MODEL_PACKAGE.set(models := f"{__package__}.models")
    from sglang.srt.models.registry import ModelRegistry, import_model_classes

    ModelRegistry.models.update(import_model_classes(models, strict=True))
    add_load_format_choices([LOAD_FORMAT])
    register_attention_backend(NAME)(Backend)
    register_model_config_parser(NAME)(configure.NamesOnly)
    register_model_config_factory(ServerArgs, configure.model_config_for)
    register_resolution_hook("validate_removed_options")(configure.before_resolving)  # the first step
    register_resolution_hook("handle_cuda_graph_config")(configure.resolve_cuda_graphs)

    _check_before(ServerArgs, "check_server_args", configure.check_was_resolved_here)
    _check_before(TokenizerManager, "_validate_one_request", refusals.check_request)
    _replace(load_model_utils, "get_model_loader", _loader_for)
    _replace(DefaultPoolConfigurator, "_compute_cell_size", pool.bytes_per_token)
    _replace(KVCacheConfigurator, "_build_token_to_kv_pool", pool.build_pool)
    _replace(model_runner, "WeightUpdater", Updater)
    _refuse_updates_of_the_drafter_alone()
