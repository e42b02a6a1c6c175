"""The launchers of attention.cu, wide_attention.cu and project.cu."""

import functools
from ctypes import c_float, c_longlong
from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import Activations, cdiv
from ....ops.attention import Selected
from ....ops.dense import Visible
from ....ops.linear import Projection
from ... import tuning
from ...codegen import cuda_body
from ...launches import SplitKV
from ...tuning import attention_rules
from ..cuda.launch import aligned, build, in_words, launch
from . import expanded
from .heads import combine_splits

THREADS, WIDE_ROWS = 256, 64
SHARED = 227 * 1024  # all that a block can have
SHARED_BY_THREE = 75 * 1024  # and each of three blocks on an SM


def _project(latent: Tensor, lse: Tensor | None, projection: Projection, preload: bool) -> Tensor | Activations:
    (tokens, heads, splits, rank), (weight, _, start, size) = latent.shape, projection.rows
    out, blocks = projection.empty(latent), heads * size // 128
    settings = attention_rules.cuda_project(tokens, blocks, rank)
    each, parts = settings["TOKENS"], settings["PARTS"]
    data = aligned(weight.data)
    other = next(map(in_words, projection.others), None)
    defines: dict[str, int | str] = {
        "FP8": int(weight.scale is not None),
        "RANK": rank,
        **settings,
        "SPLITS": splits,
        "QUANTIZE": int(projection.quantize),
        "PRELOAD": int(preload and data is weight.data),
    }
    defines |= {"IN_ORDER": 1} if tuning.is_invariant() and splits > 1 else {}
    defines |= {"EPILOGUE": cuda_body(projection.epilogue)} if projection.epilogue else {}
    combined, results = each * (rank // parts + 8) * 2, parts * cdiv(each, parts) * 132 * 4
    shared = combined + results if parts > 1 else max(combined, results)
    kernel = build("project.cu", "project", latent.device, shared, **defines)
    outputs = out[:2] if isinstance(out, Activations) else (out, None)
    row_strides = (0 if tensor is None else tensor.stride(0) for tensor in (weight.scale, other))
    strides = map(c_longlong, (*latent.stride()[:2], *row_strides))
    inputs, sizes = (
        (latent, lse, data, weight.scale, other),
        (tokens, heads, weight.rows // heads, start, size),
    )
    launch(kernel, (blocks * parts, cdiv(tokens, each)), THREADS, *inputs, *outputs, *strides, *sizes, cluster=parts)
    return out


def project_values(latent: Tensor | SplitKV, projection: Projection, *, preload: bool = False) -> Tensor | Activations:
    if isinstance(latent, SplitKV):
        return _project(*latent, projection, preload)
    return _project(in_words(latent)[:, :, None], None, projection, preload)


def _defines(rows: Selected | Visible) -> tuple[dict[str, int | str], Tensor | None]:
    """What both attention kernels are built with, and the sinks as they read them."""
    score_mod, sinks = rows.softmax or (None, None)
    defines: dict[str, int | str] = {"RANK": rows.value_width, "FP8": int(rows.cache.layout.kind != "plain")}
    defines["TAIL"] = rows.cache.layout.width - rows.value_width
    defines |= {"SCORE_MOD": cuda_body(score_mod)} if score_mod else {}
    if sinks is not None:
        sinks = (sinks if sinks.dtype == torch.bfloat16 else sinks.float()).contiguous()
        defines["SINK"] = "u16" if sinks.itemsize == 2 else "float"
    return defines, sinks


def _narrow_kernel(q: Tensor, settings: tuning.Settings, defines: dict[str, int | str]) -> Any:
    rows, stages = settings["ROWS"], settings["STAGES"]
    pitch = 656 if defines["FP8"] else 1168 if defines["TAIL"] else 1040
    shared = stages * (rows * pitch + 48) + 256 * rows + 16  # sizeof(Shared)
    if "SEGMENTS" in settings:
        room = SHARED_BY_THREE - shared - 256  # the mergers take that
        vectors = min(16, room // 2048)  # one for each thread
        shared += 2048 * vectors + 256
        defines = defines | {"SEGMENTS": settings["SEGMENTS"], "SHARED_SUMS": vectors}
    return build("attention.cu", "attend", q.device, shared, ROWS=rows, STAGES=stages, **defines)


def _empty_splits(q: Tensor, splits: int, width: int) -> SplitKV:
    shape = *q.shape[:2], splits
    return SplitKV(q.new_empty((*shape, width)), q.new_empty(shape, dtype=torch.float32))


def _combined(split: SplitKV) -> Tensor:
    """An invariant launch gives the bits of a block of attention.cu that takes every segment itself."""
    tokens, heads, splits, rank = split.parts.shape
    if splits == 1 or not tuning.is_invariant():
        return combine_splits(split)
    out = split.parts.new_empty((tokens, heads, rank))
    launch(
        build("combine.cu", "combine", out.device, RANK=rank, SPLITS=splits),
        (tokens * heads, 1),
        rank // 2,
        *split,
        out,
    )
    return out


def sparse_mla(
    q: Tensor, selected: Selected, scale: float, *, combine: bool = True, places: Tensor | None = None
) -> Tensor | SplitKV:
    """With `places`, the results of the tokens whose place is -1 hold anything."""
    (tokens, heads, _), count, (data, layout) = q.shape, selected.slots.shape[1], selected.cache
    settings, (defines, sinks) = attention_rules.cuda_attention(tokens, heads, layout.kind), _defines(selected)
    rest: tuple[Any, ...]
    if settings["TILES"] == 4:
        each = cdiv(cdiv(count, WIDE_ROWS), settings["splits"]) * WIDE_ROWS
        each = attention_rules.WIDE_SEGMENT_ROWS if tuning.is_invariant() else each
        splits, blocks, threads, rest = cdiv(count, each), cdiv(heads, 64), 384, (each, c_float(scale))
        kernel = build("wide_attention.cu", "attend", q.device, SHARED, **defines)
    else:
        splits, blocks, threads = min(settings["splits"], cdiv(count, settings["ROWS"])), cdiv(heads, 16), 128
        splits = settings["splits"] if tuning.is_invariant() else splits
        defines |= {} if places is None else {"SKIPS": 1}
        kernel, rest = _narrow_kernel(q, settings, defines), (c_float(scale), None, None, places)
    out = _empty_splits(q, splits, selected.value_width)
    tensors = aligned(q), aligned(data), selected.slots.contiguous(), sinks, *out
    launch(kernel, (tokens * blocks, splits), threads, *tensors, heads, count, *rest)
    return _combined(out) if combine else out


def dense_mla(
    q: Tensor, visible: Visible, scale: float, *, combine: bool = True, fills: bool = True
) -> Tensor | SplitKV:
    """Unless it `fills` them with zeros, the results of tokens that see no row hold anything."""
    (tokens, heads, _), (data, layout), (table, *where) = q.shape, visible.cache, visible.context
    settings, (defines, sinks) = attention_rules.cuda_dense_attention(tokens, heads, layout.kind), _defines(visible)
    kernel = _narrow_kernel(q, settings, defines | {"PAGE": layout.page_size, "FILLS": int(fills)})
    out = _empty_splits(q, settings["splits"], visible.value_width)
    tensors = aligned(q), aligned(data), table.int().contiguous(), sinks, *out
    rest = heads, table.shape[1], c_float(scale), *(t.long().contiguous() for t in where), None
    launch(kernel, (tokens * cdiv(heads, 16), settings["splits"]), 128, *tensors, *rest)
    return _combined(out) if combine else out


expanded_mla = functools.partial(expanded.expanded_mla, absorbed=dense_mla)
