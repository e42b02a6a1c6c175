"""A formula on small matrices. Each one stays in a warp's registers throughout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.formula import Formula
from ...codegen import triton_function
from ...tuning import power_of_two
from ..common import launch, pdl_wait


@triton.jit
def _matrices(
    sources: tl.tuple,
    out: tl.tensor,
    FORMULA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A source is a pointer and its three strides."""
    pdl_wait(PDL)
    matrix, rows, columns = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, BLOCK_R)[:, None],
        tl.arange(0, BLOCK_C)[None, :],
    )
    inside = (rows < ROWS) & (columns < COLUMNS)
    inputs = ()  # type: tuple
    for i in tl.static_range(len(sources)):
        places = matrix * sources[i][1] + rows.to(tl.int64) * sources[i][2] + columns.to(tl.int64) * sources[i][3]
        inputs += (tl.load(sources[i][0] + places, inside, 0.0).to(tl.float32),)
    tl.store(out + (matrix * ROWS + rows) * COLUMNS + columns, FORMULA(inputs, inside)[0], inside)


def matrix_formula(inputs: tuple[Tensor, ...], formula: Formula) -> Tensor:
    count, rows, columns = inputs[0].shape
    out = inputs[0].new_empty((count, rows, columns), dtype=torch.float32)
    sizes = {"ROWS": rows, "COLUMNS": columns, "BLOCK_R": power_of_two(rows), "BLOCK_C": power_of_two(columns)}
    sources = tuple((x, *x.stride()) for x in inputs)
    launch(_matrices, (count,), sources, out, FORMULA=triton_function(formula), num_warps=1, **sizes)
    return out
