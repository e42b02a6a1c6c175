"""How far one run's tensors are from another's."""

import torch
from torch import Tensor
from torch.fx import Node

from ...formats.caches import CacheLayout, Pages, parse_layout
from ...graph.nodes import arguments
from ...ops.storage import write_rows
from ...passes.context import PassContext
from ..torch_internals import dense_parts

# The largest relative L2 error of a row.
FLOAT32 = 1e-3
HALF = 3e-2
FP8 = 0.15
FP4 = 0.4


def _dense_error(got: Tensor, want: Tensor) -> float:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return torch.inf
    if not (got.is_floating_point() or got.is_complex()):
        return 0.0 if got.equal(want) else torch.inf
    if got.is_complex():
        got, want = (torch.view_as_real(torch.atleast_1d(t.resolve_conj())).flatten(-2) for t in (got, want))
    got, want = (torch.atleast_2d(t).flatten(0, -2).double() for t in (got, want))
    finite = want.isfinite() & (want.abs() < 1e29)  # the rest are masks
    if not torch.allclose(got[~finite], want[~finite], rtol=HALF, equal_nan=True):
        return torch.inf
    errors, sizes = ((got - want).where(finite, 0).norm(dim=1), want.where(finite, 0).norm(dim=1))
    floor = 0.1 * float(sizes.square().mean().sqrt()) + 1e-30  # a row that cancels to nothing is judged by the others
    return float((errors / sizes.clamp_min(floor)).nan_to_num(torch.inf).max()) if errors.numel() else 0.0


def error(got: Tensor, want: Tensor) -> float:
    """The relative L2 error of the worst row. Integers are equal, or infinitely far apart."""
    mine, theirs = dense_parts(got), dense_parts(want)
    return max(map(_dense_error, mine, theirs), default=0.0) if len(mine) == len(theirs) else torch.inf


def differs(got: Tensor, want: Tensor, tolerance: float) -> bool:
    return error(got, want) > max(tolerance, FP8 * (got.itemsize == 1))


def _layout(writer: Node, cache: Node) -> CacheLayout | None:
    if writer.target is write_rows:
        return parse_layout(arguments(writer)["layout"])
    return next(
        (row.cache.layout for row in writer.args if getattr(row, "cache", None) and row.cache.data is cache), None
    )


def input_differs(context: PassContext, node: Node, got: Tensor, want: Tensor, tolerance: float) -> bool:
    """For an input that the graph writes to. A quantized cache is compared by its values."""
    layout = next(filter(None, (_layout(writer, node) for writer in context.rewriter.aliases.writers(node))), None)
    if layout and layout.coded:
        slots = torch.arange(len(got) * layout.page_size, device=got.device)
        got, want = (Pages(t, layout).read(slots, torch.float32) for t in (got, want))
        tolerance = max(tolerance, FP4 if layout.kind == "fp4_keys" else FP8)
    return differs(got, want, tolerance)
