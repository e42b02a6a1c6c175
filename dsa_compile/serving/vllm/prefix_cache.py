"""Keep vLLM's prefix cache right. The scheduler owns it and the workers fill it, so each must tell the other."""

import functools
from typing import Any

import numpy as np
from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator, replay_boundaries
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from ...formats.errors import DsaError
from ...formats.fp8 import cdiv
from .settings import uses_our_loader

Span = tuple[int, int]  # of positions: the first, and the one after the last


def _was_updated(model: Any) -> bool:
    return model.take_notice_of_update()


def _should_ask(engine: EngineCore) -> bool:
    """An engine that is starting has no scheduler, and no pages."""
    return uses_our_loader(engine.vllm_config) and hasattr(engine, "scheduler")


def reset_after_updates() -> None:
    """Forget the pages that the old weights computed. vLLM leaves that to its caller, and serves them until then.

    The engine asks its workers after each call that it passes on.
    """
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


def _cached_window_ends(coordinator: KVCacheCoordinator, request: Request) -> list[Span]:
    """Positions whose windows together cover every block of a window that the prefix cache will keep of this request.

    Those blocks lie at the end of the prompt, where it parts from an earlier one, and at each retention interval.
    """
    lookahead = coordinator.block_pool.num_hash_lookahead_tokens
    boundaries = [*replay_boundaries(request.num_prompt_tokens, lookahead), request.shared_prefix_boundary]
    spans = []
    for manager in coordinator.single_type_managers:
        if not (isinstance(manager, SlidingWindowManager) and manager.enable_caching):
            continue
        size, window = manager.block_size, manager.manager_config.params.sliding_window
        blocks = cdiv(request.num_tokens, size)
        is_cached = manager.reachable_block_mask(
            start_block=0,
            end_block=blocks,
            alignment_tokens=manager.cache_hit_alignment_tokens,
            block_size=size,
            manager_config=manager.manager_config,
            retention_interval=coordinator.retention_interval,
            reachable_boundaries=boundaries,
        )
        is_cached = [True] * blocks if is_cached is None else is_cached
        runs = np.flatnonzero(np.diff([False, *is_cached, False])).reshape(-1, 2) * size
        spans += [(min(start + window, end) - 1, end) for start, end in runs.tolist()]
    return spans


def cached_window_ends(request: NewRequestData) -> list[Span] | None:
    """In a worker. It is None for a request that did not come through vLLM's scheduler."""
    return getattr(request, "dsa_cached_window_ends", None)


def report_cached_windows() -> None:
    """A worker that prunes a prompt must still compute the windows that another request may be given."""
    schedule = Scheduler.schedule

    @functools.wraps(schedule)
    def schedule_and_report(scheduler: Scheduler, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = schedule(scheduler, *args, **kwargs)
        if step.scheduled_new_reqs and uses_our_loader(scheduler.vllm_config):
            for new in step.scheduled_new_reqs:  # a request that was preempted is new again
                request = scheduler.requests[new.req_id]
                new.dsa_cached_window_ends = _cached_window_ends(scheduler.kv_cache_manager.coordinator, request)
        return step

    Scheduler.schedule = schedule_and_report
