"""The contracts of our row-wise kernels, a hyper-connection's among them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....formats.fp8 import GROUP
from ....ops.formula import IDENTITY
from ....ops.rows import Row
from ....ops.streams import GateReaders, Gating, Mixing, Reading
from ...codegen import MATRIX_REDUCTIONS
from ...contract import (
    HALVES,
    Reason,
    first,
    static,
)
from ..contracts import in_cuda, own_kernel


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


def _stream_gates(row: Row, gating: Gating, readers: GateReaders) -> Reason:
    return first(static(*row.x.shape[1:], *gating.bias.shape)) or first(
        (not any(readers), "runs no code that reads the gates"),
        (row.dtype in HALVES, f"takes 16-bit streams, not {row.dtype}"),
        (row.x.shape[1] <= 8 and gating.weight.shape[:2].numel() <= 64, "takes at most 8 streams and 64 gates"),
    )


def _cuda_inputs(inputs: Sequence[Tensor]) -> Reason:
    readable = all(x.ndim and x.dtype == (torch.float32 if x.shape[-1] == 1 else torch.bfloat16) for x in inputs)
    return first((readable, "takes rows in bfloat16, and single numbers in float32"))


def _cuda_mixing(mixing: Mixing, columns: int) -> Reason:
    return in_cuda(mixing.formula, MATRIX_REDUCTIONS) or first(
        (max(mixing.rows, columns) <= 4, "takes matrices of up to 4 x 4"),
        (all(x.dtype == torch.float32 for x in mixing.others), "takes matrices in float32"),
    )


def _cuda_reading(reading: Reading, width: int) -> Reason:
    return (
        in_cuda(reading.formula, ["sum"])
        or _cuda_inputs(reading.others)
        or first(
            (width <= 8192, "reads rows of up to 8192"),
            ("fp8" not in reading.emits or width % GROUP == 0, f"quantizes rows in groups of {GROUP}"),
        )
    )


def _cuda_stream_gates(row: Row, gating: Gating, readers: GateReaders) -> Reason:
    (_, streams, width), (kinds, each, _) = row.x.shape, gating.weight.shape
    return (
        _stream_gates(row, gating, GateReaders())
        or first(
            (row.dtype == torch.bfloat16, f"takes bfloat16 streams, not {row.dtype}"),
            (gating.weight.dtype == torch.float32, f"takes float32 weights, not {gating.weight.dtype}"),
            (streams <= 4 and kinds * each <= 24, "takes at most 4 streams and 24 gates"),
            (width % 64 == 0 and width <= 8192, "takes streams of up to 8192 columns, in 64s"),
        )
        or _cuda_inputs((row.x, *row.others))
        or in_cuda(row.formula or IDENTITY)
        or (_cuda_mixing(readers.mixing, each) if readers.mixing else None)
        or (_cuda_reading(readers.reading, width) if readers.reading else None)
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
    own_kernel(
        "stream_gates",
        "kernels.rows.cuda_streams:stream_gates",
        _cuda_stream_gates,
        lambda *_: ["mix", "gates"],
        invariant=True,
        preloads=lambda row, gating, readers: gating.weight,
    ),
    own_kernel("matrix_formula", "kernels.rows.matrices:matrix_formula", launches="matrices", invariant=True),
)
