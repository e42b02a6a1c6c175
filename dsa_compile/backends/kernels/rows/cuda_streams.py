"""The launcher of stream_mix.cu, stream_prefill.cu and stream_gates.cu."""

from ctypes import c_float
from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import Activations, cdiv
from ....ops.formula import IDENTITY
from ....ops.rows import Row
from ....ops.streams import GateReaders, Gating, Mixing, Reading, StreamResults
from ...codegen import cuda_array_body, cuda_row_statements
from ...targets import current
from ...tuning import row_rules
from ..cuda.launch import AS_MANY_AS_FIT, aligned, build, in_words, launch, struct
from .contracts import is_one_pass

ROW, NUMBER, GATE = range(3)  # the kinds of input in stream_inputs.cuh
CLUSTER = 8  # blocks, in stream_prefill.cu
SUMS = 32  # floats for each token and split
STAGING_BYTES = 160 * 1024  # of an SM's shared memory


def _input(x: Tensor, rank: int) -> tuple[int, list[Any]]:
    """The kind and the `Input` of a tensor that broadcasts against rows [tokens, width] or [tokens, streams, width]."""
    kind, x = (ROW, in_words(x)) if x.shape[-1] > 1 else (NUMBER, x)
    strides = [0 if size == 1 else stride * x.itemsize for size, stride in zip(x.shape[:-1], x.stride())]
    return kind, [x, *[0] * (rank - x.ndim), *strides, *[0] * (3 - rank)]


def _kinds(inputs: list[tuple[int, list[Any]]]) -> dict[str, Any]:
    return {"INPUTS": len(inputs), "KINDS": ", ".join(str(kind) for kind, _ in inputs)}


def _update(row: Row, weight: Tensor, preload: bool) -> tuple[dict[str, Any], Any, Tensor]:
    """The defines of stream_update.cuh, the `Inputs`, and the weight as the kernel can read it."""
    (_, count, width), own_weight = row.x.shape, aligned(weight)
    inputs = [_input(x, 3) for x in (row.x, *row.others)]
    by_stream = [bool(stream_stride) for _, (*_, stream_stride) in inputs]
    places = sum(count if differs else 1 for (kind, _), differs in zip(inputs, by_stream) if kind == ROW)
    defines = {
        "PLACES": max(1, places),
        "STREAMS": count,
        "WIDTH": width,
        "GATES": weight.shape[:2].numel(),
        "UPDATE": cuda_array_body(row.formula or IDENTITY),
        "BY_STREAM": sum(differs << i for i, differs in enumerate(by_stream)),
        "PRELOAD": int(preload and own_weight is weight),
    }
    return defines | _kinds(inputs), struct(*(field for _, own in inputs for field in own)), own_weight


def _mix(row: Row, weight: Tensor, streams: Tensor | None, preload: bool) -> Tensor:
    (tokens, _, width), (defines, inputs, weight) = row.x.shape, _update(row, weight, preload)
    settings = row_rules.cuda_stream_mix(tokens, width)
    splits, blocks = width // (32 * settings["WARPS"]), settings.pop("blocks")
    stage_bytes = 512 * settings["WARPS"] * defines["PLACES"] + 128 * defines["INPUTS"]
    settings["STAGES"] = min(settings["STAGES"], max(2, STAGING_BYTES // settings["RESIDENT"] // stage_bytes))
    shared_bytes = settings["STAGES"] * stage_bytes + 2304 * settings["WARPS"]
    kernel = build("stream_mix.cu", "mix", weight.device, shared_bytes, SHARED_BYTES=shared_bytes, **defines | settings)
    products = weight.new_empty((tokens, splits, SUMS))
    grid = splits, max(1, min(blocks // splits, cdiv(tokens, 8)))
    launch(kernel, grid, 32 * settings["WARPS"], inputs, weight, streams, products, tokens)
    return products


def _mix_and_read(row: Row, gating: Gating, reading: Reading, out: StreamResults, preload: bool) -> Tensor:
    tokens, shared_bytes = len(row.x), current().shared_kb * 1024
    defines, inputs, weight = _update(row, gating.weight, preload)
    reads: list[tuple[int, list[Any]]] = [(-1 - i, [None] * 3) for i in reading.streams]
    reads += [(GATE + i, [None] * 3) for i in reading.gates]
    reads += [_input(x, 2) for x in reading.others]
    defines |= {"READ_INPUTS": len(reads), "READS": _kinds(reads)["KINDS"], "SHARED_BYTES": shared_bytes}
    defines |= {"READING": cuda_row_statements(reading.formula), "QUANTIZE": int("fp8" in reading.emits)}
    defines |= {"GATED": gating.bias.numel(), "EACH": weight.shape[1]}
    products = weight.new_empty((tokens, CLUSTER, SUMS))
    launch(
        build("stream_prefill.cu", "mix_and_read", weight.device, shared_bytes, **defines),
        (CLUSTER, AS_MANY_AS_FIT),
        256,
        inputs,
        weight,
        *_scale_and_bias(gating),
        struct(*(field for _, own in reads for field in own)),
        struct(out.streams, products, *_read_results(out)),
        tokens,
        c_float(gating.eps),
        cluster=CLUSTER,
    )
    return products


def _scale_and_bias(gating: Gating) -> list[Tensor]:
    return [t.to(torch.float32).contiguous() for t in (gating.scale, gating.bias)]


def _read_results(out: StreamResults) -> tuple[Tensor | None, ...]:
    return out.value, *(out.fp8[:2] if isinstance(out.fp8, Activations) else (None, None))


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
    if readers.reading and is_one_pass(tokens, row, readers):
        products, left_to_read = _mix_and_read(row, gating, readers.reading, out, preload), None
        settings = row_rules.SMALL_RESULTS_ALONE
    else:
        products, left_to_read = _mix(row, gating.weight, out.streams, preload), readers.reading
        settings = row_rules.cuda_stream_gates(tokens, width)
    reading, inputs = _reading(left_to_read, out.streams)
    mixing, matrix_inputs = _mixing(readers.mixing, tokens, each)
    sizes = {"VALUES": count * width, "WIDTH": width, "GATES": kinds * each, "GATED": gating.bias.numel(), "EACH": each}
    sizes["SPLITS"] = products.shape[1]
    launch(
        build("stream_gates.cu", "gates", products.device, **sizes | settings | reading | mixing),
        (tokens, 1),
        32 * (settings["ROW_WARPS"] + 1),
        products,
        *_scale_and_bias(gating),
        struct(*inputs),
        struct(*matrix_inputs),
        struct(out.gates, out.products, out.matrices, *_read_results(out)),
        c_float(gating.eps),
    )
    return out.listed()
