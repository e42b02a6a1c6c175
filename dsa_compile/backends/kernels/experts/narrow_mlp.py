"""A narrow shared expert on many tokens. Its weights are few, so they are unpacked once for torch's 16-bit GEMMs."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ....formats.fp8 import cdiv
from ....ops.experts import Mlp
from ....ops.formula import Formula
from ....ops.rows import Row
from ..common import launch, pdl_wait, weight_args, weight_tile
from ..rows.rows import run_rows


@triton.jit
def _unpack_tile(
    weight: tl.tuple, out: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    ACROSS: tl.constexpr = (COLUMNS + 127) // 128
    rows, start = tl.program_id(0) // ACROSS * 32 + tl.arange(0, 32), tl.program_id(0) % ACROSS * 128
    columns = start + tl.arange(0, 128)[None, :]
    values = weight_tile(weight, tl.minimum(rows, ROWS - 1), start, COLUMNS, 128, FORMAT)
    tl.store(out + rows[:, None] * COLUMNS + columns, values, (rows < ROWS)[:, None] & (columns < COLUMNS))


@triton.jit
def _unpack(
    gate: tl.tuple,
    up: tl.tuple,
    down: tl.tuple,
    gate_and_up_out: tl.tensor,
    down_out: tl.tensor,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    if tl.program_id(1) == 0:
        _unpack_tile(gate, gate_and_up_out, INNER, WIDTH, FORMAT)
    elif tl.program_id(1) == 1:
        _unpack_tile(up, gate_and_up_out + INNER * WIDTH, INNER, WIDTH, FORMAT)
    else:
        _unpack_tile(down, down_out, WIDTH, INNER, FORMAT)


def add_narrow_mlp(total: Tensor, x: Tensor, mlp: Mlp, activation: Formula) -> Tensor:
    """Adds mlp(x) to `total`, in place. The three weights have one format."""
    inner, width = mlp.gate.rows, mlp.gate.columns
    gate_and_up, down = x.new_empty((2 * inner, width)), x.new_empty((width, inner))
    tiles = max(cdiv(weight.rows, 32) * cdiv(weight.columns, 128) for weight in mlp)
    launch(
        _unpack, (tiles, 3), *map(weight_args, mlp), gate_and_up, down, INNER=inner, WIDTH=width, FORMAT=mlp.gate.base
    )
    opening, passing = F.linear(x, gate_and_up).chunk(2, 1)
    (hidden,) = run_rows(Row(opening, x.dtype, (passing,), activation, emits=("value",)))
    assert isinstance(hidden, Tensor)
    return total.addmm_(hidden, down.T)
