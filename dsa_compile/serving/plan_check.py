"""Hold a model's code to its `tp_plan`, by running one layer of each kind on shapes alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..formats.errors import DsaError
from ..formats.fp8 import cdiv
from ..model.caches import Rows, declared, leaves
from ..model.protocol import caches_in_a_step
from ..model.sharding.collectives import SummedOverRanks
from ..model.sharding.modes import WHOLE_MODEL
from .caches import PAGE_SIZE, allocate_caches, padding_batch
from .explain import LayerCall, layer_calls
from .head_check import ShapeLog, check_averages_are_whole, check_heads_stay_whole


class _Witness:
    """It stands in for the ranks, sends nothing, and notes that it was asked to."""

    was_asked = False

    def sum(self, x: Tensor) -> Tensor:
        self.was_asked = True
        return x


@contextlib.contextmanager
def _witnessed_sums(model: nn.Module) -> Iterator[dict[Any, _Witness]]:
    ranks = {module: module.tp_sum_ranks for module in model.modules() if isinstance(module, SummedOverRanks)}
    witnesses: dict[Any, _Witness] = {module: _Witness() for module in ranks}
    try:
        for summed, witness in witnesses.items():
            summed.tp_sum_ranks = witness
        yield witnesses
    finally:
        for module, own in ranks.items():
            module.tp_sum_ranks = own


def _step(model: nn.Module) -> tuple[list[LayerCall], ShapeLog] | None:
    """None for a model that reads values on the host, which the eager backend allows."""
    rows = max((d.min_rows for d in leaves(declared(model)) if isinstance(d, Rows)), default=0)
    caches = allocate_caches(model, 1, target="cpu")[: caches_in_a_step(model)]
    tokens, batch = padding_batch(caches, 2, requests=2, pages=max(2, cdiv(rows, PAGE_SIZE)))
    with ShapeLog(model) as log:
        try:
            return layer_calls(model, tokens, batch, caches), log
        except DsaError:
            return None


def _check_sums_are_taken(model: nn.Module, calls: list[LayerCall], witnesses: dict[Any, _Witness]) -> None:
    """They sit in the `forward` of the modules that the plan names, so code that reads such a weight skips one."""
    layers_that_ran = {call.kind: call.module for call in reversed(calls)}.values()
    ran = {module for layer in layers_that_ran for module in layer.modules()}
    for path, module in model.named_modules():
        if module in ran and module in witnesses and not witnesses[module].was_asked:
            raise DsaError(
                f"tp_plan sums the result of {path} over the ranks, but a step never calls that module. "
                "Call it, or name the module that uses its weight 'all_reduce'"
            )


def check_plan(model: nn.Module) -> None:
    """Once for each model that was cut."""
    if (whole := vars(model).get(WHOLE_MODEL)) is None:
        return
    with _witnessed_sums(model) as witnesses:
        of_share = _step(model)
    if of_share is None or (of_whole := _step(whole)) is None:
        return
    (calls, share_log), (_, whole_log) = of_share, of_whole
    _check_sums_are_taken(model, calls, witnesses)
    check_heads_stay_whole(whole_log, share_log, model)
    check_averages_are_whole(whole_log, share_log, model)
    del vars(model)[WHOLE_MODEL]
