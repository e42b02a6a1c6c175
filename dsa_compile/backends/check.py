"""Compare a kernel with its op's reference, on the quantized inputs that its contract gives it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ..formats.caches import locate
from ..formats.fp8 import Activations, values_of
from ..ops.experts import moe, route
from ..ops.indexer import Context, index_scores, indexer, topk
from ..ops.op import Op
from .choose import load
from .contracts import Kernel

# The largest error of any row, relative to its length. Where values are rounded to FP8, a last-bit difference
# before the rounding moves some of them by a whole step.
TOLERANCE, FP8_TOLERANCE = 0.015, 0.05
# A kernel that rounds activations by itself is held to the reference on the unrounded ones.
ROUNDING = {"fp8": 0.15, "fp4": 0.4, None: 0.0}


def row_error(got: Tensor, want: Tensor) -> float:
    got, want = (torch.atleast_2d(t).double().flatten(0, -2) for t in (got, want))
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1).clamp_min(1e-20)
    return float(errors.nan_to_num(torch.inf).max()) if errors.numel() else 0.0


def _close(what: str, got: Tensor, want: Tensor, tolerance: float) -> str | None:
    if got.shape != want.shape or got.dtype != want.dtype:
        return f"{what} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
    error = row_error(got, want)
    return None if error <= tolerance else f"a row of {what} is off by {error:.2g}"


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
    rows = torch.linspace(0, len(queries.q) - 1, min(16, len(queries.q)), device=queries.q.device).long()
    queries, where = queries.rows(rows), where.rows(rows)
    queries = queries.as_fp8() if kernel.quantizes(*args) else queries
    keys = cache.read(locate(where.block_table, where.requests, None, cache.layout.page_size), torch.float32)
    scores = index_scores.reference(queries.rotated()[:, None], queries.weights[:, None], keys, queries.scale)[:, 0]
    return selection_fault(got[0][rows], got[1][rows], scores, where, cache.layout.page_size, 0.01)


def raised(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"


def contracted(kernel: Kernel, args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments as the compiler hands them to this kernel."""
    quantize = isinstance(args[0], Tensor) and kernel.takes_fp8(*args)
    return (Activations.encode(args[0]), *args[1:]) if quantize else tuple(args)


def fault(op: Op, kernel: Kernel, args: Sequence[Any], select: Callable[..., Any] = topk.reference) -> str | None:
    """How a kernel's results or cache writes differ from the reference's, or None if they agree."""
    args = contracted(kernel, args)
    copies = {id(t): t.clone() for t in op.writes(*args)}
    twin: Any = map_aggregate(args, lambda leaf: copies.get(id(leaf), leaf))
    got = load(kernel)(*args, **({"select": select} if kernel.selects else {}))
    if op is topk:
        return selection_fault(got[0], got[1], *args[:3], slack=0)  # type: ignore[misc]
    if op is indexer:
        return _indexer_fault(kernel, got, args)
    want = op.reference(*twin)
    if op is route:
        mine, theirs = (r[0].new_zeros(args[0].shape[-2:]).scatter(1, r[1], r[0]) for r in (got, want))
        differing = int((~torch.isclose(mine, theirs, rtol=1e-4, atol=0).all(1)).sum())
        # Among thousands of tokens, two experts' scores may be a last bit apart.
        return f"{differing} tokens are routed otherwise" if differing > len(mine) // 1000 else None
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
