"""Run compiled graphs only to learn which kernels they launch, so that those are built side by side."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.launches import Launch
from ..graph.nodes import leaves
from . import progress
from .emit import STAND_IN, Call

BUILT_BY_US, MOST_RESULTS = ("triton", "cuda"), 4096
# The results of the calls that have been seen, on the meta device.
_RESULTS: dict[tuple[Any, ...], list[Tensor]] = {}


def _metadata(item: Any) -> Any:
    return (type(item), item.dtype, item.device, item.shape, item.stride()) if isinstance(item, Tensor) else item


def _on_meta(item: Any) -> Any:
    if not isinstance(item, Tensor):
        return item
    like = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta")
    return torch.nn.Parameter(like, requires_grad=False) if isinstance(item, torch.nn.Parameter) else like


def _is_built_by_us(launch: Launch) -> bool:
    """A vendor's library would take the meta tensors' addresses for real."""
    others = (other for other in (launch.source, launch.select) if other is not None)
    return launch.provider in BUILT_BY_US and all(map(_is_built_by_us, others))


def _results(call: Call, groups: Sequence[Sequence[Any]], start_builds: Callable[..., None]) -> list[Tensor]:
    args = call.arguments([list(map(_on_meta, group)) for group in groups])
    try:
        if _is_built_by_us(call.site.launch):
            start_builds(lambda: call.run(*args))
    except Exception as error:  # its first real launch builds it, and raises if the fault is the kernel's
        progress.logger.info("%s is not built ahead: %r", call.site.launch.name, error)
    return leaves(call.site.launch.shapes(*args), Tensor)


@contextlib.contextmanager
def only_building_kernels(device: torch.device) -> Iterator[None]:
    """Inside, no kernel of a graph runs and each gives zeros, which are valid as indices for the code around it."""
    from ..backends.cross_compile import building_in_threads  # it imports Triton

    def stand_in(call: Call, groups: Sequence[Sequence[Any]]) -> list[Tensor]:
        key = call.site.key, *(_metadata(x) for group in groups for x in group)
        if key not in _RESULTS:
            with progress.step("finding kernels"):
                _RESULTS[key] = _results(call, groups, start_builds)
        return [torch.zeros(like.shape, dtype=like.dtype, device=device) for like in _RESULTS[key]]

    if len(_RESULTS) > MOST_RESULTS:
        _RESULTS.clear()
    with contextlib.ExitStack() as builds:
        start_builds = builds.enter_context(building_in_threads(device))
        token = STAND_IN.set(stand_in)
        try:
            yield
        finally:
            STAND_IN.reset(token)
        with progress.step("building kernels"):
            builds.close()
