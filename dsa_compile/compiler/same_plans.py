"""Under `batch_invariant`: a runner traces a block for each range of sizes, and all its graphs must round alike.

Fused code skips roundings, so a pattern that matched one token and missed many would change the bits.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from ..backends.launches import Launch
from ..formats.errors import DsaError
from ..graph.nodes import leaves
from ..ops.formula import formulas_in
from ..ops.rows import Row
from ..schedule.invariance import fixed_order
from .emit import CallSite
from .options import Options
from .regions import call_name, example

_FIRST_PLANS: weakref.WeakKeyDictionary[nn.Module, dict[Any, Counter[str]]] = weakref.WeakKeyDictionary()
ONLY_COPY = (
    "snapshot",
    "indexed_write",
    "cache_slots",
    "group_slots",
)  # what these do is the same with them or without


def _program(graph: GraphModule) -> tuple[Any, ...]:
    """What tells one traced program from another, with no size in it."""
    calls = (node for node in graph.graph.nodes if node.op != "placeholder" and isinstance(example(node), Tensor))
    return tuple(
        (call_name(node), node.meta.get("stack_trace"), example(node).dtype, *leaves(node.args, str)) for node in calls
    )


def _work(launch: Launch, args: Any) -> list[str]:
    """Rows may be launched together or apart."""
    if launch.op is fixed_order:
        return [str(args[2])]
    if isinstance(args[0], Row):
        return [" + ".join(sorted(formula.ops)) for formula in formulas_in(args) if formula.steps]
    return [] if launch.name in ONLY_COPY else [f"{launch.stands_in_for or launch.provider}:{launch.name}"]


def check_plans_agree(block: nn.Module, graph: GraphModule, options: Options, sites: Sequence[CallSite]) -> None:
    plan = Counter(work for site in sites for work in _work(site.launch, site.template))
    first = _FIRST_PLANS.setdefault(block, {}).setdefault((repr(options), _program(graph)), plan)
    if differences := sorted((first - plan) + (plan - first)):
        raise DsaError(
            f"batch_invariant cannot be kept for {type(block).__name__}: it is fused otherwise at this number of "
            f"tokens than at another, in {', '.join(differences)}. Disable the pass that `explain` names there"
        )
