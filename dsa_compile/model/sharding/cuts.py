"""Shrink weights on the meta device to one rank's share, and note which share that is. The loader reads only that."""

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ...formats.errors import DsaError
from ...formats.fp8 import cdiv
from ...formats.weights import PLAIN, describe
from ..caches import RequestState
from ..layers.matrices import Matrices, frozen
from ..parameters import COLUMNS, ROWS, Cut, cuts_of, format_of, is_stack, note_cut, projections_of, shape_of, weight_of
from ..ranks import Ranks

ALIGNED_ROWS = 8  # a GEMM with any other number of 16-bit results a token falls off cuBLAS's fast path


def share_of(count: int, what: str, ranks: Ranks) -> int:
    if count % ranks.size:
        raise DsaError(f"{count} {what} do not divide among {ranks.size} ranks")
    return count // ranks.size


def scale_block(module: nn.Module, name: str, axis: int) -> int:
    """How many rows or columns share a scale. A matrix that is regrouped as it loads is cut first."""
    if (format := getattr(module, "regrouped_from", None) or format_of(module, name)) == PLAIN:
        return 1
    return describe(format).block_rows if axis == ROWS else describe(format).block_columns


def resize(module: nn.Module, name: str, axis: int, size: int) -> None:
    shape = list(shape_of(module, name))
    shape[axis] = size
    old = weight_of(module, name).data
    with torch.device("meta"):
        if isinstance(module, Matrices) and name in module.formats:
            module.declare(name, tuple(shape), module.formats[name], len(projections_of(name)), old.dtype)
        else:
            module._parameters[name] = frozen(*shape, dtype=old.dtype)
    if isinstance(module, nn.Linear) and name == "weight":
        module.out_features, module.in_features = shape
    if isinstance(module, nn.Embedding) and name == "weight":
        module.num_embeddings, module.embedding_dim = shape
        module.padding_idx = None  # it matters only to gradients, and may lie in another rank's rows


def _apply(module: nn.Module, name: str, cut: Cut, size: int, where: str) -> None:
    if name in cuts_of(module):
        raise DsaError(f"tp_plan cuts {where} twice")
    if (buffer := module._buffers.get(name)) is None:
        resize(module, name, cut.axis, size)
    else:
        module._buffers[name] = cut.take(buffer, [size] * buffer.ndim).contiguous()
    note_cut(module, name, cut)


def cut_weight(module: nn.Module, name: str, axis: int, ranks: Ranks, where: str, parts: int = 1) -> None:
    """A matrix, each matrix of a stack, or a vector. Its rows may hold `parts` projections, of which each is cut."""
    whole, stacked = shape_of(module, name), 1
    if is_stack(module, name):
        stacked = len(projections_of(name))  # the loader takes these apart by itself
        whole, parts = (whole[ROWS] // stacked, whole[COLUMNS]), 1 if stacked > 1 else parts
    elif len(whole) != 2 and ((axis == COLUMNS and len(whole) != 1) or not whole):
        raise DsaError(f"tp_plan cannot cut the columns of {where}, which has shape {list(whole)}")
    is_matrix = len(whole) == 2
    unit = "entries" if not is_matrix else "rows" if axis == ROWS else "columns"
    axis = axis if is_matrix else 0
    if whole[axis] % parts:
        raise DsaError(f"{where} has {whole[axis]} {unit}, which are not {parts} equal projections")
    share, block = share_of(whole[axis] // parts, f"{unit} of {where}", ranks), scale_block(module, name, axis)
    if share % block:
        raise DsaError(
            f"{ranks.size} ranks would each hold {share} {unit} of {where}, "
            f"but in {format_of(module, name)} {block} {unit} share a scale"
        )
    size = share * parts * (stacked if axis == ROWS else 1)
    _apply(module, name, Cut(axis, ranks.rank, whole, parts), size, where)


def _has_bias(linear: nn.Module) -> bool:
    return linear._parameters.get("bias") is not None


def cut_linear(linear: nn.Module, axis: int, ranks: Ranks, where: str, parts: int = 1) -> None:
    cut_weight(linear, "weight", axis, ranks, where, parts)
    if _has_bias(linear) and axis == ROWS:
        cut_weight(linear, "bias", ROWS, ranks, f"{where}.bias", parts)
    elif _has_bias(linear):  # the sum must hold it once, so the other ranks' runs lie past its end, and are zeros
        note_cut(linear, "bias", Cut(0, ranks.rank, shape_of(linear, "bias")))


def cut_vocabulary(module: nn.Module, ranks: Ranks, where: str) -> None:
    """Shares are rounded up, so the last ranks may hold rows past the end."""
    whole, block = shape_of(module, "weight"), scale_block(module, "weight", ROWS)
    step = block if block > 1 else ALIGNED_ROWS
    rows = cdiv(whole[ROWS], step * ranks.size) * step
    _apply(module, "weight", Cut(ROWS, ranks.rank, whole), rows, where)
    if _has_bias(module):
        _apply(module, "bias", Cut(0, ranks.rank, (whole[ROWS],)), rows, f"{where}.bias")


def cut_cache(declarations: Any, ranks: Ranks, where: str) -> Any:
    """A rank stores the columns of its own heads."""

    def cut(cache: Any) -> Any:
        if cache is None:
            return None
        if isinstance(cache, RequestState):
            return dataclasses.replace(
                cache, shape=(share_of(cache.shape[0], f"rows of {where}", ranks), *cache.shape[1:])
            )
        if cache.holds != "rows":
            raise DsaError(f"tp_plan cuts {where}, but every head reads the whole of a cache that holds {cache.holds}")
        return dataclasses.replace(cache, width=share_of(cache.width, f"columns of {where}", ranks))

    return tree_map(cut, declarations)
