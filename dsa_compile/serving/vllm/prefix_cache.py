"""Forget the pages that the old weights computed. vLLM leaves that to its caller, and serves them until then.

Weights change in the workers and the scheduler owns the pages, so the engine asks after each call that it passes on.
"""

import functools
from typing import Any

from vllm.v1.engine.core import EngineCore

from ...formats.errors import DsaError
from .settings import uses_our_loader


def _was_updated(model: Any) -> bool:
    return model.take_notice_of_update()


def _should_ask(engine: EngineCore) -> bool:
    """An engine that is starting has no scheduler, and no pages."""
    return uses_our_loader(engine.vllm_config) and hasattr(engine, "scheduler")


def reset_after_updates() -> None:
    pass_on = EngineCore.collective_rpc

    @functools.wraps(pass_on)
    def collective_rpc(engine: EngineCore, *args: Any, **kwargs: Any) -> list[Any]:
        results = pass_on(engine, *args, **kwargs)
        is_stale = _should_ask(engine) and any(pass_on(engine, "apply_model", args=(_was_updated,)))
        if not is_stale or engine.is_scheduler_paused():  # whoever paused it has said whether to keep the pages
            return results
        if not engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise DsaError("the weights were replaced, but the KV connector still holds the old weights' pages")
        return results

    EngineCore.collective_rpc = collective_rpc
