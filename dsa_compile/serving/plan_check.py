"""Make sure that a step takes the sums over ranks which `tp_plan` put into a model.

They sit in the `forward` of the modules that the plan names. Code that multiplies by such a module's weight itself
would skip the sum, and each rank would go on with its own term.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..formats.errors import DsaError
from ..model.sharding.collectives import SummedOverRanks
from .caches import padding_batch
from .explain import layer_calls


class _Witness:
    """It stands in for the ranks, sends nothing, and notes that it was asked to."""

    was_asked = False

    def sum(self, x: Tensor) -> Tensor:
        self.was_asked = True
        return x


def check_sums_are_taken(model: nn.Module, caches: Sequence[Any], pages: int) -> None:
    """It runs one layer of each kind on shapes alone. `caches` are those of `hidden_states`."""
    summed: dict[Any, str] = {m: path for path, m in model.named_modules() if isinstance(m, SummedOverRanks)}
    if not summed:
        return
    ranks = {module: module.tp_sum_ranks for module in summed}
    witnesses = {module: _Witness() for module in summed}
    try:
        for module, witness in witnesses.items():
            module.tp_sum_ranks = witness
        calls = layer_calls(model, *padding_batch(caches, 2, requests=2, pages=pages), caches)
    except DsaError:  # it reads values on the host, which the eager backend allows
        return
    finally:
        for module, own in ranks.items():
            module.tp_sum_ranks = own
    layers_that_ran = {call.kind: call.module for call in reversed(calls)}.values()
    for module in (module for layer in layers_that_ran for module in layer.modules() if module in summed):
        if not witnesses[module].was_asked:
            raise DsaError(
                f"tp_plan sums the result of {summed[module]} over the ranks, but a step never calls that module. "
                "Call it, or name the module that uses its weight 'all_reduce'"
            )
