"""Compare a kernel with its op's reference, on the quantized inputs that its contract gives it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ...formats.fp8 import Activations, values_of
from ..launches import Launch, summed
from ..registry import KERNELS, Contract

# The largest error of any row, relative to its length. Where values are rounded to FP8, a last-bit difference
# before the rounding moves some of them by a whole step.
TOLERANCE, FP8_TOLERANCE, FP4_TOLERANCE = 0.015, 0.05, 0.2
# A kernel that rounds activations by itself is held to the reference on the unrounded ones.
ROUNDING = {"fp8": 0.15, "fp4": 0.4, None: 0.0}
SCALE_TOLERANCE = 0.02


def row_error(got: Tensor, want: Tensor) -> float:
    got, want = (torch.atleast_2d(t).double().flatten(0, -2) for t in (got, want))
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1).clamp_min(1e-20)
    return float(errors.nan_to_num(torch.inf).max()) if errors.numel() else 0.0


def _scale_error(got: Tensor, want: Tensor) -> float:
    """How far the least-squares fit of `got` as a multiple of `want` is from 1, less three standard errors.

    Rounding noise averages out of the fit, so it shows a wrong scale that the bound on a row must let pass.
    """
    got, want = (torch.atleast_2d(t).double().flatten(0, -2) for t in (got, want))
    got, want = (t[want.any(-1)] for t in (got, want))
    if not len(want):
        return 0.0
    sizes = want.square().sum(-1)
    fits = (got * want).sum(-1) / sizes
    within_rows = (((got - fits[:, None] * want) * want).square().sum(-1) / sizes.square()).mean()
    variance = torch.maximum(within_rows, fits.var(correction=0)) / len(fits)
    return float((fits.mean() - 1).abs() - 3 * variance.sqrt())


def _close(what: str, got: Tensor, want: Tensor, tolerance: float) -> str | None:
    if got.shape != want.shape or got.dtype != want.dtype:
        return f"{what} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
    defined = want.isfinite()  # a model's own formula may be undefined on random inputs, as a logarithm is
    got, want = got.where(defined, 0), want.where(defined, 0)
    if (error := row_error(got, want)) > tolerance:
        return f"a row of {what} is off by {error:.2g}"
    return f"{what} has another scale" if _scale_error(got, want) > SCALE_TOLERANCE else None


def _on_device_of(args: Any) -> contextlib.AbstractContextManager[Any]:
    """Kernels are built for, and launched on, the current device."""
    devices: list[torch.device] = []
    map_aggregate(args, lambda leaf: devices.append(leaf.device) if getattr(leaf, "is_cuda", False) else None)
    return torch.cuda.device(devices[0]) if devices else contextlib.nullcontext()


def raised(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"


def contracted(kernel: Contract, args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments as the compiler hands them to this kernel."""
    quantize = isinstance(args[0], Tensor) and kernel.takes_fp8(*args)
    return (Activations.encode(args[0]), *args[1:]) if quantize else tuple(args)


def fault(launch: Launch, args: Sequence[Any]) -> str | None:
    """How a launch's results or cache writes differ from the reference's, or None if they agree."""
    assert launch.kernel is not None
    with _on_device_of(args):
        return _fault(launch, launch.kernel, contracted(launch.kernel, args))


def _fault(launch: Launch, kernel: Contract, args: Sequence[Any]) -> str | None:
    copies = {id(t): t.clone() for t in launch.writes(*args)}
    twin: Any = map_aggregate(args, lambda leaf: copies.get(id(leaf), leaf))
    op, own = launch.op, launch.own(args)
    got = launch.bind()(*args)
    if launch.stands_in_for:
        ours = next(k for k in KERNELS if (k.op, k.provider) == (kernel.op, launch.stands_in_for))
        if not got.equal(Launch(op, ours, invariant=True).bind()(*args)):
            return f"its bits are not those of the {ours.provider} kernel"
    if op.compare:
        return op.compare(got, summed(own), kernel.quantizes(*own))
    want = launch.reference(*twin)
    faults = []
    for mine, theirs in zip(*([r] if isinstance(r, Tensor | Activations) else r for r in (got, want)), strict=True):
        coarse = isinstance(theirs, Activations) or (op.coarse and op.coarse(*own))
        tolerance = max(FP8_TOLERANCE if coarse else TOLERANCE, ROUNDING[kernel.quantizes(*own)])
        faults.append(_close("the result", values_of(mine), values_of(theirs), tolerance))
    for mine, theirs in zip(args, twin):
        if copies and getattr(mine, "cache", None):
            slots = mine.slots[mine.slots >= 0]
            rows = (row.cache.read(slots, torch.float32) for row in (mine, theirs))
            step = FP4_TOLERANCE if mine.cache.layout.kind == "fp4_keys" else FP8_TOLERANCE
            faults.append(_close("the cache", *rows, step if mine.cache.layout.coded else TOLERANCE))  # type: ignore
            for row in (mine, theirs):
                row.cache.write(slots, torch.zeros(len(slots), row.cache.layout.width, device=slots.device))
            same_bytes = mine.cache.data.view(torch.uint8).equal(theirs.cache.data.view(torch.uint8))
            faults.append(None if same_bytes else "bytes outside the given slots changed")
    if not any(getattr(arg, "cache", None) for arg in args):
        written = zip(launch.writes(*args), launch.writes(*twin))
        faults += [_close("a state", mine, theirs, TOLERANCE) for mine, theirs in written if mine.itemsize > 1]
    return next(filter(None, faults), None)
