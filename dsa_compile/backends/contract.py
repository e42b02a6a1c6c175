"""What a contract is, and the checks that several share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.arrangements import base_of, without
from ..formats.fp8 import GROUP, Activations
from ..formats.weights import Weight
from ..ops.attention import Selected
from ..ops.experts import Biases, Mlp
from ..ops.formula import SWIGLU, Formula
from ..ops.op import Op
from .table import NARROW_EXPERTS

HALVES = (torch.bfloat16, torch.float16)
Reason = str | None
Check = tuple[Any, str]


class Contract(NamedTuple):
    """`run` is the function, or "module:function" under `dsa_compile.backends`. Both it and the predicates take the
    op's arguments.

    `refuses` returns the reason when the kernel cannot serve. When `takes_fp8` says so, the compiler hands the kernel
    its first argument as FP8 `Activations`; `quantizes` gives "fp8" or "fp4" if it rounds activations by itself.
    `formats` are the ones that it wants weights arranged in, best first. A contract with `targets` holds only there.
    Only a kernel that `inlines` is offered experts, routing or attention with a `Formula` of the model's own.
    An `invariant` one gives a token the same bits at every size while `tuning.is_invariant()`; this may be a predicate.
    Under `batch_invariant` a kernel may also stand in for the provider that it has the `same_bits_as`, if it passes a
    self-check of that.

    The scheduler reads the rest:

    - `selects`: an op whose kernel it is handed as the keyword `select`.
    - `splits`: it can leave a reduction unfinished. A GEMM does so as `split_linear`, and attention with
      `combine=False`.
    - `sums`: it can finish one, taking a `Partial` or a `SplitKV` for a tensor.
    - `groups`: it can share a launch, as `row_group`.
    - `early`: it takes `early=True`.
    - `preloads`: from the arguments, the weights that it reads before its PDL wait when it is given `preload=True`.
    - `skips`: a GEMM takes the keyword `unread`, which says when some of its columns may be left as zeros.
    - `ignores_short`: an indexer's picks do not depend on the queries of a token that sees at most k keys.
    - `launches`: from the token count and the arguments, the names of the GPU kernels that a call starts, if that is
      not one kernel named after the op.
    """

    op: str
    provider: str
    run: str | Callable[..., Any]
    refuses: Callable[..., Reason] = lambda *_: None
    takes_fp8: Callable[..., bool] = lambda *_: False
    quantizes: Callable[..., str | None] = lambda *_: None
    selects: Op | None = None
    formats: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    inlines: bool = False
    invariant: bool | Callable[..., bool] = False
    same_bits_as: str | None = None
    splits: bool = False
    sums: bool = False
    groups: bool = False
    early: bool = False
    launches: Callable[..., Sequence[str]] | None = None
    collective: bool = False  # it checks itself at its first call, when all ranks are there
    preloads: Callable[..., Any] | None = None
    skips: bool = False
    ignores_short: bool = False
    wrapper: str | None = None  # named as `run` is. It is called in its place, with `run` before the arguments

    def is_invariant(self, *args: Any) -> bool:
        return self.invariant(*args) if callable(self.invariant) else self.invariant

    def arrangements(self, format: str) -> list[str]:
        return [wanted for wanted in self.formats if base_of(wanted) == format] or [format]

    def wants(self, format: str) -> str:
        """The arrangement that asks least of a weight."""
        return self.arrangements(format)[-1]


def first(*checks: Check) -> Reason:
    """The message of the first check that does not hold."""
    return next((message for holds, message in checks if not holds), None)


def static(*sizes: Any) -> Check:
    return all(isinstance(size, int) for size in sizes), "a width is dynamic"


def half(x: Tensor | Activations) -> Check:
    return x.dtype in HALVES, f"takes 16-bit activations, not {x.dtype}"


def bf16(x: Tensor | Activations) -> Check:
    return x.dtype == torch.bfloat16, f"takes bfloat16 activations, not {x.dtype}"


def is_fp8(weight: Weight) -> bool:
    return weight.base == "fp8_block"


def fp8_weight(x: Tensor, weight: Weight, *_: Any) -> bool:
    return is_fp8(weight)


def fp8_experts(x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, *_: Any) -> bool:
    return is_fp8(routed.gate)


def stored_as(formats: tuple[str, ...], weight: Weight, rows: int, columns: int) -> Reason:
    """For a vendor's kernel that takes these formats, in multiples of so many rows and columns."""
    wanted = [without("up_first", f) for f in formats if base_of(f) == weight.base]
    if not wanted:
        return f"takes {' or '.join(dict.fromkeys(map(base_of, formats)))} weights, not {weight.format}"
    hint = "`arrange_weights` converts a model from `load_model`, if its scales allow"
    return first(
        (weight.format in wanted, f"takes {' or '.join(wanted)} weights, not {weight.format}: {hint}"),
        static(*weight.data.shape),
    ) or first(
        (weight.rows % rows == weight.columns % columns == 0, f"needs rows in {rows}s and columns in {columns}s"),
        (not is_fp8(weight) or (weight.scale is not None and weight.scale.itemsize == 4), "needs float32 scales"),
        (weight.data.stride()[-2:] == (weight.data.shape[-1], 1), "the weight is not contiguous"),
    )


def stacked(routed: Mlp, up_first: bool) -> Reason:
    ahead, behind = (routed.up.data, routed.gate.data) if up_first else (routed.gate.data, routed.up.data)
    size = ahead.shape[1] * ahead.shape[2]
    together = ahead.untyped_storage() is behind.untyped_storage() and ahead.stride(0) == 2 * size
    order = "up first, as `arrange_weights` leaves them" if up_first else "gate first"
    return first(
        (
            together and behind.storage_offset() - ahead.storage_offset() == size,
            f"needs gate and up in one tensor, {order}",
        ),
        (routed.down.data.is_contiguous(), "the down weights are not contiguous"),
    )


def swiglu_alone(activation: Formula, biases: Biases | None) -> Reason:
    return first((biases is None, "has no biases"), (activation == SWIGLU, "has only plain SwiGLU"))


def one_format(routed: Mlp, shared: Mlp | None) -> Reason:
    """Beside wide experts, the shared one may be cut over ranks, between blocks."""
    weights, inner, own = (*routed, *(shared or ())), routed.gate.rows, (shared or routed).gate.rows
    fits = own == inner or (own % GROUP == 0 and max(own, NARROW_EXPERTS) < inner)
    return first(
        (len({(w.base, w.data.dtype) for w in weights}) == 1, "the experts' weights differ in format"),
        (fits, "the shared expert has another size"),
    )


def standard_rows(
    q: Tensor,
    selected: Selected,
    fp8_kind: str = "fp8_latent",
    ranks: Sequence[int] = (512,),
    tails: Sequence[int] = (64,),
) -> Reason:
    cache, rank = selected.cache, selected.value_width
    plain = cache.layout.kind == "plain" and cache.data.dtype == torch.bfloat16 and cache.data.is_contiguous()
    packed = (cache.layout.kind, cache.layout.tail) == (fp8_kind, 64 * (fp8_kind == "fp8_latent"))
    return first(bf16(q), static(*q.shape[1:], selected.slots.shape[1])) or first(
        (
            rank in ranks and q.shape[2] - rank in tails and not selected.tail,
            f"takes one cache of {' or '.join(map(str, ranks))} + 64 columns",
        ),
        (plain or packed, f"cannot read rows in {cache.layout.kind}, {cache.data.dtype}"),
        (selected.bias is None, "has no bias"),
    )
