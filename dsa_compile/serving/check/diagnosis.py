"""Name the op at which a failing block parts from the plain one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.checks.check import fault
from ...compiler import progress
from ...compiler.emit import STAND_IN, Call
from ...compiler.verify.verify import verify
from ...graph.nodes import leaves
from .blocks import BlockComparer, with_own_caches
from .pausing import Pause
from .report import BlockResult, Fault

VERIFIED_TOKENS = 32  # `verify` keeps every value of the plain code


def _has_same_bytes(first: Tensor | None, second: Tensor) -> bool:
    if first is None or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(*(tensor.reshape(-1).view(torch.uint8) for tensor in (first, second)))


def changed_weights(plain: nn.Module, served: nn.Module, path: str) -> Iterator[str]:
    """The names of the loaded tensors under `path` that the served model holds with other values."""
    prefix = f"{path}." if path else ""
    held = served.get_submodule(path).state_dict()
    for name, tensor in plain.get_submodule(path).state_dict().items():
        if not tensor.is_meta and not _has_same_bytes(held.get(name), tensor):
            yield prefix + name


def _first_wrong_kernel(comparer: BlockComparer, call: Pause) -> tuple[str, str] | None:
    """Run the compiled block again, and hold each kernel to its reference on the very arguments that it gets."""
    found: list[tuple[str, str]] = []

    def checked(kernel_call: Call, groups: Sequence[Sequence[Any]]) -> list[Tensor]:
        launch, args = kernel_call.site.launch, kernel_call.arguments(groups)
        if launch.kernel and not found and (reason := fault(launch, args)):
            found.append((launch.name, f"the {launch.provider} kernel differs from its reference: {reason}"))
        return [x.clone(memory_format=torch.contiguous_format) for x in leaves(kernel_call.run(*args), Tensor)]

    token = STAND_IN.set(checked)
    try:
        comparer.run_compiled(with_own_caches(call))
    finally:
        STAND_IN.reset(token)
    return found[0] if found else None


def _first_wrong_pass(comparer: BlockComparer, call: Pause, options: Mapping[str, Any]) -> tuple[str, str] | None:
    """On the text's last tokens, which are past the top-k."""
    steps, count = comparer.plain_steps(call), comparer.steps.count
    last = slice(count - min(VERIFIED_TOKENS, steps[0].stop), count)
    args, kwargs = comparer.steps.cut(with_own_caches(call).arguments, last)
    found = verify(comparer.plain_method(call), *args, options=options, **kwargs)
    if found.ok:
        return None
    return found.node or str(found.failed_pass), f"after the pass {found.failed_pass}, {found.reason}"


def diagnose(comparer: BlockComparer, call: Pause, block: BlockResult, options: Mapping[str, Any]) -> Fault:
    """`call` is the plain run's, after it has filled its caches."""
    if not all(math.isfinite(measure.explained) for measure in block.measures):
        return Fault(block.layer, block.name, "the plain model's own result is not finite, so suspect the weights")
    symptom = str(block.closest)
    for search in (lambda: _first_wrong_kernel(comparer, call), lambda: _first_wrong_pass(comparer, call, options)):
        try:
            found = search()
        except Exception as error:  # the verdict stands without it
            progress.logger.warning("a search for the op at fault in %s failed: %r", block.name, error)
            continue
        if found:
            return Fault(block.layer, found[0], f"{found[1]} ({block.name}: {symptom})")
    wrong_kinds = [measure.quantity for measure in block.measures if not measure.ok]
    choices = (each.name for each in block.picks if any(f" {each.kind} picks" in kind for kind in wrong_kinds))
    return Fault(block.layer, next(choices, block.name), symptom)
