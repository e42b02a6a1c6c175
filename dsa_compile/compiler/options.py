"""The backend's options, checked before any work is done."""

import dataclasses
import difflib
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..backends import registry
from ..backends.cards import target_named
from ..backends.choose import Chooser
from ..backends.registry import TABLE
from ..formats.errors import DsaError
from .extensions import Kernel, Pass, Pattern, Target
from .order import ESSENTIAL, PASSES, REWRITES, Rewrite, rewrites_named

PROVIDERS = ("deep_gemm", "mega_moe", "flash_mla", "flash_attn", "flashinfer", "aiter", "cuda", "triton", "reference")


def _known(kind: str, name: Any, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(name), known, 1))
        raise DsaError(f"unknown {kind} {name!r}.{guess} Known: {', '.join(known)}")


@dataclass(frozen=True)
class Options:
    target: str | None = None
    disable: Sequence[str] = ()
    require: Sequence[str] = ()
    kernels: Mapping[str, str] = field(default_factory=dict)
    quantize: str | None = None
    quantize_exclude: Sequence[str] = ()
    cuda_graphs: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    stochastic_rounding: bool = False
    dump_dir: str | os.PathLike[str] | None = None
    extensions: Sequence[Pattern | Pass | Kernel | Target] = ()

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "Options":
        if not isinstance(given, Mapping | None):
            raise DsaError(f"options must be a dict, got {given!r}")
        for name in given or {}:
            _known("option", name, [f.name for f in dataclasses.fields(Options)])
        return Options(**{name: value for name, value in (given or {}).items() if value is not None})

    def __post_init__(self) -> None:
        lists = list | tuple | set | frozenset
        kinds: dict[str, tuple[Any, str]] = dict.fromkeys(
            ("disable", "require", "quantize_exclude", "extensions"), (lists, "a list")
        )
        switches = "cuda_graphs", "deterministic", "batch_invariant", "stochastic_rounding"
        kinds |= dict.fromkeys(switches, (bool, "True or False"))
        kinds |= {"kernels": (Mapping, "a dict"), "dump_dir": (str | os.PathLike | None, "a path")}
        for name, (kind, wanted) in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise DsaError(f"the option {name} must be {wanted}, got {getattr(self, name)!r}")
        if self.batch_invariant and self.stochastic_rounding:
            raise DsaError("batch_invariant cannot be kept with stochastic_rounding")
        for extension in self.extensions:
            if not isinstance(extension, Pattern | Pass | Kernel | Target):
                raise DsaError(f"an extension must be a Pattern, Pass, Kernel or Target, got {extension!r}")
        if self.target is not None:
            known = [*TABLE, *(target.name for target in self._of(Target))]
            if isinstance(self.target, str) and self.target not in known:
                object.__setattr__(self, "target", target_named(self.target))
            _known("target", self.target, known)
        if self.quantize is not None:
            _known("quantize format", self.quantize, ("fp8_block", "mxfp4"))
        for name in self.disable:
            _known("pass", name, self.rewrites | PASSES)
        for name in self.require:
            _known("rewrite", name, self.rewrites)
        for name in self.disabled:
            if name in ESSENTIAL or name in self.require:
                why = "it is also required" if name in self.require else "kernels depend on it"
                raise DsaError(f"the pass {name} cannot be disabled: {why}")
        built_in = list(dict.fromkeys(kernel.op for kernel in registry.KERNELS))
        for kernel in self._of(Kernel):
            if isinstance(kernel.op, str):
                _known("op", kernel.op, built_in)
        for target in self._of(Target):
            _known("base target", target.base, TABLE)
        conditional = [entry for chains in TABLE.values() for row in chains.values() for entry in row if "@" in entry]
        rows = [
            (op, [e for e in row if e not in conditional])
            for target in self._of(Target)
            for op, row in target.table.items()
        ]
        for op, providers in (*rows, *((op, [provider]) for op, provider in self.kernels.items())):
            _known("op", op, [*built_in, *(kernel.op for kernel in self._kernels)])
            for provider in providers:
                _known("provider", provider, [*PROVIDERS, *(kernel.provider for kernel in self._kernels)])

    def _of(self, kind: Any) -> list[Any]:
        return [extension for extension in self.extensions if isinstance(extension, kind)]

    @functools.cached_property
    def _kernels(self) -> list[registry.Contract]:
        """A provider declares that it can split or group by having a kernel for that form of launch."""
        kernels = [
            registry.Contract(getattr(k.op, "name", k.op), k.provider, k.run, *filter(None, [k.refuses]))._replace(
                invariant=k.batch_invariant
            )
            for k in self._of(Kernel)
        ]
        forms = {(kernel.op, kernel.provider) for kernel in kernels}
        return [
            k._replace(
                splits=k.op == "quantized_linear" and ("split_linear", k.provider) in forms,
                groups=k.op in ("fused_norm", "cache_write") and ("row_group", k.provider) in forms,
            )
            for k in kernels
        ]

    @functools.cached_property
    def rewrites(self) -> dict[str, Rewrite]:
        """Ours and the extensions', in the order in which they run."""
        steps = list(REWRITES.items())
        added: dict[str, int] = {}  # how many extensions already follow each rewrite
        for extension in self._of(Pattern | Pass):
            names = [name for name, _ in steps]
            if extension.name in names:
                raise DsaError(f"there is already a pass called {extension.name}: give the extension another name")
            _known("pass to run after", extension.after, [n for n in dict.fromkeys([*names, *PASSES]) if n != "lower"])
            after = rewrites_named(extension.after, names)[-1]
            added[after] = added.get(after, 0) + 1
            steps.insert(names.index(after) + added[after], (extension.name, extension._apply))
        return dict(steps)

    @functools.cached_property
    def disabled(self) -> list[str]:
        return [rewrite for name in self.disable for rewrite in rewrites_named(name, self.rewrites)]

    def chooser(self, here: str, machine: str) -> Chooser:
        """For inputs on the target `here`, on a machine whose best device is `machine`."""
        name, own = self.target or here, {target.name: target for target in self._of(Target)}
        base = own[name].base if name in own else name
        chains = TABLE.get(base, {}) | {op: tuple(row) for op, row in (own[name].table if name in own else {}).items()}
        placed = {(op, provider) for target in own.values() for op, row in target.table.items() for provider in row}
        for kernel in reversed(self._kernels):
            if (kernel.op, kernel.provider) not in placed:
                chains[kernel.op] = (kernel.provider, *chains.get(kernel.op, ()))
        is_here = base in (here, machine, "cpu")
        return Chooser(name, base, chains, is_here, self.kernels, self._kernels, invariant=self.batch_invariant)
