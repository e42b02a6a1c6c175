"""The backend's options, checked before any work is done."""

import dataclasses
import difflib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..backends.contracts import KERNELS
from ..backends.table import TABLE
from ..formats.errors import DsaError
from ..passes.order import ESSENTIAL, PASSES, Pass

PROVIDERS = ("deep_gemm", "flash_mla", "flashinfer", "aiter", "cuda", "triton", "reference")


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
    dump_dir: str | os.PathLike[str] | None = None

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "Options":
        if not isinstance(given, Mapping | None):
            raise DsaError(f"options must be a dict, got {given!r}")
        for name in given or {}:
            _known("option", name, [f.name for f in dataclasses.fields(Options)])
        return Options(**{name: value for name, value in (given or {}).items() if value is not None})

    def __post_init__(self) -> None:
        lists = list | tuple | set | frozenset
        kinds: dict[str, tuple[Any, str]] = dict.fromkeys(("disable", "require", "quantize_exclude"), (lists, "a list"))
        kinds |= dict.fromkeys(("cuda_graphs", "deterministic"), (bool, "True or False"))
        kinds |= {"kernels": (Mapping, "a dict"), "dump_dir": (str | os.PathLike | None, "a path")}
        for name, (kind, wanted) in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise DsaError(f"the option {name} must be {wanted}, got {getattr(self, name)!r}")
        if self.target is not None:
            _known("target", self.target, TABLE)
        if self.quantize is not None:
            _known("quantize format", self.quantize, ("fp8_block", "mxfp4"))
        for name in (*self.disable, *self.require):
            _known("pass", name, [step.__name__ for step in self.passes])
        for name in self.disable:
            if name in ESSENTIAL or name in self.require:
                why = "it is also required" if name in self.require else "kernels depend on it"
                raise DsaError(f"the pass {name} cannot be disabled: {why}")
        for op, provider in self.kernels.items():
            _known("op", op, list(dict.fromkeys(kernel.op for kernel in KERNELS)))
            _known("provider", provider, PROVIDERS)

    @property
    def passes(self) -> tuple[Pass, ...]:
        return PASSES
