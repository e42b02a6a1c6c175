"""The launcher of stream_mix.cu and stream_gates.cu."""

from ctypes import c_float
from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import Activations, cdiv
from ....ops.formula import IDENTITY
from ....ops.rows import Row
from ....ops.streams import GateReaders, Gating, Mixing, Reading, StreamResults
from ...codegen import cuda_array_body, cuda_row_statements
from ...tuning import row_rules
from ..cuda.launch import aligned, build, in_words, launch, struct

ROW, NUMBER, GATE = range(3)  # the kinds of input in stream_inputs.cuh
SUMS = 32  # floats for each token and split
STAGING_BYTES = 160 * 1024  # of an SM's shared memory


def _input(x: Tensor, rank: int) -> tuple[int, list[Any]]:
    """The kind and the `Input` of a tensor that broadcasts against rows [tokens, width] or [tokens, streams, width]."""
    kind, x = (ROW, in_words(x)) if x.shape[-1] > 1 else (NUMBER, x)
    strides = [0 if size == 1 else stride * x.itemsize for size, stride in zip(x.shape[:-1], x.stride())]
    return kind, [x, *[0] * (rank - x.ndim), *strides, *[0] * (3 - rank)]


def _kinds(inputs: list[tuple[int, list[Any]]]) -> dict[str, Any]:
    return {"INPUTS": len(inputs), "KINDS": ", ".join(str(kind) for kind, _ in inputs)}


def _mix(row: Row, weight: Tensor, streams: Tensor | None, preload: bool) -> Tensor:
    (tokens, count, width), gates = row.x.shape, weight.shape[:2].numel()
    settings = row_rules.cuda_stream_mix(tokens, width)
    splits, blocks = width // (32 * settings["WARPS"]), settings.pop("blocks")
    inputs, own_weight = [_input(x, 3) for x in (row.x, *row.others)], aligned(weight)
    by_stream = [bool(stream_stride) for _, (*_, stream_stride) in inputs]
    places = max(1, sum(count if differs else 1 for (kind, _), differs in zip(inputs, by_stream) if kind == ROW))
    stage_bytes = 512 * settings["WARPS"] * places + 128 * len(inputs)
    settings["STAGES"] = min(settings["STAGES"], max(2, STAGING_BYTES // settings["RESIDENT"] // stage_bytes))
    shared_bytes = settings["STAGES"] * stage_bytes + 2304 * settings["WARPS"]
    kernel = build(
        "stream_mix.cu",
        "mix",
        weight.device,
        shared_bytes,
        SHARED_BYTES=shared_bytes,
        PLACES=places,
        STREAMS=count,
        WIDTH=width,
        GATES=gates,
        UPDATE=cuda_array_body(row.formula or IDENTITY),
        BY_STREAM=sum(differs << i for i, differs in enumerate(by_stream)),
        PRELOAD=int(preload and own_weight is weight),
        **settings | _kinds(inputs),
    )
    products = weight.new_empty((tokens, splits, SUMS))
    grid = splits, max(1, min(blocks // splits, cdiv(tokens, 8)))
    fields = (field for _, own in inputs for field in own)
    launch(kernel, grid, 32 * settings["WARPS"], struct(*fields), own_weight, streams, products, tokens)
    return products


def _reading(reading: Reading | None, streams: Tensor | None) -> tuple[dict[str, Any], list[Any]]:
    """Defines, and the fields of the `Inputs`."""
    if reading is None:
        return {"INPUTS": 1, "KINDS": GATE}, [None] * 3
    inputs = [_input(streams[:, i], 2) for i in reading.streams if streams is not None]
    inputs += [(GATE + i, [None] * 3) for i in reading.gates]
    inputs += [_input(x, 2) for x in reading.others]
    defines = {"READING": cuda_row_statements(reading.formula), "QUANTIZE": int("fp8" in reading.emits)}
    return defines | _kinds(inputs), [field for _, own in inputs for field in own]


def _mixing(mixing: Mixing | None, tokens: int, each: int) -> tuple[dict[str, Any], list[Any]]:
    """Defines, and the fields of the `MatrixInputs`. The first of those stands for the products."""
    if mixing is None:
        return {"MIXING_INPUTS": 1, "MATRIX_ROWS": 1}, [None] * 4
    defines = {"MIXING": cuda_array_body(mixing.formula), "MIXING_INPUTS": 1 + len(mixing.others)}
    defines |= {"MATRIX_ROWS": mixing.rows, "FIRST_MIXED": mixing.first * each}
    others = (x.expand(tokens, mixing.rows, each) for x in mixing.others)
    return defines, [*[None] * 4, *(field for x in others for field in (x, *x.stride()))]


def stream_gates(row: Row, gating: Gating, readers: GateReaders, *, preload: bool = False) -> list[Any]:
    (tokens, count, width), (kinds, each, _) = row.x.shape, gating.weight.shape
    out = StreamResults.empty(row, gating, readers)
    products = _mix(row, gating.weight, out.streams, preload)
    reading, inputs = _reading(readers.reading, out.streams)
    mixing, matrix_inputs = _mixing(readers.mixing, tokens, each)
    sizes = {"VALUES": count * width, "WIDTH": width, "GATES": kinds * each, "GATED": gating.bias.numel(), "EACH": each}
    settings = row_rules.cuda_stream_gates(tokens, width) | {"SPLITS": products.shape[1]}
    codes = out.fp8[:2] if isinstance(out.fp8, Activations) else (None, None)
    launch(
        build("stream_gates.cu", "gates", products.device, **sizes | settings | reading | mixing),
        (tokens, 1),
        288,
        products,
        *(t.to(torch.float32).contiguous() for t in (gating.scale, gating.bias)),
        struct(*inputs),
        struct(*matrix_inputs),
        struct(out.gates, out.products, out.matrices, out.value, *codes),
        c_float(gating.eps),
    )
    return out.listed()
