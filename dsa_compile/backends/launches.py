"""The nodes of a launch plan. An op says what is computed; a `Launch` adds the kernel and its schedule."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.fp8 import GROUP, Activations, cdiv, rows_of, values_of
from ..formats.weights import PLAIN, Weight
from ..ops.op import Op, op
from ..ops.rows import Row, row_jobs
from ..ops.samples import Maker
from .fixed_order.mode import FixedOrder
from .registry import Contract
from .symbols import labelled
from .table import DECODE_TOKENS
from .tuning import invariantly
from .tuning.linear_rules import column_splits, filled_splits


class Partial(NamedTuple):
    """A split-K GEMM's result. It stands for the sum of float32 `parts` [splits, tokens, width], rounded to `dtype`.

    If the GEMM `shrinks`, it fills fewer of the splits as the tokens grow.
    """

    parts: Tensor
    dtype: torch.dtype
    shrinks: bool = False

    @property
    def filled(self) -> Tensor:
        return self.parts[: filled_splits(*self.parts.shape[:2])] if self.shrinks else self.parts

    @property
    def shape(self) -> torch.Size:
        return self.parts.shape[1:]

    @property
    def new_empty(self) -> Callable[..., Tensor]:
        return self.parts.new_empty


class SplitKV(NamedTuple):
    """Each KV split's result, [tokens, heads, splits, width], and its log-sum-exp in base 2."""

    parts: Tensor
    lse: Tensor


class Unread(NamedTuple):
    """Nothing reads columns `start` to `stop` of a GEMM's result in a step whose `positions` are all below `least`."""

    positions: Tensor
    least: int
    start: int
    stop: int


def summed(arg: Any) -> Any:
    """Arguments with each `Partial` in them added up, as an op's reference takes them."""
    if isinstance(arg, Partial):
        return arg.filled.sum(0).to(arg.dtype)
    plain = not isinstance(arg, tuple | list) or isinstance(arg, torch.Size)
    return arg if plain else getattr(arg, "_make", type(arg))(map(summed, arg))


def _imported(name: str) -> Callable[..., Any]:
    module, function = name.split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)


def load(kernel: Contract) -> Callable[..., Any]:
    run = kernel.run if callable(kernel.run) else _imported(kernel.run)
    return functools.partial(_imported(kernel.wrapper), run) if kernel.wrapper else run


@dataclass(frozen=True, repr=False)
class Launch(Op):
    """`kernel` is None for the reference, and `rejected` has the providers passed over, each with the reason.

    `select` takes the scores of a kernel that `selects`. With a `source`, the first argument is the tuple of that
    launch's arguments, and this kernel combines its splits. The last `after` arguments are unread, and only order the
    launch. An `early` one waits for the launch ahead (PDL) only before its stores, and with `preload` it
    loads its weights before it waits. One that `skips` is given its last argument, an `Unread`, by keyword.
    An `invariant` one gives a token the same bits in any step.
    """

    op: Op
    kernel: Contract | None = None
    rejected: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    select: "Launch | None" = None
    source: "Launch | None" = None
    after: int = 0
    early: bool = False
    preload: bool = False
    skips: bool = False
    invariant: bool = False
    stands_in_for: str | None = None  # the provider whose bits its kernel must give
    inline = False

    def __post_init__(self) -> None:
        vars(self).update(name=self.op.name, __name__=self.op.name)

    def __str__(self) -> str:
        """Such as "cuda after cuda:sparse_mla"."""
        others = (
            f" {word} {x}:{x.name}" for word, x in (("after", self.source), ("then", self.select)) if x is not None
        )
        flags = (f" {flag}" for flag in ("early", "preload", "skips", "invariant") if getattr(self, flag))
        return self.provider + "".join((*flags, *others))

    @property
    def provider(self) -> str:
        return self.kernel.provider if self.kernel else "reference"

    def own(self, args: Sequence[Any], how: str = "shapes") -> tuple[Any, ...]:
        """The op's arguments. The source's result comes from its method `how`."""
        first, *rest = args[: len(args) - self.after]
        return getattr(self.source, how)(*first) if self.source else first, *rest

    def shapes(self, *args: Any) -> Any:
        return self.op.shapes(*self.own(args))

    def reference(self, *args: Any) -> Any:
        return self.op.reference(*summed(self.own(args, "reference")))

    formula = reference

    def writes(self, *args: Any) -> Any:
        return self.op.writes(*args[: len(args) - self.after])

    def bind(self) -> Callable[..., Any]:
        """The function that runs it. This imports the kernel."""
        run = self.reference if self.kernel is None else self._bind_kernel(self.kernel)
        if not self.invariant:
            return run

        def run_invariantly(*args: Any) -> Any:
            with invariantly() if self.kernel else FixedOrder():
                return run(*args)

        return run_invariantly

    def _bind_kernel(self, kernel: Contract) -> Callable[..., Any]:
        keywords: dict[str, Any] = {flag: True for flag in ("early", "preload") if getattr(self, flag)}
        if kernel.selects:
            keywords["select"] = self.select.bind() if self.select else kernel.selects.reference
        run, kept = functools.partial(labelled(self.name, load(kernel)), **keywords), slice(-self.after or None)
        if self.source and self.source.kernel:
            split = labelled(self.source.name, load(self.source.kernel))
            return lambda first, *rest: run(split(*first, combine=False), *rest[kept])
        if self.skips:
            return lambda *args: run(*args[kept], unread=args[-1])
        return (lambda *args: run(*args[kept])) if self.after else run


