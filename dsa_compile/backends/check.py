"""Compare a kernel with its op's reference, on the quantized inputs that its contract gives it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ..formats.caches import locate
from ..formats.fp8 import Activations, values_of
from ..ops.experts import moe, route
from ..ops.indexer import Context, index_scores, indexer, topk
from ..ops.op import Op, chunks
from ..ops.partial import whole
from .choose import load
from .contracts import Kernel

# The largest error of any row, relative to its length. Where values are rounded to FP8, a last-bit difference
# before the rounding moves some of them by a whole step.
TOLERANCE, FP8_TOLERANCE = 0.015, 0.05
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
    if (error := row_error(got, want)) > tolerance:
        return f"a row of {what} is off by {error:.2g}"
    return f"{what} has another scale" if _scale_error(got, want) > SCALE_TOLERANCE else None


def selection_fault(
    picks: Tensor, slots: Tensor, scores: Tensor, where: Context, page_size: int, slack: float
) -> str | None:
    """What is wrong with a top-k of `scores`. A pick may lie `slack` times the row's largest score below the cut."""
    visible = torch.arange(scores.shape[1], device=scores.device) <= where.positions[:, None]
    if (picks > where.positions[:, None]).any() or (picks < -1).any():
        return "a pick is out of range"
    counts = torch.zeros_like(scores, dtype=torch.int32).scatter_add(1, picks.clamp_min(0).long(), (picks >= 0).int())
    if (counts > 1).any() or not counts.sum(1).equal(visible.sum(1).clamp_max(picks.shape[1])):
        return "picks are missing or repeated"
    if not slots.equal(locate(where.block_table, where.requests, picks, page_size)):
        return "the slots are not those of the picks"
    worst = scores.masked_fill(counts == 0, torch.inf).amin(1)
    best_left = scores.masked_fill((counts > 0) | ~visible, -torch.inf).amax(1)
    margin = slack * scores.masked_fill(~visible, 0).abs().amax(1) if slack else 0
    return "a better score was left out" if (best_left > worst + margin).any() else None


def _indexer_fault(kernel: Kernel, got: Sequence[Tensor], args: Sequence[Any]) -> str | None:
    queries, cache, where, _ = args
    queries, page_size = queries.as_fp8() if kernel.quantizes(*args) else queries, cache.layout.page_size
    q = queries.rotated()
    for request in where.requests.unique():
        keys = cache.read(locate(where.block_table, request[None], None, page_size), torch.float32)
        members = (where.requests == request).nonzero()[:, 0]
        for rows in (members[part] for part in chunks(len(members), 8 * keys.shape[1])):
            scores = index_scores.reference(q[None, rows], queries.weights[None, rows], keys, queries.scale)[0]
            if found := selection_fault(got[0][rows], got[1][rows], scores, where.rows(rows), page_size, 0.01):
                return found
    return None


def _route_fault(got: Sequence[Tensor], args: Sequence[Any]) -> str | None:
    """Two experts' scores may be a last bit apart, so the reference leans that much towards the kernel's picks."""
    (weights, experts), (logits, bias, routing) = got, args
    logits = whole(logits)
    if weights.shape != experts.shape or experts.shape != (logits.shape[-2], routing.k):
        return f"the picks are {list(experts.shape)}, not {[logits.shape[-2], routing.k]}"
    if ((experts < 0) | (experts >= logits.shape[-1])).any():
        return "a pick is out of range"
    blank = logits.new_zeros(logits.shape[-2:])
    picked = blank.scatter(1, experts, 1).unflatten(1, (routing.groups, -1))
    lean = (picked + picked.amax(-1, keepdim=True)).flatten(1) * 1e-5  # towards their groups too
    want = route.reference(logits, lean if bias is None else bias + lean, routing)
    mine, theirs = blank.scatter(1, experts, weights), blank.scatter(1, want[1], want[0])
    wrong = ~torch.isclose(mine, theirs, rtol=1e-4, atol=0).all(1)
    return f"{int(wrong.sum())} tokens are routed otherwise" if wrong.any() else None


def _on_device_of(args: Any) -> contextlib.AbstractContextManager[Any]:
    """Kernels are built for, and launched on, the current device."""
    devices: list[torch.device] = []
    map_aggregate(args, lambda leaf: devices.append(leaf.device) if getattr(leaf, "is_cuda", False) else None)
    return torch.cuda.device(devices[0]) if devices else contextlib.nullcontext()


def raised(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"


def contracted(kernel: Kernel, args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments as the compiler hands them to this kernel."""
    quantize = isinstance(args[0], Tensor) and kernel.takes_fp8(*args)
    return (Activations.encode(args[0]), *args[1:]) if quantize else tuple(args)


def fault(op: Op, kernel: Kernel, args: Sequence[Any], select: Callable[..., Any] = topk.reference) -> str | None:
    """How a kernel's results or cache writes differ from the reference's, or None if they agree."""
    with _on_device_of(args):
        return _fault(op, kernel, contracted(kernel, args), select)


def _fault(op: Op, kernel: Kernel, args: Sequence[Any], select: Callable[..., Any]) -> str | None:
    copies = {id(t): t.clone() for t in op.writes(*args)}
    twin: Any = map_aggregate(args, lambda leaf: copies.get(id(leaf), leaf))
    got = load(kernel)(*args, **({"select": select} if kernel.selects else {}))
    if op is topk:
        return selection_fault(got[0], got[1], *args[:3], slack=0)  # type: ignore[misc]
    if op is indexer:
        return _indexer_fault(kernel, got, args)
    if op is route:
        return _route_fault(got, args)
    want = op.reference(*twin)
    faults = []
    for mine, theirs in zip(*([r] if isinstance(r, Tensor | Activations) else r for r in (got, want)), strict=True):
        coarse = isinstance(theirs, Activations) or (op is moe and isinstance(args[0], Activations))
        tolerance = max(FP8_TOLERANCE if coarse else TOLERANCE, ROUNDING[kernel.quantizes(*args)])
        faults.append(_close("the result", values_of(mine), values_of(theirs), tolerance))
    for mine, theirs in zip(args, twin):
        if copies and getattr(mine, "cache", None):
            slots = mine.slots[mine.slots >= 0]
            rows = (row.cache.read(slots, torch.float32) for row in (mine, theirs))
            faults.append(_close("the cache", *rows, FP8_TOLERANCE if mine.cache.layout.coded else TOLERANCE))  # type: ignore
            for row in (mine, theirs):
                row.cache.write(slots, torch.zeros(len(slots), row.width, device=slots.device))
            same_bytes = mine.cache.data.view(torch.uint8).equal(theirs.cache.data.view(torch.uint8))
            faults.append(None if same_bytes else "bytes outside the given slots changed")
    return next(filter(None, faults), None)
