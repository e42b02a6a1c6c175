"""The contracts of the kernels for a hyper-connection's gates and its mixing matrix."""

import torch

from ...ops.rows import Row
from ...ops.streams import Gating
from .kernel import HALVES, Reason, first, static
from .own import _own


def _refuses(row: Row, gating: Gating) -> Reason:
    return first(static(*row.x.shape[1:], *gating.bias.shape)) or first(
        (row.dtype in HALVES, f"takes 16-bit streams, not {row.dtype}"),
        (row.x.shape[1] <= 8 and gating.bias.numel() <= 64, "takes at most 8 streams and 64 gates"),
        (gating.weight.dtype == torch.float32, f"takes float32 weights, not {gating.weight.dtype}"),
    )


KERNELS = (
    _own("stream_gates", "triton.streams:stream_gates", _refuses, lambda *_: ["mix", "gates"]),
    _own("matrix_formula", "triton.matrices:matrix_formula", launches="matrices"),
)
