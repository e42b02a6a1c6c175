"""The launcher of delta_layer.cu."""

import ctypes
from typing import Any

from torch import Tensor

from ....formats.errors import DsaError
from ....formats.weights import Weight
from ....ops.delta_layer import Convolved, Gate
from ....ops.recurrences import UNIT_EPS, CarriedStates
from ....ops.rows import Norm
from ... import tuning
from ...codegen import cuda_body
from ..common import dense_rows
from ..cuda.launch import aligned, build, in_words, launch
from ..linear.linear import quantized_linear
from .contracts import LAYER_WIDTH, MOST_PARAMETERS

THREADS = 256


def _struct(*fields: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(fields))(*fields)


def _parameter(matrix: Tensor) -> tuple[int, ...]:
    """The fields of a `Parameter`."""
    return matrix.data_ptr(), *matrix.stride(), matrix.itemsize // 2


def _convolved(convolved: Convolved) -> Any:
    x, weight, data = convolved
    return _struct(x.data_ptr(), x.stride(0), data.data_ptr(), data.stride(0), *_parameter(weight))


def _gate(gate: Gate) -> Any:
    strides, up = gate.x.stride(), 0
    if gate.up:
        strides, up = (gate.x.stride(0), 0, 0), gate.up.data.data_ptr()
    parameters = [field for matrix in gate.parameters for field in _parameter(matrix)]
    unused = [0] * (4 * MOST_PARAMETERS - len(parameters))
    return _struct(gate.x.data_ptr(), *strides, up, *parameters, *unused)


def _addresses(states: CarriedStates) -> Any:
    """The kernel reads only the low word of each integer."""
    integers = (
        field for tensor in states[1:] for field in (tensor.data_ptr(), tensor.stride(0) * tensor.itemsize // 4)
    )
    return _struct(states.data.data_ptr(), states.data.stride(0), *integers)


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
    if states.data.data_ptr() % 16:
        raise DsaError("the cache of the delta rule's states must start on a multiple of 16 bytes")
    settings = tuning.delta_layer(tokens, len(states.starts), heads)
    preload = preload and all(aligned(gate.up.data) is gate.up.data for gate in (decay, output) if gate.up)
    decay, output = (_readable(gate, heads, bool(settings["EXPANDS"])) for gate in (decay, output))
    convolved = [each._replace(x=dense_rows(each.x)) for each in (v, q, k)]

    defines: dict[str, Any] = {"PARTS": settings["PARTS"], "TAPS": v.weight.shape[1], "PRELOAD": int(preload)}
    defines |= {"WEIGHTED": int(norm.weight is not None), "UNIT_EPS": f"{UNIT_EPS}f"}
    for name, gate in (("DECAY", decay), ("RATE", rate), ("OUTPUT", output)):
        defines |= {name: cuda_body(gate.formula), f"{name}_PARAMETERS": len(gate.parameters)}
        defines[f"{name}_RANK"] = gate.up.columns if gate.up else 0
    kernel = build("delta_layer.cu", "delta_layer", v.x.device, **defines)

    out = v.x.new_empty((tokens, heads, LAYER_WIDTH))
    weight = _struct(*_parameter(norm.weight[None]) if norm.weight is not None else (0, 0, 0, 0))
    args = *map(_convolved, convolved), *map(_gate, (decay, rate, output)), weight, _addresses(states)
    grid = tokens * settings["PARTS"], heads
    launch(kernel, grid, THREADS, *args, out, tokens, ctypes.c_float(norm.eps), cluster=settings["PARTS"])
    return out
