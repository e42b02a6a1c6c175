"""The names that our GPU kernels have in a profile, such as `dsa_moe_up` or `dsa_quantized_linear_7168x2048`.

One kernel serves many launches, so its symbol starts with the launch's op and ends with its weight's size. The
report gives the same symbol beside each launch.
"""

import functools
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..formats.weights import Weight


class Label(NamedTuple):
    op: str = ""
    size: str = ""

    @staticmethod
    def of(op: str, args: Sequence[Any]) -> "Label":
        sizes = (f"{arg.rows}x{arg.columns}" for arg in args if isinstance(arg, Weight))
        return Label(op, next(sizes, ""))


_RUNNING: ContextVar[Label | None] = ContextVar("label", default=None)


@functools.cache
def symbol_of(label: Label, kernel: str) -> str:
    """The kernel's own name is left out where the op's already says it."""
    kernel = kernel.lstrip("_")
    words = "dsa", label.op, "" if kernel in label.op.split("_") else kernel, label.size
    return re.sub(r"\W", "_", "_".join(filter(None, words)), flags=re.ASCII)


def current_symbol(kernel: str) -> str:
    return symbol_of(_RUNNING.get() or Label(), kernel)


def labelled(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The kernels that `function` starts are named after the op."""

    def run(*args: Any, **keywords: Any) -> Any:
        outer = _RUNNING.set(Label.of(op, args))
        try:
            return function(*args, **keywords)
        finally:
            _RUNNING.reset(outer)

    return run
