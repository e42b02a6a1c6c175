"""A model's own small function, carried by an op so that a kernel can inline it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum", "gt", "ge", "where")},
    **{
        name: getattr(torch, name) for name in ("abs", "exp", "log", "log1p", "sqrt", "rsqrt", "sigmoid", "tanh", "erf")
    },
    "bfloat16": lambda x: x.bfloat16().to(x.dtype),
    "float16": lambda x: x.half().to(x.dtype),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "amax": lambda x: x.amax(-1, keepdim=True),
    "row_sum": lambda x: x.sum(-1, keepdim=True),  # these four are for kernels that hold a matrix, not one row
    "row_amax": lambda x: x.amax(-1, keepdim=True),
    "column_sum": lambda x: x.sum(-2, keepdim=True),
    "column_amax": lambda x: x.amax(-2, keepdim=True),
}
REDUCTIONS = ("sum", "amax", "row_sum", "row_amax", "column_sum", "column_amax")


def is_name(word: str) -> bool:
    return word[0] in "xv"


class Formula(NamedTuple):
    """Pointwise maths and reductions, in float32.

    A step is a function and its arguments, as in "mul x0 v1". An argument is input i ("xi"), the result of step i
    ("vi") or a number. `ops` names the graph's ops that the steps came from, for the report.
    """

    steps: tuple[str, ...] = ()
    results: tuple[str, ...] = ("x0",)
    ops: tuple[str, ...] = ()

    @property
    def reduces(self) -> bool:
        return any(step.split()[0] in REDUCTIONS for step in self.steps)

    @property
    def rounds(self) -> bool:
        return any(step.split()[0] in ("bfloat16", "float16") for step in self.steps)

    def apply(self, *inputs: Tensor) -> list[Tensor]:
        known = {f"x{i}": x.to(torch.promote_types(x.dtype, torch.float32)) for i, x in enumerate(inputs)}
        for i, (function, *words) in enumerate(map(str.split, self.steps)):
            args = (known[word] if is_name(word) else known["x0"].new_full((), float(word)) for word in words)
            args = (x.expand_as(known["x0"]) if function in REDUCTIONS else x for x in args)
            known[f"v{i}"] = FUNCTIONS[function](*args)
        return [known[name] for name in self.results]

    def on_inputs(self, order: Sequence[int]) -> "Formula":
        """The same function of other arguments: its input i is their number `order[i]`."""

        def renamed(text: str) -> str:
            return " ".join(f"x{order[int(word[1:])]}" if word[0] == "x" else word for word in text.split())

        return self._replace(steps=tuple(map(renamed, self.steps)), results=tuple(map(renamed, self.results)))


class Steps(list[str]):
    """Calling it adds a step, and gives the name of its result."""

    def __call__(self, function: str, *args: str | float) -> str:
        step = " ".join([function, *(arg if isinstance(arg, str) else repr(float(arg)) for arg in args)])
        if step not in self:
            self.append(step)
        return f"v{self.index(step)}"

    def rounded(self, x: str, dtype: torch.dtype) -> str:
        return self(str(dtype).removeprefix("torch."), x) if dtype.itemsize == 2 else x

    def mean(self, x: str, width: int) -> str:
        return self("mul", self("sum", x), 1 / width)

    def norm(self, x: str, width: int, eps: float, centered: bool, weight: str | None, bias: str | None) -> str:
        x = self("sub", x, self.mean(x, width)) if centered else x
        x = self("mul", x, self("rsqrt", self("add", self.mean(self("mul", x, x), width), eps)))
        x = self("mul", x, weight) if weight else x
        return self("add", x, bias) if bias else x


IDENTITY = Formula()
SWIGLU = Formula(("sigmoid x0", "mul x0 v0", "mul v1 x1"), ("v2",), ("silu", "mul"))
SIGMOID = Formula(("sigmoid x0",), ("v0",), ("sigmoid",))
SOFTMAX = Formula(("amax x0", "sub x0 v0", "exp v1", "sum v2", "div v2 v3"), ("v4",), ("softmax",))


def formulas_in(args: Any) -> list[Formula]:
    if isinstance(args, Formula):
        return [args]
    return [found for arg in args for found in formulas_in(arg)] if isinstance(args, tuple | list) else []


def is_plain_swiglu(arg: Any) -> bool:
    """Every kernel for experts has it built in."""
    return isinstance(arg, Formula) and arg == SWIGLU


def own_formulas(args: Sequence[Any]) -> list[Formula]:
    """Those among an op's arguments that a kernel must inline."""
    return formulas_in([arg for arg in args if not is_plain_swiglu(arg)])
