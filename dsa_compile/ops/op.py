"""What a semantic op is."""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Function = Callable[..., Any]

# Set while a pass builds nodes: calling an op then adds one node, not its formula's.
RECORDER: ContextVar[Callable[["Op", tuple[Any, ...]], Any] | None] = ContextVar("recorder", default=None)

# Each case's op, and the function that makes its arguments from a `samples.Maker`.
SAMPLES: dict[str, tuple["Op", Function]] = {}

# Floats that a reference kernel may hold at once.
REFERENCE_BUDGET = 1 << 26


class Op:
    """A PyTorch function that is also the specification of every kernel that serves it.

    Arguments are positional: tensors, constants, and tuples or named tuples of them.

    `shapes` builds empty results. An op that has it stays one opaque call, even on the reference; an op without it
    is inlined for Inductor unless a kernel takes it. `reference` replaces a formula that needs too much memory.
    `writes` picks the arguments that the op changes.

    A kernel's result must be close to the reference's, less so where `coarse(*args)` says that values on the way are
    rounded, as to FP8. An op that chooses among near ties has `compare(result, args, rounding)` instead, which says
    what is wrong. `valid` turns random arguments into ones that the op takes.
    """

    def __init__(
        self,
        formula: Function,
        *,
        shapes: Function | None = None,
        reference: Function | None = None,
        writes: Function | None = None,
        coarse: Function | None = None,
        compare: Function | None = None,
        valid: Function | None = None,
    ) -> None:
        self.name = self.__name__ = formula.__name__
        self.__module__ = formula.__module__
        self.__doc__ = formula.__doc__
        self.formula = formula
        self.parameters = tuple(inspect.signature(formula).parameters)
        self.inline = shapes is None
        self.shapes = shapes or formula
        self.reference = reference or formula
        self.writes = writes or (lambda *_: [])
        self.coarse, self.compare, self.valid = coarse, compare, valid

    def sample(self, case: str) -> Callable[[Function], Function]:
        """Names a function that makes this op's arguments. The tests, `doctor --verify` and the tuner run each case."""
        return lambda make: SAMPLES.setdefault(case, (self, make))[1]

    def __call__(self, *args: Any) -> Any:
        record = RECORDER.get()
        return record(self, args) if record else self.reference(*args)

    def __repr__(self) -> str:
        return f"dsa.{self.name}"


def op(**how: Function) -> Callable[[Function], Op]:
    return lambda formula: Op(formula, **how)


def chunks(count: int, cost: int, budget: int = REFERENCE_BUDGET) -> Iterator[slice]:
    """Cut `count` rows that cost `cost` each into runs within the budget."""
    step = max(1, budget // max(1, cost))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))
