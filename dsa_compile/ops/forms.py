"""Recognise in a model's own `Formula` the few forms that vendors' kernels have built in."""

import math
from typing import Any, NamedTuple

from .formula import Formula, Steps, is_name

SQRT_SOFTPLUS = Formula(
    ("exp x0", "log1p v0", "gt x0 20.0", "where v2 x0 v1", "sqrt v3"), ("v4",), ("softplus", "sqrt")
)
_UNORDERED = ("add", "mul", "minimum", "maximum")


def _tree(formula: Formula) -> Any:
    """Its result as nested tuples, with no roundings, with products flattened, and with constants last."""
    known: dict[str, Any] = {}
    for i, (function, *words) in enumerate(map(str.split, formula.steps)):
        args = [known.get(word, word) if is_name(word) else float(word) for word in words]
        if function == "mul":
            nested = (arg[1:] if isinstance(arg, tuple) and arg[0] == "mul" else [arg] for arg in args)
            args = [factor for factors in nested for factor in factors]
        if function in _UNORDERED:
            args.sort(key=lambda arg: (isinstance(arg, float), repr(arg)))
        known[f"v{i}"] = args[0] if function in ("bfloat16", "float16") else (function, *args)
    return known.get(formula.results[0], formula.results[0])


def alike(a: Formula, b: Formula) -> bool:
    return bool(_tree(a) == _tree(b))


class Swiglu(NamedTuple):
    """g * sigmoid(alpha * g) * (u + beta), where g is gate capped at `limit` and u is up clamped to ±`limit`."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf

    def formula(self, low_first: bool = True) -> Formula:
        s, gate, up = Steps(), "x0", "x1"
        if self.limit < math.inf:
            gate = s("minimum", gate, self.limit)
            for function, bound in (("maximum", -self.limit), ("minimum", self.limit))[:: 1 if low_first else -1]:
                up = s(function, up, bound)
        opening = s("sigmoid", gate if self.alpha == 1 else s("mul", gate, self.alpha))
        result = s("mul", s("mul", gate, opening), s("add", up, self.beta) if self.beta else up)
        return Formula(tuple(s), (result,), ("swiglu",))

    @staticmethod
    def of(formula: Formula) -> "Swiglu | None":
        """Guess each constant from the step that would hold it, and then compare the whole."""

        def constant(function: str, default: float) -> float:
            steps = (step.split() for step in formula.steps)
            return next(
                (float(w) for name, *words in steps if name == function for w in words if not is_name(w)), default
            )

        guess = Swiglu(constant("mul", 1.0), constant("add", 0.0), constant("minimum", math.inf))
        fits = guess.limit >= 0 and any(alike(formula, guess.formula(order)) for order in (True, False))
        return guess if fits else None
