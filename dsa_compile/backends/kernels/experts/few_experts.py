"""The experts on 16-bit activations: few_experts.cu for a few tokens, and the grouped kernels for more.

The shared expert may have another format or size than the routed ones. The grouped kernels then leave it to our GEMMs.
"""

from typing import Any

from torch import Tensor

from ....formats.fp8 import cdiv
from ....formats.weights import PLAIN, Weight
from ....ops.experts import Mlp
from ....ops.formula import Formula
from ....ops.rows import Row
from ... import tuning
from ...codegen import cuda_body
from ...contract import is_fp8, one_format
from ...launches import Partial, Side
from ...tuning import linear_rules
from ..cuda.launch import aligned, build, launch
from ..linear.linear import quantized_linear, split_linear
from ..rows.rows import run_rows
from . import triton_experts
from .contracts import few_experts_settings, kind_of
from .fp4_experts import fp4_moe, matrix_argument

SOURCE = "few_experts.cu"


def _in_two_launches(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    routed: Mlp,
    shared: Mlp | None,
    activation: Formula,
    settings: tuning.Settings,
    preload: bool,
) -> Tensor:
    (tokens, k), count, other = experts.shape, len(routed.gate.data), shared or routed
    inner, width, rows = routed.gate.rows, routed.gate.columns, routed.down.rows
    shared_inner = shared.gate.rows if shared else 0
    defines: dict[str, Any] = {**settings, "WIDTH": width, "INNER": inner, "SHARED_INNER": shared_inner, "TOP_K": k}
    defines |= {"KIND": kind_of(routed.gate), "SHARED_KIND": kind_of(other.gate), "PRELOAD": int(preload)}
    defines |= {"FORMAT": routed.gate.base.upper() if routed.gate.is_4_bit else "INT4"}
    defines |= {"ACTIVATION": cuda_body(activation)}
    up_warps = cdiv(width, 1024)
    defines["RESIDENT"] = max(1, defines.pop("resident_warps") // up_warps)
    choices = experts.long().contiguous(), weights.float().contiguous()
    hidden, out = x.new_empty((tokens, k * inner + shared_inner)), x.new_empty((tokens, rows))
    matrices = [matrix_argument(matrix, 3) for matrix in (*routed, *other)]

    blocks = tokens * k * inner // (settings["VALUES"] * settings["ROUNDS"]) + shared_inner // settings["SHARED_VALUES"]
    up = build(SOURCE, "few_up", x.device, **defines)
    launch(up, (blocks, 1), 32 * up_warps, aligned(x), *choices, hidden, *matrices, tokens, count)
    down, grid = build(SOURCE, "few_down", x.device, **defines), (tokens, rows // settings["DOWN_ROWS"])
    launch(down, grid, 32 * settings["DOWN_WARPS"], hidden, *choices, out, matrices[2], matrices[5], count, rows)
    return out


def _for_16_bit_rows(weight: Weight) -> Weight:
    """Under this name the GEMM unpacks FP8 blocks, where it would otherwise want FP8 activations."""
    return weight._replace(format="fp8_block_128x128") if is_fp8(weight) else weight


def _in_splits(x: Tensor, gate: Weight, up: Weight) -> list[Any]:
    """Both products, as partial sums."""
    if up.format == PLAIN:
        splits = linear_rules.column_splits(gate.rows, gate.columns, up.rows)
        parts = split_linear(x, gate, Side(x, up.data), splits).chunk(2, -1)
    else:
        splits = linear_rules.column_splits(gate.rows, gate.columns)
        parts = tuple(split_linear(x, weight, None, splits) for weight in (gate, up))
    return [Partial(part, x.dtype) for part in parts]


def _dense_mlp(x: Tensor, mlp: Mlp, activation: Formula) -> Tensor:
    gate, up, down = map(_for_16_bit_rows, mlp)
    if linear_rules.takes_gate_and_up_apart(len(x), up.rows, up.columns, up.format):
        opening, passing = (quantized_linear(x, weight, None) for weight in (gate, up))
    else:
        opening, passing = _in_splits(x, gate, up)
    (hidden,) = run_rows(Row(opening, x.dtype, (passing,), activation, emits=("value",)))
    return quantized_linear(hidden, down, None)


def moe(
    x: Tensor, experts: Tensor, weights: Tensor, routed: Mlp, shared: Mlp | None, activation: Formula, preload: bool
) -> Tensor:
    is_aligned = all(matrix.data.data_ptr() % 16 == 0 for matrix in (*routed, *(shared or ())))
    if is_aligned and (settings := few_experts_settings(len(x), experts.shape[1], routed, shared)):
        return _in_two_launches(x, experts, weights, routed, shared, activation, settings, preload)
    grouped = fp4_moe if routed.gate.is_4_bit else triton_experts.moe
    if shared and one_format(routed, shared) is not None:
        return grouped(x, experts, weights, routed, None, activation, added=_dense_mlp(x, shared, activation))
    return grouped(x, experts, weights, routed, shared, activation)
