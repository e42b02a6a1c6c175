"""The contracts of our row-wise kernels, a hyper-connection's among them."""

import torch

from ....ops.rows import Row
from ....ops.streams import Gating
from ...contract import (
    HALVES,
    Reason,
    first,
    static,
)
from ..contracts import own_kernel


def _triton_rows(*rows: Row) -> Reason:
    for row in rows:
        dtypes = [row.dtype, *(x.dtype for part in (row, row.tail) if part for x in (part.x, *part.others))]
        if reason := first(static(row.width), (torch.float64 not in dtypes, "cannot compute in float64")):
            return reason
        if row.width > 16384 and not (len(rows) == 1 and row.is_pointwise):
            return f"rows of {row.width} do not fit in registers"
        if row.cache and row.cache.layout.groups and row.cache.layout.coded > row.x.shape[-1]:
            return "the FP8 part of a row must come from one tensor"
    return None


def _stream_gates(row: Row, gating: Gating) -> Reason:
    return first(static(*row.x.shape[1:], *gating.bias.shape)) or first(
        (row.dtype in HALVES, f"takes 16-bit streams, not {row.dtype}"),
        (row.x.shape[1] <= 8 and gating.weight.shape[:2].numel() <= 64, "takes at most 8 streams and 64 gates"),
        (gating.weight.dtype == torch.float32, f"takes float32 weights, not {gating.weight.dtype}"),
    )


KERNELS = (
    *(
        own_kernel(
            op,
            "kernels.rows.rows:run_rows",
            _triton_rows,
            "rows",
            sums=True,
            invariant=True,
            groups=op in ("fused_norm", "cache_write"),
        )
        for op in ("quantize_activations", "fused_norm", "cache_write", "row_group")
    ),
    own_kernel(
        "stream_gates", "kernels.rows.streams:stream_gates", _stream_gates, lambda *_: ["mix", "gates"], invariant=True
    ),
    own_kernel("matrix_formula", "kernels.rows.matrices:matrix_formula", launches="matrices", invariant=True),
)
