"""Walk a target's chain for an op until a kernel accepts its arguments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate

from ..formats.errors import DsaError
from ..ops.formula import own_formulas
from ..ops.indexer import scores_for
from ..ops.op import Op
from ..ops.rows import Row
from .launches import Launch
from .registry import KERNELS, TABLE, Contract
from .table import DECODE_TOKENS, FEW_HEADS, NARROW_EXPERTS, Chains
from .targets import missing


def tokens_of(args: Sequence[Any]) -> Any:
    """An op's token count: the rows of its first tensor."""
    if isinstance(args[0], Row):
        return args[0].tokens
    tensors: list[Tensor] = []
    map_aggregate(args[0], lambda leaf: tensors.append(leaf) if isinstance(leaf, Tensor) else None)
    return tensors[0].shape[0]


def is_decode(tokens: Any) -> bool:
    """On a symbolic count this adds a guard, so there are at most three variants of a graph."""
    return bool(tokens <= DECODE_TOKENS)


CONDITIONS: dict[str, tuple[Callable[[Sequence[Any]], bool], str]] = {
    "decode": (lambda args: is_decode(tokens_of(args)), f"up to {DECODE_TOKENS} tokens"),
    "few_heads": (lambda args: args[0].shape[1] <= FEW_HEADS, f"up to {FEW_HEADS} heads"),
    "narrow": (lambda args: args[3].gate.rows <= NARROW_EXPERTS, f"experts of up to {NARROW_EXPERTS} hidden values"),
    "fp4": (lambda args: args[3].gate.is_4_bit, "4-bit experts"),
}


@dataclass(frozen=True)
class Chooser:
    """`base` is the target's hardware. When that is not `here`, every library counts as installed.

    If `invariant`, only kernels that declare so are chosen, and never by the number of tokens.
    """

    target: str
    base: str
    chains: Chains
    here: bool = True
    forced: Mapping[str, str] = field(default_factory=dict)
    extra: Sequence[Contract] = ()
    dropped: Mapping[tuple[str, str], str] = field(default_factory=dict)  # (op, provider) -> how it failed
    invariant: bool = False

    @staticmethod
    def of(target: str) -> "Chooser":
        return Chooser(target, target, TABLE.get(target, {}))

    @functools.cached_property
    def _kernels(self) -> dict[tuple[str, str], Contract]:
        known = (kernel for kernel in (*KERNELS, *self.extra) if self.base in (kernel.targets or (self.base,)))
        return {(kernel.op, kernel.provider): kernel for kernel in known}

    def installed(self, op: str) -> list[Contract]:
        """The op's kernels, in the order in which they are tried on many tokens."""
        entries = [self.forced[op]] if op in self.forced else sorted(self.chain(op), key=lambda entry: "@" in entry)
        providers = dict.fromkeys(entry.partition("@")[0] for entry in entries)
        present = (provider for provider in providers if not (self.here and missing(provider)))
        kernels = [self._kernels[op, provider] for provider in present if (op, provider) in self._kernels]
        return [kernel for kernel in kernels if kernel.invariant or not self.invariant]

    def chain(self, op: str) -> tuple[str, ...]:
        return tuple(entry for entry in self.chains.get(op, ()) if entry != "reference")

    def _refusal(self, op: str, entry: str, args: Sequence[Any]) -> str | None:
        provider, _, when = entry.partition("@")
        kernel = self._kernels.get((op, provider))
        if kernel is None or provider not in [name.partition("@")[0] for name in self.chain(op)]:
            return f"it has no kernel for {op} on {self.target}"
        if (op, provider) in self.dropped:
            return f"it failed its self-check: {self.dropped[op, provider]}"
        reason = missing(provider) if self.here else None
        if not reason and not kernel.inlines and not isinstance(args[0], Row) and own_formulas(args):
            return "it has only the usual form of this op, and the model has its own"
        reason = reason or kernel.refuses(*args)
        if reason is None and self.invariant:
            if not kernel.is_invariant(*args):
                return "it is not batch invariant"
            if when == "decode":
                return None
        if reason is None and when and not CONDITIONS[when][0](args):
            return f"it is the first choice only for {CONDITIONS[when][1]}"
        return reason

    def choose(self, op: Op, args: Sequence[Any], strict: bool = True) -> Launch:
        """With `strict`, it is an error when the kernel that the options ask for refuses."""
        launch = replace(self._first(op, args, strict), invariant=self.invariant)
        if launch.kernel and (inner := launch.kernel.selects):
            return replace(launch, select=self.choose(inner, scores_for(*args), strict))
        return launch

    def stand_in(self, launch: Launch, args: Sequence[Any]) -> Launch:
        """For an invariant launch: the usual choice at this size, if that gives the same bits."""
        if not (launch.invariant and any(k.same_bits_as for k in self._kernels.values() if k.op == launch.name)):
            return launch
        usual = replace(self, invariant=False)._first(launch.op, args, strict=False)
        if usual.kernel and usual.kernel.same_bits_as == launch.provider:
            return replace(launch, kernel=usual.kernel, rejected=usual.rejected, stands_in_for=launch.provider)
        return launch

    def _first(self, op: Op, args: Sequence[Any], strict: bool) -> Launch:
        forced = self.forced.get(op.name)
        if forced == "reference":
            return Launch(op)
        rejected: dict[str, str] = {}
        for entry in (forced,) if forced else self.chain(op.name):
            provider = entry.partition("@")[0]
            if (reason := self._refusal(op.name, entry, args)) is None:
                rejected.pop(provider, None)
                return Launch(op, self._kernels[op.name, provider], tuple(rejected.items()))
            rejected[provider] = reason
        if forced in rejected and strict:
            raise DsaError(f"kernels asks for {forced} to run {op.name}, but {rejected[forced]}")
        return Launch(op, None, tuple(rejected.items()))

    def objection(self, op: Op, args: Sequence[Any]) -> str | None:
        """Why only the reference would serve, or None when a kernel does."""
        choice = self.choose(op, args, strict=False)
        reasons = "; ".join(f"{provider}: {reason}" for provider, reason in choice.rejected)
        return None if choice.kernel else reasons or f"{self.target} has no kernel for {op.name}"