# Two forms of launch have kernels, and so names, of their own.


@op(
    shapes=lambda *rows: [result for row in rows for result in row.empty_results()],
    writes=lambda *rows: [row.cache.data for row in rows if row.cache],
)
def row_group(*rows: Row) -> list[Tensor | Activations]:
    """Several independent row computations, side by side in one launch."""
    return [result for row in rows for result in row.run()]


@row_group.sample("row group")
def _rows_of_partial_sums(make: Maker) -> tuple[Any, ...]:
    def split(widths: list[int]) -> list[Any]:
        parts = make.normal(3, make.tokens, sum(widths), dtype=torch.float32)
        return [Partial(x, make.dtype) for x in parts.split(widths, -1)]

    return tuple(row_jobs(make, split))


SIDE_ROWS = 128  # the most that a `Side`'s weight has


class Side(NamedTuple):
    """A small unquantized GEMM that rides in another's launch."""

    x: Tensor
    weight: Tensor


def _split_shapes(x: Tensor | Activations, weight: Weight, side: Side | None, splits: int, *_: Any) -> Tensor:
    width = weight.rows + (side.weight.shape[0] if side else 0)
    return rows_of(x).new_empty((splits, rows_of(x).shape[0], width), dtype=torch.float32)


@op(shapes=_split_shapes)
def split_linear(
    x: Tensor | Activations, weight: Weight, side: Side | None, splits: int, runs: int = 1, shrinks: bool = False
) -> Tensor:
    """Float32 partial sums [splits, tokens, rows] over runs of columns, with `side`'s rows after the weight's.

    `runs` is passed only under `batch_invariant`, with one split. That is then the sum, in order, of what so many
    splits would hold. If it `shrinks`, only the splits that `Partial` reads are filled, and the others hold anything.
    """
    out = _split_shapes(x, weight, side, splits).fill_(torch.nan)
    filled = Partial(out, out.dtype, shrinks).filled
    step = cdiv(cdiv(weight.columns, GROUP), len(filled)) * GROUP
    pairs = [(values_of(x).float(), weight.decode(torch.float32))]
    pairs += [(side.x.float(), side.weight.float())] if side else []
    for i, part in enumerate(filled):
        share = slice(i * step, (i + 1) * step)
        part.copy_(torch.cat([a[:, share] @ b[:, share].T for a, b in pairs], -1))
    return out


@split_linear.sample("first GEMM")
def _first_gemm(make: Maker) -> tuple[Any, ...]:
    s, x = make.sizes, make.normal(make.tokens, make.sizes.hidden_size)
    count = s.index_head_dim + s.q_lora_rank + s.kv_lora_rank + s.qk_rope_head_dim
    side = Side(x, make.weight(s.index_n_heads, s.hidden_size, format=PLAIN).data)
    return x, make.weight(count, s.hidden_size), side, column_splits(count, s.hidden_size, s.index_n_heads)


@split_linear.sample("router GEMM")
def _router_gemm(make: Maker) -> tuple[Any, ...]:
    shape = make.sizes.n_routed_experts, make.sizes.hidden_size
    splits = column_splits(*shape) if make.tokens <= DECODE_TOKENS else 1
    return make.normal(make.tokens, shape[1]), make.weight(*shape, format=PLAIN), None, splits
