"""What users add to one compile through the `extensions` option."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ..backends.registry import KERNELS
from ..formats.errors import DsaError
from ..graph.nodes import require, value
from ..ops.op import Op
from ..passes.context import PassContext
from ..passes.records import Site
from ..patterns.engine import pattern
from ..patterns.engine.apply import Family, only_moves
from ..patterns.engine.matcher import own_miss


def _itself_if_it_computes(node: Node) -> list[Node]:
    return [node] if isinstance(value(node), Tensor) and not only_moves(node) else []


@dataclass(frozen=True)
class Pattern:
    """Wherever the graph computes `formula`, in any spelling, compute `replacement` instead.

    `shapes` names the axes of each tensor argument, as in `{"x": "t d", "picks": "int: t k"}`. The other arguments,
    annotated `float` or `int`, capture the graph's constants. `replacement` and `check` take the same arguments, by
    keyword; `check` returns the reason to decline, or None. The pattern runs as a pass called `name`, after `after`.
    """

    name: str
    formula: Callable[..., Tensor]
    shapes: Mapping[str, str]
    replacement: Callable[..., Tensor]
    check: Callable[..., str | None] | None = None
    after: str = "canonicalise"

    def __post_init__(self) -> None:
        try:
            reason = own_miss(self._family.patterns[0])
        except DsaError:
            raise
        except Exception as error:
            reason = f"tracing it on tensors of the given shapes raised {error!r}"
        if reason:
            raise DsaError(f"the pattern {self.name} would not match its own formula: {reason}")

    def _rewrite(self, match: pattern.Match) -> Tensor:
        arguments: dict[str, Any] = {name: match.tensor(name, match.read_as(name)) for name in match.operands}
        arguments |= match.scalars
        reason = self.check(**arguments) if self.check else None
        require(reason is None, str(reason) or "its check declines the site")
        return self.replacement(**arguments)

    @functools.cached_property
    def _family(self) -> Family:
        own = pattern.Template(self.formula, dict(self.shapes), self._rewrite)
        return Family([own], anchors=None, roots=_itself_if_it_computes, near=0.6)

    def _apply(self, context: PassContext) -> None:
        context.apply(self._family, self.name)


@dataclass(frozen=True)
class Pass:
    """`run` edits a `torch.fx.Graph` of ATen and semantic ops in place, and returns how many sites it rewrote."""

    name: str
    run: Callable[[Graph], int]
    after: str = "canonicalise"

    def _apply(self, context: PassContext) -> None:
        before = str(context.rewriter.graph)
        count = self.run(context.rewriter.graph)
        if not isinstance(count, int):
            raise DsaError(f"the pass {self.name} must return how many sites it rewrote, not {count!r}")
        context.rewriter.resume()
        context.changed |= count > 0 or str(context.rewriter.graph) != before
        context.record.sites += [Site("", "", self.name)] * count


@dataclass(frozen=True)
class Kernel:
    """Another way to run an op, tried before the table's unless a `Target` places it.

    `run` and `refuses` take the op's arguments; `refuses` sees fake tensors and returns a reason, or None to accept.
    Under the option `batch_invariant`, a kernel is chosen only if it promises that here.
    """

    op: Op | str
    provider: str
    run: Callable[..., Any]
    refuses: Callable[..., str | None] | None = None
    batch_invariant: bool = False


@dataclass(frozen=True)
class Target:
    """A row of the kernel table: `base`'s, with the given providers, in order, for some ops."""

    name: str
    base: str
    table: Mapping[str, Sequence[str]] = field(default_factory=dict)


def op(formula: Callable[..., Tensor]) -> Op:
    """Make a plain PyTorch function an op, which a pattern's replacement can call and a `Kernel` can serve.

    Its arguments are positional. Where no kernel accepts, the formula itself is compiled.
    """
    if any(kernel.op == formula.__name__ for kernel in KERNELS):  # kernels are found by their op's name
        raise DsaError(f"there is already an op called {formula.__name__}: give the function another name")
    return Op(formula)
