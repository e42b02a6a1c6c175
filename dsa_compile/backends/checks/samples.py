"""Every op's sample calls at a model's sizes, for checking and tuning a target's kernels."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ... import ops
from ...formats.caches import CacheLayout
from ...ops.op import SAMPLES, Op
from ...ops.samples import Maker
from ..launches import Launch
from ..registry import KERNELS
from ..targets import fp8_layouts

Case = tuple[Op, tuple[Any, ...]]

for _module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_module.name}")


@dataclass
class Samples(Maker):
    target: str = "sm90"

    def layouts(self) -> tuple[CacheLayout, CacheLayout]:
        return fp8_layouts(self.target, self.page_size).at(self.sizes, self.page_size)

    def case(self, name: str) -> Case:
        op, make = SAMPLES[name]
        return op, make(self)

    def cases(self) -> dict[str, Callable[[], Case]]:
        """Each is made on demand."""
        return {name: functools.partial(self.case, name) for name in sorted(SAMPLES)}

    def launch(self, name: str, provider: str) -> tuple[Launch, tuple[Any, ...]]:
        """A case on one provider's kernel. In "attention > values", the second kernel combines the first's splits."""
        source, _, name = name.rpartition(" > ")
        op, args = self.case(name)
        serving = (k for k in KERNELS if self.target in (k.targets or (self.target,)))
        launch = Launch(op, next(k for k in serving if (k.op, k.provider) == (op.name, provider)))
        if not source:
            return launch, args
        first, inner = self.launch(source, provider)
        return replace(launch, source=first), (inner, *args[1:])
