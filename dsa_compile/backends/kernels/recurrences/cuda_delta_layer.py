"""The launcher of delta_layer.cu."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....formats.weights import Weight
from ....ops.delta_layer import Convolved, Gate
from ....ops.recurrences import UNIT_EPS, CarriedStates
from ....ops.rows import Norm
from ... import tuning
from ...codegen import cuda_body
from ..common import dense_rows
from ..cuda.launch import aligned, build, in_words, launch
from ..linear.linear import quantized_linear
from .contracts import CUDA_WIDTH, MOST_PARAMETERS
from .cuda_states import states_argument, struct

THREADS = 128


def _parameters(matrices: Sequence[Tensor], count: int) -> list[int]:
    """The fields of so many `Parameter`s."""
    fields = [field for matrix in matrices for field in (matrix.data_ptr(), *matrix.stride())]
    return fields + [0] * (3 * count - len(fields))


def _parameter_defines(name: str, matrices: Sequence[Tensor]) -> dict[str, int]:
    floats = sum(1 << i for i, matrix in enumerate(matrices) if matrix.itemsize == 4)
    return {f"{name}_PARAMETERS": len(matrices), f"{name}_FLOATS": floats}


def _convolved(convolved: Convolved) -> Any:
    x, weight, data = convolved
    return struct(*(field for tensor in (x, data, weight) for field in (tensor.data_ptr(), tensor.stride(0))))


def _gate(gate: Gate) -> Any:
    source = (gate.x.stride(0), 0, 0, gate.up.data.data_ptr()) if gate.up else (*gate.x.stride(), 0)
    return struct(gate.x.data_ptr(), *source, *_parameters(gate.parameters, MOST_PARAMETERS))


def _readable(gate: Gate, heads: int, expands: bool) -> Gate:
    if gate.up is None:
        return gate
    if expands:
        return gate._replace(x=in_words(gate.x), up=Weight(aligned(gate.up.data)))
    return gate._replace(x=quantized_linear(gate.x, gate.up, None).unflatten(1, (heads, -1)), up=None)


def delta_layer(
    v: Convolved,
    q: Convolved,
    k: Convolved,
    decay: Gate,
    rate: Gate,
    norm: Norm,
    output: Gate,
    states: CarriedStates,
    *,
    preload: bool = False,
) -> Tensor:
    tokens, heads = rate.x.shape[:2]
    settings = tuning.delta_layer(tokens, len(states.starts), heads)
    expands = bool(settings.pop("EXPANDS"))
    preload = preload and all(aligned(gate.up.data) is gate.up.data for gate in (decay, output) if gate.up)
    decay, output = (_readable(gate, heads, expands) for gate in (decay, output))
    convolved = [each._replace(x=dense_rows(each.x)) for each in (v, q, k)]
    weights = [] if norm.weight is None else [norm.weight.expand(heads, -1)]

    defines: dict[str, Any] = {**settings, "TAPS": v.weight.shape[1], "PRELOAD": int(preload)}
    defines["RANK"] = next((gate.up.columns for gate in (decay, output) if gate.up), 0)
    defines |= {"UNIT_EPS": f"{UNIT_EPS}f", **_parameter_defines("NORM", weights)}
    for name, gate in (("DECAY", decay), ("RATE", rate), ("OUTPUT", output)):
        defines |= {name: cuda_body(gate.formula), **_parameter_defines(name, gate.parameters)}
    kernel = build("delta_layer.cu", "delta_layer", v.x.device, **defines)

    out, parts = v.x.new_empty((tokens, heads, CUDA_WIDTH)), settings["PARTS"]
    inputs = *map(_convolved, convolved), *map(_gate, (decay, rate, output)), struct(*_parameters(weights, 1))
    rest = states_argument(states), out, tokens, ctypes.c_float(norm.eps)
    launch(kernel, (tokens * parts, heads), THREADS, *inputs, *rest, cluster=parts)
    return out
