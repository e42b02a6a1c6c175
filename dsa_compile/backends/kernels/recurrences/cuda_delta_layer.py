"""The launcher of delta_layer.cu. A step with long runs of one request goes through the chunked kernels."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....formats.fp8 import cdiv
from ....formats.weights import Weight
from ....ops.delta_layer import Convolved, Gate
from ....ops.recurrences import UNIT_EPS, CarriedStates
from ....ops.rows import Norm
from ...codegen import cuda_body
from ...tuning import recurrence_rules
from ..common import dense_rows
from ..cuda.launch import aligned, build, in_words, launch
from . import cuda_chunked
from .contracts import CUDA_WIDTH, MOST_PARAMETERS
from .cuda_states import states_argument, struct
from .gates import apply_gate
from .short_conv import short_conv

THREADS, STATE_BYTES = 128, 4 * CUDA_WIDTH * CUDA_WIDTH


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


def _readable(gate: Gate) -> Gate:
    return gate._replace(x=in_words(gate.x), up=Weight(aligned(gate.up.data))) if gate.up else gate


def _in_chunks(
    convolved: Sequence[Convolved], decay: Gate, rate: Gate, norm: Norm, output: Gate, states: CarriedStates
) -> Tensor:
    heads = rate.x.shape[1]
    v, q, k = (short_conv(x, taps, states._replace(data=data)).unflatten(1, (heads, -1)) for x, taps, data in convolved)
    recalled = cuda_chunked.delta_rule(v, q, k, apply_gate(decay, heads), apply_gate(rate, heads)[..., 0], states)
    return apply_gate(output, heads, recalled, norm)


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
    if recurrence_rules.chunks_a_layer(tokens, len(states.starts)):
        return _in_chunks((v, q, k), decay, rate, norm, output, states)
    settings = recurrence_rules.delta_layer(tokens, len(states.starts), heads)
    preload = preload and all(aligned(gate.up.data) is gate.up.data for gate in (decay, output) if gate.up)
    decay, output = map(_readable, (decay, output))
    convolved = [each._replace(x=dense_rows(each.x)) for each in (v, q, k)]
    weights = [] if norm.weight is None else [norm.weight.expand(heads, -1)]

    defines: dict[str, Any] = {**settings, "TAPS": v.weight.shape[1], "PRELOAD": int(preload)}
    defines["RANK"] = next((gate.up.columns for gate in (decay, output) if gate.up), 0)
    defines |= {"UNIT_EPS": f"{UNIT_EPS}f", **_parameter_defines("NORM", weights)}
    for name, gate in (("DECAY", decay), ("RATE", rate), ("OUTPUT", output)):
        defines |= {name: cuda_body(gate.formula), **_parameter_defines(name, gate.parameters)}
    shared_bytes = 16384 if settings["SPAN"] == 1 else 9216 + 4 * STATE_BYTES // settings["PARTS"]
    kernel = build("delta_layer.cu", "delta_layer", v.x.device, shared_bytes, SHARED_BYTES=shared_bytes, **defines)

    out, parts = v.x.new_empty((tokens, heads, CUDA_WIDTH)), settings["PARTS"]
    inputs = *map(_convolved, convolved), *map(_gate, (decay, rate, output)), struct(*_parameters(weights, 1))
    rest = states_argument(states), out, tokens, ctypes.c_float(norm.eps)
    launch(kernel, (cdiv(tokens, settings["SPAN"]) * parts, heads), THREADS, *inputs, *rest, cluster=parts)
    return out
